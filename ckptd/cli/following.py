"""`follow` and `report`."""

import contextlib
import os
import shutil
import signal
import subprocess
from typing import TYPE_CHECKING

import click

from ckptd.cli.options import (
    argument,
    complete_path,
    find_snapshot,
    json_option,
    one_ref,
    open_repository,
    quiet_option,
    ref_argument,
    store_option,
    subcommand,
)
from ckptd.cli.output import Code, complain, number, print_json, say, snapshot_json
from ckptd.errors import NotFoundError, UsageError
from ckptd.system.units import parse_duration

if TYPE_CHECKING:
    from ckptd.repository.snapshot import Snapshot


@subcommand("follow")
@ref_argument("run", "RUN", "It need not have begun yet.")
@argument(
    "command",
    "[-- COMMAND...]",
    "Run for each, with the ref in place of {}, or else at the end.",
    shell_complete=complete_path,
)
@store_option
@click.option("--every", is_flag=True, help="Skip none after falling behind.")
@click.option("--timeout", metavar="TIME", help="End after this long with nothing new, like 2h.")
@click.option("--keep-going", "-k", is_flag=True, help="Go on after COMMAND has failed.")
@json_option
def follow(
    run: str,
    command: tuple[str, ...],
    store: str | None,
    every: bool,
    timeout: str | None,
    keep_going: bool,
    as_json: bool,
) -> None:
    """Run a command for each new snapshot of a run, or print its ref.

    Retention spares the snapshot until the command ends. No shell is involved. The command finds the store in
    CKPTD_STORE, and the snapshot in CKPTD_REF and CKPTD_STEP.

    \b
    Example:
      ckptd follow gpt2 --timeout 2h -- python evaluate.py {}
    """
    from ckptd.stores import store_url
    from ckptd.tools import following

    if command and "{}" not in command[0] and not shutil.which(command[0]):
        raise NotFoundError(f"there is no program {command[0]!r} to run; give its arguments as words of their own")
    url, failed = store_url(store), False
    snapshots = following.follow(run, store=url, every=every, timeout=parse_duration(timeout) if timeout else None)
    usual = signal.signal(signal.SIGTERM, _terminated)
    try:
        with contextlib.closing(snapshots):
            for snapshot in snapshots:
                if as_json:
                    print_json(snapshot_json(snapshot))
                elif not command:
                    say(str(snapshot))
                if command and not _succeeds(command, snapshot, url):
                    failed = True
                    if not keep_going:
                        break
    finally:
        signal.signal(signal.SIGTERM, usual)
    raise click.exceptions.Exit(Code.FAILURE if failed else 0)


def _terminated(number: int, _: object) -> None:
    raise SystemExit(128 + number)


def _run(words: list[str], environment: dict[str, str]) -> int:
    """SIGTERM is passed on. The handler only takes note, since an exception during the start would lose the child."""
    heard: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: heard.append(number))
    with subprocess.Popen(words, env=environment) as process:
        while process.poll() is None and not heard:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
        process.terminate()
    signal.signal(signal.SIGTERM, _terminated)
    if heard:
        _terminated(heard[0], None)
    return process.returncode


def _succeeds(command: tuple[str, ...], snapshot: "Snapshot", store: str) -> bool:
    """A command is not to blame if its snapshot was deleted, as it may be where no lease can be written."""
    ref = str(snapshot)
    words = [word.replace("{}", ref) for word in command] + [ref] * all("{}" not in word for word in command)
    environment = os.environ | {"CKPTD_STORE": store, "CKPTD_REF": ref, "CKPTD_STEP": str(snapshot.step)}
    code = _run(words, environment)
    if code and not open_repository(store).is_committed(snapshot.run, snapshot.id):
        complain(f"{ref} was deleted while {command[0]} was at work on it; going on to the next")
        return True
    if code:
        complain(f"{command[0]} {f'exited with {code}' if code > 0 else f'was killed by signal {-code}'} on {ref}")
    return not code


@subcommand("report")
@one_ref
@argument("scores", "NAME=VALUE...", "Metrics, like accuracy=0.93.")
@store_option
@json_option
@quiet_option
def report(ref: str, scores: tuple[str, ...], store: str | None, as_json: bool, quiet: bool) -> None:
    """Add metrics to a snapshot. They count for RUN@best and for retention.

    \b
    Example:
      ckptd report gpt2@1200 accuracy=0.93 val_loss=1.7
    """
    from ckptd.tools import records

    metrics = dict(map(_metric, scores))
    snapshot = records.report(find_snapshot(open_repository(store), ref), metrics, store=store)
    if as_json:
        print_json(snapshot_json(snapshot))
    elif not quiet:
        listed = ", ".join(f"{name} {number(value)}" for name, value in metrics.items())
        say(f"reported {listed} for {snapshot} (step {snapshot.step})")


def _metric(score: str) -> tuple[str, float]:
    name, _, value = score.rpartition("=")
    for kind in (int, float) if name else ():
        with contextlib.suppress(ValueError):
            return name, kind(value)
    raise UsageError(f"{score!r:.200} is not a metric; write a name and a number, like accuracy=0.93")
