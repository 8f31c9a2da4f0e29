"""Finding the saved shards of a tensor that each rank stored as it was, such as a quantized one."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from ckptd.errors import DamageError, printable
from ckptd.format.boxes import Box, Shape
from ckptd.format.meshes import Mesh, RankRuns, are_distinct_below, count_in, ranks_in
from ckptd.format.metadata import Dimensions, parse
from ckptd.format.values import Node, tag_of
from ckptd.reading.catalog import Catalog
from ckptd_client.restore.blocks import MisfitError


class Shard(NamedTuple):
    node: Node
    holders: frozenset[int]
    box: Box


class Layout(msgspec.Struct, frozen=True):
    shape: Dimensions
    mesh: Mesh
    ranks: RankRuns


class Shards:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.built: dict[object, Any] = {}
        """So that subclasses which were tied are so again."""
        self._items: dict[str, dict[str, list[tuple[Node, frozenset[int]]]]] = {}
        """By item and name, the versions of each. They are looked for only on another layout."""

    def layout(self, node: Node) -> Layout:
        layout = _parsed(msgspec.json.encode(node[3]))
        if not (
            are_distinct_below(layout.ranks, len(self._catalog.parts))
            and layout.mesh.fits(count_in(layout.ranks), len(layout.shape))
        ):
            raise DamageError(f"{printable(str(node[2])):.200} has an impossible layout")
        return layout

    def own(self, node: Node, holders: frozenset[int]) -> tuple[Box, ...]:
        """The boxes of the shard that this rank saved, if it saved one."""
        layout, rank = self.layout(node), self._catalog.rank
        if rank is None or rank not in holders or rank not in ranks_in(layout.ranks):
            return ()
        return layout.mesh.boxes(layout.shape, None, ranks_in(layout.ranks).index(rank))

    def holding(self, node: Node, wanted: Box) -> list[Shard]:
        layout, versions, found = self.layout(node), self.versions(node), []
        if layout.mesh.interleave:
            raise MisfitError("its shards were interleaved")
        for position in layout.mesh.holding(layout.shape, None, wanted):
            rank = ranks_in(layout.ranks)[position]
            if (shard := next((each for each, ranks in versions if rank in ranks), None)) is None:
                raise MisfitError(f"rank {rank} did not save its shard as the others did")
            found.append(Shard(shard, frozenset([rank]), layout.mesh.boxes(layout.shape, None, position)[0]))
        return found

    def versions(self, node: Node) -> list[tuple[Node, frozenset[int]]]:
        """The trees of all the ranks' shards."""
        if (item := node[2].partition("/")[0]) not in self._items:
            self._items[item] = {}
            for tree, ranks in self._catalog.item(item).versions:
                for each in _shards_in(tree):
                    self._items[item].setdefault(each[2], []).append((each[1], ranks))
        return self._items[item][node[2]]


def shape_of(catalog: Catalog, node: Node, holders: frozenset[int]) -> Shape:
    """That of a saved tensor or subclass."""
    return tuple(node[3]["shape"]) if node[0] == "subclass" else catalog.source_in(node[1], min(holders)).tensor.shape


@functools.lru_cache(64)
def _parsed(text: bytes) -> Layout:
    return parse(text, Layout, "the layout of a tensor's shards")


def _shards_in(node: Node) -> Iterator[Node]:
    if tag_of(node) == "shards":
        yield node
    elif type(node) in (dict, list):
        for each in node.values() if type(node) is dict else node:
            yield from _shards_in(each)
