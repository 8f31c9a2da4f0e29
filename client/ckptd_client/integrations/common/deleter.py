"""Deleting what a framework has let go of, in the background, and only once what replaces it has committed."""

import contextlib
import dataclasses
import logging
import math
import threading
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import msgspec

from ckptd.errors import CkptdError, DamageError
from ckptd.reading.catalog import Catalog
from ckptd.repository import Repository
from ckptd.repository.history import History, HistoryReader
from ckptd.repository.removal import prune
from ckptd.repository.retention import Policy, recorded_best
from ckptd.repository.snapshot import Snapshot
from ckptd_client.integrations.common.pointers import Checkpoint, Pointer
from ckptd_client.job.pending import PendingSave, save_of

log = logging.getLogger("ckptd")

_POLL = 0.02


@dataclass(eq=False)
class _Removal:
    checkpoint: Checkpoint | None
    ids: list[str]


class _Held(HistoryReader):
    """The history as retention is to see it: a snapshot that the framework has not let go of is as good as tagged."""

    def __init__(self, repository: Repository, run: str) -> None:
        super().__init__(repository, run)
        self._repository = repository
        self.going: Collection[str] = ()
        self._resumable: dict[str, bool] = {}

    def read(self, relied_on: Callable[[History], Iterable[Snapshot]] = lambda _: ()) -> History:
        return self._marked(super().read(lambda history: relied_on(self._marked(history))))

    def _marked(self, history: History) -> History:
        metric = (recorded_best(history.snapshots) or "").rpartition(":")[0]
        scores = {each.metrics.get(metric) for each in history.snapshots if each.id not in self.going and each.healthy}
        self._resumable = {s.id: self._resumable[s.id] for s in history.snapshots if s.id in self._resumable}
        way_back = self._way_back(history.snapshots)

        def mark(snapshot: Snapshot) -> Snapshot:
            if snapshot.id not in self.going or snapshot is way_back:
                return dataclasses.replace(snapshot, tags=("held",))
            # Of equals the frameworks keep the older as the best, and retention would spare the newer as well.
            tied = metric in snapshot.metrics and snapshot.metrics[metric] in scores
            return dataclasses.replace(snapshot, reported={metric: math.nan}) if tied else snapshot

        snapshots = list(map(mark, history.snapshots))
        # The latest is spared, unless the framework itself has let go of it: the Trainer ends with the best alone.
        if snapshots and snapshots[-1].id in self.going:
            snapshots.sort(key=lambda each: each.id not in self.going)
        return msgspec.structs.replace(history, snapshots=snapshots)

    def _way_back(self, snapshots: list[Snapshot]) -> Snapshot | None:
        """After a NaN retention spares the newest healthy one, but a fit cannot go on from weights alone."""
        lineages = {each.lineage for each in snapshots if each.id in self.going}
        line = [each for each in reversed(snapshots) if each.lineage in lineages and not each.damaged]
        if all(each.healthy for each in line):
            return None
        found = next((each for each in line if each.healthy and self._is_resumable(each)), None)
        return found if found and not all(each.healthy for each in line[: line.index(found)]) else None

    def _is_resumable(self, snapshot: Snapshot) -> bool:
        if snapshot.id not in self._resumable:
            with contextlib.suppress(DamageError):  # read anew, since a remembered commit lacks its parts
                if whole := self._repository.snapshot(snapshot.run, snapshot.id):
                    self._resumable[snapshot.id] = "optimizer" in Catalog(self._repository, whole).items
        return self._resumable.setdefault(snapshot.id, False)


class Deleter:
    """The framework says what may go, and retention has the last word: it spares the tagged and the way back."""

    def __init__(self, repository: Repository, run: str, lineage: Callable[[], str]) -> None:
        self._repository, self._run, self._lineage = repository, run, lineage
        self._history = _Held(repository, run)
        self._lock = threading.Lock()
        self._asked: list[_Removal] = []
        self._due: list[_Removal] = []
        self._worker = ThreadPoolExecutor(1, "ckptd-deleter")
        self._last: Future[None] | None = None
        self._closing = threading.Event()
        self._replaced: dict[Checkpoint, set[str]] = {}
        """For each that has been written over, the snapshots that it named before and that are not yet deleted."""

    def remove(self, checkpoint: Checkpoint | None, ids: list[str], successor: PendingSave | None) -> None:
        """Delete a checkpoint and some snapshots once `successor` has committed, and never if it fails."""
        removal = _Removal(checkpoint, ids)
        with self._lock:
            self._asked.append(removal)
        self._last = self._worker.submit(self._work, removal, successor)

    def keep(self, checkpoint: Checkpoint) -> None:
        """Withdraw the removal of a checkpoint that is about to be written again."""
        with self._lock:
            self._asked = [removal for removal in self._asked if removal.checkpoint != checkpoint]

    def replaced(self, checkpoint: Checkpoint, old: Pointer) -> list[str]:
        """What a pointer that takes the place of `old` must go on naming, since it may be yet to delete."""
        with self._lock:
            left = self._replaced.get(checkpoint, old.replaces)
            ids = [old.id, *(id for id in old.replaces if id in left)]
            self._replaced[checkpoint] = set(ids)
        return ids

    def is_going(self, checkpoint: Checkpoint) -> bool:
        return any(removal.checkpoint == checkpoint for removal in self._asked)

    def wait(self) -> None:
        """Call it only when no save is in flight."""
        if self._last:
            self._last.result()

    def close(self) -> None:
        self._closing.set()
        self._worker.shutdown()

    def _work(self, removal: _Removal, successor: PendingSave | None) -> None:
        # `wait` would take a failure away from the trainer, which has to raise it.
        while successor and not successor.done() and not self._closing.wait(_POLL):
            pass
        if successor and not isinstance(save_of(successor).outcome, Snapshot):
            self._forget(removal)
            return
        self._due.append(removal)
        try:
            # Or each save would cost a prune for every snapshot that a slow follower has yet to see.
            leases = self._repository.claims(self._run).leases if self._due[1:] else []
            for due in list(self._due):
                if not (due.ids and all(any(lease.covers(id) for lease in leases) for id in due.ids)):
                    self._delete(due)
        except (CkptdError, OSError) as error:
            log.warning("ckptd: an old checkpoint of run %r stays for now: %s", self._run, error)

    def _delete(self, removal: _Removal) -> None:
        def apply_policy(dry_run: bool) -> list[Snapshot]:
            policy, lineage = Policy(keep_last=1), self._lineage()
            return prune(self._repository, self._run, policy, lineage, dry_run=dry_run, reader=self._history)

        self._history.going = ids = set(removal.ids)
        doomed = {each.id for each in apply_policy(dry_run=True)}
        tagged = {id for _, id in self._repository.tags(self._run)} if ids - doomed else set()
        spared = {id for id in ids - doomed - tagged if self._repository.is_committed(self._run, id)}
        # The pointer goes first: a crash may then leave a snapshot too many, but no pointer to nothing.
        with self._lock:
            wanted = removal in self._asked
            if wanted and removal.checkpoint and not spared:
                removal.checkpoint.delete()
                self._replaced.pop(removal.checkpoint, None)
        if wanted and doomed:
            left = doomed - {each.id for each in apply_policy(dry_run=False)}  # a lease may have come meanwhile
            spared |= {id for id in left if self._repository.is_committed(self._run, id)}
        with self._lock:
            for replaced in self._replaced.values() if wanted else ():
                replaced -= ids - spared
        # What is spared is looked at again with the next removal, and only once however many pointers have named it.
        if not removal.checkpoint:
            spared.difference_update(*(due.ids for due in self._due if not due.checkpoint and due is not removal))
        removal.ids = sorted(spared)
        if not wanted or not spared:
            self._forget(removal)
            self._due.remove(removal)

    def _forget(self, removal: _Removal) -> None:
        with self._lock:
            self._asked = [other for other in self._asked if other is not removal]
