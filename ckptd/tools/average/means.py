"""Weighted means of stored tensors, a bounded stretch at a time."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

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

_BLOCK = 1 << 15
"""Elements whose intermediate results stay in the CPU's cache."""


class Term(NamedTuple):
    catalog: Catalog
    source: Source
    weight: float


Stretch = tuple[Sequence[Term], int, int]
"""The row-major elements of one mean, from and to."""


class Means:
    """Several threads may use it."""

    def __init__(self) -> None:
        self._sums = Buffers(batches.BYTES)

    def fill(self, dtype: str, stretches: Sequence[Stretch], buffer: memoryview) -> None:
        """Put stretches of one dtype end to end. A type that has no mean has one term, which is copied."""
        target = np.frombuffer(buffer, DTYPES[dtype].zarr, sum(end - begin for _, begin, end in stretches))
        if dtype not in SUMMED_AS:
            _read(stretches, 0, target)
            return
        wide = np.dtype(SUMMED_AS[dtype])
        for batch in batches.pack((each, each[2] - each[1], wide.itemsize) for each in stretches):
            cut = [(terms, first + begin, first + end) for (terms, first, _), begin, end, _ in batch]
            with self._sums.borrow() as memory:
                sums = np.frombuffer(memory, wide, sum(end - begin for _, begin, end in cut))
                for index in range(max(len(terms) for terms, _, _ in cut)):
                    _read(cut, index, sums)
                _divide(cut, sums, dtype, target)
            target = target[len(sums) :]


def _read(stretches: Sequence[Stretch], index: int, sums: Elements) -> None:
    """Add each stretch's term of that index, if it has one. The first replaces what is there."""
    readings: dict[Catalog, Reading] = {}
    for terms, begin, end in stretches:
        for box in Box.whole(terms[0].source.tensor.shape).cut(begin, end):
            place, sums = sums[: box.size].reshape(box.shape), sums[box.size :]
            for term in terms[index : index + 1]:
                reading = readings.get(term.catalog) or readings.setdefault(term.catalog, Reading(term.catalog))
                reading.add(term.source, box, functools.partial(_add, term, place, bool(index)))
    for reading in readings.values():
        reading.run()


def _add(term: Term, sums: Elements, onto: bool, where: tuple[slice, ...], elements: Elements) -> None:
    place, dtype = sums[where] if where else sums, term.source.tensor.dtype
    values = widen(elements, dtype) if dtype in SUMMED_AS else elements
    with np.errstate(invalid="ignore"):  # opposite infinities give a NaN, which the snapshot's health tells of
        if term.weight != 1:
            values = np.multiply(values, term.weight, dtype=place.dtype)
        if onto:
            np.add(place, values, out=place)
        else:
            place[...] = values


def _divide(stretches: Sequence[Stretch], sums: Elements, dtype: str, target: Elements) -> None:
    done = 0
    for terms, begin, end in stretches:
        total, stop = sum(sums.real.dtype.type(term.weight) for term in terms), done + end - begin
        for start in range(done, stop, _BLOCK):
            block = slice(start, min(start + _BLOCK, stop))
            target[block] = _as_bfloat16(sums[block] / total) if dtype == "bfloat16" else sums[block] / total
        done = stop


def _as_bfloat16(values: Elements) -> Elements:
    """To the nearest, and of two to the even one, as torch rounds."""
    bits = values.astype(np.float32).view(np.uint32)
    return np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
