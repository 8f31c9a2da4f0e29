"""`average`."""

from typing import Annotated

import typer

from ckptd.cli.options import Json, Quiet, Store, find_snapshot, open_repository, ref_argument
from ckptd.cli.output import print_json, progress_bar, say, snapshot_json
from ckptd.errors import UsageError
from ckptd.system.units import format_size


def average(
    refs: Annotated[list[str], ref_argument("REF...", "Two or more snapshots, or one RUN with --last.")],
    store: Store = None,
    into: Annotated[
        str | None, typer.Option(metavar="RUN", help="The run that gets the result. Default: RUN-average.")
    ] = None,
    last: Annotated[int | None, typer.Option(metavar="N", help="The N snapshots that lead up to REF, with it.")] = None,
    weights: Annotated[
        str | None, typer.Option(metavar="W,W,...", help="One for each; with --last, oldest first. Default: equal.")
    ] = None,
    items: Annotated[
        list[str] | None, typer.Option("--item", metavar="NAME", help="Only this item. Repeatable.")
    ] = None,
    as_json: Json = False,
    quiet: Quiet = False,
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
            found, into=into, last=last, weights=shares, items=items or (), store=store, progress=advance
        )
    if as_json:
        print_json(snapshot_json(result))
    elif not quiet:
        say(f"averaged {last or len(refs)} snapshots as {result} (step {result.step}, {format_size(result.bytes)})")
