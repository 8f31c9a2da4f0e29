"""Sets of ranks, and the rule by which a mesh of them divides a tensor. Neither grows with the ranks."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated

from msgspec import Meta, Struct

from ckptd.format import limits
from ckptd.format.boxes import Box, Shape

Rank = Annotated[int, Meta(ge=0, lt=limits.RANKS)]
RankRuns = tuple[tuple[Rank, Rank, Annotated[int, Meta(ge=1)]], ...]
"""Ranks in some order, as runs of evenly spaced ones: the first, the last and the step."""

Flat = tuple[Annotated[int, Meta(ge=0, le=2**53)], Annotated[int, Meta(ge=1, le=2**53)]]
"""Where a tensor's row-major elements begin in a flat buffer, and how many of that buffer's each rank holds."""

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
    interleave: tuple[Annotated[int, Meta(ge=1, le=limits.BOXES)], ...] = ()
    """For each split, the number of stretches that it first makes. A rank gets its chunk of every one."""

    def boxes(self, shape: Shape, flat: Flat | None, position: int) -> tuple[Box, ...]:
        """What the rank at a position holds of a tensor. Nothing is one empty box."""
        if flat:
            found = tuple(Box.whole(shape).cut(*self.elements(shape, flat, position)))
            return found or (Box((0,) * len(shape) or (0,), (0,) * len(shape) or (0,)),)
        if self.interleave and 0 not in shape:
            return self._interleaved(shape, position)
        box = Box.whole(shape)
        for axis, dim in self.splits:
            box = _chunk(box, dim, self.axes[axis], self._place(axis, position))
        return (box,)

    def size(self, shape: Shape, flat: Flat | None, position: int) -> int:
        """Without making the boxes, since a table is sized before anything shows that its elements are stored."""
        if flat:
            begin, end = self.elements(shape, flat, position)
            return end - begin
        held = list(shape)
        for (axis, dim), count in zip(self.splits, self.interleave or itertools.repeat(1), strict=False):
            stretch, share = -(-held[dim] // count) or 1, (self.axes[axis], self._place(axis, position))
            whole, rest = divmod(held[dim], stretch)
            held[dim] = whole * _cut(stretch, *share)[1] + _cut(rest, *share)[1]
        return math.prod(held)

    def elements(self, shape: Shape, flat: Flat, position: int) -> tuple[int, int]:
        """The range of a flat tensor's elements that the rank at a position holds."""
        size, begin = math.prod(shape), self._place(self.splits[0][0], position) * flat[1] - flat[0]
        return min(max(begin, 0), size), min(max(begin + flat[1], 0), size)

    def holding(self, shape: Shape, flat: Flat | None, wanted: Box) -> list[int]:
        """The first replica of each position that may hold some of `wanted`."""
        if flat:
            begin, end = (flat[0] + edge for edge in wanted.span(Box.whole(shape)))
            return [i * self._stride(self.splits[0][0]) for i in range(begin // flat[1], -(-end // flat[1]))]
        if self.interleave:
            firsts = {self.first_replica(position) for position in range(math.prod(self.axes))}
            return [each for each in sorted(firsts) if any(map(wanted.meet, self.boxes(shape, None, each)))]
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
        return sum(self._place(axis, position) * self._stride(axis) for axis, _ in self.splits)

    @property
    def replicas(self) -> Sequence[int]:
        """How far each replica of a box lies from the first."""
        return _replicas(self)

    def fits(self, ranks: int, dimensions: int) -> bool:
        return (
            math.prod(self.axes) == ranks
            and len(dict(self.splits)) == len(self.splits)
            and all(axis < len(self.axes) and dim < dimensions for axis, dim in self.splits)
            and len(self.interleave) in (0, len(self.splits))
            and math.prod(self.interleave) <= limits.BOXES
        )

    def _interleaved(self, shape: Shape, position: int) -> tuple[Box, ...]:
        """Each split applies to what the earlier ones have left, which lies end to end."""
        held = [[range(length)] for length in shape]
        for (axis, dim), count in zip(self.splits, self.interleave, strict=True):
            line = Box.whole((sum(map(len, held[dim])),))
            stretches = (_chunk(line, 0, count, index) for index in range(min(count, line.size)))
            kept = [_chunk(each, 0, self.axes[axis], self._place(axis, position)) for each in stretches]
            held[dim] = [each for (start,), (n,) in kept for each in _between(held[dim], start, start + n)]
        products = itertools.product(*(each or [range(0)] for each in held))
        return tuple(Box(tuple(each.start for each in ranges), tuple(map(len, ranges))) for ranges in products)

    def _place(self, axis: int, position: int) -> int:
        return position // self._stride(axis) % self.axes[axis]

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
    first, shape[dim] = _cut(shape[dim], count, index)
    start[dim] += first
    return Box(tuple(start), tuple(shape))


def _cut(length: int, count: int, index: int) -> tuple[int, int]:
    """The start and the length of one of the chunks that `torch.chunk` makes."""
    step = -(-length // count)
    first = min(index * step, length)
    return first, min(step, length - first)


def _between(ranges: list[range], begin: int, end: int) -> Iterator[range]:
    for each in ranges:
        if found := each[max(begin, 0) : max(end, 0)]:
            yield found
        begin, end = begin - len(each), end - len(each)
