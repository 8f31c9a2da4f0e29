"""`show`."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from ckptd.cli.options import Json, OneRef, Paths, Store, find_snapshot, open_repository
from ckptd.cli.output import age, counted, number, print_json, print_table, rank_list, say, snapshot_json, styled
from ckptd.errors import NotFoundError
from ckptd.system.units import format_size

if TYPE_CHECKING:
    from ckptd.reading.catalog import Catalog, Source
    from ckptd.reading.contents import Branch, Entry, Path, Value

_MEMBERS = 12
_VERSIONS = 4
_JSON_TEXT = 10_000


def show(
    ref: OneRef,
    store: Store = None,
    paths: Paths = None,
    everything: Annotated[
        bool, typer.Option("--all", "-a", help="Do not shorten long lists and values, as is done on a terminal.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show a snapshot's tensors, values and topology.

    \b
    Example:
      ckptd show gpt2@best --path 'model/h.0.*'
    """
    from ckptd.reading.catalog import Catalog
    from ckptd.reading.contents import entries, selects

    repository = open_repository(store)
    catalog = Catalog(repository, find_snapshot(repository, ref))
    found = entries(catalog, paths or ())
    for pattern in paths or ():
        if not any(selects(pattern, entry.name) for entry in found):
            raise NotFoundError(f"{catalog.snapshot} has nothing at {pattern!r}; try: ckptd show {ref}")
    if as_json:
        print_json(_as_json(catalog, found))
        return
    _print_heading(catalog)
    tree = _Tree(catalog, found, short=sys.stdout.isatty() and not everything and not paths, wide=everything)
    for item in tree.members[()]:
        say()
        print_table(tree.rows(item, "", ""), "<<><")


def content_json(content: "Source | Value | Branch") -> dict[str, object]:
    from ckptd.reading.contents import Branch, Value, bytes_of

    if isinstance(content, Branch):
        return {"kind": "container", "type": content.type}
    if isinstance(content, Value):
        return {"kind": "value", "value": content.plain(), "text": content.text(_JSON_TEXT)}
    tensor = content.tensor
    facts = {"dtype": tensor.dtype, "shape": tensor.shape, "bytes": bytes_of(content), "device": tensor.device}
    return {"kind": "tensor", **facts}


def _as_json(catalog: "Catalog", found: "list[Entry]") -> dict[str, object]:
    return snapshot_json(catalog.snapshot) | {
        "parts": len(catalog.parts),
        "items": [{"name": name, "kind": item.kind, "type": item.type} for name, item in catalog.items.items()],
        "entries": [
            {"name": entry.name, "ranks": ranks, **content_json(content)}
            for entry in found
            for ranks, content in entry.versions
        ],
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


class _Tree:
    def __init__(self, catalog: "Catalog", found: "list[Entry]", *, short: bool, wide: bool) -> None:
        from ckptd.reading.catalog import Source
        from ckptd.reading.contents import bytes_of, small_tensors

        self._catalog, self._short, self._room = catalog, short, _JSON_TEXT if wide else 72
        self._entries = {entry.path: entry for entry in found}
        self._small = small_tensors(catalog, found)
        self.members: defaultdict[Path, dict[Path, None]] = defaultdict(dict)
        self._bytes: defaultdict[Path, int] = defaultdict(int)
        self._tensors: defaultdict[Path, int] = defaultdict(int)
        self._first_names: dict[str, str] = {}
        for entry in found:
            tensor = next((content for _, content in entry.versions if isinstance(content, Source)), None)
            untied = tensor is not None and self._first_names.setdefault(tensor.name, entry.name) == entry.name
            for depth in range(len(entry.path)):
                self.members[entry.path[:depth]][entry.path[: depth + 1]] = None
                self._tensors[entry.path[: depth + 1]] += untied
                self._bytes[entry.path[: depth + 1]] += bytes_of(tensor) if tensor and untied else 0

    def rows(self, path: "Path", lead: str, indent: str, crowded: bool = False) -> Iterator[list[str]]:
        """The rows of an entry and its members. On a terminal, a long list is cut short."""
        label = styled(lead + path[-1], bold=True) if len(path) == 1 else lead + path[-1]
        members = list(self.members[path])
        for row in self._describe(path):
            yield [label, *row]
            label = indent + "│" * bool(members)
        nested = any(self.members[member] for member in members[:_MEMBERS])
        most = (2 if nested and (crowded or len(members) > _MEMBERS) else _MEMBERS) if self._short else len(members)
        shown = members if len(members) <= most + 1 else members[:most]
        for member in shown:
            last = member == members[-1]
            branch, below = ("└─ ", "   ") if last else ("├─ ", "│  ")
            yield from self.rows(member, indent + branch, indent + below, crowded or len(members) > _MEMBERS)
        if len(shown) < len(members):
            yield [styled(f"{indent}└─ {len(members) - len(shown):,} more (--all)", dim=True), "", "", ""]

    def _describe(self, path: "Path") -> Iterator[list[str]]:
        from ckptd.reading.catalog import Source
        from ckptd.reading.contents import Branch, bytes_of, describe

        entry = self._entries.get(path)
        if entry is None:  # it only leads to what was selected
            yield ["", "", ""]
            return
        # Stored copies of a tensor that look alike share a row.
        looks: dict[tuple[str, ...], list[tuple[int, ...]]] = {}
        for ranks, content in entry.versions:
            text, size, remarks = describe(content, self._room), "", []
            if isinstance(content, Source):
                size = format_size(bytes_of(content))
                text += f" = {values}" if (values := self._small.get((content.name, content.rank))) else ""
                first = self._first_names.get(content.name, entry.name)
                remarks += [f"tied to {first}"] * (first != entry.name)
            elif isinstance(content, Branch):
                item = self._catalog.items[path[0]]
                text = item.type.rpartition(".")[2] if len(path) == 1 and item.kind != "value" else text
                text += ", empty" * (not self.members[path])
                if self._tensors[path] and len(path) == 1:
                    text, size = f"{text}, {counted(self._tensors[path], 'tensor')}", format_size(self._bytes[path])
            looks.setdefault((text, size, *remarks), []).append(ranks)
        most = _VERSIONS if self._short else len(looks)
        for (text, size, *remarks), copies in list(looks.items())[:most]:
            ranks = tuple(sorted(rank for copy in copies for rank in copy))
            remarks += [rank_list(ranks)] * (len(ranks) < len(self._catalog.parts))
            remarks += [f"{len(copies)} separate copies"] * (len(copies) > 1)
            yield [text, size, styled(", ".join(remarks), dim=True)]
        if len(looks) > most:
            yield [styled(f"{len(looks) - most:,} more versions (--all)", dim=True), "", ""]
