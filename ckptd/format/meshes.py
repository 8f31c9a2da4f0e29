"""Sets of ranks, and the rule by which a mesh of them divides a tensor. Neither grows with the ranks."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Annotated

from msgspec import Meta, Struct

from ckptd.format import limits
from ckptd.format.boxes import Box, Shape

Rank = Annotated[int, Meta(ge=0, lt=limits.RANKS)]
RankRuns = tuple[tuple[Rank, Rank, Annotated[int, Meta(ge=1)]], ...]
"""Ranks in some order, as runs of evenly spaced ones: the first, the last and the step."""

_Index = Annotated[int, Meta(ge=0, lt=limits.DIMENSIONS)]


def as_runs(ranks: Iterable[int]) -> RankRuns:
    runs: list[tuple[int, int, int]] = []
    for rank in ranks:
        first, last, step = runs[-1] if runs else (rank, rank, 1)
        if rank > last and (first == last or rank - last == step):
            runs[-1] = first, rank, rank - last
        else:
            runs.append((rank, rank, 1))
    return tuple(runs)


@functools.lru_cache(64)
def ranks_in(runs: RankRuns) -> Sequence[int]:
    ranges = [range(first, last + 1, step) for first, last, step in runs]
    return ranges[0] if len(ranges) == 1 else tuple(rank for each in ranges for rank in each)


@functools.lru_cache(64)
def rank_set(runs: RankRuns) -> frozenset[int]:
    """One object for equal runs, so that it is hashed once and compared by its identity."""
    return frozenset(ranks_in(runs))


@functools.lru_cache(64)
def lowest(ranks: frozenset[int]) -> int:
    return min(ranks)


def count_in(runs: RankRuns) -> int:
    return sum((last - first) // step + 1 for first, last, step in runs)


def are_rising_below(runs: RankRuns, count: int) -> bool:
    return all(first <= last < count for first, last, _ in runs) and all(
        earlier[1] < later[0] for earlier, later in itertools.pairwise(runs)
    )


def are_distinct_below(runs: RankRuns, count: int) -> bool:
    return are_rising_below(runs, count) or (
        all(first <= last < count for first, last, _ in runs)
        and count_in(runs) <= count
        and len(rank_set(runs)) == count_in(runs)
    )


class Mesh(Struct, frozen=True, omit_defaults=True):
    """A group's ranks as a grid, in row-major order. A rank's place in that order is its position."""

    axes: Annotated[tuple[Annotated[int, Meta(ge=1, le=limits.RANKS)], ...], Meta(max_length=limits.DIMENSIONS)]
    splits: Annotated[tuple[tuple[_Index, _Index], ...], Meta(max_length=limits.DIMENSIONS)] = ()
    """In the order that they apply, each axis that cuts up tensors, with the dimension that it cuts as `torch.chunk`
    does. Along the other axes lie replicas."""

    def box(self, shape: Shape, position: int) -> Box:
        """What the rank at a position holds of a tensor."""
        box = Box.whole(shape)
        for axis, dim in self.splits:
            box = _chunk(box, dim, self.axes[axis], position // self._stride(axis) % self.axes[axis])
        return box

    def holding(self, shape: Shape, wanted: Box) -> list[int]:
        """The first replica of each box that holds some of `wanted`."""
        found = [(0, Box.whole(shape))]
        for axis, dim in self.splits:
            outer, found, count = found, [], self.axes[axis]
            for position, box in outer:
                step, begin = -(-box.shape[dim] // count), wanted.start[dim] - box.start[dim]
                end = min(begin + wanted.shape[dim], box.shape[dim])
                for index in range(max(begin, 0) // step, -(-end // step)):
                    found.append((position + index * self._stride(axis), _chunk(box, dim, count, index)))
        return [position for position, _ in found]

    def first_replica(self, position: int) -> int:
        return sum(position // self._stride(a) % self.axes[a] * self._stride(a) for a, _ in self.splits)

    @property
    def replicas(self) -> Sequence[int]:
        """How far each replica of a box lies from the first."""
        return _replicas(self)

    def fits(self, ranks: int, dimensions: int) -> bool:
        return (
            math.prod(self.axes) == ranks
            and len(dict(self.splits)) == len(self.splits)
            and all(axis < len(self.axes) and dim < dimensions for axis, dim in self.splits)
        )

    def _stride(self, axis: int) -> int:
        return math.prod(self.axes[axis + 1 :])


@functools.lru_cache(64)
def _replicas(mesh: Mesh) -> Sequence[int]:
    offsets = [0]
    for axis, count in enumerate(mesh.axes):
        indices = range(1 if axis in dict(mesh.splits) else count)
        offsets = [offset * count + index for offset in offsets for index in indices]
    return ranks_in(as_runs(offsets))


def _chunk(box: Box, dim: int, count: int, index: int) -> Box:
    start, shape = list(box.start), list(box.shape)
    step = -(-shape[dim] // count)
    first = min(index * step, shape[dim])
    start[dim], shape[dim] = start[dim] + first, min(step, shape[dim] - first)
    return Box(tuple(start), tuple(shape))
