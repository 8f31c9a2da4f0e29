"""What all the daemon's sessions share."""

import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime

from ckptd.daemon.pool import Pool
from ckptd.errors import CkptdError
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


class Resources:
    def __init__(self, store: Store, budget: int) -> None:
        self.lock = threading.RLock()
        """Guards all of the daemon's state. It is never held across a call to the store."""
        self.store = store
        self.repository = Repository(store)
        self.pool = Pool(budget, self.lock)
        self.writers = ThreadPoolExecutor(store.writers, "ckptd-writer")
        self.totals = Totals()
        self.jobs_finished = 0


def log_event(event: str, level: int = logging.INFO, **fields: object) -> None:
    """One line of JSON, in which no name can pass for another line or field."""
    now = datetime.now(UTC).isoformat(timespec="milliseconds")
    log.log(level, json.dumps({"time": now, "level": logging.getLevelName(level).lower(), "event": event, **fields}))


def explain(error: Exception) -> str:
    """The text of an error from background work, where none may go unreported."""
    if isinstance(error, CkptdError):
        return str(error)
    log.error("unexpected error", exc_info=error)
    return f"the daemon met an unexpected {error!r}"
