"""A launch's holds on their way, and the thread that takes them in order. No healthy commit waits for it."""

import threading
import time
from collections.abc import Callable

from ckptd.daemon.holds.holding import Record, Terms
from ckptd.daemon.holds.keeper import Keeper
from ckptd.daemon.holds.sealing import Here
from ckptd.daemon.holds.tending import Tender
from ckptd.daemon.resources import Resources, explain, log_outcome
from ckptd.daemon.saving.committer import NodeSave
from ckptd.format import keys
from ckptd.repository.parts import Parts

Concluded = Callable[[int, Record | str, Parts | None], None]
"""Takes a hold's count, its record or failure, and on rank 0's node its metadata."""
_LOG_EVERY = 60.0
"""Seconds between the log's lines on a launch's healthy holds."""


class HoldQueue:
    """The public methods are called with the lock held, except `commit_before`."""

    def __init__(
        self, resources: Resources, keeper: Keeper, run: str, launch: str, here: Here, concluded: Concluded
    ) -> None:
        self._resources, self._keeper, self._run, self._launch = resources, keeper, run, launch
        self._here, self._concluded = here, concluded
        self.saves: dict[int, NodeSave] = {}
        self.in_flight: set[int] = set()
        """Commits too."""
        self.resolved = 0
        self._working = False
        self._logged = -_LOG_EVERY

    def tender(self, terms: Terms) -> Tender:
        tender = self._keeper.tender(self._run, self._launch, terms)
        tender.holding.in_flight = self.in_flight
        return tender

    def add(self, save: NodeSave, terms: Terms) -> None:
        self.saves[save.count] = save
        if not self._working:
            self._working = True
            threading.Thread(target=self._work, args=[self.tender(terms)], name="ckptd-holds", daemon=True).start()

    def members_changed(self) -> None:
        """Tell what the launch keeps here how its clients stand."""
        if holding := self._keeper.find(self._run, self._launch):
            members, holding.in_flight = self._here.members, self.in_flight
            holding.open, holding.ending = bool(members.sessions), bool(members.departed)
            holding.closed, holding.spent = not members.crashed, None if holding.open else holding.spent
            holding.moved()

    def commit_before(self, count: int) -> None:
        """Commit the last healthy hold ahead of a save with NaN, after which no earlier snapshot can be committed.

        That save goes on whatever comes of it, and before the other nodes have lost patience.
        """
        with self._resources.lock:
            if not (tender := self._keeper.tender_of(self._run, self._launch)):
                return
            holding, deadline = tender.holding, time.monotonic() + tender.holding.terms.timeout / 2
            holding.changed.wait_for(lambda: min(self.saves, default=count) >= count, deadline - time.monotonic())
            if (hold := holding.newest) and holding.committed < hold.count < count:
                holding.wanted = max(holding.wanted, hold.count)
                holding.moved()
                holding.changed.wait_for(lambda: not tender.at_work, deadline - time.monotonic())

    def _work(self, tender: Tender) -> None:
        while True:
            with self._resources.lock:
                if not self.saves:
                    self._working = False
                    return
                save = self.saves[min(self.saves)]
            try:
                result: Record | str = tender.sealer.resolve(save, self._here)
            except Exception as error:
                result = explain(error)
            self._log(save, result)
            with self._resources.lock:
                del self.saves[save.count]
                self.in_flight.discard(save.count)
                self.resolved = tender.holding.concluded = max(self.resolved, save.count)
                tender.holding.progress += 1
                tender.holding.moved()
                if isinstance(result, str):
                    self._resources.totals.failures += 1
                    for writer in save.writers.values():
                        writer.fail(result)
                else:
                    self._resources.totals.held += 1
                self._concluded(save.count, result, tender.sealer.stored.before)

    def _log(self, save: NodeSave, result: Record | str) -> None:
        id = keys.snapshot_id(self._launch, save.count)
        if isinstance(result, str):
            log_outcome(self._run, id, save.step, save.began, result)
        elif result.commit.nan or time.monotonic() >= self._logged + _LOG_EVERY:
            self._logged = time.monotonic()
            log_outcome(self._run, id, save.step, save.began, result.commit, held=True)
