"""The tensors that an export holds, for the formats that hold nothing else."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from ckptd.errors import UsageError, some
from ckptd.format.dtypes import DTYPES
from ckptd.reading.catalog import Catalog, Source
from ckptd.reading.contents import Branch, Entry, Value, Version, entries
from ckptd.reading.reader import agree
from ckptd.tools.export.request import Request, item_of, within


class Chosen(NamedTuple):
    path: str
    source: Source
    dtype: str
    """What it is written as."""

    @property
    def size(self) -> int:
        return math.prod(self.source.tensor.shape)

    @property
    def width(self) -> int:
        return DTYPES[self.dtype].size

    @property
    def nbytes(self) -> int:
        return self.size * self.width


def choose_tensors(request: Request, written_as: Callable[[str], str | None]) -> list[Chosen]:
    """`written_as` gives the format's type for a dtype, or None if it has none. The rest is listed as left out."""
    copies, skipped = list[tuple[str, list[Source]]](), defaultdict[tuple[str, str], list[str]](list)
    within_tensor: tuple[str, ...] = ("",)
    for entry in _wanted_entries(request):
        versions = entry.seen_by(request.catalog.rank)
        contents = [version.content for version in versions]
        if entry.path[: len(within_tensor)] == within_tensor:
            continue
        if whole := [content.type for content in contents if isinstance(content, Branch) and content.whole]:
            within_tensor = entry.path
            if whole[0].startswith("q") and request.is_model(entry.path[0]):
                raise UsageError(f"{some([entry.name])} is {whole[0]}, which this format lacks; export a .pt")
            skipped[entry.path[0], "sparse" if whole[0].startswith("sparse_") else whole[0]].append(entry.name)
        elif all(isinstance(content, Source) for content in contents):
            copies.append((entry.name, _copies(request.catalog, versions)))
        elif any(isinstance(content, Source) for content in contents):
            request.conflict(entry.name)
        elif any(isinstance(content, Value) for content in contents):
            skipped[entry.path[0], "not a tensor"].append(entry.name)
    chosen = []
    equal = agree(request.catalog, [sources for _, sources in copies])
    for (path, (source, *_)), agreed in zip(copies, equal, strict=True):
        if not agreed:
            request.conflict(path)
        elif dtype := written_as(request.dtype_for(path, source.tensor.dtype)):
            chosen.append(Chosen(path, source, dtype))
        elif request.is_model(item_of(path)):
            raise UsageError(f"{some([path])} is {source.tensor.dtype}, which this format lacks; export a .pt")
        else:
            skipped[item_of(path), f"this format has no {source.tensor.dtype}"].append(path)
    request.left_out += [f"{some(paths, 3)} ({reason}; a .pt holds it)" for (_, reason), paths in skipped.items()]
    if not chosen:
        raise UsageError(f"there is no tensor to export in {some(request.wanted or request.items)}; export a .pt")
    return chosen


def _wanted_entries(request: Request) -> list[Entry]:
    items = request.items
    found = [entry for entry in entries(request.catalog) if entry.path[0] in items]
    for wanted in request.wanted:
        if all(within(wanted, entry.name) is None for entry in found):
            raise request.not_found(wanted, (e.name for e in found if e.path[0] == item_of(wanted) and e.path[1:]))
    return [
        entry for entry in found if any(within(wanted, entry.name) is not None for wanted in request.wanted or items)
    ]


def _copies(catalog: Catalog, versions: list[Version]) -> list[Source]:
    """The copies of a tensor that must be equal. The catalog chooses among buffers and replicas, as for a restore."""
    holders = defaultdict[str, frozenset[int]](frozenset)
    for ranks, content in versions:
        assert isinstance(content, Source)
        holders[content.name] |= {*ranks}
    copies = [catalog.source(name, ranks) for name, ranks in holders.items()]
    while catalog.must_match:
        copies += catalog.must_match.pop()[1]
    return copies
