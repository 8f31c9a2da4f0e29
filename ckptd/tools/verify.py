"""Checking stored objects against what their snapshot's commit says of them."""

import contextlib
import functools
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptd.errors import DamageError, NotFoundError
from ckptd.format import keys
from ckptd.format.boxes import Box
from ckptd.format.metadata import Indexed, Part
from ckptd.format.shard import HEADER, PAGE, Array, whole_pages
from ckptd.format.shared import reference_in
from ckptd.repository import Repository
from ckptd.repository.parts import Parts
from ckptd.repository.snapshot import Snapshot
from ckptd.stores import Store
from ckptd.system.memory import Buffers
from ckptd.system.threads import run_each

_BATCH, _BATCH_BYTES = 32, 1 << 30
"""Small snapshots are checked several at a time, to keep the readers busy."""


class Damage(NamedTuple):
    fault: str
    """A sentence that names the object."""
    key: str | None = None
    tensors: Sequence[str] = ()


@dataclass
class Verdict:
    snapshot: Snapshot
    damage: list[Damage] = field(default_factory=list)
    deleted: bool = False
    """Retention or a user took the snapshot while it was being checked."""


class Shard(NamedTuple):
    part: Part
    dtype: str
    number: int

    @property
    def array(self) -> Array:
        return self.part.arrays[self.dtype]

    @property
    def size(self) -> int:
        return self.array.object_bytes(self.number)

    def key(self, run: str, id: str) -> str:
        return keys.shard_key(keys.part_folder(run, id, self.part.rank), self.dtype, self.number)


class _Described(NamedTuple):
    verdict: Verdict
    parts: Parts
    shards: list[Shard]
    """Those of the parts whose metadata is sound."""
    whole: bool
    """Whether all of it is."""


class Flaw(NamedTuple):
    fault: str
    chunks: Collection[int] = ()
    """Those that are lost."""


def shards_of(part: Part) -> list[Shard]:
    return [Shard(part, dtype, number) for dtype, array in part.arrays.items() for number in range(array.shards)]


def array_documents(part: Part, run: str, id: str) -> dict[str, bytes]:
    """The key and bytes of each array's zarr.json."""
    folder = keys.part_folder(run, id, part.rank)
    return {keys.array_key(folder, dtype): array.zarr_json(dtype) for dtype, array in part.arrays.items()}


def check_shard(store: Store, key: str, shard: Shard, buffer: memoryview) -> Flaw | None:
    """Check every byte of a shard. A buffer that is longer than the shard holds all of it afterwards."""
    array, size, lost = shard.array, shard.size, list[int]()
    start, held = 0, 0

    def window(offset: int, length: int) -> memoryview:
        nonlocal start, held
        if offset + length > start + held:
            start = offset - offset % PAGE
            # A little more than there should be, to see that it ends there.
            held = store.read_into(key, start, buffer[: whole_pages(size + 1 - start)])
        return buffer[offset - start : min(offset - start + length, held)]

    sound_header = window(0, HEADER) == array.header(shard.number)
    if not held:
        return Flaw("is missing or empty", array.chunks_of(shard.number))
    for chunk in array.chunks_of(shard.number):
        stored = window(array.place(chunk)[1], array.stored_length(chunk))
        if len(stored) < array.stored_length(chunk):
            return Flaw("is cut short", [*lost, *range(chunk, array.chunks_of(shard.number).stop)])
        if not array.is_chunk(chunk, stored):
            lost.append(chunk)
    if lost:
        return Flaw("does not match its digest", lost)
    if start + held > size or (held == len(buffer) and window(size, 1)):
        return Flaw("is longer than it was written")
    return None if sound_header else Flaw("has a damaged index")


def check_shard_structure(store: Store, key: str, shard: Shard) -> Flaw | None:
    header, chunks = memoryview(bytearray(HEADER)), shard.array.chunks_of(shard.number)
    if not store.read_into(key, 0, header):
        return Flaw("is missing or empty", chunks)
    match store.read_into(key, shard.size - 1, memoryview(bytearray(2))):
        case 0:
            return Flaw("is cut short", chunks)
        case 2:
            return Flaw("is longer than it was written")
    return None if header == shard.array.header(shard.number) else Flaw("has a damaged index")


def damage_in(parts: Parts, shard: Shard, flaw: Flaw) -> Damage:
    """A flaw, with the tensors that have bytes in its lost chunks."""
    key, step = shard.key(parts.snapshot.run, parts.snapshot.id), shard.array.chunk_bytes
    layout = parts.layout(shard.part.rank)
    names = [
        name
        for name, tensor in layout.tensors.items()
        if tensor.dtype == shard.dtype
        and any(
            a < (chunk + 1) * step and chunk * step < b for a, b in layout.byte_ranges(name) for chunk in flaw.chunks
        )
    ]
    return Damage(f"{parts.repository.where(key)} {flaw.fault}", key, names)


def verify(
    repository: Repository,
    snapshots: Sequence[Snapshot],
    *,
    structure: bool = False,
    progress: Callable[[int], object] = int,
) -> Iterator[Verdict]:
    """Check each snapshot: every byte of it, or with `structure` all but the bytes of its tensors.

    `progress` is told of bytes as they are dealt with, from any thread.
    """
    store = repository.store
    buffers = Buffers(store.read_size + 2 * PAGE)

    def check(verdict: Verdict, parts: Parts, shard: Shard) -> None:
        key = shard.key(verdict.snapshot.run, verdict.snapshot.id)
        with buffers.borrow() as buffer, store.batch() as opened, _noting_damage(verdict, key):
            flaw = check_shard_structure(opened, key, shard) if structure else check_shard(opened, key, shard, buffer)
            if flaw:
                verdict.damage.append(damage_in(parts, shard, flaw))
        progress(shard.size)

    check_values = functools.partial(_check_whole, repository)
    batch = min(_BATCH, 1 + _BATCH_BYTES // max([1, *(snapshot.bytes for snapshot in snapshots)]))
    for first in range(0, len(snapshots), batch):
        verdicts = [Verdict(snapshot) for snapshot in snapshots[first : first + batch]]
        found = repository.each(lambda verdict: _check_metadata(repository, verdict), verdicts)
        work = [(each.verdict, each.parts, shard) for each in found for shard in each.shards]
        progress(sum(verdict.snapshot.bytes for verdict in verdicts) - sum(shard.size for *_, shard in work))
        # The values take only the CPU, and so are checked while the shards are read.
        whole = [each for each in found if each.whole]
        jobs: list[Callable[[], object]] = [functools.partial(repository.each, check_values, whole)]
        run_each(operator.call, jobs + [functools.partial(check, *each) for each in work], store.readers)
        for verdict in verdicts:
            if verdict.damage and not repository.is_committed(verdict.snapshot.run, verdict.snapshot.id):
                verdict.damage, verdict.deleted = [], True
            verdict.damage.sort(key=lambda damage: damage.key or "")
            yield verdict


def _check_metadata(repository: Repository, verdict: Verdict) -> _Described:
    """Check all but the shards and the values."""
    snapshot, parts = verdict.snapshot, Parts(repository, verdict.snapshot)
    run, id, read, sound = snapshot.run, snapshot.id, list[Part](), list[Part]()
    lost: set[str] = set()

    def check_part(rank: int) -> None:
        with _noting_damage(verdict, keys.part_key(run, id, rank)):
            read.append(parts[rank])
            for key, expected in array_documents(parts[rank], run, id).items():
                with _noting_damage(verdict, key):
                    if (found := repository.store.read(key, len(expected) + 1)) != expected:
                        fault = "is missing" if found is None else "is not what was written"
                        raise DamageError(f"{repository.where(key)} {fault}")

    def check_shared(name: str) -> None:
        lost.add(name)
        with _noting_damage(verdict, keys.shared_key(run, id, name)):
            parts.documents.read_shared([name])
            lost.remove(name)

    if isinstance(snapshot.commit.parts, Indexed):
        with _noting_damage(verdict, keys.shared_key(run, id, snapshot.commit.parts.index)):
            _ = parts.index
    repository.each(check_part, range(0 if verdict.damage else len(parts)))
    repository.each(check_shared, list({name for part in read for name in part.shared}))
    for part in (part for part in read if reference_in(part.table) not in lost):
        with _noting_damage(verdict, keys.part_key(run, id, part.rank)):
            parts.layout(part.rank)
            sound.append(part)
    shards = [shard for part in sound for shard in shards_of(part)]
    return _Described(verdict, parts, shards, len(sound) == len(parts) and not lost)


@contextlib.contextmanager
def _noting_damage(verdict: Verdict, key: str | None) -> Iterator[None]:
    try:
        yield
    except (DamageError, NotFoundError) as error:
        verdict.damage.append(Damage(str(error), key))


def _check_whole(repository: Repository, described: _Described) -> None:
    """The values must be well formed. Every tensor that they refer to must be listed, and its pieces must cover it."""
    from ckptd.reading.catalog import Catalog, Source  # and so NumPy, which the shards need not wait for
    from ckptd.reading.contents import contents

    verdict, parts = described.verdict, described.parts
    with _noting_damage(verdict, None):
        root, _ = contents(catalog := Catalog(repository, verdict.snapshot, parts=parts))
        for item in root.names:
            for tree, held in root.trees(item).items():
                root.count_values(item, {tree: held}, versions=False)
        tensors = (
            each for entry in root.walk(to_tensors=True) for _, each in entry.versions if isinstance(each, Source)
        )
        for source in tensors:
            if 0 not in source.tensor.shape and not catalog.whole_piece(source):
                catalog.locate(source, Box.whole(source.tensor.shape))
