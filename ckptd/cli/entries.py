"""How `show` and `diff` print entries, of which there may be millions. They import this only when they run."""

import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TypeVar

from ckptd.cli.output import counted, json_number, number, print_table, rank_list, styled
from ckptd.reading.catalog import Catalog, Source
from ckptd.reading.contents import Entry, bytes_of, contrast, describe, small_tensors
from ckptd.reading.trees import Branch, Value
from ckptd.system.units import format_size
from ckptd.tools.diff import Change

T = TypeVar("T")

_MEMBERS = 12
_VERSIONS = 4
_JSON_TEXT = 10_000
_PAGE = 20_000
"""Rows or JSON objects that are held at once."""


def print_long_table(rows: Iterable[list[str]], align: str) -> None:
    for page in _pages(rows):
        print_table(page, align)


def print_long_json(result: dict[str, object]) -> None:
    """An iterator among the values becomes a list, which is held only as text. A failure on the way prints nothing."""
    pieces = []
    for position, (key, value) in enumerate(result.items()):
        pieces.append(f"{', ' * bool(position)}{json.dumps(key)}: ")
        if isinstance(value, Iterator):
            texts = (json.dumps(page, allow_nan=False)[1:-1] for page in _pages(value))
            pieces += ["[", *(", " * bool(index) + text for index, text in enumerate(texts)), "]"]
        else:
            pieces.append(json.dumps(value, allow_nan=False))
    print("{", *pieces, "}", sep="")


def _pages(things: Iterable[T]) -> Iterator[list[T]]:
    rest = iter(things)
    while page := list(itertools.islice(rest, _PAGE)):
        yield page


def content_json(content: Source | Value | Branch) -> dict[str, object]:
    if isinstance(content, Branch):
        return {"kind": "container", "type": content.type}
    if isinstance(content, Value):
        return {"kind": "value", "value": content.plain(), "text": content.text(_JSON_TEXT)}
    tensor = content.tensor
    facts = {"dtype": tensor.dtype, "shape": tensor.shape, "bytes": bytes_of(content), "device": tensor.device}
    return {"kind": "tensor", **facts}


def change_json(change: Change) -> dict[str, object]:
    distance = change.distance
    numeric = distance if distance and distance.numeric else None
    return {
        "name": change.name,
        "ranks": change.ranks,
        "old": change.old and content_json(change.old),
        "new": change.new and content_json(change.new),
        "elements": distance and distance.elements,
        "differing": distance and distance.differing,
        "max_abs": numeric and json_number(numeric.largest),
        "relative": numeric and json_number(numeric.relative),
    }


def change_row(change: Change) -> list[str]:
    name, ranks, old, new, distance = change
    if old and new:
        before, after = contrast(old, new, 60)
        mark, text = styled("~", fg="yellow"), before if before == after and distance else f"{before} -> {after}"
    else:
        mark = styled("-", fg="red") if old else styled("+", fg="green")
        text = "".join(describe(content) for content in (old, new) if content)
    how = f"{distance.differing:,} of {distance.elements:,} differ" if distance else ""
    if distance and distance.numeric and distance.differing:
        how += f", max {number(distance.largest)}, relative {distance.relative:.3g}"
    return [mark, name + (f" ({rank_list(ranks)})" if ranks else ""), text, how]


class Tree:
    def __init__(self, catalog: Catalog, root: Entry, *, short: bool, wide: bool) -> None:
        self._catalog, self._short, self._room = catalog, short, _JSON_TEXT if wide else 72
        self._found = {entry.path: entry for entry in root.walk(to_tensors=True)}
        self._small = small_tensors(catalog, self._found.values())
        self._bytes, self._tensors = Counter[str](), Counter[str]()
        self._first_names: dict[str, str] = {}
        for entry in self._found.values():
            tensor = next((content for _, content in entry.versions if isinstance(content, Source)), None)
            if tensor and self._first_names.setdefault(tensor.name, entry.name) == entry.name:
                self._tensors[entry.path[0]] += 1
                self._bytes[entry.path[0]] += bytes_of(tensor)

    def rows(self, entry: Entry, lead: str, indent: str, crowded: bool = False) -> Iterator[list[str]]:
        """The rows of an entry and its members. On a terminal, a long list is cut short."""
        path, count = entry.path, len(entry.names)
        label = styled(lead + path[-1], bold=True) if len(path) == 1 else lead + path[-1]
        for row in self._describe(entry):
            yield [label, *row]
            label = indent + "│" * bool(count)
        if not count:
            return
        crowded, most = crowded or count > _MEMBERS, count
        if self._short:
            nested = crowded and any(entry.member(name).names for name in itertools.islice(entry.names, _MEMBERS))
            most = 2 if nested else _MEMBERS
        shown = count if count <= most + 1 else most
        for position, name in enumerate(itertools.islice(entry.names, shown), 1):
            branch, below = ("└─ ", "   ") if position == count else ("├─ ", "│  ")
            member = self._found.get((*path, name)) or entry.member(name)
            yield from self.rows(member, indent + branch, indent + below, crowded)
        if shown < count:
            yield [styled(f"{indent}└─ {count - shown:,} more (--all)", dim=True), "", "", ""]

    def _describe(self, entry: Entry) -> Iterator[list[str]]:
        path = entry.path
        if not entry.versions:  # it only leads to what was selected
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
                remarks += [f"tied to {first}"] if first != entry.name else []
            elif isinstance(content, Branch):
                item = self._catalog.items[path[0]]
                text = item.type.rpartition(".")[2] if len(path) == 1 and item.kind != "value" else text
                text += ", empty" * (not entry.names)
                if len(path) == 1 and (tensors := self._tensors[path[0]]):
                    text, size = f"{text}, {counted(tensors, 'tensor')}", format_size(self._bytes[path[0]])
            looks.setdefault((text, size, *remarks), []).append(ranks)
        most = _VERSIONS if self._short else len(looks)
        for (text, size, *remarks), copies in list(looks.items())[:most]:
            if sum(map(len, copies)) < len(self._catalog.parts):
                remarks.append(rank_list(sorted(itertools.chain(*copies))))
            remarks += [f"{len(copies)} separate copies"] * (len(copies) > 1)
            yield [text, size, styled(", ".join(remarks), dim=True) if remarks else ""]
        if len(looks) > most:
            yield [styled(f"{len(looks) - most:,} more versions (--all)", dim=True), "", ""]
