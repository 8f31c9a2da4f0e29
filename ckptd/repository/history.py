"""Reading a run's commits, with the tags, late metrics and marks of damage that lie beside them."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import msgspec

from ckptd.errors import DamageError
from ckptd.format import limits
from ckptd.format.leases import Lease
from ckptd.format.metadata import Commit, Metrics, load_metrics, unseal
from ckptd.repository.runs import Claims, Runs
from ckptd.repository.snapshot import Snapshot

_Beside = tuple[Claims, list[tuple[str, str]], set[str]]
"""A run's tags and leases, late reports and marks of damage."""


class History(msgspec.Struct):
    snapshots: list[Snapshot] = []
    """Oldest first."""
    damaged: dict[str, str] = {}
    """What is wrong, by id, where a commit or a late metric cannot be read."""
    uncommitted: list[str] = []
    leases: list[Lease] = []
    lapsed: list[Lease] = []

    def is_leased(self, id: str) -> bool:
        return any(lease.covers(id) for lease in self.leases)


class _Record(msgspec.Struct):
    commit: Commit
    reports: dict[str, dict[str, float]] = {}
    """The late metrics, by key."""


class HistoryReader:
    """A run's history, for one thread to read again and again.

    Commits and late metrics are written once, so it remembers them. The listings are always new.
    """

    def __init__(self, runs: Runs, run: str) -> None:
        self._runs, self._run = runs, run
        self._records: dict[str, _Record] = {}
        self._reports: list[tuple[str, str]] = []
        """The last listing of the late metrics."""

    def read(self, relied_on: Callable[[History], Iterable[Snapshot]] = lambda _: ()) -> History:
        """A remembered snapshot may have been damaged since, or be half deleted, and its commit lacks `parts`.

        So those that `relied_on` picks are read anew, and if one is lost, those that it picks then.
        """
        ids = self._runs.ids(self._run)
        self._records = {id: self._records[id] for id in ids if id in self._records}
        return self._select(ids, relied_on)

    def _select(self, ids: list[str], relied_on: Callable[[History], Iterable[Snapshot]]) -> History:
        """The history of these ids."""
        remembered, damaged = set(self._records), self._read_commits([id for id in ids if id not in self._records])
        # After the commits, since a copy writes its late metrics before its commit.
        beside = self._list_beside()
        while True:
            history = self._assemble(ids, damaged, beside)
            if not (again := remembered.intersection(snapshot.id for snapshot in relied_on(history))):
                break
            remembered -= again
            damaged |= self._read_commits(sorted(again))
        for record in self._records.values():
            if record.commit.parts:  # they would take memory in proportion to snapshots times ranks
                record.commit = msgspec.structs.replace(record.commit, parts=[], drifted=[])
        return history

    def of(self, commit: Commit) -> History:
        """The history of just one snapshot."""
        self._records = {commit.id: _Record(commit)}
        return self._assemble([commit.id], {}, self._list_beside(commit.id))

    def _list_beside(self, prefix: str = "") -> _Beside:
        # The leases before the late metrics, since a follower reports before it lets go.
        claims, self._reports = self._runs.claims(self._run), self._runs.reports(self._run, prefix)
        return claims, self._reports, self._runs.found_damaged(self._run, prefix)

    def _read_commits(self, ids: list[str]) -> dict[str, str]:
        """Returns what is wrong with the damaged ones. Neither they nor the uncommitted are remembered."""
        damaged = {}

        def read(id: str) -> None:
            self._records.pop(id, None)
            try:
                if commit := self._runs.commit(self._run, id):
                    self._records[id] = _Record(commit)
            except DamageError as error:
                damaged[id] = str(error)

        self._runs.each(read, ids)
        return {id: damaged[id] for id in ids if id in damaged}

    def _assemble(self, ids: list[str], damaged: dict[str, str], beside: _Beside) -> History:
        (tags, leases, lapsed), reports, marked = beside
        history, records, runs = History(damaged=dict(damaged), leases=leases, lapsed=lapsed), self._records, self._runs

        def read(report: tuple[str, str]) -> None:
            id, key = report
            try:
                if (data := runs.store.read(key, limits.COMMIT_BYTES)) is not None:
                    records[id].reports[key] = load_metrics(unseal(data, Metrics, runs.where(key)))
            except DamageError as error:
                history.damaged[id] = str(error)

        wanted = records.keys() & ids
        reports = [(id, key) for id, key in reports if id in wanted]
        runs.each(read, [(id, key) for id, key in reports if key not in records[id].reports])
        named: dict[str, tuple[str, ...]] = defaultdict(tuple)
        reported: dict[str, dict[str, float]] = defaultdict(dict)
        for tag, id in tags:
            named[id] += (tag,)
        for id, key in reports:
            reported[id] |= records[id].reports.get(key, {})
        for id in ids:
            if id in records:
                history.snapshots.append(Snapshot(self._run, records[id].commit, named[id], reported[id], id in marked))
            elif id not in damaged:
                history.uncommitted.append(id)
        return history
