"""What differs between two snapshots, and by how much. Tensors are compared bit for bit, in bounded memory."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptd.errors import NotFoundError
from ckptd.format.boxes import Box
from ckptd.format.dtypes import DTYPES
from ckptd.format.metadata import seal
from ckptd.format.shard import digest
from ckptd.format.shared import reference_in
from ckptd.reading.catalog import Catalog, Source
from ckptd.reading.contents import Entry, Trees, Version, contents, is_numeric
from ckptd.reading.pieces import Located
from ckptd.reading.trees import Branch, Value
from ckptd.tools.distances import Distance
from ckptd.tools.measuring import Pair, measure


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
    measured: dict[tuple[object, ...], Pair] = {}
    for position, change in enumerate(candidates):
        a, b = change.old, change.new
        if isinstance(a, Source) and isinstance(b, Source) and a.tensor.shape == b.tensor.shape:
            distance = Distance(math.prod(a.tensor.shape), is_numeric(a) and is_numeric(b))
            if distance.elements and (before := _storage(old, a)) != (after := _storage(new, b)):
                pair = Pair(a, b, distance, in_step=before[0] == after[0])
                distance = measured.setdefault((a.name, a.rank, b.name, b.rank), pair).distance
            candidates[position] = change._replace(distance=distance)
    measure(old, new, list(measured.values()), progress)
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


def _storage(catalog: Catalog, source: Source) -> tuple[list[object], list[list[str]]]:
    """Where a tensor's elements lie in chunks, and the digests of those. If both are equal, nothing need be read."""
    dtype, whole = source.tensor.dtype, Box.whole(source.tensor.shape)
    places, digests, size, piece = list[object]([dtype]), [], DTYPES[dtype].size, catalog.whole_piece(source)
    for rank, offset, box, _ in [Located(*piece, whole, whole)] if piece else catalog.locate(source, whole):
        array = catalog.parts[rank].arrays[dtype]
        first, within = divmod(offset * size, array.chunk_bytes)
        places.append((box, within, array.chunk_bytes))
        digests.append(array.digests[first : ((offset + box.size) * size - 1) // array.chunk_bytes + 1])
    return places, digests
