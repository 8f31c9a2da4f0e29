"""One rank's part of one save, on its way from slots to the store."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import msgspec

from ckptd.daemon.memory.pool import Arena, Slot
from ckptd.daemon.resources import Resources, explain
from ckptd.daemon.saving.nan_search import NanSearch
from ckptd.errors import UsageError
from ckptd.format import compression, keys
from ckptd.format.dtypes import DTYPES
from ckptd.format.metadata import Part, parse, seal
from ckptd.format.shard import HEADER, Array, digest
from ckptd.format.shared import set_aside
from ckptd.ipc import daemon_pb2 as pb
from ckptd.repository import removal


class Written(NamedTuple):
    key: str
    stamp: str
    array: Array


class PartWriter:
    """The public methods are called with the lock held, except `reserve`."""

    def __init__(
        self, resources: Resources, run: str, id: str, rank: int, shared: set[str] | None, changed: Callable[[], None]
    ) -> None:
        """`shared` has the documents that this node's writers of the save have taken on. An only part has none."""
        self._resources, self._run, self._id, self._rank = resources, run, id, rank
        self._folder, self._shared, self._changed = keys.part_folder(run, id, rank), shared, changed
        self.part: Part | None = None
        self.header = b""
        self.staged = False
        self.document: bytes | None = None
        """The part's metadata, once all of the part is durable."""
        self.failure: str | None = None
        self.durable_bytes = self._written_bytes = self._reused_bytes = 0
        self.written: dict[tuple[str, int], Written] = {}
        self.reusable: dict[tuple[str, int], Written] = {}
        """What an earlier save wrote."""
        self.may_reuse: Callable[[], bool] = lambda: True
        """Asked only about a shard that is unchanged, since it may take a request."""
        self.follows = 0
        """The count of the rank's last save before this one that was not a hold."""
        self.jobs = 0
        self._queued = 0
        self._steps = 0
        self._slots: list[Slot] = []
        self._unfilled: set[int] = set()
        self._shards: Sequence[pb.Shard] = ()
        self._finishing = self._discard = self._client_done = False

    @property
    def progress(self) -> int:
        """Changes when the part moves on, or the writes ahead of it in the queue do."""
        return self._steps + (self._resources.jobs_finished if self._queued else 0)

    @property
    def holds_slots(self) -> bool:
        return bool(self._unfilled)

    def with_bytes(self, outcome: pb.Outcome) -> pb.Outcome:
        """The save's outcome as this rank is told of it."""
        own = pb.Outcome(written_bytes=self._written_bytes, reused_bytes=self._reused_bytes)
        own.MergeFrom(outcome)
        return own

    def reserve(self, arena: Arena, first: int, sizes: Sequence[int]) -> list[Slot]:
        if first > len(self._slots) or not all(
            HEADER < s <= HEADER + self._resources.pool.largest_shard for s in sizes
        ):
            raise UsageError("the slots that were asked for do not fit this daemon")
        if first == len(self._slots) and sizes and not self.failure:
            taken = self._resources.pool.take(arena, sizes)
            with self._resources.lock:
                self._unfilled.update(range(len(self._slots), len(self._slots) + len(taken)))
                self._slots += taken
                self._steps += len(taken)
                if self._client_done:
                    self.let_go()
        return self._slots[first:]

    def stage(self, request: pb.StageRequest) -> None:
        if request.HasField("contents") and not self.part and not self.failure:
            self.part = parse(request.contents.part, Part, "the part")
            if not self.part or self.part.rank != self._rank or not set(self.part.arrays) <= set(DTYPES):
                self.part = None
                raise UsageError("the part does not belong to this rank, or has an unknown dtype")
            self._nan = NanSearch(self.part)
            self._shards, self.header = list(request.contents.shards), request.contents.header
            for array in self.part.arrays.values():
                array.digests = [""] * array.chunks
                array.lengths = None if array.lengths is None else [array.chunk_bytes] * array.chunks
        for number in request.filled:
            if number in self._unfilled:
                self._unfilled.remove(number)
                hashed = self._resources.hashers.submit(self._hash_shard, number)
                self._submit(functools.partial(self._write_shard, number, hashed), self._slots[number], after=hashed)
        if request.HasField("closing") and self.part and not self.staged:
            if self._unfilled or len(self._slots) != sum(array.shards for array in self.part.arrays.values()):
                raise UsageError("the part was closed before all its shards were filled")
            self.part.fingerprints, self.staged = msgspec.Raw(msgspec.json.encode(request.closing.fingerprints)), True
            for dtype in self.part.arrays:
                self._submit(functools.partial(self._write_array, dtype))
        self._advance()

    def let_go(self) -> None:
        """The client has stopped writing, so the slots that it did not fill are safe to reuse."""
        self._client_done = True
        while self._unfilled:
            self._resources.pool.give_back(self._slots[self._unfilled.pop()])

    def fail(self, reason: str) -> None:
        """Write no more, and remove what was written, unless it is a whole part: another node may be committing it."""
        if not self.failure:
            self.failure, self._discard = reason, bool(self.part) and not self._finishing
        self._advance()

    def _advance(self) -> None:
        self._steps += 1
        if not self.jobs and self._discard:
            self._discard = False
            self._submit(self._clear, always=True)
        elif not self.jobs and self.staged and not self._finishing and not self.failure:
            self._finishing = True
            self._submit(self._publish)
        self._changed()

    def _submit(
        self,
        job: Callable[[], None],
        slot: Slot | None = None,
        *,
        always: bool = False,
        after: Future[Array] | None = None,
    ) -> None:
        def run() -> None:
            failure = None
            with self._resources.lock:
                self._queued -= 1
            try:
                if always or not self.failure:
                    job()
            except Exception as error:
                failure = f"rank {self._rank}: {explain(error)}"
            with self._resources.lock:
                self.jobs -= 1
                self._count_job()
                if slot:
                    self._resources.pool.give_back(slot)
                if failure and not always:
                    self.fail(failure)
                else:
                    self._advance()

        self.jobs += 1
        self._queued += 1
        if after:
            after.add_done_callback(lambda _: self._enqueue(run))
        else:
            self._enqueue(run)

    def _enqueue(self, job: Callable[[], None]) -> None:
        self._resources.writers.submit(job)

    def _count_job(self) -> None:
        self._resources.jobs_finished += 1

    def _clear(self) -> None:
        removal.clear(self._resources.store, self._folder)

    def _write_array(self, dtype: str) -> None:
        assert self.part
        self._resources.store.write(keys.array_key(self._folder, dtype), self.part.arrays[dtype].zarr_json(dtype))

    def _hash_shard(self, number: int) -> Array:
        assert self.part
        shard, slot = self._shards[number], self._slots[number]
        array = self.part.arrays[shard.dtype]
        if not self.failure:  # or it will not be written
            chunks, whole = array.chunks_of(shard.index), slot.view[: array.slot_bytes(shard.index)]
            digests = array.digests[chunks.start : chunks.stop] = self._inspect(shard, array, whole[HEADER:])
            self._resources.pool.remember(slot, digests, array.chunk_bytes)
        return array

    def _write_shard(self, number: int, hashed: Future[Array]) -> None:
        self._put_shard(self._shards[number], hashed.result(), self._slots[number])

    def _put_shard(self, shard: pb.Shard, array: Array, slot: Slot) -> None:
        key = keys.shard_key(self._folder, shard.dtype, shard.index)
        stamp = reused = self._reuse(shard, array, key)
        if not stamp:
            with self._resources.compressing if array.lengths else contextlib.nullcontext():
                whole = slot.view[: array.slot_bytes(shard.index)]
                stamp = self._resources.store.write(key, shard_object(shard.dtype, shard.index, array, whole))
        with self._resources.lock:
            self.written[shard.dtype, shard.index] = Written(key, stamp, array)
            self.durable_bytes += (size := array.object_bytes(shard.index))
            if reused:
                self._reused_bytes += size
                self._resources.totals.reused_bytes += size
            else:
                self._written_bytes += size
                self._resources.totals.written_bytes += size

    def _reuse(self, shard: pb.Shard, array: Array, key: str) -> str | None:
        """Share an earlier save's object, if it has room for as many chunks, and the same ones."""
        earlier = self.reusable.get((shard.dtype, shard.index))
        chunks = slice(shard.index * array.shard_chunks, (shard.index + 1) * array.shard_chunks)
        if not earlier or earlier.array.shard_chunks != array.shard_chunks:
            return None
        if earlier.array.digests[chunks] != array.digests[chunks] or not self.may_reuse():
            return None
        if array.lengths and earlier.array.lengths:
            array.lengths[chunks] = earlier.array.lengths[chunks]
        return self._resources.store.reuse(earlier.key, earlier.stamp, key)

    def _inspect(self, shard: pb.Shard, array: Array, data: memoryview) -> list[str]:
        """Pad a shard's last chunk, note any NaN, and return the digests."""
        used = min(len(data), array.nbytes - shard.index * array.shard_bytes)
        data[used:] = bytes(len(data) - used)
        digests = []
        for start in range(0, len(data), array.chunk_bytes):
            stop = start + array.chunk_bytes
            digests.append(digest(data[start:stop]))
            low, high = max(start, shard.checked_start), min(stop, shard.checked_stop)
            if low < high:
                self._nan.look(shard.dtype, shard.index * array.shard_bytes + low, data[low:high])
        return digests

    def _publish(self) -> None:
        assert self.part
        self.part.nan, self.part.watched_nan = (sorted(self._nan.found[each]) for each in ("vital", "watched"))
        self.document, self.reusable = self._put_part(self.part), {}

    def _put_part(self, part: Part) -> bytes:
        if self._shared is not None:
            part, documents = set_aside(part)
            with self._resources.lock:
                new = [(name, data) for name, data in documents.items() if name not in self._shared]
                self._shared.update(documents)
            self._resources.store.each(lambda each: self._share(*each), new)
        document = seal(part, group=True)
        self._resources.store.publish(keys.part_key(self._run, self._id, self._rank), document)
        return document

    def _share(self, name: str, document: bytes) -> None:
        """If another node has written it, that node's part, which the commit awaits, will show that it is durable."""
        if self._resources.store.read(key := keys.shared_key(self._run, self._id, name), 1) is None:
            self._resources.store.publish(key, document)


def shard_object(dtype: str, shard: int, array: Array, slot: memoryview) -> memoryview:
    """A shard as it is stored: the slot itself, or a compressed copy, whose chunks' lengths are recorded in `array`."""
    if array.lengths:
        stored, step = bytearray(HEADER), array.chunk_bytes
        for index, chunk in enumerate(array.chunks_of(shard)):
            data = compression.compress(slot[HEADER + index * step :][:step], DTYPES[dtype].size)
            array.lengths[chunk] = len(data)
            stored += data
        slot = memoryview(stored)
    slot[:HEADER] = array.header(shard)
    return slot
