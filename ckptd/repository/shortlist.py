"""Reading only those commits of a long run that retention or a sweep may still have to do with.

The others are *settled*: the policy keeps them whatever comes later, and keeps no other for their sake. A shortlist in
the store says which they are, so that a new launch need not read them. It is only a hint. Each use checks it against
the run's listings, and if anything has changed, the whole history is read and gives a new one. Retention deletes no
more from a part of a history than from all of it, since a snapshot goes only for newer or better ones that stay.
"""

import contextlib
import secrets
from collections.abc import Callable, Collection, Iterable

import msgspec

from ckptd.errors import DamageError, StoreError
from ckptd.format import keys, limits
from ckptd.format.metadata import Metrics, seal, store_metrics, unseal
from ckptd.format.shard import digest
from ckptd.repository.history import History, HistoryReader
from ckptd.repository.retention import Policy, chosen, expired, recorded_best
from ckptd.repository.runs import Runs
from ckptd.repository.snapshot import Snapshot

RECENT = 32
"""So many of the newest are never settled, since their late metrics may be yet to come."""


class _Shortlist(msgspec.Struct, kw_only=True):
    policy: Policy
    lineage: str | None
    best: str | None
    """What the run had recorded."""
    through: str
    """The newest settled snapshot."""
    unsettled: list[str]
    """Those before it that are not."""
    digest: str
    """Of the names of the settled snapshots, and of their late metrics if any metric has a say."""
    chosen: dict[str, Metrics]
    """Were one of these lost, or scored anew, a settled snapshot might take its place."""


class ShortReader(HistoryReader):
    """A history without its settled snapshots, which is good for one policy and lineage."""

    def __init__(self, runs: Runs, run: str, policy: Policy, lineage: str | None) -> None:
        super().__init__(runs, run)
        self.policy, self.lineage = (policy, lineage) if policy.deletes else (Policy(), None)

    def _select(self, ids: list[str], relied_on: Callable[[History], Iterable[Snapshot]]) -> History:
        if len(ids) <= RECENT:
            return super()._select(ids, relied_on)
        stored = self._runs.shortlists(self._run)
        old, settled = self._load(stored), set[str]()
        if old and old.through in ids:
            settled = set(ids[: ids.index(old.through) + 1]).difference(old.unsettled)

        def to_read_anew(history: History) -> list[Snapshot]:
            """A snapshot is settled only if it is committed now: it may be half deleted since it was remembered."""
            return [*relied_on(history), *(each for each in self._settling(ids, history) if each.id not in settled)]

        history = super()._select([id for id in ids if id not in settled], to_read_anew)
        if old and settled and not self._holds(old, settled, history):
            history = super()._select(ids, to_read_anew)
            settled = set()
        # It is stored before anything is deleted, so that it lists whatever an interrupted prune leaves.
        if (new := self._shortlist(ids, settled, history)) != old or len(stored) != bool(new):
            with contextlib.suppress(StoreError):  # a full disk, say, which deleting is to cure
                self._runs.store.delete(stored)
                if new:
                    key = keys.shortlist_key(self._run, new.through, secrets.token_hex(4))
                    self._runs.store.publish(key, seal(new))
        return history

    def _load(self, stored: list[str]) -> _Shortlist | None:
        for key in stored:
            with contextlib.suppress(DamageError, StoreError):
                found: _Shortlist = unseal(self._runs.store.read(key, limits.COMMIT_BYTES) or b"", _Shortlist, key)
                if (found.policy, found.lineage) == (self.policy, self.lineage):
                    return found
        return None

    def _holds(self, shortlist: _Shortlist, settled: set[str], history: History) -> bool:
        sound = {snapshot.id: snapshot for snapshot in history.snapshots if not snapshot.damaged}
        return (
            shortlist.best == self._recorded(history.snapshots)
            and shortlist.digest == self._digest(settled, shortlist.best)
            and all(
                id in sound and metrics.items() <= store_metrics(sound[id].metrics).items()
                for id, metrics in shortlist.chosen.items()
            )
        )

    def _shortlist(self, ids: list[str], settled: set[str], history: History) -> _Shortlist | None:
        policy, lineage, snapshots = self.policy, self.lineage, history.snapshots
        best, needed = self._recorded(snapshots), self._needed(snapshots)
        settled = settled | {each.id for each in self._settling(ids, history)}
        gone = settled | {each.id for each in expired(snapshots, policy, lineage)}
        # Retention does otherwise if no snapshot has the metric, and only settled ones may have it.
        if not settled or self._chosen([each for each in snapshots if each.id not in gone]) != self._chosen(snapshots):
            return None
        through = next(id for id in reversed(ids) if id in settled)
        return _Shortlist(
            policy=policy,
            lineage=lineage,
            best=best,
            through=through,
            unsettled=[id for id in ids[: ids.index(through)] if id not in settled],
            digest=self._digest(settled, best),
            chosen={e.id: store_metrics(e.metrics) if policy.best or best else {} for e in needed if not e.damaged},
        )

    def _settling(self, ids: list[str], history: History) -> list[Snapshot]:
        spared = {*ids[-RECENT:], *history.damaged, *(each.id for each in self._needed(history.snapshots))}
        lasting = (each for each in history.snapshots if self._lasts(each) and each.id not in spared)
        return [each for each in lasting if not history.is_leased(each.id)]  # its score may be yet to come

    def _needed(self, snapshots: list[Snapshot]) -> list[Snapshot]:
        sets_best = [each for each in snapshots if each.commit.best][-1:] if self.policy.deletes else []
        return self._chosen(snapshots) + sets_best

    def _chosen(self, snapshots: list[Snapshot]) -> list[Snapshot]:
        return chosen(snapshots, self.policy, self.lineage) if self.policy.deletes else []

    def _lasts(self, snapshot: Snapshot) -> bool:
        """Not by a tag, which may be taken off. A damaged one may be mended, and then be the best."""
        every = self.policy.keep_every
        kept = not self.policy.deletes or snapshot.lineage != self.lineage or (every and snapshot.step % every == 0)
        return bool(kept) and not snapshot.damaged

    def _recorded(self, snapshots: list[Snapshot]) -> str | None:
        return recorded_best(snapshots) if self.policy.deletes else None

    def _digest(self, settled: Collection[str], recorded: str | None) -> str:
        reports = [key for id, key in self._reports if id in settled] if self.policy.best or recorded else []
        return digest("\n".join(sorted(settled) + reports).encode())
