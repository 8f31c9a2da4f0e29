"""What one launch keeps on this node: its newest hold that is whole, and those on their way.

A hold is *sealed* once rank 0's daemon has heard that every part is on two nodes, and has made its *record*. Only a
record lets an older hold go.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Annotated, TypeVar

import msgspec

from ckptd.daemon.holds.room import Room, Shard, name_of
from ckptd.daemon.resources import Resources
from ckptd.errors import DaemonError, NotFoundError, SaveError
from ckptd.format import keys, limits
from ckptd.format.metadata import Commit, Metrics, Part, parse_part, seal
from ckptd.repository.retention import Policy

T = TypeVar("T")

_UNSEALED = 8
_FAILURES = 32
"""How many are remembered for the nodes that have yet to hear of them."""


class Terms(msgspec.Struct, frozen=True):
    parts: Annotated[int, msgspec.Meta(ge=1, le=limits.RANKS)]
    timeout: float
    user: int


class Record(msgspec.Struct):
    """All that it takes to commit a hold, besides its parts."""

    commit: Commit
    index: bytes
    policy: Policy

    @property
    def count(self) -> int:
        return keys.order(self.commit.id)[2]


class Bundle(msgspec.Struct):
    """The metadata of a node's parts."""

    parts: dict[int, bytes]
    shared: dict[str, bytes]
    """By digest."""
    compress: bool = False
    """Whether they are to be compressed if they are committed."""
    copies: dict[str, str] = {}
    """In an offer: by the id of the daemon that made parts, that of the one which took their copy."""


class Inventory(msgspec.Struct):
    """What a node has of a launch."""

    last: Commit | None = None
    """Of the last hold that it knows to be sealed, healthy or not."""
    newest: Commit | None = None
    """Of the last healthy one."""
    ranks: dict[int, list[int]] = {}
    """By the count of a hold, the parts that it has whole."""
    committed: int = 0


class Stored(msgspec.Struct):
    """A hold in scratch."""

    terms: Terms
    record: Record
    bundle: Bundle
    own: list[int]
    files: dict[str, str]


@dataclass(eq=False)
class Hold:
    count: int
    bundle: Bundle = field(default_factory=lambda: Bundle({}, {}))
    parts: dict[int, Part] = field(default_factory=dict)
    """Those whose shards are here, or on their way: this node's `own`, and its partner's."""
    own: set[int] = field(default_factory=set)
    names: dict[int, dict[str, str]] = field(default_factory=dict)
    """By rank and key, the name of each shard."""
    expected: dict[str, Shard] = field(default_factory=dict)
    shards: dict[str, Shard] = field(default_factory=dict)
    """Both by name."""
    offers: Bundle = field(default_factory=lambda: Bundle({}, {}))
    """On rank 0's node, the parts that are known to be on two nodes."""
    received_bytes: int = 0
    """Of metadata from other nodes."""
    offered: bool = False
    """It may have been sealed, so it stays until rank 0's daemon says that it was not."""
    record: Record | None = None
    failure: str | None = None
    reported: Metrics = field(default_factory=dict)
    file: str = ""
    began: float = field(default_factory=time.monotonic)

    def has(self, rank: int) -> bool:
        names = self.names.get(rank)
        return names is not None and all(n in self.shards and not self.shards[n].damaged for n in names.values())


class Holding:
    """The methods are called with the lock held, except `accept`."""

    def __init__(self, resources: Resources, room: Room, run: str, launch: str, terms: Terms) -> None:
        self.resources, self.room, self.run, self.launch, self.terms = resources, room, run, launch, terms
        self.changed = threading.Condition(resources.lock)
        self.on_sealed: Callable[[Holding], None] = lambda _: None
        self.holds: dict[int, Hold] = {}
        self.last: Record | None = None
        """The last to be sealed, healthy or not."""
        self.failures: dict[int, str] = {}
        self.concluded = self.committed = self._restorable = self.wanted = self.progress = 0
        """Counts: of the last hold with an outcome here, the last commit, the last healthy one, and the hold that is
        to be committed."""
        self.in_flight: set[int] = set()
        """The launch's saves on this node, of either kind."""
        self.sizes: dict[int, int] = {}
        """By rank, the slots that a part takes."""
        self.spills = False
        self.open = self.closed = self.ending = self.outdone = False
        """The launch has clients here; they said goodbye; no newer hold can come; a later launch has a hold."""
        self.fenced: str | None = None
        """Why the store no longer knows of the launch."""
        self.spent: float | None = None
        """Since when the store needs nothing more from here. The newest hold then stays only to speed up a restart."""
        self.yields_until = -math.inf
        """Until when a restore has the link, and the commit waits."""

    def id(self, count: int) -> str:
        return keys.snapshot_id(self.launch, count)

    @property
    def newest(self) -> Hold | None:
        """It may be asked for without the lock."""
        sealed = (hold for hold in list(self.holds.values()) if hold.record)
        return max(sealed, key=lambda hold: hold.count, default=None)

    def hold(self, count: int) -> Hold:
        """One that has not failed. The first call begins it, here or on the node whose copies this one keeps."""
        if reason := self.fenced or self.failures.get(count):
            raise SaveError(reason)
        if count not in self.holds:
            unsealed = [hold.count for hold in self.holds.values() if not hold.record]
            if count <= self.concluded:
                raise SaveError("this hold, or a later one of the job, had already ended")
            if len(unsealed) >= _UNSEALED and count not in self.in_flight:
                raise SaveError(f"{len(unsealed)} holds have begun on this node and not ended")
            self.holds[count] = Hold(count)
        return self.holds[count]

    def add_parts(self, hold: Hold, bundle: Bundle, *, own: bool) -> None:
        """Their shards are those that are here already, or come later."""
        for rank, document in bundle.parts.items():
            part = parse_part(document, rank, f"rank {rank}'s part")
            if rank >= self.terms.parts or hold.bundle.parts.get(rank, document) != document:
                raise SaveError(f"the job has no rank {rank}, or that has made another part")
            folder, names = keys.part_folder(self.run, self.id(hold.count), rank), {}
            for dtype, array in part.arrays.items():
                for index in range(array.shards):
                    digests = array.digests[index * array.shard_chunks : (index + 1) * array.shard_chunks]
                    name = names[keys.shard_key(folder, dtype, index)] = name_of(digests)
                    hold.expected[name] = Shard(digests, array.chunk_bytes)
                    self.reuse(hold, name)
            hold.parts[rank], hold.names[rank], hold.bundle.parts[rank] = part, names, document
            hold.own |= {rank} if own else set()
        hold.bundle.shared |= bundle.shared
        hold.bundle.compress |= bundle.compress
        self.moved()

    def reuse(self, hold: Hold, name: str) -> bool:
        """Give a hold the shard of this name, if any hold has it."""
        for other in hold, *self.holds.values():
            if (shard := other.shards.get(name)) and not shard.damaged:
                self.add_shard(hold, name, shard)
                return True
        return False

    def add_shard(self, hold: Hold, name: str, shard: Shard) -> None:
        self.room.use(shard)
        unused = hold.shards.get(name) if self.holds.get(hold.count) is hold else shard
        if self.holds.get(hold.count) is hold:
            hold.shards[name] = shard
        if unused:
            self.room.release(unused)

    def lend(self, count: int, key: str, offset: int, nbytes: int) -> contextlib.AbstractContextManager[memoryview]:
        """Whole chunks, verified. `offset` counts from the first. Enter it without the lock."""
        hold = self.holds.get(count)
        name = next((names[key] for names in hold.names.values() if key in names), "") if hold else ""
        shard = hold.shards.get(name) if hold else None
        if not shard or offset % shard.chunk_bytes or nbytes % shard.chunk_bytes or not 0 <= offset < offset + nbytes:
            raise NotFoundError(f"no such chunks of {key!r:.300} are held here")
        if offset + nbytes > shard.nbytes:
            raise NotFoundError(f"{key!r:.300} is shorter than that")
        self.room.use(shard)
        return self.room.lend(shard, offset // shard.chunk_bytes, (offset + nbytes) // shard.chunk_bytes)

    def document(self, count: int, key: str) -> bytes:
        if hold := self.holds.get(count):
            kind, _, which = key.split("/")[2].partition("-")
            for bundle in hold.bundle, hold.offers:
                if found := bundle.parts.get(int(which)) if kind == "rank" else bundle.shared.get(which):
                    return found
            if hold.record and which == getattr(hold.record.commit.parts, "index", None):
                return hold.record.index
        raise NotFoundError(f"{key!r:.300} is not held here")

    def inventory(self) -> Inventory:
        newest = self.newest
        return Inventory(
            self.last.commit if self.last else None,
            newest.record.commit if newest and newest.record else None,
            {count: list(filter(hold.has, hold.parts)) for count, hold in self.holds.items()},
            self.committed,
        )

    def accept(self, record: Record) -> None:
        """Take the news that a hold is sealed. What is to outlive the daemon is written before anything goes."""
        with self.changed:
            hold = self.holds.get(record.count)
            if not hold or hold.record:
                return
            files = {name: shard.file for name, shard in hold.shards.items() if shard.file}
            stored = Stored(self.terms, record, hold.bundle, sorted(hold.own), files)
        file = f"{self.run}/{self.launch}/{hold.count}.json" if files and not record.commit.nan else ""
        if file and self.room.scratch:
            self.room.scratch.publish(file, seal(stored))
        with self.changed:
            hold.record, hold.file = record, file
            self.last = max(record, self.last or record, key=lambda each: each.count)
            self.failures.pop(record.count, None)
            if record.commit.nan or record.count < self._restorable or self.holds.get(hold.count) is not hold:
                self.drop([hold])
            else:
                self.drop(other for other in self.holds.values() if other.count < hold.count)
                self.spent = None
                self.on_sealed(self)
            self.moved()

    def fail(self, count: int, reason: str, *, certain: bool = False) -> None:
        """`certain`: rank 0's daemon says so."""
        hold = self.holds.get(count)
        if hold and hold.record:
            return
        self.failures.setdefault(count, reason)
        if len(self.failures) > _FAILURES:
            del self.failures[next(iter(self.failures))]
        if hold:
            hold.failure = hold.failure or reason
            self.drop([hold] if certain or not hold.offered else [])
        self.moved()

    def note_commit(self, commit: Commit) -> None:
        count = keys.order(commit.id)[2]
        self.committed = max(self.committed, count)
        if not commit.nan:
            self._restorable = max(self._restorable, count)
        replaced = min(self._restorable, self.committed - 1)
        self.drop(hold for hold in self.holds.values() if hold.count <= replaced and hold.count not in self.in_flight)

    def drop(self, holds: Iterable[Hold]) -> None:
        for hold in list(holds):
            self.holds.pop(hold.count, None)
            if not hold.record:  # threads may be waiting for the one or the other
                hold.failure = hold.failure or self.fenced or "a later snapshot has taken its place"
            self.forget_file(hold)
            while hold.shards:
                self.room.release(hold.shards.popitem()[1])
        self.moved()

    def forget_file(self, hold: Hold) -> None:
        if hold.file:
            self.room.delete(hold.file)
            hold.file = ""

    def yield_for(self, seconds: float) -> None:
        self.yields_until = time.monotonic() + seconds

    def moved(self) -> None:
        self.changed.notify_all()


def decode(data: bytes | bytearray, kind: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise DaemonError(f"another daemon's message is malformed: {error!s:.200}") from None
