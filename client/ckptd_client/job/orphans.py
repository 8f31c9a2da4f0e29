"""The saves of a daemon that has gone or is stuck. Only the store can then say, or be told, what became of them."""

import contextlib
from collections.abc import Callable

from ckptd.errors import CkptdError
from ckptd.format.metadata import Commit
from ckptd.repository import Repository
from ckptd.repository.commit import StoredSaves
from ckptd.system.threads import Errand, Overdue


class Orphans:
    def __init__(self, repository: Repository, run: str, launch: str, timeout: float) -> None:
        self._launch, self._timeout = (repository, run, launch), timeout

    def find_commit(self, count: int) -> Commit | None:
        return self._ask(lambda stored: stored.find(count))

    def record_failure(self, count: int, rank: int) -> None:
        self._ask(lambda stored: stored.record_failure(count, rank, f"rank {rank} lost its daemon"))

    def _ask(self, request: Callable[[StoredSaves], Commit | None]) -> Commit | None:
        # Whatever holds the daemon up may be the store, and would hold this up too.
        with contextlib.suppress(CkptdError, Overdue):
            return Errand(lambda: request(StoredSaves(*self._launch))).result(self._timeout)
        return None
