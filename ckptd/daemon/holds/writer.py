"""One rank's part of a hold. It is hashed and checked as any other, and then stays in its slots."""

from collections.abc import Callable

from ckptd.daemon.holds.budget import Budget
from ckptd.daemon.holds.holding import Bundle, Holding
from ckptd.daemon.memory.pool import Slot
from ckptd.daemon.saving.writer import PartWriter
from ckptd.format.metadata import Part, seal
from ckptd.format.shard import Array
from ckptd.format.shared import set_aside
from ckptd.ipc import daemon_pb2 as pb


class HoldWriter(PartWriter):
    def __init__(self, holding: Holding, budget: Budget, count: int, rank: int, changed: Callable[[], None]) -> None:
        super().__init__(holding.resources, holding.run, holding.id(count), rank, None, changed)
        self._holding, self._budget, self._count = holding, budget, count

    def _enqueue(self, job: Callable[[], None]) -> None:
        self._holding.room.workers.submit(job)

    def _count_job(self) -> None:
        """Not among the store's writes, or holds would hide a store that has stalled."""
        self._holding.progress += 1

    def _put_shard(self, shard: pb.Shard, array: Array, slot: Slot) -> None:
        with self._resources.lock:
            hold = self._holding.hold(self._count)
        self._budget.keep(self._holding, hold, slot, slot.digests, array.chunk_bytes)
        with self._resources.lock:
            self.durable_bytes += array.slot_bytes(shard.index)

    def _write_array(self, dtype: str) -> None:
        """Only Zarr's readers need it."""

    def _put_part(self, part: Part) -> bytes:
        compress = any(array.lengths for array in part.arrays.values())
        for array in part.arrays.values():
            array.lengths = None
        part, shared = set_aside(part) if self._holding.terms.parts > 1 else (part, {})
        document = seal(part, group=True)
        with self._resources.lock:
            bundle = Bundle({self._rank: document}, shared, compress)
            self._holding.add_parts(self._holding.hold(self._count), bundle, own=True)
        return document

    def _clear(self) -> None:
        """Its shards go with the hold."""
