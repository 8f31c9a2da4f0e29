"""What commands print. Results go to stdout, all else to stderr, and no text from a store can steer a terminal."""

import contextlib
import enum
import json
import math
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import click

from ckptd.errors import printable

if TYPE_CHECKING:
    from ckptd.repository.snapshot import Snapshot

_WIDEST = 80
_NARROW = re.compile("[ -~│├└─]*")
"""Printable text in which each character is one column wide."""


class Code(enum.IntEnum):
    FAILURE = 1
    MISUSE = 2
    MISSING = 3
    DAMAGE = 4
    NO_DAEMON = 5
    DIFFERENT = 6
    INTERRUPTED = 130


class Styled(str):
    """Text that is already safe to print, with any colour."""

    plain: str

    @property
    def width(self) -> int:
        if self.plain.isascii():
            return len(self.plain)
        from rich.cells import cell_len

        return cell_len(self.plain)


def styled(text: str, **style: Any) -> Styled:
    if isinstance(text, Styled):
        return text
    plain = text if text.isprintable() else printable(text)
    coloured = style and plain and sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    result = Styled(click.style(plain, **style) if coloured else plain)
    result.plain = plain
    return result


def say(*pieces: str) -> None:
    print("".join(map(styled, pieces)))


def complain(text: str) -> None:
    print(f"ckptd: {printable(text)}", file=sys.stderr)


def in_store(message: str, store: str | None) -> str:
    """`message`, with `store` added to the command that it suggests, which would otherwise use the default one."""
    suggested = re.search(r"try: ckptd (ls|show|verify|cp|serve)\b[^;]*$", message)
    return (
        f"{message} --store {shlex.quote(store)}" if store and suggested and "--store" not in suggested[0] else message
    )


def table(rows: Iterable[Sequence[str]], align: str, header: Sequence[str] = ()) -> list[str]:
    """Lines in columns, each aligned by its '<' or '>'. A column with nothing under its header is left out.

    rich's tables take a second for a thousand rows, and cut cells to fit the terminal.
    """
    body = list(rows)
    cells = [[styled(title, bold=True) for title in header], *body] if header and body else body
    used = [column for column in range(len(align)) if any(row[column] for row in body)]
    columns = []
    for column in used:
        # Most cells need no `Styled`, which would take most of the time.
        texts = [row[column] for row in cells]
        texts = [text if _NARROW.fullmatch(text) else styled(text) for text in texts]
        sizes = [text.width if isinstance(text, Styled) else len(text) for text in texts]
        left = align[column] == "<"
        # Text that ends its line widens no column.
        widening = (size for size, row in zip(sizes, cells, strict=True) if not left or any(row[column + 1 :]))
        width = min(max(widening, default=0), _WIDEST)
        gaps = (" " * (width - size) for size in sizes)
        columns.append([text + gap if left else gap + text for text, gap in zip(texts, gaps, strict=True)])
    return ["  ".join(line).rstrip() for line in zip(*columns, strict=True)] if columns else [""] * len(cells)


def print_table(rows: Iterable[Sequence[str]], align: str, header: Sequence[str] = ()) -> None:
    print("".join(f"{line}\n" for line in table(rows, align, header)), end="")


def print_json(result: object) -> None:
    print(json.dumps(result, allow_nan=False))


def json_number(number: float) -> float | str:
    """JSON has no NaN or infinity, so they are spelled as in a snapshot's metadata."""
    return number if math.isfinite(number) else json.dumps(number)


def snapshot_json(snapshot: "Snapshot") -> dict[str, object]:
    return {
        "run": snapshot.run,
        "id": snapshot.id,
        "step": snapshot.step,
        "epoch": snapshot.epoch,
        "created": snapshot.created.isoformat(),
        "bytes": snapshot.bytes,
        "metrics": {name: json_number(value) for name, value in snapshot.metrics.items()},
        "healthy": snapshot.healthy,
        "damaged": snapshot.damaged,
        "tags": snapshot.tags,
        "world_size": snapshot.world_size,
        "lineage": snapshot.lineage,
        "parent": snapshot.commit.parent,
        "notes": snapshot.notes,
    }


def number(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.5g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def age(snapshot: "Snapshot") -> str:
    return duration((datetime.now(UTC) - snapshot.created).total_seconds())


def rank_list(ranks: Sequence[int]) -> str:
    """'rank 2', or 'ranks 0-3, 8'."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1][1:] = [rank]
        else:
            runs.append([rank])
    listed = ", ".join("-".join(map(str, run)) for run in runs[:6]) + ", ..." * (len(runs) > 6)
    return f"rank{'s' * (len(ranks) > 1)} {listed}"


@contextlib.contextmanager
def progress_bar(verb: str, quiet: bool, total: int | None = None) -> Iterator[Callable[..., None]]:
    """A bar on stderr, if that is a terminal. Call it with more bytes, or with those done so far and their total."""
    if quiet or not sys.stderr.isatty():
        yield lambda *_: None
        return
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn(verb),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    )
    task = bar.add_task(verb, total=total)

    def update(nbytes: int, total: int | None = None) -> None:
        if total is None:
            bar.advance(task, nbytes)
        else:
            bar.update(task, completed=nbytes, total=total)

    with bar:
        yield update
