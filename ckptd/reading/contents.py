"""A snapshot as a tree of tensors and values, each with every version of it that the ranks saved.

An entry is made only when it is asked for, so a value with a million members costs little more than its parsing.
"""

import itertools
import logging
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, NoReturn

import msgspec

from ckptd.errors import DamageError
from ckptd.format.decoder import MALFORMED, blaming
from ckptd.format.dtypes import DTYPES
from ckptd.format.floats import WIDER, widen
from ckptd.format.values import SUBCLASS_TAGS, TENSOR_TAGS, Node, tag_of
from ckptd.reading.catalog import Catalog, Source, names_in
from ckptd.reading.reader import read_arrays
from ckptd.reading.trees import Branch, Members, Value, check_depth, count_values, cut, has_tensors, names_of, opened
from ckptd.system import globs

log = logging.getLogger("ckptd")

Path = tuple[str, ...]
Ranks = tuple[int, ...]
Trees = dict[bytes, tuple[Node, Ranks]]
"""By their JSON, the distinct trees that the ranks saved in one place."""
_Selection = dict[str, "_Selection | None"]
"""The members that are selected whole, as None, and those that lead to such."""
_RUN = 256


class Version(NamedTuple):
    ranks: tuple[int, ...]
    content: Source | Value | Branch


class Entry:
    __slots__ = ("_catalog", "_members", "_selection", "names", "path", "versions")

    def __init__(self, catalog: Catalog, path: Path, trees: Trees, selection: _Selection | None = None) -> None:
        self._catalog, self.path, self._selection = catalog, path, selection
        self._members: list[tuple[Members, Ranks]] = []
        self.versions: list[Version] = []
        """Lowest rank first. Each stored copy of a tensor is a version, although the copies may be equal.

        An entry that only leads to what was selected has none.
        """
        held: dict[str | Branch, set[int]] = {}
        try:
            check_depth(len(path))
            for tree, (node, ranks) in trees.items():
                if found := opened(node):
                    held.setdefault(found[0], set()).update(ranks)
                    self._members.append((found[1], ranks))
                else:
                    self.versions.append(Version(ranks, Value(tree)))
        except MALFORMED as error:
            _blame(catalog, path[0], error)
        for leaf, holders in held.items():
            self.versions += _versions(catalog, leaf, holders)
        if len(self.versions) > 1:
            self.versions.sort(key=lambda version: version.ranks)
        self.names: Collection[str] = names_of([members for members, _ in self._members]) if held else ()
        """Of its members."""
        if selection is not None:
            self.versions, self.names = [], selection

    @classmethod
    def root(cls, catalog: Catalog, items: list[tuple[Members, Ranks]], selection: _Selection) -> "Entry":
        root = cls(catalog, (), {}, selection)
        root._members = items
        return root

    @property
    def name(self) -> str:
        return "/".join(self.path)

    def seen_by(self, rank: int | None) -> list[Version]:
        """The rank's own version, or all of them if it has none."""
        return [version for version in self.versions if rank in version.ranks] or self.versions

    def trees(self, name: str) -> Trees:
        """A member as it is stored. That costs less than its entry, and often shows that there is no need of one."""
        return self._distinct(name, [(members[name], ranks) for members, ranks in self._members if name in members])

    def names_but(self, settle: Callable[[list[str]], bool]) -> Iterator[str]:
        """The names of its members, less the long runs of them that `settle` could deal with at once."""
        rest = iter(self.names)
        while run := list(itertools.islice(rest, _RUN)):
            if len(run) < _RUN or self._selection or not settle(run):
                yield from run

    def together(self, names: list[str]) -> Trees:
        """Several members, as if they were one dict."""
        held = [({name: each[name] for name in names if name in each}, ranks) for each, ranks in self._members]
        return self._distinct(names[0], held)

    def _distinct(self, name: str, held: list[tuple[Node, Ranks]]) -> Trees:
        found: Trees = {}
        shared: dict[bytes, list[int]] = {}
        for node, ranks in held:
            try:
                tree = msgspec.json.encode(node)
            except RecursionError as error:
                _blame(self._catalog, (*self.path, name)[0], error)
            if tree in found:
                shared.setdefault(tree, []).extend(ranks)
            else:
                found[tree] = node, ranks
        for tree, holders in shared.items():
            found[tree] = found[tree][0], tuple(sorted((*found[tree][1], *holders)))
        return found

    def member(self, name: str, trees: Trees | None = None) -> "Entry":
        selection = self._selection[name] if self._selection else None
        return Entry(self._catalog, (*self.path, name), trees or self.trees(name), selection)

    def is_plain(self, name: str, trees: Trees) -> bool:
        """Whether a member is selected whole and has no tensor, so that `count_values` tells all that is in it."""
        return not (self._selection and self._selection[name]) and not has_tensors(trees)

    def count_values(self, name: str, trees: Trees, *, versions: bool) -> int:
        try:
            return count_values([node for node, _ in trees.values()], len(self.path) + 1, versions=versions)
        except MALFORMED as error:
            _blame(self._catalog, (*self.path, name)[0], error)

    def walk(self, *, to_tensors: bool = False) -> Iterator["Entry"]:
        """All below it, or just the tensors and what holds them. A container comes right before its members."""
        for name in self.names_but(lambda run: not has_tensors(self.together(run))) if to_tensors else self.names:
            trees = self.trees(name)
            if not to_tensors or has_tensors(trees):
                yield (member := self.member(name, trees))
                if member.names:
                    yield from member.walk(to_tensors=to_tensors)


def selects(pattern: str, name: str) -> bool:
    return globs.matches(pattern.rstrip("/"), name)


def contents(
    catalog: Catalog, patterns: Sequence[str] = (), matches: Callable[[str, str], bool] = selects
) -> tuple[Entry, list[str]]:
    """The entry whose members are the items, or what `patterns` select of them, and the patterns that select nothing.

    What `matches` a pattern must begin with the part of it before any wildcard.
    """
    stems = {pattern: re.split(r"[*?[]", pattern.rstrip("/"))[0] for pattern in patterns}

    def may_lead(pattern: str, name: str) -> bool:
        return name.startswith(stems[pattern]) or stems[pattern].startswith(f"{name}/")

    def select(entry: Entry, patterns: Sequence[str]) -> _Selection:
        selection, prefix = _Selection(), "/".join((*entry.path, ""))
        for name in entry.names:
            if near := [pattern for pattern in patterns if may_lead(pattern, prefix + name)]:
                if any(matches(pattern, prefix + name) for pattern in near):
                    selection[name] = None
                elif (member := entry.member(name)).names and (inner := select(member, near)):
                    selection[name] = inner
        return selection

    names = [name for name in catalog.items if not patterns or any(may_lead(pattern, name) for pattern in patterns)]
    by_ranks: dict[Ranks, dict[str, Node]] = {}
    for name in names:
        with blaming(f"the item {name!r} of {catalog.snapshot} is malformed"):
            for tree, ranks in catalog.item(name).versions:
                held = by_ranks.setdefault(tuple(sorted(ranks)), {})
                held[name] = _tidied(tree) if catalog.items[name].kind == "optimizer" else tree
    items: list[tuple[Members, Ranks]] = [(by_ranks[ranks], ranks) for ranks in sorted(by_ranks)]
    everything = Entry.root(catalog, items, dict.fromkeys(names))
    if not patterns:
        return everything, []
    selection = select(everything, patterns)
    idle = [pattern for pattern in patterns if not (select(everything, [pattern]) if patterns[1:] else selection)]
    return Entry.root(catalog, items, selection), idle


def holds_only_tensors(catalog: Catalog, item: str) -> bool:
    """Whether an item looks like a module's state_dict."""
    entries = names_in(catalog.item(item).versions[0][0]) or {}
    tags = {tag_of(node) for name, node in entries.items() if not name.endswith("_extra_state")}
    return bool(tags) and tags <= {*TENSOR_TAGS, *SUBCLASS_TAGS}


def bytes_of(source: Source) -> int:
    return math.prod(source.tensor.shape) * DTYPES[source.tensor.dtype].size


def describe(content: Source | Value | Branch, room: int = 80) -> str:
    if isinstance(content, Source):
        return f"{content.tensor.dtype} {list(content.tensor.shape)}"
    return content.type if isinstance(content, Branch) else content.text(room)


def contrast(old: Source | Value | Branch, new: Source | Value | Branch, room: int) -> tuple[str, str]:
    """Both descriptions. Those of long values begin shortly before the first place where they differ."""
    for most in room + 1, 1 << 20:  # most differ early
        texts = [describe(content, most) for content in (old, new)]
        common = next((i for i, (a, b) in enumerate(zip(*texts, strict=False)) if a != b), min(map(len, texts)))
        if common <= room // 2:
            break
    if common > room // 2 and max(map(len, texts)) > room:
        texts = ["..." + text[common - room // 4 :] for text in texts]
    return cut(texts[0], room), cut(texts[1], room)


def small_tensors(catalog: Catalog, found: Iterable[Entry]) -> dict[tuple[str, int], str]:
    """By name and rank, the elements of tensors that stand for numbers, such as a loss or a counter.

    Each may cost the read of a whole chunk, so an item that has many is passed over.
    """
    by_item: dict[str, list[Source]] = {}
    for entry in found:
        for _, content in entry.versions:
            if isinstance(content, Source) and content.tensor.shape in ((), (1,)) and is_numeric(content):
                by_item.setdefault(entry.path[0], []).append(content)
    sources = [source for few in by_item.values() if len(few) <= 16 for source in few]
    try:
        read = zip(sources, read_arrays(catalog, ((source, None) for source in sources)), strict=True)
    except DamageError as error:
        log.warning("%s, so no tensor's value is shown", error)
        return {}
    return {(source.name, source.rank): str(widen(array, source.tensor.dtype).flat[0]) for source, array in read}


def is_numeric(source: Source) -> bool:
    """False for a type whose values only torch knows."""
    return source.tensor.dtype in WIDER or DTYPES[source.tensor.dtype].zarr == source.tensor.dtype


def _blame(catalog: Catalog, item: str, error: Exception) -> NoReturn:
    with blaming(f"the item {item!r} of {catalog.snapshot} is malformed"):
        raise error


def _versions(catalog: Catalog, leaf: str | Branch, ranks: set[int]) -> Iterator[Version]:
    if not isinstance(leaf, str):
        yield Version(tuple(sorted(ranks)), leaf)
        return
    if len(ranks) == 1:
        yield Version(tuple(ranks), catalog.source_in(leaf, *ranks))
        return
    while ranks:
        source = catalog.source_in(leaf, min(ranks))
        sharers = {source.rank} if catalog.is_apart(source) else ranks.intersection(catalog.group(source))
        yield Version(tuple(sorted(sharers)), source)
        ranks = ranks - sharers


def _tidied(optimizer: Node) -> Node:
    """An optimizer's tree without its empty sections, and with each group's settings beside its parameters."""
    groups = [
        group["settings"] | {"params": group["params"]} if type(group["settings"]) is dict else group
        for group in optimizer["param_groups"][1:]
    ]
    return {name: section for name, section in optimizer.items() if section} | {"param_groups": ["list", *groups]}
