"""The slots: shared memory under one budget, kept warm between saves, and doubling as a cache of chunks.

Each session has an arena of its own, so no client can write to another's slots. Memory moves between live clients
only by being freed and allocated anew. An arena passes to another client once its writer has gone.
"""

import contextlib
import itertools
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from ckptd.errors import DaemonError
from ckptd.format.shard import CHUNK, HEADER, PAGE, SHARD
from ckptd.ipc.slots import Mapping, new_arena
from ckptd.system.headroom import free_memory, memory_limit
from ckptd.system.memory import HUGE_PAGE
from ckptd.system.units import format_size


@dataclass(eq=False)
class Arena:
    id: int
    descriptor: int
    user: int
    holder: tuple[str, int]
    """The run and rank that use it, or last did."""
    wake: Callable[[bytes], None] | None = None
    """Tells the holder to call Reserve or Poll again, by its first letter. None once the holder has gone."""
    slots: dict[int, "Slot"] = field(default_factory=dict)
    plan: Counter[int] = field(default_factory=Counter)
    """How many slots of each size one save takes."""
    top: int = 0
    total: int = 0
    busy: int = 0
    waiting: bool = False
    restore_bytes: int = 0
    """The host memory that a restore of its last save would allocate."""


@dataclass(eq=False)
class Slot:
    arena: Arena
    offset: int
    size: int
    mapping: Mapping | None = None
    digests: Sequence[str] = ()
    taken: bool = True
    kept: bool = False
    """It is part of a hold, and so neither busy nor idle once it has been given back."""

    @property
    def view(self) -> memoryview:
        assert self.mapping
        return self.mapping.view


def slot_size(object_bytes: int) -> int:
    """Few sizes, so that a slot still fits after the state has grown a little."""
    return HEADER + (1 << (max(object_bytes - HEADER, PAGE) - 1).bit_length())


def _shard_within(room: int) -> int:
    return min(SHARD, 1 << ((room // 8).bit_length() - 1))


class Pool:
    def __init__(self, budget: int, lock: threading.RLock) -> None:
        self.budget, self._lock = budget, lock
        self.largest_shard = _shard_within(budget)
        self._margin = max(memory_limit() - budget, 0) // 2
        self._room = self._available = budget
        """At the last look: how much the slots may take in all, and how much would be free without them."""
        self.arenas: dict[int, Arena] = {}
        self._ids = itertools.count(1)
        self._idle: dict[Slot, None] = {}  # least recently used first
        self.kept = 0
        self._chunks: dict[tuple[int, str], tuple[Slot, int]] = {}

    @property
    def total(self) -> int:
        return sum(arena.total for arena in self.arenas.values())

    @property
    def keepable(self) -> int:
        """The most that holds may take, so that a commit always has slots to stream through."""
        return self._room - 2 * slot_size(self.largest_shard + HEADER)

    @property
    def has_room(self) -> bool:
        return self.total + slot_size(self.largest_shard + HEADER) <= self._room

    def shard_for_newcomer(self) -> int:
        """Smaller shards while memory is short, so that several still fit."""
        with self._lock:
            self._measure()
            return min(self.largest_shard, _shard_within(max(self._room, 8 * CHUNK)))

    def trim(self) -> None:
        """Give idle slots back to the system if it is running short, as when a trainer has grown."""
        with self._lock:
            if not self._idle:
                return
            self._measure()
            # Not as soon as they exceed the room, or a trainer whose use goes up and down would keep them cold.
            if self._available - self.total < min(self.total, self._margin) // 2:
                while self._idle and self.total > self._room:
                    self._evict(next(iter(self._idle)), None)

    def attach(
        self, user: int, holder: tuple[str, int], wake: Callable[[bytes], None], *, inherit: bool = True
    ) -> Arena:
        with self._lock:
            free = [arena for arena in self.arenas.values() if inherit and not arena.wake and arena.user == user]
            if free:
                arena = max(free, key=lambda a: (a.holder == holder, a.holder[0] != holder[0], a.total))
            else:
                arena = Arena(next(self._ids), new_arena(), user, holder)
                self.arenas[arena.id] = arena
            arena.holder, arena.wake = holder, wake
            return arena

    def detach(self, arena: Arena, *, keep: bool = True) -> None:
        """The holder can no longer write to the arena. With `keep`, its chunks stay for a restart."""
        with self._lock:
            arena.wake, arena.waiting = None, False
            for slot in [] if keep else self.idle(arena):
                self._free(slot)
            self._close_if_empty(arena)

    def idle(self, arena: Arena) -> list[Slot]:
        return [slot for slot in self._idle if slot.arena is arena]

    def take(self, arena: Arena, object_sizes: Sequence[int]) -> list[Slot]:
        """Slots for as many of the first sizes as can be had now. The arena is woken when it is worth asking again."""
        taken: list[Slot] = []
        with self._lock:
            # One slot's worth is always left for a newcomer, and those at work share the rest evenly.
            working = sum(bool(other is arena or other.busy or other.waiting) for other in self.arenas.values())
            share = (max(self._room, self.total) - self.kept - slot_size(self.largest_shard + HEADER)) // working
            warm: dict[int, list[Slot]] = {}
            for slot in reversed(self.idle(arena)):
                warm.setdefault(slot.size, []).append(slot)
            cold_bytes, measured = 0, False
            for size in map(slot_size, object_sizes):
                if arena.busy and arena.busy + size > share:
                    break
                if fitting := [slot for slot in warm.get(size, ()) if slot in self._idle]:
                    self._withdraw(fitting[-1])
                    arena.busy, fitting[-1].taken = arena.busy + size, True
                    taken.append(fitting[-1])
                    continue
                if cold_bytes >= SHARD or not self._may_grow(arena, size):
                    break
                if not measured:
                    measured = True
                    self._measure()
                if not self._make_room(arena, size):
                    break
                taken.append(self._add(arena, size))
                cold_bytes += size
            arena.waiting = not taken
        self._allocate(taken)
        return taken

    def warm(self, arena: Arena) -> bool:
        """Allocate a little more of the arena's plan, out of memory that nobody is using. True if there was any."""
        with self._lock:
            missing = arena.plan - Counter(slot.size for slot in arena.slots.values())
            added: list[Slot] = []
            self._measure()
            for size in missing.elements():
                if sum(slot.size for slot in added) >= SHARD or self.total + size > self._room:
                    break
                added.append(self._add(arena, size))
        self._allocate(added)
        for slot in added:
            self.give_back(slot)
        return bool(added)

    def give_back(self, slot: Slot) -> None:
        with self._lock:
            slot.arena.busy, slot.taken = slot.arena.busy - slot.size, False
            self._settle(slot)

    def keep(self, slot: Slot) -> None:
        """Leave a slot that has been taken as it is, until `release`."""
        with self._lock:
            slot.kept, self.kept = True, self.kept + slot.size

    def release(self, slot: Slot) -> None:
        with self._lock:
            slot.kept, self.kept = False, self.kept - slot.size
            self._settle(slot)

    def remember(self, slot: Slot, digests: Sequence[str], chunk_bytes: int) -> None:
        """Note which chunks a slot holds after its header."""
        with self._lock:
            slot.digests = digests
            for index, digest in enumerate(digests):
                if not ((known := self._chunks.get((slot.arena.user, digest))) and known[0].kept):
                    self._chunks[slot.arena.user, digest] = slot, slot.offset + HEADER + index * chunk_bytes

    def find(self, user: int, digests: Iterable[str]) -> dict[str, tuple[Slot, int]]:
        """Those of the chunks that are in the user's arenas, each with its slot and its offset in the arena."""
        with self._lock:
            return {digest: self._chunks[user, digest] for digest in digests if (user, digest) in self._chunks}

    def _settle(self, slot: Slot) -> None:
        if not (slot.taken or slot.kept):
            self._idle[slot] = None
            if not slot.mapping:
                self._free(slot)
        for arena in self.arenas.values():
            if arena.waiting and arena.wake:
                arena.wake(b"R")

    def _measure(self) -> None:
        """Slots leave as much free as they take, or else half of what the budget leaves of the memory limit."""
        # Those that are yet to be backed with pages still count as free.
        backed = sum(slot.size for arena in self.arenas.values() for slot in arena.slots.values() if slot.mapping)
        with contextlib.suppress(OSError):  # out of descriptors, so the last look stands
            self._available = free_memory() + backed
        self._room = min(self.budget, max(self._available // 2, self._available - self._margin))

    def _may_grow(self, arena: Arena, size: int) -> bool:
        # Room for two saves: a client that outruns the store waits, and does not fill the budget.
        fitting = sum(slot.size == size and not slot.kept for slot in arena.slots.values())
        return size not in arena.plan or fitting < 2 * arena.plan[size]

    def _make_room(self, arena: Arena, size: int) -> bool:
        fair = self._room // sum(bool(other is arena or (other.wake and other.total)) for other in self.arenas.values())

        def expendable(slot: Slot) -> bool:
            if slot.arena is arena:
                return slot.size not in arena.plan
            return not slot.arena.wake or (slot.arena.total > fair >= arena.total + size)

        while self.total > self.kept and self.total + size > self._room:
            # A client with nothing in flight has nothing of its own to wait for, so it may take any idle slot.
            victim = next(itertools.chain(filter(expendable, self._idle), () if arena.busy else self._idle), None)
            if victim is None:
                return False
            self._evict(victim, arena)
        if size > self._available:
            raise DaemonError(
                f"the daemon needs {format_size(size)} for a slot, and only {format_size(self._available)} of memory "
                "is free on the machine or in its cgroup"
            )
        return True

    def _evict(self, slot: Slot, taker: Arena | None) -> None:
        self._free(slot)
        if slot.arena is not taker and slot.arena.wake:
            slot.arena.wake(b"P")  # so that it unpins the slot now, and not at its next save

    def _add(self, arena: Arena, size: int) -> Slot:
        slot = arena.slots[arena.top] = Slot(arena, arena.top, size)
        arena.top += -(-size // HUGE_PAGE) * HUGE_PAGE
        arena.total += size
        arena.busy += size
        return slot

    def _allocate(self, slots: list[Slot]) -> None:
        """Back new slots with pages, here rather than at a client's first touch: they are then charged to the
        daemon's cgroup, and a shortage is an error rather than a bus error."""
        for slot in slots:
            try:
                if not slot.mapping:
                    slot.mapping = Mapping(slot.arena.descriptor, slot.offset, slot.size, allocate=True)
            except OSError as error:
                for each in slots:
                    self.give_back(each)
                raise DaemonError(
                    f"the daemon cannot allocate a slot of {format_size(slot.size)} ({error.strerror}); "
                    f"lower its budget of {format_size(self.budget)} with CKPTD_BUDGET"
                ) from error

    def _withdraw(self, slot: Slot) -> None:
        del self._idle[slot]
        for digest in slot.digests:
            if self._chunks.get((slot.arena.user, digest), (None,))[0] is slot:
                del self._chunks[slot.arena.user, digest]
        slot.digests = ()

    def _free(self, slot: Slot) -> None:
        self._withdraw(slot)
        if slot.mapping:
            slot.mapping.close(free=True)
        del slot.arena.slots[slot.offset]
        slot.arena.total -= slot.size
        self._close_if_empty(slot.arena)

    def _close_if_empty(self, arena: Arena) -> None:
        if not arena.wake and not arena.slots and arena.id in self.arenas:
            del self.arenas[arena.id]
            os.close(arena.descriptor)
