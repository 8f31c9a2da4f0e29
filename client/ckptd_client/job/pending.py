"""The user's handle on a save that has been captured, and may not be committed yet."""

from collections.abc import Callable

from ckptd.errors import SaveError
from ckptd.repository.snapshot import Snapshot
from ckptd_client.job.saves import Save
from ckptd_client.runtime import loans


class PendingSave:
    def __init__(self, save: Save, wait_for: Callable[[Save, Callable[[], bool]], None]) -> None:
        self._save, self._wait_for, self.step = save, wait_for, save.step

    @property
    def blocked_seconds(self) -> float:
        """How long training has waited so far: in `save`, and afterwards for the deferred copy."""
        return self._save.blocked_seconds

    @property
    def deferred_bytes(self) -> int:
        """What this rank had left to copy when `save` returned."""
        return self._save.deferred_bytes

    @property
    def written_bytes(self) -> int | None:
        """What this rank's shards added to the store. None until the daemon has told how the save ended."""
        return self._save.written_bytes

    @property
    def reused_bytes(self) -> int | None:
        """As `written_bytes`, for the shards that were unchanged, and are shared with an earlier snapshot."""
        return self._save.reused_bytes

    def done(self) -> bool:
        """Whether the save has been committed or held, or has failed, so that `wait` would not block."""
        return self._save.done()

    def wait_staged(self) -> None:
        """Wait until the daemon holds this rank's part, so that it outlives this process."""
        self._wait_for(self._save, lambda: self._save.staged or self.done())
        loans.settle_own()
        if not self._save.staged:
            self.wait()

    def wait(self) -> Snapshot:
        """Wait for the commit, or until a hold survives any one node. Raise `SaveError` if that will not be."""
        self._wait_for(save := self._save, save.done)
        loans.settle_own()
        if isinstance(save.outcome, Snapshot):
            return save.outcome
        save.raised = True
        raise SaveError(save.failure())

    def __repr__(self) -> str:
        state = "staged" if self._save.staged else "captured"
        outcome = {Snapshot: self._save.aim, str: "failed"}.get(type(self._save.outcome), state)
        return f"PendingSave(step={self.step}, {outcome})"


def save_of(pending: PendingSave) -> Save:
    """Not a method, since every member of a handle is the user's."""
    return pending._save  # noqa: SLF001
