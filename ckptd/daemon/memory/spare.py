"""Memory made ready for a restart, while the job is away.

The first touch of a page can cost ten times the copy into it: the kernel may have to evict files and gather a huge
page, and a hypervisor to find memory that it had taken back. Pages that have only just been freed cost none of that.
"""

import contextlib
import threading
import weakref

from ckptd.daemon.memory.budget import free_memory
from ckptd.system.memory import MADV_FREE, MADV_POPULATE_WRITE, address_of, advise, aligned_buffer

RESTART_PATIENCE = 300.0
"""Seconds for which a job that has crashed is expected back."""
_STEP = 16 << 20


class Spares:
    def __init__(self) -> None:
        self._wanted = weakref.WeakValueDictionary[str, threading.Event]()
        self._sizes: list[int] = []

    def gather(self, run: str, nbytes: int, room: int) -> None:
        """For one of a run's ranks. All that is gathered stays within `room`."""
        if (nbytes := min(nbytes, min(room, free_memory() // 2) - sum(self._sizes))) >= _STEP:
            self._sizes.append(nbytes)
            wanted = self._wanted.setdefault(run, threading.Event())
            threading.Thread(target=self._keep, args=(nbytes, wanted), name="ckptd-spare", daemon=True).start()

    def free(self, run: str) -> None:
        if wanted := self._wanted.pop(run, None):
            wanted.set()

    def _keep(self, nbytes: int, wanted: threading.Event) -> None:
        with contextlib.suppress(OSError), aligned_buffer(nbytes) as memory:
            for start in range(address_of(memory), address_of(memory) + nbytes - _STEP + 1, _STEP):
                if not wanted.is_set():
                    advise(start, _STEP, MADV_POPULATE_WRITE)
                    advise(start, _STEP, MADV_FREE)  # so the kernel takes it back as soon as it runs short
            wanted.wait(RESTART_PATIENCE)
        self._sizes.remove(nbytes)
