"""What follows a commit, whether of a save or of a hold: the launch's retention, and a sweep."""

from collections.abc import Callable

from ckptd.repository import Repository, removal
from ckptd.repository.retention import Policy
from ckptd.repository.runs import log
from ckptd.repository.shortlist import ShortReader
from ckptd.repository.snapshot import Snapshot


class Tidier:
    """For one thread."""

    def __init__(
        self,
        repository: Repository,
        run: str,
        launch: str,
        warn: Callable[[str], object] = log.warning,
        removed: Callable[[Snapshot], object] = lambda _: None,
    ) -> None:
        self._repository, self._run, self._launch, self._warn, self._removed = repository, run, launch, warn, removed
        self._history = ShortReader(repository, run, Policy(), None)
        self._deferred: tuple[Policy, str | None] | None = None

    def prune(self, policy: Policy, lineage: str | None) -> bool:
        """True if it must be called again.

        A follower may let go, or score, after the job has ended, and then applies the policy itself. So that is left
        for it in the store, and one that has just let go may have missed it.
        """
        if not policy.deletes:
            return False
        repository, run, leased = self._repository, self._run, list[object]()
        if (self._history.policy, self._history.lineage) != (policy, lineage):
            self._history = ShortReader(repository, run, policy, lineage)
        removal.prune(
            repository,
            run,
            policy,
            lineage,
            reader=self._history,
            warn=self._warn,
            removed=self._removed,
            spared=leased.append,
        )
        if not leased or self._deferred == (policy, lineage):
            return False
        removal.defer_policy(repository, run, self._launch, policy, lineage)
        self._deferred = policy, lineage
        return True

    def sweep(self, policy: Policy, lineage: str | None) -> None:
        removal.sweep(self._repository, self._run, reader=ShortReader(self._repository, self._run, policy, lineage))
