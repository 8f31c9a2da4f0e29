"""`average`."""

import click

from ckptd.cli.options import (
    find_snapshot,
    json_option,
    open_repository,
    quiet_option,
    ref_argument,
    store_option,
    subcommand,
)
from ckptd.cli.output import print_json, progress_bar, say, snapshot_json
from ckptd.errors import UsageError
from ckptd.system.units import format_size


@subcommand("average")
@ref_argument("refs", "REF...", "Two or more snapshots, or one RUN with --last.")
@store_option
@click.option("--into", metavar="RUN", help="The run that gets the result. Default: RUN-average.")
@click.option("--last", type=int, metavar="N", help="The N snapshots that lead up to REF, with it.")
@click.option("--weights", metavar="W,W,...", help="One for each; with --last, oldest first. Default: equal.")
@click.option("--item", "items", multiple=True, metavar="NAME", help="Only this item. Repeatable.")
@json_option
@quiet_option
def average(
    refs: tuple[str, ...],
    store: str | None,
    into: str | None,
    last: int | None,
    weights: str | None,
    items: tuple[str, ...],
    as_json: bool,
    quiet: bool,
) -> None:
    """Save the mean of several snapshots' weights as a new snapshot.

    Integer buffers and other values come from the newest. Optimizers are left out.

    \b
    Example:
      ckptd average gpt2 --last 5 --into gpt2-average
    """
    from ckptd import averaging

    try:
        shares = None if weights is None else [float(each) for each in weights.split(",")]
    except ValueError:
        raise UsageError(f"{weights!r:.200} is not a list of weights; write it like 1,2,4") from None
    repository = open_repository(store)
    found = [find_snapshot(repository, ref) for ref in refs]
    with progress_bar("averaging", quiet) as advance:
        result = averaging.average(
            found, into=into, last=last, weights=shares, items=items, store=store, progress=advance
        )
    if as_json:
        print_json(snapshot_json(result))
    elif not quiet:
        say(f"averaged {last or len(refs)} snapshots as {result} (step {result.step}, {format_size(result.bytes)})")
