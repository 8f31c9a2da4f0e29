"""The tensors that an export holds, for the formats that hold nothing else."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from ckptd.errors import UsageError, some
from ckptd.format.boxes import Shape
from ckptd.format.dtypes import DTYPES
from ckptd.reading.catalog import Catalog, Source
from ckptd.reading.contents import Entry, Trees, Version, contents
from ckptd.reading.reader import agree
from ckptd.reading.trees import Branch, Value
from ckptd.tools.export.rearranging import Made
from ckptd.tools.export.request import Request, item_of, within

_NAMED = 3
"""Of the things that are left out for one reason."""
_NO_TENSOR = "not a tensor"


class Chosen(NamedTuple):
    path: str
    source: Source
    dtype: str
    """What it is written as."""
    values: Source
    """The source, or a more exact copy of it."""
    made: tuple[Shape, Made] | None = None
    """Its shape and elements, where those are not just the source's."""

    @property
    def shape(self) -> Shape:
        return self.made[0] if self.made else self.source.tensor.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        return DTYPES[self.dtype].size

    @property
    def nbytes(self) -> int:
        return self.size * self.width


def choose_tensors(request: Request, written_as: Callable[[str], str | None]) -> list[Chosen]:
    """`written_as` gives the format's type for a dtype, or None if it has none. The rest is listed as left out."""
    copies, skipped = list[tuple[str, list[Source]]](), defaultdict[tuple[str, str], list[str]](list)
    unnamed = Counter[tuple[str, str]]()

    def only_count(entry: Entry, name: str, trees: Trees) -> bool:
        key, sees_all = ((*entry.path, name)[0], _NO_TENSOR), len(trees) == 1 or request.catalog.rank is None
        if enough := sees_all and len(skipped.get(key, ())) >= _NAMED and entry.is_plain(name, trees):
            unnamed[key] += entry.count_values(name, trees, versions=False)
        return enough

    def visit(entry: Entry) -> None:
        versions = entry.seen_by(request.catalog.rank)
        held = [version.content for version in versions]
        if whole := [content.type for content in held if isinstance(content, Branch) and content.whole]:
            is_subclass = any(isinstance(content, Branch) and content.subclass for content in held)
            if (whole[0].startswith("q") or is_subclass) and request.is_model(entry.path[0]):
                raise UsageError(f"{some([entry.name])} is {whole[0]}, which this format lacks; export a .pt")
            reason = "a tensor subclass" if is_subclass else "sparse" if whole[0].startswith("sparse_") else whole[0]
            skipped[entry.path[0], reason].append(entry.name)
            return
        if held and all(isinstance(content, Source) for content in held):
            copies.append((entry.name, _copies(request.catalog, versions)))
        elif any(isinstance(content, Source) for content in held):
            request.conflict(entry.name)
        elif any(isinstance(content, Value) for content in held):
            skipped[entry.path[0], _NO_TENSOR].append(entry.name)
        for name in entry.names_but(lambda run: only_count(entry, run[0], entry.together(run))):
            if not only_count(entry, name, trees := entry.trees(name)):
                visit(entry.member(name, trees))

    visit(_wanted(request))
    chosen = []
    equal = agree(request.catalog, [sources for _, sources in copies])
    for (path, (source, *_)), agreed in zip(copies, equal, strict=True):
        if not agreed:
            request.conflict(path)
        elif dtype := written_as(request.dtype_for(path, source.tensor.dtype)):
            chosen.append(Chosen(path, source, dtype, request.best_of(path, source)))
        elif request.is_model(item_of(path)):
            raise UsageError(f"{some([path])} is {source.tensor.dtype}, which this format lacks; export a .pt")
        else:
            skipped[item_of(path), f"this format has no {source.tensor.dtype}"].append(path)
    for key, paths in skipped.items():
        more = len(paths[_NAMED:]) + unnamed[key]
        request.left_out.append(f"{some(paths[:_NAMED])}{f' and {more} more' * bool(more)} ({key[1]}; a .pt holds it)")
    if not chosen:
        raise UsageError(f"there is no tensor to export in {some(request.wanted or request.items)}; export a .pt")
    return chosen


def _wanted(request: Request) -> Entry:
    def find(paths: list[str]) -> tuple[Entry, list[str]]:
        return contents(request.catalog, paths, lambda wanted, name: within(wanted, name) is not None)

    root, missing = find(request.wanted)
    if missing:
        item = item_of(missing[0])
        raise request.not_found(missing[0], (entry.name for entry in find([item])[0].member(item).walk()))
    return root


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
