"""Following a run's commits from another process.

A follower always holds a lease on what is to come before it looks for its next snapshot. A prune lists the commits,
then the leases, then the scores. So if it knows of a later commit than the one in hand, it knows of the lease too, or
of all that was reported under it.
"""

import logging
import math
import time
from collections.abc import Generator, Iterable

from ckptd.errors import CkptdError, DamageError, UsageError
from ckptd.format import keys
from ckptd.format.leases import BEFORE_ALL
from ckptd.repository import Repository, removal
from ckptd.repository.leasing import Holder
from ckptd.repository.shortlist import ShortReader
from ckptd.repository.snapshot import Snapshot
from ckptd.stores import Location, open_store

log = logging.getLogger("ckptd")

_QUICKEST_POLL, _SLOWEST_POLL = 0.05, 2.0


def follow(
    run: str, *, store: Location = None, every: bool = False, timeout: float | None = None
) -> Generator[Snapshot, None, None]:
    """Each new healthy commit of a run, from the newest on. Retention spares the one in hand until the loop goes on.

    Args:
        every: Skip none after falling behind. Retention then spares those still to come as well.
        timeout: End after waiting this many seconds for a new one. By default it never ends.
    """
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise UsageError(f"timeout must be a number of seconds from 0 up, or None, not {timeout!r:.100}")
    follower = _Follower(Repository(open_store(store)), keys.check_run(run), bool(every))
    return follower.snapshots(math.inf if timeout is None else timeout)


class _Follower:
    def __init__(self, repository: Repository, run: str, every: bool) -> None:
        self._repository, self._run, self._every = repository, run, every
        self._first: str | None = None
        """Where its first lease began."""
        self._last: str | None = None
        """The snapshot that it had in hand last."""
        self._waited = False
        """Whether it has looked before, so that all the snapshots of a run that appears are new."""
        self._unfit: set[str] = set()
        self._history: ShortReader | None = None

    def snapshots(self, timeout: float) -> Generator[Snapshot, None, None]:
        holder = Holder(self._repository.store, self._run)
        try:
            while snapshot := self._wait(holder, timeout):
                self._last = snapshot.id
                holder.cover("from" if self._every else "at", [snapshot.id])
                yield snapshot
                holder.cover("after", [snapshot.id])
                self._prune(holder)
        finally:
            if holder.is_open:  # not in a fork, or once the interpreter is exiting
                holder.release()
                self._prune(holder)

    def _wait(self, holder: Holder, timeout: float) -> Snapshot | None:
        began = time.monotonic()
        while True:
            looked = time.monotonic()
            if snapshot := self._look(holder):
                return snapshot
            if looked >= began + timeout:
                return None
            # Polls thin out as the wait grows, and leave a long run's store alone for most of the time.
            now = time.monotonic()
            pause = max(min((now - began) / 20, _SLOWEST_POLL), _QUICKEST_POLL, 4 * (now - looked))
            time.sleep(max(min(pause, began + timeout - now), 0))

    def _look(self, holder: Holder) -> Snapshot | None:
        ids = self._repository.ids(self._run)
        if self._first is None or self._has_begun_again(ids):
            # A lease would make the run's folder, which the job may then have no right to write to.
            if not (ids or self._repository.launches(self._run)):
                self._waited = True
                return None
            start = None if self._waited else self._first_fit(reversed(ids))
            self._first, self._last, self._waited = start.id if start else BEFORE_ALL, None, True
            holder.cover("from", [self._first])
            ids = self._repository.ids(self._run)
        newest = self._first_fit(reversed(self._new(ids)))
        # Only now is it settled which of the earlier saves were committed. One from before the lease may be doomed.
        if newest and self._every and (self._last or self._first == BEFORE_ALL):
            return self._first_fit(self._new(self._repository.ids(self._run)))
        return newest

    def _new(self, ids: list[str]) -> list[str]:
        edge = keys.order(self._last or self._first or BEFORE_ALL)
        return [id for id in ids if keys.order(id) >= edge and id != self._last]

    def _has_begun_again(self, ids: list[str]) -> bool:
        """Whether the whole run has been deleted, and its new snapshots come before the old ones in the order."""
        if not (ids and self._last) or keys.order(ids[-1]) >= keys.order(self._last):
            return False
        return keys.launch_of(self._last) not in self._repository.launches(self._run)

    def _first_fit(self, ids: Iterable[str]) -> Snapshot | None:
        for id in (id for id in ids if id not in self._unfit):
            try:
                if not (snapshot := self._repository.snapshot(self._run, id)):
                    continue
                if snapshot.healthy and not snapshot.damaged:
                    return snapshot
                fault = "it is damaged" if snapshot.healthy else snapshot.notes[0]
            except DamageError as error:
                fault = str(error)
            self._unfit.add(id)
            log.warning("ckptd: passing over %s@%s: %s", self._run, id, fault)
        return None

    def _prune(self, holder: Holder) -> None:
        """Apply the job's policy to what this follower has kept or scored, since the job may have ended meanwhile."""
        repository, run = self._repository, self._run
        try:
            if holder.has_written and (deferred := removal.deferred_policy(repository, run)):
                if not self._history or (self._history.policy, self._history.lineage) != deferred:
                    self._history = ShortReader(repository, run, *deferred)
                removal.prune(repository, run, *deferred, reader=self._history, since=self._first, warn=log.debug)
        except CkptdError as error:
            log.warning("ckptd: old snapshots of run %r stay for now: %s", run, error)
