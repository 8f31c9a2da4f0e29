"""What all the daemon's sessions share."""

import json
import logging
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime

from ckptd.daemon.activity import Activity
from ckptd.daemon.memory.pool import Pool
from ckptd.errors import CkptdError
from ckptd.format.metadata import Commit
from ckptd.repository import Repository
from ckptd.stores import Store

log = logging.getLogger("ckptd.daemon")


@dataclass
class Totals:
    written_bytes: int = 0
    reused_bytes: int = 0
    """Of unchanged shards, which were linked or copied in the store."""
    fetched_bytes: int = 0
    """Read from the store for several ranks at once."""
    cached_bytes: int = 0
    """Of chunks that a restore found in memory."""
    commits: int = 0
    failures: int = 0
    held: int = 0
    sent_bytes: int = 0
    """Copied to partners."""
    received_bytes: int = 0
    """From other nodes, as copies or for a restore."""


class Resources:
    def __init__(self, store: Store, budget: int) -> None:
        self.lock = threading.RLock()
        """Guards all of the daemon's state. It is never held across a call to the store."""
        self.store = store
        self.repository = Repository(store)
        self.pool = Pool(budget, self.lock)
        self.hashers = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 8), "ckptd-hasher", yield_to_training)
        """Ahead of the writers, which end together at a shared sync, and would leave the disk idle while they hash."""
        self.writers = ThreadPoolExecutor(store.writers, "ckptd-writer", yield_to_training)
        self.compressing = threading.Semaphore(8)
        """Bounds the compressed copies of shards, which lie outside the budget."""
        self.totals = Totals()
        self.activity = Activity()
        self.jobs_finished = 0


def yield_to_training() -> None:
    """On Linux each thread has its own priority, so calls are still answered at once.

    This goes by the main thread's, since a thread begins with that of the one which started it.
    """
    own, main = os.getpriority(os.PRIO_PROCESS, 0), os.getpriority(os.PRIO_PROCESS, os.getpid())
    os.nice(max(main + 10 - own, 0))


def log_event(event: str, level: int = logging.INFO, **fields: object) -> None:
    """One line of JSON, in which no name can pass for another line or field."""
    log.log(level, event, extra={"fields": fields})


def log_outcome(run: str, id: str, step: int | None, began: float, result: Commit | str, *, held: bool = False) -> None:
    """`result` is a save's commit or failure."""
    seconds = round(time.monotonic() - began, 3)
    if isinstance(result, str):
        log_event("failed", logging.ERROR, run=run, id=id, step=step, seconds=seconds, reason=result)
    else:
        event, level = "held" if held else "committed", logging.WARNING if result.nan else logging.INFO
        log_event(event, level, run=run, id=id, step=step, bytes=result.bytes, seconds=seconds, healthy=not result.nan)


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        if hasattr(record, "fields"):
            entry = {"event": record.msg, **record.fields}
        else:
            entry = {"event": "message", "logger": record.name, "text": super().format(record)}
        return json.dumps({"time": when, "level": record.levelname.lower(), **entry})


def structure_log() -> None:
    """Make every line JSON, tracebacks and libraries' warnings too, and leave out libraries' chatter."""
    logging.captureWarnings(True)
    logging.root.setLevel(logging.WARNING)
    log.setLevel(logging.INFO)
    for handler in logging.root.handlers:
        handler.setFormatter(_JsonLines())


def explain(error: Exception) -> str:
    """The text of an error from background work, where none may go unreported."""
    if isinstance(error, CkptdError):
        return str(error)
    log.error("unexpected error", exc_info=error)
    return f"the daemon met an unexpected {error!r}"
