"""What a rank gets done while it waits for its daemon to start."""

import contextlib
import threading

from ckptd.errors import CkptdError
from ckptd.repository import Repository
from ckptd.stores import open_store
from ckptd.stores.urls import protocol_of
from ckptd.system.headroom import free_memory
from ckptd.system.spare import STEP, keep_spare
from ckptd.system.threads import ranks_here

_MOST_SPARE = 4 << 30
"""More than any machine touches in that time."""


class Meanwhile:
    def __init__(self, run: str, world_size: int, timeout: float) -> None:
        self._run, self._world_size, self._timeout = run, world_size, timeout
        self._repository: Repository | None = None
        self._over = threading.Event()

    def begin(self, store: str) -> None:
        with contextlib.suppress(CkptdError):  # it comes again when the store is used
            repository = self.repository(store)
            if not protocol_of(store):  # a network is slower than any first touch
                threading.Thread(target=self._gather, args=(repository,), name="ckptd-spare", daemon=True).start()

    def close(self) -> None:
        self._over.set()

    def repository(self, store: str) -> Repository:
        if not self._repository:
            self._repository = Repository(open_store(store, self._timeout))
            self._repository.store.warm()
        return self._repository

    def _gather(self, repository: Repository) -> None:
        """Memory for this rank's share of the newest snapshot, which a daemon that had been there would have ready."""
        with contextlib.suppress(CkptdError):
            commits = (repository.commit(self._run, id) for id in reversed(repository.ids(self._run)))
            if newest := next(filter(None, commits), None):
                nbytes = min(newest.bytes // self._world_size, free_memory() // 2 // ranks_here(), _MOST_SPARE)
                if nbytes >= STEP:
                    keep_spare(nbytes, self._over, self._timeout)
