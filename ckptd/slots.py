"""Mapping slots, as both the daemon and its clients do."""

import ctypes
import mmap
import os

from ckptd.memory import advise, view_of

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)

_MADV_POPULATE_WRITE = 23


class Mapping:
    """A range of an arena in this process. Python's own mmap would keep a descriptor for each."""

    def __init__(self, descriptor: int, offset: int, size: int) -> None:
        self.size = size
        self.address: int = _libc.mmap(
            None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, offset
        )
        if self.address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.view = view_of(self.address, size)
        # A forked child must neither keep the memory alive nor be able to write to it.
        advise(self.address, size, mmap.MADV_DONTFORK)
        advise(self.address, size, _MADV_POPULATE_WRITE)

    def close(self, *, free: bool = False) -> None:
        """Unmap the range. With `free`, its pages also go back to the system."""
        if free:
            advise(self.address, self.size, mmap.MADV_REMOVE)
        self.view.release()
        _libc.munmap(self.address, self.size)
