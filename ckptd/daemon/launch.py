"""A launch on this node. It gives each save to the queue of commits or that of holds, and keeps the outcomes."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable

import msgspec

from ckptd.daemon.commits import CommitQueue
from ckptd.daemon.holds.ahead import Ahead, Take
from ckptd.daemon.holds.holding import Record, Terms
from ckptd.daemon.holds.keeper import Keeper
from ckptd.daemon.holds.queue import HoldQueue
from ckptd.daemon.holds.sealing import MIXED, Here
from ckptd.daemon.holds.tending import Tender
from ckptd.daemon.holds.writer import HoldWriter
from ckptd.daemon.members import Members
from ckptd.daemon.resources import Resources
from ckptd.daemon.saving import reuse
from ckptd.daemon.saving.committer import NodeSave
from ckptd.daemon.saving.writer import PartWriter
from ckptd.daemon.session import Session
from ckptd.errors import SaveError
from ckptd.format import keys
from ckptd.format.metadata import Commit, Metrics
from ckptd.ipc import daemon_pb2 as pb
from ckptd.repository.commit import StoredSaves
from ckptd.repository.parts import Parts


class Launch:
    """The public methods are called with the lock held."""

    def __init__(
        self,
        resources: Resources,
        keeper: Keeper,
        run: str,
        id: str,
        parts: int,
        timeout: float,
        moved_on: Callable[[], None],
    ) -> None:
        self._resources, self.run, self.id, self.parts = resources, run, id, parts
        self._moved_on, self._keeper = moved_on, keeper
        self.members = members = Members(parts, timeout)
        self.outcomes: dict[int, pb.Outcome] = {}
        self._changed = threading.Condition(resources.lock)
        self._stored = StoredSaves(resources.repository, run, id)
        self._ahead = Ahead(resources, keeper, run, id)
        self.commits = CommitQueue(resources, self._stored, members, self._changed, self._conclude_commit, moved_on)
        self.chores = self.commits.chores
        here = Here(self._changed, members, lambda: self.chores.policy)
        self.holds = HoldQueue(resources, keeper, run, id, here, self._conclude_hold)
        self._stored.before_unhealthy = self.holds.commit_before
        self.commits.start(lambda: members.sessions or self.holds.saves)

    @property
    def saves(self) -> dict[int, NodeSave]:
        """Of both kinds."""
        return self.commits.saves | self.holds.saves

    def may_commit_soon(self, before: float) -> bool:
        """Whether a save that began `before` is staged here, or a launch that has ended is still at work."""
        return (self.commits.tidying and not self.members.sessions) or any(
            save.began < before
            and all(writer.staged for writer in save.writers.values())
            and all(member.saves >= save.count for member in self.members.savers)
            for save in self.saves.values()
        )

    def hold_ahead(self) -> str:
        """The id of a hold that is newer than all that the launch may yet commit, if it has one here."""
        holding = self._keeper.find(self.run, self.id)
        hold = holding.newest if holding else None
        if holding and hold and hold.count > max([holding.committed, *self.saves]):
            return holding.id(hold.count)
        return ""

    def check_stall(self) -> None:
        """While the store holds up the commits, give them an outcome before a client blames the daemon."""
        for count, failure in self.commits.stalled().items():
            self.outcomes.setdefault(count, pb.Outcome(save=count, failure=failure))

    def status(self) -> list[pb.SaveStatus]:
        return [
            pb.SaveStatus(
                run=self.run,
                id=self._stored.id(count),
                step=save.step,
                age_seconds=time.monotonic() - save.began,
                bytes=sum(writer.part.stored_bytes for writer in save.writers.values() if writer.part),
                durable_bytes=sum(writer.durable_bytes for writer in save.writers.values()),
                awaited=[rank for rank in range(self.parts) if not save.is_durable(rank)],
            )
            for count, save in self.saves.items()
        ]

    def terms(self, session: Session) -> Terms:
        return Terms(self.parts, self.members.timeout, session.user)

    def join(self, session: Session, parts_here: int = 0) -> None:
        session.launch = self.id
        self.members.join(session, parts_here)
        self.holds.members_changed()

    def expect_restore(self, session: Session, take: Take) -> bool:
        """Whether a rank that has just joined may be about to restore from other nodes. If so, get ready for that."""

        def tender() -> Tender | None:
            return self.holds.tender(self.terms(session)) if session.rank in self.members.sessions else None

        if likely := self.parts > 1 and keys.order(self.id)[0] > 1 and not session.saves:
            self.chores.put_first(functools.partial(self._ahead.expect, session.rank, tender, take))
            self._changed.notify_all()
        return likely

    def leave(self, session: Session) -> None:
        reason = self.members.leave(session)
        for writer in session.writers.values():
            writer.let_go()
            if not writer.staged:
                writer.fail(reason)
        if session.rank < self.parts and self.members.spans_nodes and not session.closed:
            record = self._stored.record_failure
            self.chores.put_first(lambda: record(session.saves + 1, session.rank, reason, onward=True))
        self.holds.members_changed()
        self._changed.notify_all()

    def writer(self, session: Session, count: int, hold: bool | None = None) -> PartWriter:
        """The session's part of a save, which begins with the first call. That says if it is a `hold`, if it knows."""
        if count in session.writers:
            return session.writers[count]
        known, id, changed = self.saves.get(count), self._stored.id(count), self.commits.writer_changed
        save, held = known or NodeSave(count), count in self.holds.saves if known else bool(hold)
        if held:
            holding = self.holds.tender(self.terms(session)).holding
            writer: PartWriter = HoldWriter(holding, self._keeper.budget, count, session.rank, changed)
        else:
            shared = save.shared if self.parts > 1 else None
            writer = PartWriter(self._resources, self.run, id, session.rank, shared, changed)
        last = session.writers.get(count - 1)
        writer.follows = last.follows if isinstance(last, HoldWriter) else count - 1
        session.writers[count] = writer
        session.saves = max(session.saves, count)
        if (count <= self.commits.resolved and not (held and known)) or (count <= self.holds.resolved and not known):
            writer.fail(f"rank {session.rank} came too late: this save, or a later one of the job, had already ended")
            self.outcomes.setdefault(count, pb.Outcome(save=count, failure=writer.failure))
            session.wake()
        else:
            save.writers[session.rank] = writer
            self.holds.in_flight.add(count)
            if held:
                self.holds.add(save, self.terms(session))
                with contextlib.suppress(SaveError):  # so that late metrics find it. Its writers meet any failure.
                    holding.hold(count)
            else:
                self.commits.saves[count] = save
            if hold is not None and hold != held:
                writer.fail(MIXED)
            elif hold is False and (others := self._keeper.find(self.run, self.id)):
                others.fail(count, MIXED)
        if not held:
            reuse.offer(session.writers, count, session.policy, self._stored)
        reuse.forget_old(session.writers, count, session.unknown_from, held=held)
        self._changed.notify_all()
        return writer

    def admit(self, session: Session, count: int, nbytes: int) -> bool:
        """Whether a hold may have slots yet. One waits for the last, so that a node never needs room for three."""
        try:
            if count in self.holds.saves and not session.writers[count].failure:
                holding = self.holds.tender(self.terms(session)).holding
                here = self.members.parts_here
                self._keeper.budget.claim(holding, {session.rank: nbytes}, here * (2 if here < self.parts else 1))
                return count == min(self.holds.saves)
        except SaveError as error:
            session.writers[count].fail(str(error))
        return True

    def acknowledge(self, session: Session, unknown_from: int) -> None:
        session.unknown_from = unknown_from
        known = min(member.unknown_from for member in (session, *self.members.savers))
        for count in [count for count in self.outcomes if count < known]:
            del self.outcomes[count]

    def report(self, session: Session, snapshot: str, metrics: Metrics) -> None:
        if self._keeper.report(self.run, snapshot, metrics):
            return
        after = min(keys.order(snapshot)[2], session.saves) if keys.launch_of(snapshot) == self.id else 0
        self.chores.report(session, snapshot, metrics, after)

    def _conclude_commit(self, count: int, result: Commit | str) -> None:
        self.holds.in_flight.discard(count)
        if holding := self._keeper.find(self.run, self.id):
            holding.moved()
        if isinstance(result, str):
            self.outcomes[count] = pb.Outcome(save=count, failure=result)
        else:
            self.outcomes[count] = pb.Outcome(save=count, commit=msgspec.json.encode(result))
            self._keeper.committed(self.run, result)

    def _conclude_hold(self, count: int, result: Record | str, parts: Parts | None) -> None:
        if isinstance(result, str):
            self.outcomes[count] = pb.Outcome(save=count, failure=result)
        else:
            self.outcomes[count] = pb.Outcome(save=count, commit=msgspec.json.encode(result.commit), held=True)
            self._stored.note_hold(count)
            self._stored.before = parts
        self._changed.notify_all()
        self._moved_on()
