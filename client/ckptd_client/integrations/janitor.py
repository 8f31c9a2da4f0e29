"""Deleting what a framework has let go of, in the background, and only once what replaces it has committed."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from ckptd.errors import CkptdError
from ckptd.history import History, HistoryReader
from ckptd.repository import Repository
from ckptd.snapshot import Snapshot
from ckptd_client.integrations.pointers import Checkpoint
from ckptd_client.pending import PendingSave

log = logging.getLogger("ckptd")

_POLL = 0.02


@dataclass(eq=False)
class _Removal:
    checkpoint: Checkpoint | None
    ids: list[str]


class Janitor:
    """Like retention, it spares tagged snapshots, other lineages, and the way back."""

    def __init__(self, repository: Repository, run: str, lineage: Callable[[], str]) -> None:
        self._repository, self._run, self._lineage = repository, run, lineage
        self._history = HistoryReader(repository, run)
        self._lock = threading.Lock()
        self._asked: list[_Removal] = []
        self._due: list[_Removal] = []
        self._worker = ThreadPoolExecutor(1, "ckptd-janitor")
        self._last: Future[None] | None = None
        self._closing = threading.Event()
        self.deleted: set[str] = set()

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
        if successor and not isinstance(successor._outcome, Snapshot):
            self._forget(removal)
            return
        self._due.append(removal)
        try:
            for due in list(self._due):
                self._delete(due)
        except (CkptdError, OSError) as error:
            log.warning("ckptd: an old checkpoint of run %r stays for now: %s", self._run, error)

    def _delete(self, removal: _Removal) -> None:
        lineage = self._lineage()

        def line_in(history: History) -> list[Snapshot]:
            return [each for each in history.snapshots if each.lineage == lineage and each.id not in self.deleted]

        def relied_on(history: History) -> list[Snapshot]:
            line = line_in(history)
            healthy = [each for each in line if each.healthy]
            return line[-2:] + healthy[-2:] + [each for each in line if each.id in removal.ids]

        line = line_in(self._history.read(relied_on))
        spared = _way_back(line)
        # The pointer goes first: a crash may then leave a snapshot too many, but no pointer to nothing.
        with self._lock:
            wanted = removal in self._asked
            if wanted and removal.checkpoint and spared not in removal.ids:
                removal.checkpoint.delete()
        going = set(removal.ids) - {spared} if wanted else set()
        for snapshot in line:
            if snapshot.id in going and not snapshot.tags:
                self._repository.remove(self._run, snapshot.id)
        self.deleted |= going
        # What is spared is looked at again with the next removal.
        if not wanted or spared not in removal.ids:
            self._forget(removal)
            self._due.remove(removal)

    def _forget(self, removal: _Removal) -> None:
        with self._lock:
            self._asked = [other for other in self._asked if other is not removal]


def _way_back(line: Sequence[Snapshot]) -> str | None:
    """The snapshot that must stay: the only healthy one, or the last before the weights turned to NaN."""
    healthy = [snapshot for snapshot in line if snapshot.healthy] or line
    return healthy[-1].id if healthy and (len(healthy) == 1 or healthy[-1] is not line[-1]) else None
