"""A launch's commits on their way, and the thread that takes them in order, with its chores in between."""

import math
import threading
import time
from collections.abc import Callable

from ckptd.daemon.chores import Chores
from ckptd.daemon.members import Members
from ckptd.daemon.resources import Resources, explain, log_outcome
from ckptd.daemon.saving.committer import Committer, NodeSave
from ckptd.daemon.saving.writer import PartWriter
from ckptd.format.metadata import Commit
from ckptd.repository.commit import StoredSaves, overtaken_by


class CommitQueue:
    """The public methods, and the functions that it is given, are called with the lock held."""

    def __init__(
        self,
        resources: Resources,
        stored: StoredSaves,
        members: Members,
        changed: threading.Condition,
        concluded: Callable[[int, Commit | str], None],
        moved_on: Callable[[], None],
    ) -> None:
        """`concluded` takes a save's count, and its commit or failure."""
        self._resources, self._stored, self._members, self._changed = resources, stored, members, changed
        self._concluded, self._moved_on = concluded, moved_on
        self.saves: dict[int, NodeSave] = {}
        self.chores = Chores(resources.repository, stored.run, stored.launch, changed, self._warn, moved_on)
        self.resolved = 0
        self.finished = False
        self._committer = Committer(
            stored, members.parts, changed, members.expected, members.patience, members.least_patience
        )
        self._failed_writers: list[PartWriter] = []
        self._steps = 0
        self._checked = 0.0
        self._moved = 0, 0.0
        """The progress that a client last saw, and since when."""

    def start(self, in_use: Callable[[], object]) -> None:
        """The thread ends once it has nothing to do, and the launch is no longer `in_use`."""
        threading.Thread(target=self._work, args=[in_use], name="ckptd-launch", daemon=True).start()

    @property
    def progress(self) -> int:
        return self._steps + self.chores.progress + (self.saves[min(self.saves)].progress if self.saves else 0)

    @property
    def tidying(self) -> bool:
        return bool(self.chores) or any(writer.jobs for writer in self._failed_writers)

    def stalled(self) -> dict[int, str]:
        """The saves for which the store has held up the thread for too long, each with that as its failure."""
        now, last, timeout = time.monotonic(), self._checked, self._members.timeout
        self._checked = now
        if self._moved[0] != self.progress or now > last + timeout / 2:  # the job may have been suspended
            self._moved = self.progress, now
        since = max([self._moved[1], *(save.looked for save in self.saves.values())])
        where = self._resources.repository.where(self._stored.run)
        return {
            count: f"the store {where} has kept the daemon waiting for {waited:.3g} s"
            for count, save in self.saves.items()
            if (waited := now - max(since, save.began)) > 1.1 * timeout
        }

    def writer_changed(self) -> None:
        self._changed.notify_all()
        if self._failed_writers:
            self._failed_writers = [writer for writer in self._failed_writers if writer.jobs]
            self._moved_on()

    def _warn(self, text: str) -> None:
        with self._changed:
            if first := self._members.sessions.get(0):
                first.notify(text, error=False)

    def _work(self, in_use: Callable[[], object]) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.saves or self.chores or not (self.tidying or in_use()))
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
                with self._changed:
                    self._conclude(save, result)
                log_outcome(self._stored.run, self._stored.id(save.count), save.step, save.began, result)

    def _conclude(self, save: NodeSave, result: Commit | str) -> None:
        totals, run = self._resources.totals, self._stored.run
        self.resolved, self._steps = max(self.resolved, save.count), self._steps + save.progress + 1
        del self.saves[save.count]
        self._concluded(save.count, result)
        if isinstance(result, Commit):
            totals.commits += 1
            self._resources.activity.committed(run, result, time.monotonic() - save.began)
            self.chores.lineage = result.lineage
            if 0 in save.writers:
                # They began out of turn, and can never be committed. They must end before a sweep meets them.
                for overtaken in [each for each in self.saves.values() if each.count < save.count]:
                    for writer in overtaken.writers.values():
                        writer.fail(overtaken_by(run, result.id))
                self.chores.committed()
        else:
            totals.failures += 1
            for writer in save.writers.values():
                writer.fail(result)
            self._failed_writers += [writer for writer in save.writers.values() if writer.jobs]
            self.chores.swept = False
            self.chores.put_first(lambda: self._committer.abandon(save, result, tell=self._spans_nodes()))
        self._moved_on()

    def _spans_nodes(self) -> bool:
        with self._changed:
            return self._members.spans_nodes
