"""Which snapshot a late metric is for. A step may have been saved more than once, and no guess is made then."""

import logging
from collections import defaultdict, deque
from collections.abc import Collection, Container, Iterable

from ckptd.errors import NotFoundError, UsageError, some
from ckptd.format import keys
from ckptd.repository import Repository
from ckptd.repository.snapshot import Snapshot

log = logging.getLogger("ckptd")


class Scores:
    def __init__(self, repository: Repository, run: str, launch: str, failed: Container[str]) -> None:
        self._repository, self._run, self._launch, self._failed = repository, run, launch, failed
        self._ids = defaultdict[int, list[str]](list)
        """By step, what this client has saved or restored, even if it has been deleted since."""
        self._scored: dict[str, tuple[str, ...]] = {}
        self._others: list[Snapshot] | None = None
        """What other launches have left in the store."""
        self._resumed_at: int | None = None
        self._holds: deque[tuple[int, str]] = deque()
        """The step and id of the last few."""
        self._held_up_to = -1

    def saved(self, id: str, step: int, metrics: Iterable[str], *, hold: bool = False) -> None:
        """A hold is forgotten once others have taken its place, or its step is saved again."""
        while self._holds and (len(self._holds) > 2 or any(step == each for each, _ in self._holds)):
            held, gone = self._holds.popleft()
            self._ids[held].remove(gone)
            self._scored.pop(gone, None)
            if not self._ids[held]:
                del self._ids[held]
        if hold:
            self._holds.append((step, id))
            self._held_up_to = max(self._held_up_to, step)
        if id not in self._ids[step]:
            self._ids[step].append(id)
        self.scored(id, metrics)

    def restored(self, snapshot: Snapshot) -> None:
        self.saved(snapshot.id, snapshot.step, snapshot.metrics)
        self._resumed_at = max(snapshot.step, self._resumed_at or 0)

    def scored(self, id: str, metrics: Iterable[str]) -> None:
        self._scored[id] = tuple({*self._scored.get(id, ()), *metrics})

    def snapshot_of(self, step: int, metrics: Collection[str], lineage: str) -> str | None:
        """The step's one snapshot, or the newest of several if it alone lacks these metrics. None if it has gone."""
        if own := self._ids.get(step):
            ids = [id for id in own if id not in self._failed] or own[-1:]
            rivals = [] if self._resumed_at is None else self._elsewhere(fresh=False)
            rivals = [each for each in rivals if each.lineage == lineage and each.healthy]
        else:
            ids, rivals = [], self._elsewhere(fresh=True)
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

    def _account_for_absent(self, step: int) -> None:
        newest = max((each.step for each in self._others or ()), default=-1)
        saved_up_to = self._resumed_at if self._resumed_at is not None else -1 if self._ids else newest
        if step > max(saved_up_to, self._held_up_to):
            raise NotFoundError(f"cannot report metrics for step {step}, which has not been saved in run {self._run!r}")
        log.warning("late metrics were dropped: run %r no longer has a snapshot of step %d, if it had", self._run, step)

    def _elsewhere(self, *, fresh: bool) -> list[Snapshot]:
        if fresh or self._others is None:
            snapshots = self._repository.history(self._run).snapshots
            self._others = [each for each in snapshots if keys.launch_of(each.id) != self._launch]
        return self._others
