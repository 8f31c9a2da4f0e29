"""Which snapshot a late metric is for. A step may have been saved more than once, and no guess is made then."""

import logging
from collections import deque
from collections.abc import Collection, Container, Iterable

from ckptd.errors import NotFoundError, UsageError, some
from ckptd.format import keys
from ckptd.repository import Repository
from ckptd.repository.snapshot import Snapshot
from ckptd_client.job.saves import REMEMBERED

log = logging.getLogger("ckptd")


class Scores:
    def __init__(self, repository: Repository, run: str, failed: Container[str]) -> None:
        self._repository, self._run, self._failed = repository, run, failed
        self._steps: dict[str, int] = {}
        """By id, what this client has lately saved or restored, even if it has been deleted since."""
        self._scored: dict[str, tuple[str, ...]] = {}
        self._stored: list[Snapshot] | None = None
        self._resumed_at: int | None = None
        self._holds: deque[tuple[int, str]] = deque()
        """The step and id of the last few."""
        self._saved_up_to = -1
        """The highest step that this client has saved, or may have, and no longer lists."""

    def saved(self, id: str, step: int, metrics: Iterable[str], *, hold: bool = False) -> None:
        """A hold is forgotten once others have taken its place, or its step is saved again."""
        while self._holds and (len(self._holds) > 2 or any(step == each for each, _ in self._holds)):
            self._forget(self._holds.popleft()[1])
        if hold:
            self._holds.append((step, id))
            self._saved_up_to = max(self._saved_up_to, step)
        self._steps[id] = step
        self.scored(id, metrics)

    def restored(self, snapshot: Snapshot) -> None:
        self.saved(snapshot.id, snapshot.step, snapshot.metrics)
        self._resumed_at = max(snapshot.step, self._resumed_at or 0)

    def scored(self, id: str, metrics: Iterable[str]) -> None:
        self._scored[id] = tuple({*self._scored.get(id, ()), *metrics})
        if len(self._scored) > REMEMBERED:
            self._forget(next(iter(self._scored)))

    def snapshot_of(self, step: int, metrics: Collection[str], lineage: str) -> str | None:
        """The step's one snapshot, or the newest of several if it alone lacks these metrics. None if it has gone."""
        if own := [id for id, saved in self._steps.items() if saved == step]:
            ids = [id for id in own if id not in self._failed] or own[-1:]
            rivals = [] if self._resumed_at is None else self._in_store(fresh=False)
            rivals = [each for each in rivals if each.lineage == lineage and each.healthy]
        else:
            ids, rivals = [], self._in_store(fresh=True)
        scored = {each.id: {*each.metrics, *self._scored.get(each.id, ())} for each in rivals if each.step == step}
        scored |= {id: set(self._scored[id]) for id in ids}
        wanting = sorted(scored, key=keys.order)
        if [id for id in wanting if not scored[id].issuperset(metrics)] == wanting[-1:]:
            del wanting[:-1]
        if len(wanting) > 1:
            raise UsageError(
                f"step {step} has been saved more than once, as {some(f'{self._run}@{id}' for id in wanting)}. "
                "Give report the result of save, the Snapshot or its ref"
            )
        if not wanting:
            self._account_for_absent(step)
        return next(iter(wanting), None)

    def _forget(self, id: str) -> None:
        self._scored.pop(id, None)
        self._saved_up_to = max(self._saved_up_to, self._steps.pop(id, -1))

    def _account_for_absent(self, step: int) -> None:
        newest = max((each.step for each in self._stored or ()), default=-1)
        saved_up_to = self._resumed_at if self._resumed_at is not None else -1 if self._steps else newest
        if step > max(saved_up_to, self._saved_up_to):
            raise NotFoundError(f"cannot report metrics for step {step}, which has not been saved in run {self._run!r}")
        log.warning("late metrics were dropped: run %r no longer has a snapshot of step %d, if it had", self._run, step)

    def _in_store(self, *, fresh: bool) -> list[Snapshot]:
        if fresh or self._stored is None:
            self._stored = self._repository.history(self._run).snapshots
        return self._stored
