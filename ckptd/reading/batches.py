"""Going through tensors a batch at a time, so that memory does not grow with the snapshot."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

BYTES = 64 << 20
AT_ONCE = 3
"""Batches in memory: while one is written or compared, the others are read."""


def pack(arrays: Iterable[tuple[T, int, int]], nbytes: int = 0) -> Iterator[list[tuple[T, int, int, int]]]:
    """Lay arrays end to end, each given with the count and the size of its elements, in batches of up to `nbytes`.

    A batch lists its arrays, each with the elements that it has of it, from and to, and their offset in the batch.
    """
    batch, used, nbytes = list[tuple[T, int, int, int]](), 0, nbytes or BYTES
    for array, count, width in arrays:
        begin = 0
        while begin < count:
            if batch and used + width > nbytes:
                yield batch
                batch, used = [], 0
            end = min(count, begin + max((nbytes - used) // (width or 1), 1))
            batch.append((array, begin, end, used))
            begin, used = end, used + (end - begin) * width
    if batch:
        yield batch
