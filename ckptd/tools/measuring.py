"""Reading pairs of stored tensors side by side, in bounded memory, to find their distances."""

import contextlib
import functools
import operator
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ckptd.format import limits
from ckptd.format.boxes import Box, Shape
from ckptd.format.dtypes import DTYPES
from ckptd.reading import batches
from ckptd.reading.catalog import Catalog, Source
from ckptd.reading.reader import Reading
from ckptd.reading.targets import Elements
from ckptd.system.memory import Buffers
from ckptd.system.threads import copy_threads, run_each
from ckptd.tools.distances import Distance, Ruler

_ALIGNMENT = 16
"""Bytes of the widest element."""
_CUT = 4 * limits.DIMENSIONS
"""The most boxes that the two ends of a batch cut off."""
_IN_STEP = 16
"""How many times larger a batch may be that takes no memory but for its plan."""


class Pair(NamedTuple):
    old: Source
    new: Source
    distance: Distance
    """To be filled in."""
    in_step: bool
    """Whether both are cut into chunks at the same places, as in two snapshots of one job."""


_Batch = list[tuple[Pair, int, int, int]]
_Where = tuple[slice, ...]


def measure(old: Catalog, new: Catalog, pairs: Sequence[Pair], progress: Callable[[int, int], object]) -> None:
    def packed(in_step: bool, nbytes: int) -> Iterator[_Batch]:
        chosen = (pair for pair in pairs if pair.in_step == in_step)
        return batches.pack(((pair, pair.distance.elements, _width(pair.old)) for pair in chosen), nbytes)

    measuring = _Measuring(old, new, pairs, progress)
    for batch in packed(True, _IN_STEP * batches.BYTES):
        measuring.in_place(batch)
    run_each(measuring.by_copy, packed(False, batches.BYTES), batches.AT_ONCE)
    for _, (whole, part) in sorted(measuring.found.items()):  # in order, so that the sums round alike every time
        whole.add(part)


class _Measuring:
    """The new elements are always compared where they were read."""

    def __init__(
        self, old: Catalog, new: Catalog, pairs: Sequence[Pair], progress: Callable[[int, int], object]
    ) -> None:
        self._old, self._new, self._progress = old, new, progress
        self._total = sum(pair.distance.elements * (_width(pair.old) + _width(pair.new)) for pair in pairs)
        self._done, self._lock, self._thread = 0, threading.Lock(), threading.local()
        self._copies = Buffers(batches.BYTES + _ALIGNMENT * (len(pairs) + _CUT))
        self._rulers = queue.SimpleQueue[Ruler]()
        # More than there are cores would hold each other up at the GIL. But Ctrl-C may come just as the main thread
        # takes one, which is then lost, and the others must still end.
        for _ in range(max(copy_threads(), 2)):
            self._rulers.put(Ruler())
        self.found: dict[tuple[int, Shape], tuple[Distance, Distance]] = {}
        """Each whole with a part of it, by the whole's `id` and the part's corner."""

    def in_place(self, batch: _Batch) -> None:
        """Each old chunk waits for its new one. If they were not in step, new ones would be read many times."""
        reading = Reading(self._old)
        for pair, box in _boxes(batch):
            reading.add(pair.old, box, functools.partial(self._ask_for_new, pair, box))
        reading.run(buffers=self)

    @contextlib.contextmanager
    def borrow(self) -> Iterator[memoryview]:
        """A buffer for old chunks, which is not free again until they have been compared."""
        with self._old.buffers.borrow() as buffer:
            self._thread.reading = Reading(self._new)
            yield buffer
            self._thread.reading.run()

    def by_copy(self, batch: _Batch) -> None:
        before, after = Reading(self._old), Reading(self._new)
        with self._copies.borrow() as buffer:
            for pair, box in _boxes(batch):
                olds = np.frombuffer(buffer, DTYPES[pair.old.tensor.dtype].zarr, box.size).reshape(box.shape)
                buffer = buffer[olds.nbytes + -olds.nbytes % _ALIGNMENT :]
                before.add(pair.old, box, olds.__setitem__, olds.ctypes.data)
                after.add(pair.new, box, functools.partial(self._compare, pair, box, olds))
            before.run()
            after.run()

    def _ask_for_new(self, pair: Pair, outer: Box, where: _Where, olds: Elements) -> None:
        box = Box(_corner(outer, where), olds.shape)
        self._thread.reading.add(pair.new, box, functools.partial(self._compare, pair, box, olds))

    def _compare(self, pair: Pair, box: Box, olds: Elements, where: _Where, news: Elements) -> None:
        olds, ruler = olds[where] if where else olds, self._rulers.get()
        try:
            part = ruler.distance(olds.ravel(), pair.old.tensor.dtype, news.ravel(), pair.new.tensor.dtype)
        finally:
            self._rulers.put(ruler)
        with self._lock:
            self.found[id(pair.distance), _corner(box, where)] = pair.distance, part
            self._done += olds.nbytes + news.nbytes
            self._progress(self._done, self._total)


def _boxes(batch: _Batch) -> Iterator[tuple[Pair, Box]]:
    for pair, begin, end, _ in batch:
        yield from ((pair, box) for box in Box.whole(pair.old.tensor.shape).cut(begin, end))


def _corner(box: Box, where: _Where) -> Shape:
    return tuple(map(operator.add, box.start, (each.start for each in where)))


def _width(source: Source) -> int:
    return DTYPES[source.tensor.dtype].size
