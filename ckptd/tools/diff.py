"""What differs between two snapshots, and by how much. Tensors are compared bit for bit, in bounded memory."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ckptd.errors import NotFoundError
from ckptd.format.boxes import Box
from ckptd.format.dtypes import DTYPES
from ckptd.format.floats import widen
from ckptd.reading.catalog import Catalog, Source
from ckptd.reading.contents import Branch, Entry, Value, Version, bytes_of, entries, is_numeric, selects
from ckptd.reading.reader import Reading
from ckptd.reading.targets import Elements
from ckptd.system.threads import run_each

_BATCH_BYTES = 64 << 20
_AT_ONCE = 3
"""Batches in memory: some are compared while the others are read."""
_BLOCK = 1 << 17
"""Elements. The arithmetic on so many stays in the CPU's cache."""


class Gap(NamedTuple):
    """How far apart two blocks of elements are."""

    differing: int
    largest: float
    squares: float
    """Of the differences."""
    base_squares: float
    """Of the old values."""


@dataclass
class Distance:
    elements: int
    numeric: bool
    differing: int = 0
    largest: float = 0.0
    squares: float = 0.0
    base_squares: float = 0.0

    @property
    def relative(self) -> float:
        """The norm of the difference over the norm of the old tensor."""
        return math.sqrt(self.squares / self.base_squares) if self.base_squares else self.squares and math.inf

    def add(self, gap: Gap) -> None:
        self.differing += gap.differing
        self.largest = float(np.maximum(self.largest, gap.largest))  # which, unlike max, keeps a NaN
        self.squares += gap.squares
        self.base_squares += gap.base_squares


_Batch = list[tuple[tuple[Source, Source, Distance], Box]]


class Change(NamedTuple):
    name: str
    ranks: tuple[int, ...] | None
    """Whose versions these are. None if each snapshot has only one."""
    old: Source | Value | Branch | None
    new: Source | Value | Branch | None
    distance: Distance | None = None
    """For tensors of the same shape."""


@dataclass
class Comparison:
    changes: list[Change] = field(default_factory=list)
    same_tensors: int = 0
    same_values: int = 0
    rng_differs: bool = False


def compare(
    old: Catalog, new: Catalog, patterns: Sequence[str] = (), progress: Callable[[int, int], object] = max
) -> Comparison:
    """Compare everything, or what `patterns` select. `progress` is told of the bytes done and their total."""
    sides = [{entry.path: entry for entry in entries(catalog, patterns)} for catalog in (old, new)]
    for pattern in patterns:
        if not any(selects(pattern, entry.name) for side in sides for entry in side.values()):
            raise NotFoundError(f"neither snapshot has anything at {pattern!r}; try: ckptd show {old.snapshot}")
    candidates: list[Change] = []
    measured: dict[tuple[object, ...], tuple[Source, Source, Distance]] = {}
    for path in sides[0] | sides[1]:
        for change in _pairs(sides[0].get(path), sides[1].get(path)):
            a, b = change.old, change.new
            if isinstance(a, Source) and isinstance(b, Source) and a.tensor.shape == b.tensor.shape:
                distance = Distance(math.prod(a.tensor.shape), is_numeric(a) and is_numeric(b))
                if distance.elements and _storage(old, a) != _storage(new, b):
                    distance = measured.setdefault((a.name, a.rank, b.name, b.rank), (a, b, distance))[2]
                change = change._replace(distance=distance)
            candidates.append(change)
    _measure(old, new, list(measured.values()), progress)
    result = Comparison(rng_differs=not patterns and [p.rng for p in old.parts] != [p.rng for p in new.parts])
    for change in candidates:
        a, b = change.old, change.new
        if isinstance(a, Source) and isinstance(b, Source):
            same = change.distance is not None and not change.distance.differing and a.tensor.dtype == b.tensor.dtype
            result.same_tensors += same
        else:
            same = a == b
            result.same_values += same and isinstance(a, Value)
        if not same:
            result.changes.append(change)
    return result


def _pairs(old: Entry | None, new: Entry | None) -> Iterator[Change]:
    """The versions to compare: each rank's with the same rank's, and a single version with all the others."""
    olds, news = old.versions if old else [], new.versions if new else []
    name = next(entry.name for entry in (old, new) if entry)
    if len(olds) <= 1 and len(news) <= 1:
        yield Change(name, None, olds[0].content if olds else None, news[0].content if news else None)
        return
    by_rank = [{rank: i for i, version in enumerate(side) for rank in version.ranks} for side in (olds, news)]
    ranks = sorted({rank for side in (olds, news) if len(side) > 1 for version in side for rank in version.ranks})
    pairs: dict[tuple[int | None, ...], list[int]] = {}
    for rank in ranks:
        pair = tuple(0 if len(side) == 1 else held.get(rank) for side, held in zip((olds, news), by_rank, strict=True))
        pairs.setdefault(pair, []).append(rank)
    for (a, b), holders in pairs.items():
        yield Change(name, tuple(holders), _content(olds, a), _content(news, b))


def _content(versions: list[Version], index: int | None) -> Source | Value | Branch | None:
    return None if index is None else versions[index].content


def _storage(catalog: Catalog, source: Source) -> list[object]:
    """Where a tensor's elements lie among chunks that are known by digest. If that is equal, nothing need be read."""
    dtype = source.tensor.dtype
    found, size = list[object]([dtype]), DTYPES[dtype].size
    for rank, offset, box, _ in catalog.locate(source, Box.whole(source.tensor.shape)):
        array = catalog.parts[rank].arrays[dtype]
        first, within = divmod(offset * size, array.chunk_bytes)
        found.append((box, within, array.digests[first : ((offset + box.size) * size - 1) // array.chunk_bytes + 1]))
    return found


def _measure(
    old: Catalog, new: Catalog, pairs: list[tuple[Source, Source, Distance]], progress: Callable[[int, int], object]
) -> None:
    total, done, lock = sum(bytes_of(a) + bytes_of(b) for a, b, _ in pairs), 0, threading.Lock()
    batches = list(_batches(pairs))
    found: dict[int, list[Gap]] = {}

    def compare(number: int) -> None:
        nonlocal done
        found[number], nbytes = _compare(old, new, batches[number])
        with lock:
            progress(done := done + nbytes, total)

    run_each(compare, range(len(batches)), _AT_ONCE)
    for number, batch in enumerate(batches):  # in order, so that the sums round alike every time
        for ((_, _, distance), _), gap in zip(batch, found[number], strict=True):
            distance.add(gap)


def _compare(old: Catalog, new: Catalog, batch: _Batch) -> tuple[list[Gap], int]:
    """The gap in each box of a batch, and how many bytes were read."""
    readings, gaps = (Reading(old), Reading(new)), []
    read = [(readings[0].add_array(a, box), readings[1].add_array(b, box)) for (a, b, _), box in batch]
    for reading in readings:
        reading.run()
    for ((a, b, _), _), (before, after) in zip(batch, read, strict=True):
        before, after, within = before.reshape(-1), after.reshape(-1), Distance(before.size, numeric=True)
        for start in range(0, before.size, _BLOCK):
            block = slice(start, start + _BLOCK)
            within.add(_gap(before[block], a.tensor.dtype, after[block], b.tensor.dtype))
        gaps.append(Gap(within.differing, within.largest, within.squares, within.base_squares))
    return gaps, sum(before.nbytes + after.nbytes for before, after in read)


def _batches(pairs: list[tuple[Source, Source, Distance]]) -> Iterator[_Batch]:
    batch, room = [], _BATCH_BYTES
    for pair in pairs:
        whole, size = Box.whole(pair[0].tensor.shape), sum(DTYPES[source.tensor.dtype].size for source in pair[:2])
        done = 0
        while done < whole.size:
            count = min(whole.size - done, max(room // size, 1))
            batch += [(pair, box) for box in whole.cut(done, done + count)]
            done, room = done + count, room - count * size
            if room <= 0:
                yield batch
                batch, room = [], _BATCH_BYTES
    yield batch


def _gap(old: Elements, old_dtype: str, new: Elements, new_dtype: str) -> Gap:
    a, b = widen(old, old_dtype), widen(new, new_dtype)
    wide = np.complex128 if "c" in (a.dtype.kind, b.dtype.kind) else np.float64
    with np.errstate(all="ignore"):
        base = a.astype(wide)
        if a.dtype == b.dtype and a.dtype.kind in "iu":  # a float64 cannot tell large integers apart
            delta = np.subtract(np.maximum(a, b), np.minimum(a, b), dtype=np.uint64, casting="unsafe").astype(wide)
        else:
            delta = b - base
        if old_dtype == new_dtype:
            bits = f"u{min(old.itemsize, 8)}"
            differs = old.view(bits) != new.view(bits)
            differs = differs if old.itemsize <= 8 else differs.reshape(old.size, -1).any(axis=1)
        else:
            differs = (a != b) & ~(np.isnan(base) & np.isnan(b))
        base_squares = _squares(base)
        if not math.isfinite(base_squares):  # a mask of infinities that stays as it is makes no difference
            delta[~differs] = 0
            base_squares = _squares(base[np.isfinite(base)])
        return Gap(int(np.count_nonzero(differs)), float(np.abs(delta).max()), _squares(delta), base_squares)


def _squares(values: np.ndarray[Any, Any]) -> float:
    real = values.view(np.float64)
    return float(np.einsum("i,i->", real, real))
