"""Chunks for restores: found in the slots, or read from the store once for all the ranks that need them."""

import contextlib
import threading
import time
from collections.abc import Iterable

from ckptd.daemon.holds.finding import Read
from ckptd.daemon.memory.pool import Arena, Slot
from ckptd.daemon.memory.spare import RESTART_PATIENCE
from ckptd.daemon.resources import Resources
from ckptd.daemon.session import Session
from ckptd.errors import CkptdError, NotFoundError, UsageError
from ckptd.format import keys
from ckptd.format.shard import HEADER, SHARD
from ckptd.ipc import daemon_pb2 as pb
from ckptd.reading.spans import Span
from ckptd.system.threads import run_each

_ROOM_PATIENCE = 5.0
"""Seconds that a rank waits for slower ones to make room, before it reads for itself."""
_MOST_AHEAD, _STREAMS = 1 << 30, 4


class Fetcher:
    def __init__(self, resources: Resources) -> None:
        self._resources, self._pool = resources, resources.pool
        self._changed = threading.Condition(resources.lock)
        self._needs: dict[Session, set[str]] = {}
        self._arenas: dict[int, Arena] = {}
        """By user, for as long as one of theirs is restoring."""
        self._loading: set[tuple[int, str]] = set()
        self._pinned: set[Slot] = set()
        self._starved: set[Arena] = set()
        """Those that have waited for room in vain. They wait only once, or a restore would wait for every span."""
        self._expected: set[Session] = set()
        """Those that have yet to say what they need, so that their needs are only a guess."""

    def expect(self, session: Session) -> None:
        with self._changed:
            self._expected.add(session)

    def expect_none(self) -> None:
        """Free what has been fetched on a guess."""
        with self._changed:
            for session in list(self._expected):
                self.locate(session, ())

    def fetch_ahead(self, session: Session, spans: list[Span], held: Read) -> None:
        """Fetch what an expected session is likely to need, into memory that is free, for as long as it may need it."""

        def fetch(span: Span) -> None:
            with self._changed:
                if self._needs.get(session, set()).isdisjoint(span.digests):
                    return
                pinned = sum(slot.size for slot in self._pinned) + _STREAMS * span.nbytes
                room = self._pool.has_room and pinned <= min(self._pool.budget // 4, _MOST_AHEAD)
            if not room or not self.fetch(session, pb.FetchRequest(**span._asdict()), held).places:
                raise NotFoundError("the rest is left to the session")

        with self._changed:
            if session not in self._expected:
                return
            self._needs.setdefault(session, set()).update(*(span.digests for span in spans))
        with contextlib.suppress(CkptdError):
            run_each(fetch, spans, _STREAMS)
        with self._changed:
            if not self._changed.wait_for(lambda: session not in self._expected, RESTART_PATIENCE):
                self.locate(session, ())

    def locate(self, session: Session, digests: Iterable[str], *, held: bool = False) -> pb.LocateResponse:
        """What is `held` comes through the daemon anyway, and a slot is a far shorter way than an answer to Read."""
        with self._changed:
            self._expected.discard(session)
            needs = self._needs[session] = set(digests)
            self.release(session, ())
            found = self._pool.find(session.user, needs)
            others = set().union(*(n for s, n in self._needs.items() if s is not session and s.user == session.user))
            shared = (needs if held else needs & others) - found.keys() | {
                d for d, (slot, _) in found.items() if slot in self._pinned
            }
            return pb.LocateResponse(places=_places(found), shared=shared)

    def fetch(self, session: Session, span: pb.FetchRequest, held: Read | None = None) -> pb.FetchResponse:
        """`held` reads from a hold, in the store's place."""
        run, _, rest = span.key.partition("/")
        if not (run == session.run and keys.ID.fullmatch(rest.partition("/")[0]) and "/" in rest):
            raise UsageError(f"{span.key!r} is not in a snapshot of run {session.run!r}")
        if not keys.is_snapshot_object(span.key) or not 0 < span.chunk_bytes * len(span.digests) <= SHARD:
            raise UsageError(f"{span.key!r} is not a shard, or the range is empty or too long")
        if span.lengths and (len(span.lengths) != len(span.digests) or sum(span.lengths) > 2 * SHARD):
            raise UsageError(f"the lengths of the chunks of {span.key!r} are impossible")
        claims = {(session.user, digest) for digest in span.digests}
        with self._changed:
            self._changed.wait_for(lambda: not claims & self._loading)
            found = self._pool.find(session.user, span.digests)
            missing = [index for index, digest in enumerate(span.digests) if digest not in found]
            if not missing or not self._needs.get(session):
                return pb.FetchResponse(places=_places(found))
            self._loading |= claims
            if session.user not in self._arenas:
                self._arenas[session.user] = self._pool.attach(session.user, ("", 0), self._wake, inherit=False)
            arena = self._arenas[session.user]
        try:
            whole = Span(span.key, span.offset, span.chunk_bytes, list(span.digests), list(span.lengths))
            self._load(arena, whole.cut(missing[0], missing[-1] + 1), held)
        finally:
            with self._changed:
                self._loading -= claims
                self.release(session, ())
        return pb.FetchResponse(places=_places(self._pool.find(session.user, span.digests)))

    def release(self, session: Session, digests: Iterable[str]) -> None:
        with self._changed:
            self._needs.get(session, set()).difference_update(digests)
            self._needs = {each: needs for each, needs in self._needs.items() if needs}
            for slot in [s for s in self._pinned if all(n.isdisjoint(s.digests) for n in self._needs.values())]:
                self._pinned.remove(slot)
                self._pool.give_back(slot)
            working = {each.user for each in self._needs} | {user for user, _ in self._loading}
            for user in self._arenas.keys() - working:
                self._starved.discard(self._arenas[user])
                self._pool.detach(self._arenas.pop(user), keep=False)
            self._wake()

    def _wake(self, _: bytes = b"") -> None:
        self._changed.notify_all()

    def _load(self, arena: Arena, span: Span, held: Read | None) -> None:
        length, deadline = len(span.digests) * span.chunk_bytes, time.monotonic() + _ROOM_PATIENCE
        if length > self._pool.budget // 2:
            return
        while not (slots := self._pool.take(arena, [HEADER + length])):
            if arena in self._starved or time.monotonic() > deadline:
                self._starved.add(arena)
                return
            with self._changed:
                self._changed.wait(0.1)
        count = 0
        try:
            with contextlib.suppress(CkptdError):  # the client reads for itself, and meets the fault at first hand
                if held:
                    count = held(span.key, span.offset, slots[0].view[HEADER : HEADER + length]) // span.chunk_bytes
                else:
                    count = span.fetch(self._resources.store, slots[0].view[HEADER:])
        finally:
            with self._changed:
                self._resources.totals.fetched_bytes += 0 if held else span.stored_bytes(count)
                self._pool.remember(slots[0], span.digests[:count], span.chunk_bytes)
                self._pinned.add(slots[0])


def _places(found: dict[str, tuple[Slot, int]]) -> list[pb.Place]:
    return [pb.Place(digest=digest, arena=slot.arena.id, offset=offset) for digest, (slot, offset) in found.items()]
