"""A holding's thread, which does all that needs the store: it looks for news there, and commits at the end."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable

from ckptd.daemon.holds.ending import Ending, Lost, heed_ends
from ckptd.daemon.holds.holding import Holding
from ckptd.daemon.holds.nodes import Node, Nodes
from ckptd.daemon.holds.sealing import MIXED, Sealer
from ckptd.daemon.holds.stranded import Stranded
from ckptd.daemon.peers.peer import Peer
from ckptd.daemon.resources import explain, log_event, log_outcome
from ckptd.errors import CkptdError, DamageError, SaveError
from ckptd.repository import removal
from ckptd.repository.commit import check_not_superseded

LINGER = 300.0
"""Seconds for which a hold that has been committed stays for a restart."""
_RETRY = 30.0
"""Seconds after which a commit that failed is tried again."""
_PAUSE, _PAUSE_PER_RANK = 1.0, 0.002


class Tender:
    def __init__(self, holding: Holding, nodes: Nodes, moved_on: Callable[[], None], over: Callable[[], None]) -> None:
        """`moved_on` and `over` are called with the lock held."""
        self.holding, self.nodes, self._moved_on, self._over = holding, nodes, moved_on, over
        self.sealer = Sealer(holding, nodes)
        self._stranded = Stranded(holding, nodes, self.sealer)
        self._errands: list[Callable[[], None]] = []
        self.failure: tuple[int, str, float] | None = None
        """The hold that could not be committed, why, and when."""
        self._working = self._lost = False
        self._asking: threading.Thread | None = None
        self._pause = max(_PAUSE, holding.terms.parts * _PAUSE_PER_RANK)

    def start(self) -> None:
        threading.Thread(target=self._tend, name="ckptd-holding", daemon=True).start()

    @property
    def at_work(self) -> bool:
        """Whether a commit is due or under way. With the lock held."""
        return self._working or bool(self._due())

    @property
    def owes(self) -> bool:
        """Whether a commit has failed that this node may yet help to make. With the lock held."""
        holding = self.holding
        return bool(self.failure and self.failure[0] > holding.committed and not (holding.fenced or self._lost))

    def flush(self, count: int) -> tuple[bool, str | None]:
        """Ask for a hold's commit. Returns whether that has been made, or why it will not be. With the lock held."""
        holding = self.holding
        if holding.committed >= count:
            return not self._working, None
        if self.failure and self.failure[0] >= count:
            return False, self.failure[1]
        holding.ending, holding.wanted = True, max(holding.wanted, count)
        holding.moved()
        return False, holding.fenced

    def soon(self, errand: Callable[[], None]) -> None:
        """Have this thread do it, so that a card that it leaves is taken back. It may fail. With the lock held."""
        self._errands.append(errand)
        self.holding.moved()

    def dial(self, node: Node, most: float) -> Peer:
        """For a restore by this launch. The node may be silent for `most` seconds, or less if the client is to hear."""
        self.nodes.announce(self.holding.launch, [])
        return self.nodes.peer(self.holding.launch, node, min(most, self.holding.terms.timeout / 4))

    def _due(self) -> int:
        holding, newest = self.holding, self.holding.newest
        count = max(holding.wanted, newest.count if newest and holding.ending and not holding.in_flight else 0)
        if self.failure and self.failure[0] == count and time.monotonic() < self.failure[2] + _RETRY:
            return 0
        stale = newest and newest.count > count
        # It would overtake a commit that is on its way, or have it pruned before this node has seen it.
        early = any(other < count for other in holding.in_flight)
        return 0 if count <= holding.committed or holding.fenced or stale or early else count

    def _tend(self) -> None:
        holding, looked = self.holding, time.monotonic()
        while True:
            with holding.changed:
                self._let_go()
                if not (holding.holds or holding.open or holding.in_flight or self._due()):
                    self._over()
                    break
                errands, self._errands = self._errands, []
                if count := self._due():
                    holding.wanted, self._working = count, True
                elif not errands and (left := looked + self._pause - time.monotonic()) > 0:
                    holding.changed.wait(left)
                    continue
            if count:
                self._commit(count)
            elif errands:
                for errand in errands:
                    with contextlib.suppress(CkptdError, RuntimeError):  # such as for lack of threads
                        errand()
            elif holding.holds or holding.fenced:
                with contextlib.suppress(CkptdError):  # holds go on without the store
                    self._look()
            looked = time.monotonic()
        if self.sealer.has_met and holding.last and holding.last.count < holding.committed and not holding.fenced:
            # A commit has replaced every hold. If the partner is lost, a restart would wait to hear that from it.
            self.nodes.take_back(holding.launch, self.sealer.partner())
        self.nodes.retire(holding.launch)

    def _let_go(self) -> None:
        holding, newest = self.holding, self.holding.newest
        if holding.open or holding.in_flight:
            return
        if holding.fenced or not newest or newest.count <= holding.committed:
            holding.spent = holding.spent or time.monotonic()
        stored = not newest or newest.count == holding.committed
        useless = holding.outdone or (holding.closed and stored)
        expired = holding.spent is not None and time.monotonic() > holding.spent + LINGER and not self.owes
        spent = holding.spent is not None and (useless or expired)
        if holding.holds and (spent or (holding.outdone and not self._due())):
            holding.drop(list(holding.holds.values()))

    def _look(self) -> None:
        holding, sealer = self.holding, self.sealer
        self._check_launch()
        if holding.launch in self.nodes.own:
            heed_ends(holding)
        if self._stranded.suspects():
            self._ask_aside(self._stranded.check)
        with holding.changed:
            unsealed = [hold for hold in holding.holds.values() if not hold.record]
        for hold in unsealed:
            if hold.failure and hold.offered and not sealer.leads:
                self._ask_aside(functools.partial(sealer.ask_verdict, hold))
            elif hold.count in holding.in_flight and time.monotonic() > hold.began + _PAUSE / 2:
                if reason := sealer.stored.failure(hold.count) or self._disagreement(hold.count):
                    with holding.changed:
                        holding.fail(hold.count, reason)
                elif not hold.failure:
                    self._ask_aside(functools.partial(sealer.check_partner, hold))

    def _disagreement(self, count: int) -> str | None:
        """Nothing of a hold is in the store before some node has marked its end."""
        holding, repository = self.holding, self.holding.resources.repository
        stored = holding.launch in self.nodes.own and self.sealer.stored.count_objects(count)
        return MIXED if stored and count not in repository.ends(holding.run, holding.launch) else None

    def _ask_aside(self, question: Callable[[], None]) -> None:
        """A node that has been cut off keeps its caller for the whole timeout, and a commit may be due before that."""

        def ask() -> None:
            with contextlib.suppress(CkptdError):
                question()

        if not (self._asking and self._asking.is_alive()):
            self._asking = threading.Thread(target=ask, name="ckptd-asking", daemon=True)
            self._asking.start()

    def _check_launch(self) -> None:
        holding, was_fenced = self.holding, self.holding.fenced
        try:
            check_not_superseded(holding.resources.repository, holding.run, holding.launch)
        except (DamageError, SaveError) as error:
            with holding.changed:
                holding.fenced = str(error)
                # A run that is missing may only be unmounted, so its newest hold stays for a while.
                holding.drop(list(holding.holds.values()) if isinstance(error, SaveError) else [])
            if not was_fenced:
                self.nodes.distrust_the_gone()
        else:
            if was_fenced:
                holding.fenced, holding.spent = None, None

    def _commit(self, count: int) -> None:
        holding, resources, began = self.holding, self.holding.resources, time.monotonic()
        ending, commit, reason = Ending(holding, self.nodes, count, self.sealer.neighbours), None, ""
        try:
            commit = ending.commit()
        except Exception as error:
            reason, self._lost = explain(error), isinstance(error, Lost)
            with contextlib.suppress(CkptdError):
                self._check_launch()
                if holding.fenced:  # the later launch may have swept before these parts were written
                    removal.sweep(resources.repository, holding.run)
        if commit:
            with holding.changed:
                holding.note_commit(commit)
                if hold := holding.holds.get(count):
                    holding.forget_file(hold)  # or the next daemon would commit it again, even if it has been deleted
                resources.totals.commits += 1
                resources.activity.committed(holding.run, commit, time.monotonic() - began)
            log_outcome(holding.run, commit.id, commit.step, began, commit)
            try:
                ending.tidy(commit)
            except Exception as error:
                log_event("tidy_failed", logging.WARNING, run=holding.run, reason=explain(error))
        elif reason:
            log_outcome(holding.run, holding.id(count), None, began, reason)
        with holding.changed:
            resources.totals.failures += bool(reason)
            self._working, self.failure = False, (count, reason, time.monotonic()) if reason else None
            holding.wanted = 0 if reason else holding.wanted
            self._let_go()
            holding.moved()
            self._moved_on()
