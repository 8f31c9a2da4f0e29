"""What a launch's thread does between saves: writing late metrics, pruning and sweeping."""

import contextlib
import logging
from collections import deque
from collections.abc import Callable
from threading import Condition

from ckptd.daemon.resources import explain, log_event
from ckptd.daemon.session import Session
from ckptd.daemon.tidying import Tidier
from ckptd.format.metadata import Metrics
from ckptd.repository import Repository
from ckptd.repository.retention import Policy
from ckptd.repository.snapshot import Snapshot

Work = Callable[[], None]
Chore = tuple[int, Work]
"""The count of the last save that it waits for, and the work."""
SWEEP_EVERY = 100
"""Commits. With no prunes, it is sweeps that keep the shortlist fresh for the next launch."""


class Chores:
    """The public methods are called with the lock held, except `do`."""

    def __init__(
        self,
        repository: Repository,
        run: str,
        launch: str,
        changed: Condition,
        warn: Callable[[str], None],
        moved_on: Work,
    ) -> None:
        self._repository, self._run = repository, run
        self._tidier, self._commits = Tidier(repository, run, launch, self._warn_once, self._pruned), 0
        self._changed, self._warn, self._moved_on = changed, warn, moved_on
        self.policy, self.swept, self.progress = Policy(), False, 0
        self.lineage: str | None = None
        self._queue: deque[Chore] = deque()
        self._warned = ""

    def __len__(self) -> int:
        return len(self._queue)

    def put_first(self, work: Work) -> None:
        self._queue.appendleft((0, work))

    def due(self, next_save: float) -> Chore | None:
        return next((chore for chore in self._queue if chore[0] < next_save), None)

    def do(self, chore: Chore) -> None:
        try:
            chore[1]()
        except Exception as error:
            self.swept, warning = False, f"could not tidy run {self._run!r}: {explain(error)}"
            log_event("tidy_failed", logging.WARNING, run=self._run, reason=warning)
            self._warn(warning)
        with self._changed:
            self._queue.remove(chore)
            self.progress += 1
            self._moved_on()

    def report(self, session: Session, snapshot: str, metrics: Metrics, after: int) -> None:
        def write() -> None:
            ref = f"{self._run}@{snapshot}"
            try:
                if not self._repository.is_committed(self._run, snapshot):
                    session.notify(f"late metrics were dropped: {ref} is gone, or failed", error=False)
                    return
                self._repository.report(self._run, snapshot, metrics)
            except Exception as error:
                session.notify(f"the late metrics of {ref} were lost: {explain(error)}", error=True)
            else:
                with self._changed:
                    self.tidy_soon()

        self._queue.append((after, write))
        self._changed.notify_all()

    def committed(self) -> None:
        self._commits += 1
        if not self.policy.deletes and self._commits % SWEEP_EVERY == 0:
            self.swept = False
        self.tidy_soon()

    def tidy_soon(self) -> None:
        """Behind the late metrics that have arrived, since any of them may make a snapshot the best."""
        if self.lineage and (self.policy.deletes or not self.swept):
            with contextlib.suppress(ValueError):
                self._queue.remove((0, self._tidy))
            self._queue.append((0, self._tidy))

    def _tidy(self) -> None:
        policy, lineage = self.policy, self.lineage
        if self._tidier.prune(policy, lineage):
            with self._changed:
                self._queue.append((0, self._tidy))
        if not self.swept:
            self._tidier.sweep(policy, lineage)
            self.swept = True

    def _pruned(self, snapshot: Snapshot) -> None:
        log_event("pruned", logging.DEBUG, run=self._run, id=snapshot.id, step=snapshot.step)
        with self._changed:
            self.progress += 1  # or a long prune would pass for a stall, and fail the saves that wait behind it

    def _warn_once(self, text: str) -> None:
        if text != self._warned:
            self._warned = text
            log_event("retention", logging.WARNING, run=self._run, reason=text)
            self._warn(text)
