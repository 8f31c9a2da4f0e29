"""A save that has been captured, and may not be committed yet."""

from typing import TYPE_CHECKING

from ckptd.errors import SaveError
from ckptd.repository.snapshot import Snapshot

if TYPE_CHECKING:
    from ckptd.connection.attachment import Attachment
    from ckptd_client.job.link import Link


class PendingSave:
    def __init__(self, link: "Link", count: int, step: int) -> None:
        self._link, self._count = link, count
        self.step = step
        self._attachment: Attachment | None = None
        self._captured = self._staged = False
        self._outcome: Snapshot | str | None = None
        self._raised = False

    def done(self) -> bool:
        """Whether the save has been committed or has failed, so that `wait` would not block."""
        return self._outcome is not None

    def wait_staged(self) -> None:
        """Wait until the daemon holds this rank's part, so that it outlives this process."""
        self._link.wait_for(self, lambda: self._staged or self.done())
        if not self._staged:
            self.wait()

    def wait(self) -> Snapshot:
        """Wait for the commit, and raise `SaveError` if there will be none."""
        self._link.wait_for(self, self.done)
        if isinstance(self._outcome, Snapshot):
            return self._outcome
        self._raised = True
        raise SaveError(self._failure())

    def _failure(self) -> str:
        return f"the save of step {self.step} of run {self._link.run!r} was not committed: {self._outcome}"

    def __repr__(self) -> str:
        state = "staged" if self._staged else "captured"
        outcome = {Snapshot: "committed", str: "failed"}.get(type(self._outcome), state)
        return f"PendingSave(step={self.step}, {outcome})"
