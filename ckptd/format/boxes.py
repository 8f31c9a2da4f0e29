"""Rectangular regions of a tensor."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]


class Box(NamedTuple):
    start: Shape
    shape: Shape

    @classmethod
    def whole(cls, shape: Shape) -> "Box":
        return cls((0,) * len(shape), shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def meet(self, other: "Box") -> "Box | None":
        """What both boxes hold, or None if that is nothing."""
        start = tuple(map(max, self.start, other.start))
        shape = tuple(
            min(a + m, b + n) - low
            for a, m, b, n, low in zip(self.start, self.shape, other.start, other.shape, start, strict=True)
        )
        return Box(start, shape) if all(length > 0 for length in shape) else None

    def slices(self, outer: "Box") -> tuple[slice, ...]:
        """The index of this box in an array that holds `outer`."""
        return tuple(slice(a - b, a - b + n) for a, b, n in zip(self.start, outer.start, self.shape, strict=True))

    def span(self, outer: "Box") -> tuple[int, int]:
        """Where this box begins and ends among the row-major elements of `outer`."""
        first = last = 0
        for a, n, b, m in zip(self.start, self.shape, outer.start, outer.shape, strict=True):
            first, last = first * m + a - b, last * m + a - b + n - 1
        return first, last + 1

    def cut(self, begin: int, end: int) -> Iterator["Box"]:
        """The boxes that hold this one's row-major elements from `begin` to `end`, in order."""
        if begin >= end:
            return
        if not self.shape:
            yield self
            return
        row = Box(self.start[1:], self.shape[1:])
        size = row.size
        while begin < end:
            index, within = divmod(begin, size)
            rows = 0 if within else (end - begin) // size
            count = rows * size or min(size - within, end - begin)
            for inner in [row] if rows else row.cut(within, within + count):
                yield Box((self.start[0] + index, *inner.start), (rows or 1, *inner.shape))
            begin += count


def tiles(boxes: Sequence[Box], whole: Box) -> bool:
    """Whether `boxes`, which lie within `whole` and are not empty, hold each of its elements exactly once."""
    if sum(box.size for box in boxes) != whole.size:
        return False
    if len(boxes) < 2:
        return True
    spans = sorted((box.span(whole), box.size) for box in boxes)
    if all(end - begin == size for (begin, end), size in spans):
        return all(before[1] == after[0] for (before, _), (after, _) in itertools.pairwise(spans))
    import numpy as np  # only here, since listing snapshots needs none, and it is slow to import

    starts = np.array([box.start for box in boxes])
    ends = starts + np.array([box.shape for box in boxes])
    return not any(((starts[:i] < ends[i]) & (starts[i] < ends[:i])).all(axis=1).any() for i in range(1, len(boxes)))
