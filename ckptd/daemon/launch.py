"""A launch's ranks on this node, and the thread that takes its saves in order."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable

import msgspec

from ckptd.daemon.chores import Chores
from ckptd.daemon.holds.holding import Record, Terms
from ckptd.daemon.holds.keeper import Keeper
from ckptd.daemon.holds.queue import HoldQueue
from ckptd.daemon.holds.sealing import MIXED, Here
from ckptd.daemon.holds.writer import HoldWriter
from ckptd.daemon.resources import Resources, explain, log_event
from ckptd.daemon.saving import reuse
from ckptd.daemon.saving.committer import Committer, NodeSave
from ckptd.daemon.saving.writer import PartWriter
from ckptd.daemon.session import Session
from ckptd.errors import SaveError
from ckptd.format import keys
from ckptd.format.metadata import Commit, Metrics
from ckptd.ipc import daemon_pb2 as pb
from ckptd.repository.commit import StoredSaves, overtaken_by
from ckptd.repository.parts import Parts
from ckptd.repository.retention import Policy

_ORPHAN_PATIENCE = 20.0
"""Seconds that a restarted job waits for the other nodes of the launch that it replaces."""
_HOLD_PATIENCE = 3.0
"""The same for a hold, which is a single step ahead of the last."""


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
        self._resources, self.run, self.id, self.parts, self._timeout = resources, run, id, parts, timeout
        self._moved_on, self._keeper = moved_on, keeper
        self.members: dict[int, Session] = {}
        self.saves: dict[int, NodeSave] = {}
        self.outcomes: dict[int, pb.Outcome] = {}
        self.replaced = False
        """A later launch of the run has opened on this node."""
        self.finished = False
        self._changed = threading.Condition(resources.lock)
        self._stored = StoredSaves(resources.repository, run, id)
        self._committer = Committer(self._stored, parts, self._changed, self._expected_here, self._patience)
        self.chores = Chores(resources.repository, run, id, self._changed, self._warn, moved_on)
        here = Here(self._changed, self._expected_here, self._hold_patience, lambda: self.parts_here, self._policy)
        self.holds = HoldQueue(resources, keeper, run, id, here, self._conclude_hold)
        self._stored.before_unhealthy = self.holds.commit_before
        self.parts_here = 0
        self._crashed = False
        self._departed: dict[int, tuple[int, str]] = {}
        """By rank: the first save that it has no part for, and why."""
        self._failed_writers: list[PartWriter] = []
        self._resolved = self._steps = 0
        self._checked = 0.0
        self._moved = 0, 0.0
        """The progress that a client last saw, and since when."""
        threading.Thread(target=self._work, name="ckptd-launch", daemon=True).start()

    @property
    def progress(self) -> int:
        return self._steps + self.chores.progress + (self.saves[min(self.saves)].progress if self.saves else 0)

    @property
    def tidying(self) -> bool:
        return bool(self.chores) or any(writer.jobs for writer in self._failed_writers)

    def may_commit_soon(self, before: float) -> bool:
        """Whether a save that began `before` is staged here, or a launch that has ended is still at work."""
        return (self.tidying and not self.members) or any(
            save.began < before
            and all(writer.staged for writer in save.writers.values())
            and all(member.saves >= save.count for member in self.members.values() if member.rank < self.parts)
            for save in (self.saves | self.holds.saves).values()
        )

    def check_stall(self) -> None:
        """While the store holds up the launch's thread, give its saves an outcome before a client blames the daemon."""
        now, last = time.monotonic(), self._checked
        self._checked = now
        if self._moved[0] != self.progress or now > last + self._timeout / 2:  # the job may have been suspended
            self._moved = self.progress, now
        since = max([self._moved[1], *(save.looked for save in self.saves.values())])
        for count, save in self.saves.items():
            if (waited := now - max(since, save.began)) > 1.1 * self._timeout:
                where = self._resources.repository.where(self.run)
                failure = f"the store {where} has kept the daemon waiting for {waited:.3g} s"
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
            for count, save in (self.saves | self.holds.saves).items()
        ]

    def terms(self, session: Session) -> Terms:
        return Terms(self.parts, self._timeout, session.user)

    def join(self, session: Session, parts_here: int = 0) -> None:
        self.members[session.rank], session.launch = session, self.id
        self._departed.pop(session.rank, None)
        self.parts_here = max(self.parts_here, parts_here, sum(rank < self.parts for rank in self.members))
        self.holds.update(open=True, ending=bool(self._departed), closed=False)

    def leave(self, session: Session) -> None:
        reason = (
            f"rank {session.rank} {'closed its client' if session.closed else 'exited'} before it had saved its part"
        )
        for writer in session.writers.values():
            writer.let_go()
            if not writer.staged:
                writer.fail(reason)
        del self.members[session.rank]
        if session.rank < self.parts:
            self._departed[session.rank] = session.saves + 1, reason
            if self._spans_nodes and not session.closed:
                record = self._stored.record_failure
                self.chores.put_first(lambda: record(session.saves + 1, session.rank, reason, onward=True))
        self._crashed |= not session.closed
        self.holds.update(open=bool(self.members), ending=bool(self._departed), closed=not self._crashed)
        self._changed.notify_all()

    def writer(self, session: Session, count: int, hold: bool | None = None) -> PartWriter:
        """The session's part of a save, which begins with the first call. That says if it is a `hold`, if it knows."""
        if count in session.writers:
            return session.writers[count]
        known, id = self.saves.get(count) or self.holds.saves.get(count), self._stored.id(count)
        save, held = known or NodeSave(count), count in self.holds.saves if known else bool(hold)
        if held:
            holding = self.holds.tender(self.terms(session)).holding
            writer: PartWriter = HoldWriter(holding, self._keeper.budget, count, session.rank, self._writer_changed)
        else:
            shared = save.shared if self.parts > 1 else None
            writer = PartWriter(self._resources, self.run, id, session.rank, shared, self._writer_changed)
        last = session.writers.get(count - 1)
        writer.follows = last.follows if isinstance(last, HoldWriter) else count - 1
        session.writers[count] = writer
        session.saves = max(session.saves, count)
        if (count <= self._resolved and not (held and known)) or (count <= self.holds.resolved and not known):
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
                self.saves[count] = save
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
                copies = 2 if self.parts_here < self.parts else 1
                self._keeper.budget.claim(holding, {session.rank: nbytes}, self.parts_here * copies)
                return count == min(self.holds.saves)
        except SaveError as error:
            session.writers[count].fail(str(error))
        return True

    def acknowledge(self, session: Session, unknown_from: int) -> None:
        session.unknown_from = unknown_from
        known = min(
            member.unknown_from for member in self.members.values() if member.rank < self.parts or member is session
        )
        for count in [count for count in self.outcomes if count < known]:
            del self.outcomes[count]

    def report(self, session: Session, snapshot: str, metrics: Metrics) -> None:
        if self._keeper.report(self.run, snapshot, metrics):
            return
        after = min(keys.order(snapshot)[2], session.saves) if keys.launch_of(snapshot) == self.id else 0
        self.chores.report(session, snapshot, metrics, after)

    @property
    def _spans_nodes(self) -> bool:
        return sum(rank < self.parts for rank in self.members.keys() | self._departed.keys()) < self.parts

    def _warn(self, text: str) -> None:
        with self._changed:
            if 0 in self.members:
                self.members[0].notify(text, error=False)

    def _writer_changed(self) -> None:
        self._changed.notify_all()
        if self._failed_writers:
            self._failed_writers = [writer for writer in self._failed_writers if writer.jobs]
            self._moved_on()

    def _expected_here(self, count: int) -> set[int]:
        for first_missing, reason in self._departed.values():
            if count >= first_missing:
                raise SaveError(reason)
        began = (self.saves.get(count) or self.holds.saves[count]).writers
        return {r for r, m in self.members.items() if r < self.parts and r not in began and m.saves < count}

    def _patience(self, only_other_nodes: bool) -> float:
        orphaned = only_other_nodes and self.replaced and not self.members
        return min(self._timeout, _ORPHAN_PATIENCE) if orphaned else self._timeout

    def _hold_patience(self, only_other_nodes: bool) -> float:
        if self.members or not only_other_nodes:
            return self._timeout
        return min(self._timeout, _HOLD_PATIENCE if self.replaced else _ORPHAN_PATIENCE)

    def _policy(self) -> Policy:
        return self.chores.policy

    def _conclude_hold(self, count: int, result: Record | str, parts: Parts | None) -> None:
        if isinstance(result, str):
            self.outcomes[count] = pb.Outcome(save=count, failure=result)
        else:
            self.outcomes[count] = pb.Outcome(save=count, commit=msgspec.json.encode(result.commit), held=True)
            self._stored.note_hold(count)
            self._stored.before = parts
        self._changed.notify_all()
        self._moved_on()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self.saves or self.chores or not (self.members or self.tidying or self.holds.saves)
                )
                save = self.saves[min(self.saves)] if self.saves else None
                chore = self.chores.due(save.count if save else math.inf)
                if not save and not chore:
                    self.finished = True
                    self._moved_on()
                    return
            if chore:
                self.chores.do(chore)
            elif save:
                try:
                    result: Commit | str = self._committer.resolve(save)
                except Exception as error:
                    result = explain(error)
                self._conclude(save, result)

    def _conclude(self, save: NodeSave, result: Commit | str) -> None:
        totals, leads = self._resources.totals, 0 in save.writers
        about = {"run": self.run, "id": self._stored.id(save.count), "step": save.step}
        with self._changed:
            self._resolved, self._steps = max(self._resolved, save.count), self._steps + save.progress + 1
            del self.saves[save.count]
            self.holds.in_flight.discard(save.count)
            if holding := self._keeper.find(self.run, self.id):
                holding.moved()
            if isinstance(result, Commit):
                self.outcomes[save.count] = pb.Outcome(save=save.count, commit=msgspec.json.encode(result))
                totals.commits += 1
                self._resources.activity.committed(self.run, result, time.monotonic() - save.began)
                self.chores.lineage = result.lineage
                self._keeper.committed(self.run, result)
                if leads:
                    # They began out of turn, and can never be committed. They must end before a sweep meets them.
                    for overtaken in [each for each in self.saves.values() if each.count < save.count]:
                        for writer in overtaken.writers.values():
                            writer.fail(overtaken_by(self.run, result.id))
                    self.chores.committed()
            else:
                self.outcomes[save.count] = pb.Outcome(save=save.count, failure=result)
                totals.failures += 1
                for writer in save.writers.values():
                    writer.fail(result)
                self._failed_writers += [writer for writer in save.writers.values() if writer.jobs]
                self.chores.swept = False
                self.chores.put_first(lambda: self._committer.abandon(save, result, tell=self._spans_nodes))
            self._moved_on()
        seconds = round(time.monotonic() - save.began, 3)
        if isinstance(result, Commit):
            level = logging.WARNING if result.nan else logging.INFO
            log_event("committed", level, **about, bytes=result.bytes, seconds=seconds, healthy=not result.nan)
        else:
            log_event("failed", logging.ERROR, **about, seconds=seconds, reason=result)
