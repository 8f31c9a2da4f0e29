"""What differs between two snapshots, and by how much. Tensors are compared bit for bit, in bounded memory."""

import itertools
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
from ckptd.format.metadata import seal
from ckptd.format.shard import digest
from ckptd.format.shared import reference_in
from ckptd.reading import batches
from ckptd.reading.catalog import Catalog, Source
from ckptd.reading.contents import Entry, Trees, Version, contents, is_numeric
from ckptd.reading.reader import read_arrays
from ckptd.reading.targets import Elements
from ckptd.reading.trees import Branch, Value
from ckptd.system.threads import run_each

_BLOCK = 1 << 17
"""Elements. The arithmetic on so many stays in the CPU's cache."""


@dataclass
class Distance:
    """How far apart two tensors are, or two blocks of them."""

    elements: int
    numeric: bool = True
    differing: int = 0
    largest: float = 0.0
    squares: float = 0.0
    """Of the differences."""
    base_squares: float = 0.0
    """Of the old values."""

    @property
    def relative(self) -> float:
        """The norm of the difference over the norm of the old tensor."""
        return math.sqrt(self.squares / self.base_squares) if self.base_squares else self.squares and math.inf

    def add(self, block: "Distance") -> None:
        self.differing += block.differing
        self.largest = float(np.maximum(self.largest, block.largest))  # which, unlike max, keeps a NaN
        self.squares += block.squares
        self.base_squares += block.base_squares


_Pair = tuple[Source, Source, Distance]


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
    (old_root, idle), (new_root, also_idle) = (contents(catalog, patterns) for catalog in (old, new))
    if missing := [pattern for pattern in idle if pattern in also_idle]:
        raise NotFoundError(f"neither snapshot has anything at {missing[0]!r}; try: ckptd show {old.snapshot}")
    result = Comparison(rng_differs=not patterns and _streams(old) != _streams(new))
    candidates: list[Change] = []
    added = _compare_members(old_root, new_root, candidates, result)
    measured: dict[tuple[object, ...], _Pair] = {}
    for position, change in enumerate(candidates):
        a, b = change.old, change.new
        if isinstance(a, Source) and isinstance(b, Source) and a.tensor.shape == b.tensor.shape:
            distance = Distance(math.prod(a.tensor.shape), is_numeric(a) and is_numeric(b))
            if distance.elements and _storage(old, a) != _storage(new, b):
                distance = measured.setdefault((a.name, a.rank, b.name, b.rank), (a, b, distance))[2]
            candidates[position] = change._replace(distance=distance)
    _measure(old, new, list(measured.values()), progress)
    for change in itertools.chain(candidates, added):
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


def _compare_members(old: Entry, new: Entry | None, candidates: list[Change], result: Comparison) -> list[Change]:
    """Add to `candidates` what may differ below `old`, and count the rest. Returns what only `new` has, in order."""

    def count_if_same(name: str, before: Trees, after: Trees) -> bool:
        if same := _are_alike(before, after) and old.is_plain(name, before):
            result.same_values += old.count_values(name, before, versions=True)
        return same

    deeper: dict[str, list[Change]] = {}
    for name in old.names_but(lambda run: count_if_same(run[0], old.together(run), new.together(run) if new else {})):
        before, after = old.trees(name), new.trees(name) if new and name in new.names else {}
        if count_if_same(name, before, after):
            continue
        a, b = old.member(name, before), new.member(name, after) if new and after else None
        for change in _pairs(a, b):
            if isinstance(change.old, Source) or change.old != change.new:
                candidates.append(change)
            else:
                result.same_values += isinstance(change.old, Value)
        if (a.names or (b and b.names)) and (inner := _compare_members(a, b, candidates, result)):
            deeper[name] = inner
    added: list[Change] = []
    for name in new.names if new else ():
        if new and name not in old.names:
            member = new.member(name)
            added += (change for entry in itertools.chain([member], member.walk()) for change in _pairs(None, entry))
        elif name in deeper:
            added += deeper[name]
    return added


def _are_alike(old: Trees, new: Trees) -> bool:
    """Whether `_pairs` would give each version with its equal."""
    return old.keys() == new.keys() and (len(old) == 1 or all(old[tree][1] == new[tree][1] for tree in old))


def _pairs(old: Entry | None, new: Entry | None) -> Iterator[Change]:
    """The versions to compare: each rank's with the same rank's, and a single version with all the others."""
    olds, news = old.versions if old else [], new.versions if new else []
    name = old.name if old else new.name if new else ""
    if not olds and not news:
        return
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


def _streams(catalog: Catalog) -> list[str]:
    """A digest of each part's RNG streams: the one that they have, or would have, as a shared document."""
    return [reference_in(part.rng) or digest(seal(part.rng, group=True)) for part in catalog.parts]


def _storage(catalog: Catalog, source: Source) -> list[object]:
    """Where a tensor's elements lie among chunks that are known by digest. If that is equal, nothing need be read."""
    dtype = source.tensor.dtype
    found, size = list[object]([dtype]), DTYPES[dtype].size
    for rank, offset, box, _ in catalog.locate(source, Box.whole(source.tensor.shape)):
        array = catalog.parts[rank].arrays[dtype]
        first, within = divmod(offset * size, array.chunk_bytes)
        found.append((box, within, array.digests[first : ((offset + box.size) * size - 1) // array.chunk_bytes + 1]))
    return found


def _measure(old: Catalog, new: Catalog, pairs: list[_Pair], progress: Callable[[int, int], object]) -> None:
    sizes = [(pair, pair[2].elements, sum(DTYPES[source.tensor.dtype].size for source in pair[:2])) for pair in pairs]
    total, done, lock = sum(count * width for _, count, width in sizes), 0, threading.Lock()
    work = [(batch, list[tuple[Distance, Distance]]()) for batch in batches.pack(sizes)]

    def compare(number: int) -> None:
        nonlocal done
        batch, found = work[number]
        boxes = [(a, b, whole, box) for (a, b, whole), *run, _ in batch for box in Box.whole(a.tensor.shape).cut(*run)]
        olds = read_arrays(old, ((a, box) for a, _, _, box in boxes))
        news = read_arrays(new, ((b, box) for _, b, _, box in boxes))
        for (a, b, whole, _), before, after in zip(boxes, olds, news, strict=True):
            found.append((whole, _distance(before.reshape(-1), a.tensor.dtype, after.reshape(-1), b.tensor.dtype)))
        with lock:
            progress(done := done + sum(array.nbytes for array in olds + news), total)

    run_each(compare, range(len(work)), batches.AT_ONCE)
    for _, found in work:  # in order, so that the sums round alike every time
        for whole, part in found:
            whole.add(part)


def _distance(old: Elements, old_dtype: str, new: Elements, new_dtype: str) -> Distance:
    distance = Distance(old.size)
    for start in range(0, old.size, _BLOCK):
        distance.add(_block_distance(old[start : start + _BLOCK], old_dtype, new[start : start + _BLOCK], new_dtype))
    return distance


def _block_distance(old: Elements, old_dtype: str, new: Elements, new_dtype: str) -> Distance:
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
        differing, largest = int(np.count_nonzero(differs)), float(np.abs(delta).max())
        return Distance(old.size, True, differing, largest, _squares(delta), base_squares)


def _squares(values: np.ndarray[Any, Any]) -> float:
    real = values.view(np.float64)
    return float(np.einsum("i,i->", real, real))
