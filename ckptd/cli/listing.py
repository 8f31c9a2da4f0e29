"""`ls`."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from ckptd.cli.options import (
    find_history,
    find_snapshot,
    json_option,
    open_repository,
    ref_argument,
    store_option,
    subcommand,
)
from ckptd.cli.output import (
    Code,
    age,
    complain,
    counted,
    in_store,
    number,
    print_json,
    print_table,
    say,
    snapshot_json,
    styled,
)
from ckptd.errors import NotFoundError, some
from ckptd.system.units import format_size

if TYPE_CHECKING:
    from ckptd.repository.history import History

_METRIC_COLUMNS = 4
_BARS = "▁▂▃▄▅▆▇█"
_SPARKLINE = 48


@subcommand("ls")
@ref_argument("run", "[RUN]", "Default: list the runs.")
@store_option
@click.option(
    "--metric",
    "-m",
    "metrics",
    multiple=True,
    metavar="NAME",
    help="Show this metric. Repeatable. Default: the first four.",
)
@json_option
def ls(run: str | None, store: str | None, metrics: tuple[str, ...], as_json: bool) -> None:
    """List the runs, or a run's snapshots, oldest first.

    \b
    Example:
      ckptd ls gpt2 --metric loss
    """
    from ckptd.repository.history import History

    repository = open_repository(store)
    if run is None:
        histories = {name: repository.history(name) for name in repository.runs()}
        if not histories:
            complain(f"{repository.store.url} has no runs")
        _list_runs(histories, as_json)
    else:
        history = History([find_snapshot(repository, run)]) if "@" in run else find_history(repository, run)
        histories = {run: history}
        if as_json:
            print_json([snapshot_json(snapshot) for snapshot in history.snapshots])
        else:
            _list_snapshots(history, metrics, whole="@" not in run)
        if history.uncommitted:
            complain(f"not committed, being in progress or interrupted: {some(history.uncommitted, 3)}")
    damage = [(name, fault) for name, history in histories.items() for fault in history.damaged.values()]
    for name, fault in damage:
        complain(in_store(f"{fault}; try: ckptd verify {name}", store))
    if damage:
        raise click.exceptions.Exit(Code.DAMAGE)


def _list_runs(histories: "dict[str, History]", as_json: bool) -> None:
    described, rows = [], []
    for run, history in histories.items():
        count, nbytes = len(history.snapshots), sum(snapshot.bytes for snapshot in history.snapshots)
        latest = history.snapshots[-1] if count else None
        described.append({"run": run, "snapshots": count, "bytes": nbytes, "latest": latest and snapshot_json(latest)})
        rows.append([run, str(count), format_size(nbytes), *([str(latest.step), age(latest)] if latest else ["", ""])])
    if as_json:
        print_json(described)
    else:
        print_table(rows, "<>>>>", ["RUN", "SNAPSHOTS", "SIZE", "STEP", "AGE"])


def _list_snapshots(history: "History", wanted: Sequence[str], whole: bool) -> None:
    from ckptd.repository.retention import ranked, recorded_best

    snapshots = history.snapshots
    rule, metrics = recorded_best(snapshots), [snapshot.metrics for snapshot in snapshots]
    known = list(dict.fromkeys(name for each in reversed(metrics) for name in each))
    if unknown := [name for name in wanted if name not in known]:
        raise NotFoundError(f"no snapshot has a metric {some(unknown)}; there is {some(known) or 'none'}")
    known.sort(key=lambda name: name != (rule or "").rpartition(":")[0])
    shown = wanted or known[:_METRIC_COLUMNS]
    best = next(iter(ranked(snapshots, rule)), None) if rule and whole else None
    rows = [
        [
            snapshot.id,
            str(snapshot.step),
            "" if snapshot.epoch is None else str(snapshot.epoch),
            age(snapshot),
            format_size(snapshot.bytes),
            *(number(values[name]) if name in values else "" for name in shown),
            styled("damaged", fg="red") if snapshot.damaged else "ok" if snapshot.healthy else styled("NaN", fg="red"),
            styled(" ".join(["best"] * (snapshot is best) + [*snapshot.tags]), fg="cyan"),
        ]
        for snapshot, values in zip(snapshots, metrics, strict=True)
    ]
    print_table(rows, f"<>>>>{'>' * len(shown)}<<", ["ID", "STEP", "EPOCH", "AGE", "SIZE", *shown, "HEALTH", "TAGS"])
    if len(snapshots) > 1:
        say()
        for name in wanted or shown[:1]:
            if len(values := [each[name] for each in metrics if name in each]) > 1:
                say(f"{name}  {number(values[0])} ", styled(sparkline(values), fg="cyan"), f" {number(values[-1])}")
        more = f"; more metrics: {some(known[len(shown) :])}" if len(known) > len(shown) and not wanted else ""
        say(f"{counted(len(snapshots), 'snapshot')}, {format_size(sum(s.bytes for s in snapshots))}{more}")


def sparkline(values: Sequence[float]) -> str:
    """A bar for the mean of each few values, or '!' where one is not finite."""
    width = min(len(values), _SPARKLINE)
    groups = [values[len(values) * i // width : len(values) * (i + 1) // width] for i in range(width)]
    halves = [sum(value / len(group) / 2 for value in group) for group in groups]  # so that their range is finite
    finite = [*filter(math.isfinite, halves)] or [0.0]
    low, span = min(finite), max(finite) - min(finite) or 1
    return "".join(
        _BARS[round((half - low) / span * (len(_BARS) - 1))] if math.isfinite(half) else "!" for half in halves
    )
