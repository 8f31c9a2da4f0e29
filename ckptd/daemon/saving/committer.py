"""Seeing one save through to its outcome. Rank 0's daemon commits it, and the others watch for that."""

import threading
import time
from collections.abc import Callable, Container
from dataclasses import dataclass, field

from ckptd.daemon.saving.writer import PartWriter
from ckptd.errors import SaveError, name_ranks
from ckptd.format.metadata import Commit, parse
from ckptd.repository import removal
from ckptd.repository.commit import Header, StoredSaves

_SLOWEST_POLL = 1.0
_PAUSE_PER_RANK = 0.0005
"""The least time between polls grows with the job, so that all its nodes together do not flood the store."""
_FAILURE_POLL = 0.1


@dataclass(eq=False)
class NodeSave:
    count: int
    began: float = field(default_factory=time.monotonic)
    writers: dict[int, PartWriter] = field(default_factory=dict)
    """The parts on this node, by rank."""
    documents: dict[int, bytes] = field(default_factory=dict)
    """The parts that are known to be durable, on any node."""
    shared: set[str] = field(default_factory=set)
    """The shared documents that this node's writers have taken on."""
    remote_objects: int = 0
    failed_elsewhere: bool = False
    looked: float = 0.0
    """When its committer last came back from the store."""

    @property
    def step(self) -> int | None:
        return next((writer.part.step for writer in self.writers.values() if writer.part), None)

    def unfinished(self) -> set[int]:
        """The ranks whose writers are at work. It raises if one has failed."""
        for rank, writer in self.writers.items():
            if writer.failure:
                raise SaveError(writer.failure)
            if writer.document:
                self.documents[rank] = writer.document
        return self.writers.keys() - self.documents.keys()

    def is_durable(self, rank: int) -> bool:
        return rank in self.documents or (rank in self.writers and bool(self.writers[rank].document))

    @property
    def progress(self) -> int:
        return sum(writer.progress for writer in self.writers.values()) + len(self.documents) + self.remote_objects


@dataclass
class Committer:
    stored: StoredSaves
    parts: int
    changed: threading.Condition
    expected_here: Callable[[int, Container[int]], set[int]]
    """The ranks that have yet to begin a save on this node. It raises `SaveError` if one of them never will."""
    patience: Callable[[bool], float]
    """Seconds without progress after which to give up, given whether only other nodes are awaited."""
    least_patience: Callable[[], float]
    """What that may fall to at any time. The others' progress must be known by then, or the wait would begin anew."""

    def resolve(self, save: NodeSave) -> Commit:
        """Wait for a save's commit, and make it if rank 0's part is here."""
        seen, moved = -1, time.monotonic()
        polled = counted = examined = moved
        quickest = self.parts * _PAUSE_PER_RANK
        while True:
            with self.changed:
                awaited_here = self._awaited_here(save)
                elsewhere = self.parts - len(save.documents) - len(awaited_here.difference(save.documents))
                now = save.looked = time.monotonic()
                if save.progress != seen:
                    seen, moved = save.progress, now
                patience = self.patience(not awaited_here)
                # Polls thin out as the wait grows, so they add a tenth to it at most.
                pause = _SLOWEST_POLL if awaited_here else min(max((now - moved) / 10, quickest), _SLOWEST_POLL)
                pause = min(pause, patience / 4)
                if (awaited_here or elsewhere) and now < polled + pause:
                    self.changed.wait(polled + pause - now)
                    continue
            polled = now
            if look_closely := now >= examined + min(_FAILURE_POLL, patience / 4):
                examined = now
            if 0 in save.writers:
                save.documents |= self.stored.collect(save.count, self._elsewhere(save, awaited_here))
                if len(save.documents) == self.parts:
                    header: Header = parse(save.writers[0].header, Header, "the save's header")
                    return self.stored.commit(save.count, header, [save.documents[r] for r in range(self.parts)])
            elif not awaited_here and (commit := self._committed_elsewhere(save, look_closely)):
                return commit
            if elsewhere and look_closely and (reason := self.stored.failure(save.count)):
                save.failed_elsewhere = True
                raise SaveError(reason)
            if elsewhere and now > max(moved, counted) + self.least_patience() / 2:
                counted, save.remote_objects = now, self.stored.count_objects(save.count)
            if now > moved + patience and save.progress == seen:
                raise SaveError(self._stalled(save, awaited_here, patience))

    def abandon(self, save: NodeSave, reason: str, *, tell: bool) -> None:
        """After a failure, which it may `tell` the other nodes of. Only rank 0's daemon knows that no commit will come,
        so only it deletes published parts. Those of a commit that may still arrive are left to the next sweep."""
        stored, id = self.stored, self.stored.id(save.count)
        # A daemon that died may have committed it, unknown to the client that has now given it up.
        if stored.repository.is_committed(stored.run, id):
            return
        try:
            if 0 in save.writers and stored.attempted != save.count:
                with self.changed:
                    self.changed.wait_for(lambda: not any(w.jobs for w in save.writers.values()), self.patience(False))
                removal.discard(stored.repository, stored.run, id)
        finally:
            if tell and not save.failed_elsewhere:
                stored.record_failure(save.count, min(save.writers), reason)

    def _awaited_here(self, save: NodeSave) -> set[int]:
        return save.unfinished() | self.expected_here(save.count, save.writers)

    def _elsewhere(self, save: NodeSave, here: set[int]) -> list[int]:
        """Not for every wake-up, of which there is one for each shard, and with the daemon's lock held."""
        return [rank for rank in range(self.parts) if rank not in save.documents and rank not in here]

    def _committed_elsewhere(self, save: NodeSave, look_closely: bool) -> Commit | None:
        stored = self.stored
        commit = stored.find(save.count)
        if commit or not look_closely or stored.has_part(save.count, min(save.documents)):
            return commit
        return stored.superseded(save.count, save.step or 0)

    def _stalled(self, save: NodeSave, here: set[int], patience: float) -> str:
        waited = f"nothing happened for {patience:g} s"
        if stuck := [rank for rank in here if rank in save.writers and save.writers[rank].jobs]:
            where = self.stored.repository.where(self.stored.run)
            return f"{waited}: the writes of {name_ranks(stuck)} to {where} did not finish"
        elsewhere = [] if here else self.stored.without_part(save.count, self._elsewhere(save, here))
        if not here and not elsewhere:
            return f"{waited}: every part is there, but rank 0's daemon did not commit"
        return (
            f"{waited}: no part came from {name_ranks(here or elsewhere)}{'' if here else ', or its node is down'}. "
            "Every rank must call save; to save on rank 0 alone, open the Client with solo=True"
        )
