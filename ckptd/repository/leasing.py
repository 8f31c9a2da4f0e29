"""Holding leases, and telling when those of others have run out. Neither needs the nodes' clocks to agree."""

import atexit
import contextlib
import logging
import os
import secrets
import threading
import time
from collections.abc import Iterable

from ckptd.errors import DamageError, StoreError
from ckptd.format import leases
from ckptd.format.leases import Lease
from ckptd.stores import Store

log = logging.getLogger("ckptd")

_RENEWALS = 6
"""In a term."""
_FORGOTTEN = 86400
"""Seconds. For jobs so short that none sees a lease twice. Clocks that are this far apart are not allowed for."""


class Sightings:
    """When this process first saw each lease. One that is still there a term later has not been renewed."""

    def __init__(self) -> None:
        self._runs: dict[str, dict[Lease, float]] = {}

    def live(self, run: str, listed: list[Lease], began: float) -> list[Lease]:
        """Those of a listing that have not run out. It `began` at that time, and may have been slow."""
        before, now = self._runs.get(run, {}), time.monotonic()
        first = {lease: before.get(lease, now) for lease in listed}
        if first:
            self._runs[run] = first
        else:
            self._runs.pop(run, None)
        return [each for each in listed if began - first[each] < leases.TERM and time.time() - each.time < _FORGOTTEN]


class Holder(contextlib.AbstractContextManager["Holder"]):
    """Keeps leases on a run, for as long as this process lives. A store that refuses them is no error."""

    def __init__(self, store: Store, run: str) -> None:
        self._store, self._run, self._process = store, run, os.getpid()
        self._wanted: list[tuple[str, str]] = []
        self._stored: list[str] = []
        self._lock, self._ended, self._warned = threading.Lock(), threading.Event(), False
        self.has_written = False
        threading.Thread(target=self._renew, name="ckptd-lease", daemon=True).start()
        atexit.register(self.release)

    @property
    def is_open(self) -> bool:
        """A forked child must leave its parent's leases alone."""
        return not self._ended.is_set() and os.getpid() == self._process

    def cover(self, reach: str, ids: Iterable[str]) -> None:
        """Take these leases in place of the last ones."""
        with self._lock:
            if (wanted := [(reach, id) for id in ids]) != self._wanted:
                self._wanted = wanted
                self._write()

    def release(self) -> None:
        if self.is_open:
            self._ended.set()
            atexit.unregister(self.release)
            self.cover("at", ())

    def __exit__(self, *_: object) -> None:
        self.release()

    def _renew(self) -> None:
        while not self._ended.wait(leases.TERM / _RENEWALS):
            with self._lock:
                self._write()

    def _write(self) -> None:
        """The new ones come first, so that what both cover is never without."""
        old = list(self._stored)
        try:
            for reach, id in self._wanted:
                key = Lease(secrets.token_hex(4), int(time.time()), reach, id).key(self._run)
                self._store.publish(key, b"")
                self._stored.append(key)
                self.has_written = True
            self._store.delete(old)
            del self._stored[: len(old)]
        except (DamageError, StoreError) as error:
            if not self._warned:
                self._warned = True
                log.warning("ckptd: snapshots of run %r may be pruned while they are read: %s", self._run, error)
