"""A framework's holds: when one is due, and how a job knows its own, since no file points to them."""

import xxhash

from ckptd.errors import UsageError
from ckptd.repository.snapshot import Snapshot

MARK = "ckptd_hold"
"""A hold's only metric. It stays when the end of a job commits the hold."""


def check_hold_every(every: int | None) -> int | None:
    if every is not None and (type(every) is not int or every < 1):
        raise UsageError(f"hold_every must be a whole number of steps above 0, not {every!r:.100}")
    return every


def metrics_of(job: str) -> dict[str, float]:
    """Jobs may share a run, and even a lineage. A metric is exact up to 53 bits."""
    return {MARK: xxhash.xxh3_64_intdigest(ascii(job).encode()) >> 16}


def is_hold_of(job: str | None, snapshot: Snapshot) -> bool:
    return job is not None and snapshot.metrics.get(MARK) == metrics_of(job)[MARK]


class Cadence:
    """All ranks tell it of the same steps and commits."""

    def __init__(self, every: int, step: int) -> None:
        self._every, self._seen, self._safe = every, step, step

    def committed(self, step: int, *, resumable: bool) -> None:
        """Any commit ends the holds before it, even one of the weights alone."""
        self._safe = step if resumable else -1

    def is_due(self, step: int) -> bool:
        """Only at the first call of a step, so never between its micro-batches."""
        due = step != self._seen and step // self._every > self._safe // self._every
        self._seen, self._safe = step, step if due else self._safe
        return due
