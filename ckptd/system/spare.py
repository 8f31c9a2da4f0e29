"""Memory made ready for a restore, in time that would otherwise be idle.

The first touch of a page can cost ten times the copy into it: the kernel may have to evict files and gather a huge
page, and a hypervisor to find memory that it had taken back. Pages that have only just been freed cost none of that.
"""

import contextlib
import threading

from ckptd.system.memory import MADV_FREE, MADV_POPULATE_WRITE, address_of, advise, aligned_buffer

STEP = 16 << 20


def keep_spare(nbytes: int, wanted: threading.Event, patience: float) -> None:
    """Touch up to `nbytes`, and free them once they are `wanted`, or `patience` seconds after the last."""
    with contextlib.suppress(OSError), aligned_buffer(nbytes) as memory:
        for start in range(address_of(memory), address_of(memory) + nbytes - STEP + 1, STEP):
            if not wanted.is_set():
                advise(start, STEP, MADV_POPULATE_WRITE)
                advise(start, STEP, MADV_FREE)  # so the kernel takes it back as soon as it runs short
        wanted.wait(patience)
