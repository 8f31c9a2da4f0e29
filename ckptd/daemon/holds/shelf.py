"""What a run's other daemons may put and get here. A name is a kind, the id of a hold, and what else the kind needs.

put  parts/ID       the metadata of the parts that this node is to keep a copy of
get  lacking/ID     the names of their shards that it does not have yet
put  shard/ID/NAME  one of those
put  offer/ID       to rank 0's daemon: the metadata of parts that are on two nodes now
put  failure/ID     to rank 0's daemon: why they will not be
get  verdict/ID     from rank 0's daemon: the record, or the failure, or nothing if it is too early to say
put  record/ID      from rank 0's daemon to its partner
get  inventory/ID   what this node has of the launch
get  object/ID/PATH, chunks/ID/OFFSET/BYTES/PATH    a document, or a range of a shard's chunks
"""

import contextlib
import re
import time
from collections.abc import Callable, Iterator

import msgspec

from ckptd.daemon.holds.budget import Budget
from ckptd.daemon.holds.holding import Bundle, Hold, Holding, Record, decode
from ckptd.daemon.holds.room import digests_in
from ckptd.daemon.memory.pool import Arena, Slot, slot_size
from ckptd.daemon.resources import Resources
from ckptd.errors import DamageError, NotFoundError, SaveError, UsageError, printable
from ckptd.format import keys, limits
from ckptd.format.metadata import parse_part
from ckptd.format.shard import HEADER, SHARD
from ckptd.system.units import format_size

DOCUMENT = re.compile(r"(rank-[0-9]{5}|shared-[0-9a-f]{32})/zarr\.json")
_CHUNKS = re.compile(r"([0-9]{1,12})/([0-9]{1,12})/(.+)")
_LEAST_METADATA = 16 << 20
_VERDICT_WAIT = 1.0
_LULL = 0.5
"""Seconds without a request for chunks after which a restore counts as over."""
LEAD = 1.5
"""Seconds from the first sign of a restart to its first request for chunks. The writes under way end meanwhile."""


class Shelf:
    def __init__(self, resources: Resources, budget: Budget, find: Callable[[str], Holding | None]) -> None:
        """`find` gives the run's holding of a launch."""
        self._resources, self._pool, self._budget, self._find = resources, resources.pool, budget, find
        self._arena: Arena | None = None
        self._closed = False
        self._incoming = 0
        self._most_metadata = min(max(self._pool.budget // 8, _LEAST_METADATA), limits.DOCUMENT_BYTES)

    @contextlib.contextmanager
    def put(self, name: str, nbytes: int) -> Iterator[memoryview | None]:
        kind, holding, count, rest = self._parse(name)
        if kind == "shard":
            yield from self._put_shard(holding, count, rest, nbytes)
            return
        if kind not in ("parts", "offer", "failure", "record") or rest:
            raise UsageError(f"{name!r} is nothing that can be put")
        with holding.changed:
            hold = holding.holds.get(count) if kind == "record" else holding.hold(count)
            if not hold or (hold.record and kind != "record"):
                raise SaveError("this hold has already ended")
            held = sum(each.received_bytes for each in holding.holds.values())
            if self._incoming + held + nbytes > self._most_metadata:
                raise SaveError(
                    f"the metadata of holds would take more than {format_size(self._most_metadata)}, "
                    "which is all that the daemon's budget allows for it"
                )
            self._incoming += nbytes
        try:
            yield memoryview(data := bytearray(nbytes))
            self._take(kind, holding, hold, data)
        finally:
            with holding.changed:
                self._incoming -= nbytes

    @contextlib.contextmanager
    def get(self, name: str) -> Iterator[memoryview]:
        kind, holding, count, rest = self._parse(name)
        folder = keys.under(holding.run, holding.id(count))
        answer: contextlib.AbstractContextManager[memoryview]
        with holding.changed:
            if kind == "chunks" and (match := _CHUNKS.fullmatch(rest)):
                answer = holding.lend(count, f"{folder}/{match[3]}", int(match[1]), int(match[2]))
                holding.yield_for(_LULL)
            elif kind == "object" and DOCUMENT.fullmatch(rest):
                answer = memoryview(holding.document(count, f"{folder}/{rest}"))
            elif kind == "inventory":
                answer = memoryview(msgspec.msgpack.encode(holding.inventory()))
                if not count:  # only a restore asks about no hold in particular
                    holding.yield_for(LEAD)
            elif kind == "verdict":
                answer = memoryview(self._verdict(holding, count))
            elif kind == "lacking" and count in holding.holds:
                hold = holding.hold(count)
                answer = memoryview(msgspec.msgpack.encode(hold.expected.keys() - hold.shards.keys()))
            else:
                raise NotFoundError(holding.failures.get(count) or f"there is no {name!r}")
        with answer as data:
            yield data

    def close(self) -> None:
        """With the lock held."""
        self._closed = True
        if self._arena:
            self._pool.detach(self._arena, keep=False)

    def _parse(self, name: str) -> tuple[str, Holding, int, str]:
        kind, id, rest = [*name.split("/", 2), "", ""][:3]
        with self._resources.lock:
            holding = self._find(keys.launch_of(id)) if keys.ID.fullmatch(id) else None
            if not holding or holding.fenced:
                raise NotFoundError((holding and holding.fenced) or f"nothing of {id!r:.100} is held here")
        return kind, holding, keys.order(id)[2], rest

    def _take(self, kind: str, holding: Holding, hold: Hold, data: bytearray) -> None:
        if kind == "record":
            if (record := decode(data, Record)).commit.id != holding.id(hold.count) or not hold.offered:
                raise SaveError("the record is of another hold, or of one that is not whole")
            holding.accept(record)
            return
        with holding.changed:
            if kind == "failure":
                if not hold.offered:
                    holding.fail(hold.count, printable(data[:2000].decode(errors="replace")))
                return
        bundle = decode(data, Bundle)
        if not bundle.parts or not all(0 <= rank < holding.terms.parts for rank in bundle.parts):
            raise SaveError("the job has no such ranks")
        parts = [parse_part(each, rank, "a copy") for rank, each in bundle.parts.items() if kind == "parts"]
        arrays = {part.rank: part.arrays.values() for part in parts}
        sizes = {
            r: sum(slot_size(a.slot_bytes(i)) for a in each for i in range(a.shards)) for r, each in arrays.items()
        }
        if any(array.shard_bytes > SHARD or array.lengths for each in arrays.values() for array in each):
            raise SaveError("no hold has such shards")
        with holding.changed:
            if holding.hold(hold.count).record:
                raise SaveError("this hold has already ended")
            if kind == "parts":
                self._budget.claim(holding, sizes, 0)
                holding.add_parts(hold, bundle, own=False)
            else:
                hold.offers.parts |= bundle.parts
                hold.offers.shared |= bundle.shared
                hold.offers.copies |= bundle.copies
            hold.received_bytes += len(data)
            holding.progress += 1
            holding.moved()

    def _put_shard(self, holding: Holding, count: int, name: str, nbytes: int) -> Iterator[memoryview | None]:
        with holding.changed:
            hold = holding.hold(count) if count in holding.holds or count in holding.failures else None
            if not hold or not (shard := hold.expected.get(name)) or shard.nbytes != nbytes:
                raise SaveError("no part of this hold has such a shard")
            have = holding.reuse(hold, name)
        if have:
            yield None
            return
        slot = self._slot(holding, hold, nbytes)
        try:
            with slot.view[HEADER : HEADER + nbytes] as data:
                yield data
                if digests_in(data, shard.chunk_bytes) != shard.digests:
                    raise DamageError("the copy of a shard does not match its digest")
            self._pool.remember(slot, shard.digests, shard.chunk_bytes)
            self._budget.keep(holding, hold, slot, shard.digests, shard.chunk_bytes)
        finally:
            self._pool.give_back(slot)
        with holding.changed:
            self._resources.totals.received_bytes += nbytes
            holding.progress += 1

    def _slot(self, holding: Holding, hold: Hold, nbytes: int) -> Slot:
        if slot_size(HEADER + nbytes) > self._pool.budget // 4:
            raise SaveError(f"a shard of {format_size(nbytes)} does not fit; give the job's daemons the same budget")
        deadline = time.monotonic() + holding.terms.timeout
        while True:
            with holding.changed:
                if self._closed or hold.failure or time.monotonic() > deadline:
                    raise SaveError(hold.failure or "its saves have left no slot free for a copy")
                arena = self._arena or self._pool.attach(holding.terms.user, ("", 0), lambda _: None, inherit=False)
                self._arena = arena
            if slots := self._pool.take(arena, [HEADER + nbytes]):
                return slots[0]
            time.sleep(0.005)

    def _verdict(self, holding: Holding, count: int) -> bytes:
        def sealed() -> Record | None:
            hold, last = holding.holds.get(count), holding.last
            return last if last and last.count == count else hold.record if hold else None

        def over() -> bool:
            return count not in holding.holds and (count in holding.failures or count <= holding.concluded)

        holding.changed.wait_for(lambda: sealed() or over(), _VERDICT_WAIT)
        if over() and not sealed():
            raise SaveError(holding.failures.get(count, "it was not sealed"))
        return msgspec.msgpack.encode(record) if (record := sealed()) else b""
