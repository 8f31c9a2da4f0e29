"""Spare memory for the jobs that have crashed, until they are back."""

import threading
import weakref

from ckptd.system.headroom import free_memory
from ckptd.system.spare import STEP, keep_spare

RESTART_PATIENCE = 300.0
"""Seconds for which a job that has crashed is expected back."""


class Spares:
    def __init__(self) -> None:
        self._wanted = weakref.WeakValueDictionary[str, threading.Event]()
        self._sizes: list[int] = []

    def gather(self, run: str, nbytes: int, room: int) -> None:
        """For one of a run's ranks. All that is gathered stays within `room`."""
        if (nbytes := min(nbytes, min(room, free_memory() // 2) - sum(self._sizes))) >= STEP:
            self._sizes.append(nbytes)
            wanted = self._wanted.setdefault(run, threading.Event())
            threading.Thread(target=self._keep, args=(nbytes, wanted), name="ckptd-spare", daemon=True).start()

    def free(self, run: str) -> None:
        if wanted := self._wanted.pop(run, None):
            wanted.set()

    def _keep(self, nbytes: int, wanted: threading.Event) -> None:
        keep_spare(nbytes, wanted, RESTART_PATIENCE)
        self._sizes.remove(nbytes)
