"""`show`."""

import sys
from typing import TYPE_CHECKING

import click

from ckptd.cli.options import (
    find_snapshot,
    json_option,
    one_ref,
    open_repository,
    paths_option,
    store_option,
    subcommand,
)
from ckptd.cli.output import age, counted, number, print_table, say, snapshot_json, styled
from ckptd.errors import NotFoundError
from ckptd.system.units import format_size

if TYPE_CHECKING:
    from ckptd.reading.catalog import Catalog
    from ckptd.reading.contents import Entry


@subcommand("show")
@one_ref
@store_option
@paths_option
@click.option(
    "--all", "-a", "everything", is_flag=True, help="Do not shorten long lists and values, as is done on a terminal."
)
@json_option
def show(ref: str, store: str | None, paths: tuple[str, ...], everything: bool, as_json: bool) -> None:
    """Show a snapshot's tensors, values and topology.

    \b
    Example:
      ckptd show gpt2@best --path 'model/h.0.*'
    """
    from ckptd.cli.entries import Tree, print_long_json, print_long_table
    from ckptd.reading.catalog import Catalog
    from ckptd.reading.contents import contents

    repository = open_repository(store)
    catalog = Catalog(repository, find_snapshot(repository, ref))
    root, missing = contents(catalog, paths)
    if missing:
        raise NotFoundError(f"{catalog.snapshot} has nothing at {missing[0]!r}; try: ckptd show {ref}")
    if as_json:
        print_long_json(_as_json(catalog, root))
        return
    _print_heading(catalog)
    tree = Tree(catalog, root, short=sys.stdout.isatty() and not everything and not paths, wide=everything)
    for item in root.names:
        say()
        print_long_table(tree.rows(root.member(item), "", ""), "<<><")


def _as_json(catalog: "Catalog", root: "Entry") -> dict[str, object]:
    from ckptd.cli.entries import content_json

    return snapshot_json(catalog.snapshot) | {
        "parts": len(catalog.parts),
        "items": [{"name": name, "kind": item.kind, "type": item.type} for name, item in catalog.items.items()],
        "entries": (
            {"name": entry.name, "ranks": ranks, **content_json(content)}
            for entry in root.walk()
            for ranks, content in entry.versions
        ),
    }


def _print_heading(catalog: "Catalog") -> None:
    snapshot, parts = catalog.snapshot, len(catalog.parts)
    structures = {catalog.layout(part.rank).structure for part in catalog.parts}
    devices = {tensor.device.partition(":")[0] for each in structures for tensor in each.tensors.values()}
    topology = counted(snapshot.world_size, "rank") + f", {', '.join(sorted(devices))}" * bool(devices)
    compressed = any(array.lengths for part in catalog.parts for array in part.arrays.values())
    facts = [
        ("step", str(snapshot.step) + f", epoch {snapshot.epoch}" * (snapshot.epoch is not None)),
        ("created", f"{snapshot.created.astimezone():%Y-%m-%d %H:%M:%S %Z}, {age(snapshot)} ago"),
        ("size", format_size(snapshot.bytes) + ", compressed" * compressed),
        ("topology", topology + ", saved by rank 0 alone" * (parts < snapshot.world_size)),
        ("resumed from", snapshot.commit.parent or ""),
        ("metrics", ", ".join(f"{name} {number(value)}" for name, value in snapshot.metrics.items())),
        ("tags", " ".join(snapshot.tags)),
        *(("note", styled(note, fg="red")) for note in snapshot.notes),
    ]
    say(styled(str(snapshot), bold=True))
    print_table([(styled(label, dim=True), text) for label, text in facts if text], "<<")
