"""Weighted means of stored tensors, a bounded stretch at a time."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ckptd.format.boxes import Box
from ckptd.format.dtypes import DTYPES
from ckptd.format.floats import widen
from ckptd.reading import batches
from ckptd.reading.catalog import Catalog, Source
from ckptd.reading.reader import Reading
from ckptd.reading.targets import Elements
from ckptd.system.memory import Buffers

SUMMED_AS = dict.fromkeys(["bfloat16", "float16", "float32"], "float64")
SUMMED_AS |= {"float64": "longdouble", "complex64": "complex128", "complex128": "clongdouble"}
"""Wider than the elements, so that no sum overflows, and the mean of equal weights is those very weights."""

_BLOCK = 1 << 17
"""Elements whose intermediate results stay in the CPU's cache."""


class Term(NamedTuple):
    catalog: Catalog
    source: Source
    weight: float


Stretch = tuple[Sequence[Term], int, int]
"""The row-major elements of one mean, from and to. All means have the same inputs and weights."""


class Means:
    """Several threads may use it."""

    def __init__(self) -> None:
        self._sums = Buffers(batches.BYTES)

    def fill(self, dtype: str, stretches: Sequence[Stretch], buffer: memoryview) -> None:
        """Put stretches of one dtype end to end. One that has a single term is copied, bit for bit."""
        rest = np.frombuffer(buffer, DTYPES[dtype].zarr, _size(stretches))
        for count, group in itertools.groupby(stretches, lambda each: len(each[0])):
            target, rest = np.split(rest, [_size(alike := list(group))])
            if count == 1:
                _read(alike, 0, target, _copy)
            else:
                self._average(dtype, alike, count, target)

    def _average(self, dtype: str, stretches: Sequence[Stretch], count: int, target: Elements) -> None:
        wide = np.dtype(SUMMED_AS[dtype])
        total = sum(np.finfo(wide).dtype.type(term.weight) for term in stretches[0][0])
        for batch in batches.pack((each, each[2] - each[1], wide.itemsize) for each in stretches):
            cut = [(terms, first + begin, first + end) for (terms, first, _), begin, end, _ in batch]
            with self._sums.borrow() as memory:
                sums = np.frombuffer(memory, wide, _size(cut))
                means, target = np.split(target, [len(sums)])
                for index in range(count):
                    _read(cut, index, sums, functools.partial(_add, bool(index)))
                _divide(sums, total, dtype, means)


def _size(stretches: Sequence[Stretch]) -> int:
    return sum(end - begin for _, begin, end in stretches)


def _read(stretches: Sequence[Stretch], index: int, target: Elements, put: Callable[..., None]) -> None:
    """Bring each stretch's term of that index to its place. They are all of one input."""
    reading = Reading(stretches[0][0][index].catalog, batches.AT_ONCE)
    for terms, begin, end in stretches:
        for box in Box.whole(terms[0].source.tensor.shape).cut(begin, end):
            place, target = target[: box.size].reshape(box.shape), target[box.size :]
            reading.add(terms[index].source, box, functools.partial(put, terms[index], place))
    reading.run()


def _copy(_: Term, target: Elements, where: tuple[slice, ...], elements: Elements) -> None:
    target[where] = elements


def _add(onto: bool, term: Term, sums: Elements, where: tuple[slice, ...], elements: Elements) -> None:
    place, values = sums[where] if where else sums, widen(elements, term.source.tensor.dtype)
    with np.errstate(invalid="ignore"):  # opposite infinities give a NaN, which the snapshot's health tells of
        if term.weight != 1:
            values = np.multiply(values, term.weight, dtype=place.dtype)
        if onto:
            np.add(place, values, out=place)
        else:
            place[...] = values


def _divide(sums: Elements, total: np.floating[Any] | int, dtype: str, means: Elements) -> None:
    if dtype != "bfloat16":
        np.divide(sums, total, out=means)
        return
    for start in range(0, len(sums), _BLOCK):
        block = sums[start : start + _BLOCK]
        means[start : start + _BLOCK] = _as_bfloat16(np.divide(block, total, out=np.empty(len(block), np.float32)))


def _as_bfloat16(floats: Elements) -> Elements:
    """In place: to the nearest, and of two to the even one, as torch rounds."""
    bits, is_nan = floats.view(np.uint32), np.isnan(floats)
    bits += (bits >> 16 & 1) + 0x7FFF
    bits >>= 16
    bits[is_nan] = 0x7FC0
    return bits
