"""Each run's last commit, which is what to alert on."""

import time
from datetime import UTC, datetime

from ckptd.format.metadata import Commit
from ckptd.ipc import daemon_pb2 as pb

REMEMBERED = 1000
"""Runs. The one that has gone longest without a commit is forgotten first."""


class Activity:
    """Its methods are called with the lock held."""

    def __init__(self) -> None:
        self._runs: dict[str, tuple[pb.RunStatus, float]] = {}
        """Each with the time since which it has been idle."""

    def opened(self, run: str) -> None:
        """A restart after a crash leaves the clock running, or a job that crashes in a loop would never seem idle."""
        if run not in self._runs or self._runs[run][0].closed:
            self._restart(run).closed = False

    def committed(self, run: str, commit: Commit, seconds: float) -> None:
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        self._restart(run).last_commit.CopyFrom(
            pb.LastCommit(id=commit.id, step=commit.step, time=now, seconds=seconds)
        )

    def closed(self, run: str) -> None:
        if run in self._runs:
            self._runs[run][0].closed = True

    def status(self) -> list[pb.RunStatus]:
        for run, since in self._runs.values():
            run.idle_seconds = time.monotonic() - since
        return [self._runs[name][0] for name in sorted(self._runs)]

    def _restart(self, run: str) -> pb.RunStatus:
        status, _ = self._runs.pop(run, (pb.RunStatus(run=run), 0))
        self._runs[run] = status, time.monotonic()
        if len(self._runs) > REMEMBERED:
            del self._runs[next(iter(self._runs))]
        return status
