"""Finding snapshots: by id, by ref, or all of a run's. The CLI, the daemon and the client all do it through this."""

from ckptd.errors import DamageError, some
from ckptd.format import keys
from ckptd.format.metadata import Commit
from ckptd.repository.history import History, HistoryReader
from ckptd.repository.retention import ranked, recorded_best
from ckptd.repository.runs import Runs, log
from ckptd.repository.snapshot import Snapshot


class Repository(Runs):
    def snapshot(self, run: str, id: str) -> Snapshot | None:
        commit = self.commit(run, id)
        return self.annotated(run, commit) if commit else None

    def annotated(self, run: str, commit: Commit) -> Snapshot:
        """A commit with its tags, late metrics and mark of damage."""
        history = HistoryReader(self, run).of(commit)
        for fault in history.damaged.values():
            log.warning("%s@%s lacks some of its late metrics: %s", run, commit.id, fault)
        return history.snapshots[0]

    def history(self, run: str) -> History:
        return HistoryReader(self, run).read()

    def resolve(self, ref: keys.Ref) -> Snapshot:
        run, selector = ref
        if isinstance(selector, int) or selector == "best":
            return self._search(run, selector)
        if selector == "latest":
            candidates = self.ids(run)
        elif keys.ID.fullmatch(selector):
            candidates = [selector]
        else:
            candidates = [id for tag, id in self.tags(run) if tag == selector]
        for id in reversed(candidates):
            if snapshot := self.snapshot(run, id):
                return snapshot
        raise self._not_found(run, "snapshot" if selector == "latest" else f"tag or id {selector!r}")

    def _search(self, run: str, selector: str | int) -> Snapshot:
        history = self.history(run)
        if isinstance(selector, int):
            found = [snapshot for snapshot in reversed(history.snapshots) if snapshot.step == selector]
            wanted = f"step {selector}" + "".join(f" (latest is {s.step})" for s in history.snapshots[-1:])
        elif best := recorded_best(history.snapshots):
            found, wanted = ranked(history.snapshots, best), f"healthy snapshot with a value for {best!r}"
        else:
            found, wanted = [], "best snapshot, since no Client was given best='METRIC:min' or 'METRIC:max'"
        if history.damaged and not found:
            raise DamageError(f"run {run!r} has no readable {wanted}: {some(history.damaged.values(), 2)}")
        if not found:
            raise self._not_found(run, wanted)
        for fault in history.damaged.values():
            log.warning("%s@%s was chosen without regard to a damaged snapshot: %s", run, selector, fault)
        return found[0]
