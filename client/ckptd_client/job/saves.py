"""What a rank knows of its saves: which are in flight, how the others ended, and what is yet to be raised."""

import logging
import threading
from collections import deque

import msgspec

from ckptd.errors import SaveError
from ckptd.format.metadata import Commit
from ckptd.repository.snapshot import Snapshot
from ckptd_client.job.alignment import Alignment
from ckptd_client.runtime import signals

log = logging.getLogger("ckptd")

REMEMBERED = 4096
"""Saves that a late metric can name by their step without a look at the store."""


class Save(msgspec.Struct, eq=False):
    run: str
    id: str
    count: int
    step: int
    attachment: object = None
    """To the daemon that has it."""
    hold: bool = False
    captured: bool = False
    staged: bool = False
    outcome: Snapshot | str | None = None
    raised: bool = False
    blocked_seconds: float = 0.0
    deferred_bytes: int = 0
    written_bytes: int | None = None
    reused_bytes: int | None = None

    def done(self) -> bool:
        return self.outcome is not None

    @property
    def aim(self) -> str:
        return "held" if self.hold else "committed"

    def failure(self) -> str:
        return f"the save of step {self.step} of run {self.run!r} was not {self.aim}: {self.outcome}"


class Saves:
    def __init__(self, alignment: Alignment) -> None:
        self.alignment = alignment
        self.count = self.wakes = 0
        self.changed = threading.Condition()
        self.pending: dict[int, Save] = {}
        self.failed_ids = deque[str](maxlen=REMEMBERED)
        self.errors: list[str] = []
        """Failures that belong to no save."""
        self.has_snapshot = False
        """The job has committed or restored one, so it is past its fresh start."""
        self.drifted: frozenset[str] = frozenset()
        self.last_hold: Save | None = None
        """The newest healthy one, unless a newer save has been committed."""
        self._last_commit = 0
        self._failed: list[Save] = []

    def add(self, save: Save) -> Save:
        with self.changed:
            self.count, self.pending[save.count] = save.count, save
        return save

    def skip_to(self, count: int) -> range:
        with self.changed:
            skipped, self.count = range(self.count + 1, count + 1), max(self.count, count)
        return skipped

    def staged(self, save: Save) -> None:
        with self.changed:
            save.staged = True
            self.wake()

    def settle(self, count: int, outcome: Commit | str, *, held: bool = False) -> None:
        if not isinstance(outcome, str):
            self.alignment.committed(count)
        elif count in self.pending:
            outcome = self.alignment.failed(count) or outcome
        with self.changed:
            if (save := self.pending.pop(count, None)) is None:
                return
            if isinstance(outcome, str):
                save.outcome = outcome
                self.failed_ids.append(save.id)
                self._failed.append(save)
                if not save.raised:
                    log.error("%s", save.failure())
            else:
                save.outcome = snapshot = Snapshot(save.run, outcome, committed=not held)
                self._last_commit = self._last_commit if held else max(self._last_commit, count)
                if held and snapshot.healthy and not (self.last_hold and self.last_hold.count > count):
                    self.last_hold = save
                if self.last_hold and self.last_hold.count < self._last_commit:
                    self.last_hold = None
                save.staged = self.has_snapshot = True
                news = bool(outcome.nan) or not self.drifted.issuperset(outcome.drifted)
                for note in snapshot.notes if news else ():
                    log.warning("step %d of run %r: %s", save.step, save.run, note)
                self.drifted = self.drifted.union(outcome.drifted)
            self.wake()

    def wake(self) -> None:
        with self.changed:
            self.wakes += 1
            self.changed.notify_all()

    @property
    def at_rest(self) -> bool:
        return not (self.pending or self.errors) and all(save.raised for save in self._failed)

    def raise_failures(self) -> None:
        if not (self._failed or self.errors):
            return
        with signals.held(), self.changed:
            failed, self._failed = [save for save in self._failed if not save.raised], []
            errors, self.errors = [save.failure() for save in failed] + self.errors, []
        if errors:
            raise SaveError("; ".join(errors[:3]) + (f"; and {len(errors) - 3} more" if len(errors) > 3 else ""))
