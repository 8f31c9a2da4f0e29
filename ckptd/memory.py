"""Raw memory, for copies that neither make an object per tensor nor hold the GIL."""

import contextlib
import ctypes
import functools
import mmap
import sys
from collections.abc import Iterator

_START = mmap.PAGESIZE
_ALL = memoryview((ctypes.c_char * (sys.maxsize - _START)).from_address(_START)).cast("B")
"""The address space. A slice of it costs a tenth of a new ctypes object."""

HUGE_PAGE = 2 << 20


def move(target: int, source: int, nbytes: int) -> None:
    if nbytes > 256 << 10:
        ctypes.memmove(target, source, nbytes)
    else:  # getting the GIL back from another thread would cost more than this copy
        target, source = target - _START, source - _START
        _ALL[target : target + nbytes] = _ALL[source : source + nbytes]


def address_of(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def view_of(address: int, nbytes: int) -> memoryview:
    """Memory that the caller keeps alive for as long as it uses the view."""
    return _ALL[address - _START : address - _START + nbytes]


def aligned_buffer(nbytes: int) -> memoryview:
    """Fresh memory that direct I/O accepts."""
    import numpy as np  # which asks for huge pages

    alignment = HUGE_PAGE if nbytes >= HUGE_PAGE else mmap.PAGESIZE
    memory = np.empty(nbytes + alignment, np.uint8)
    return memory[-memory.ctypes.data % alignment :][:nbytes].data


class Buffers:
    """Aligned buffers of whole pages for threads to share, since fresh pages cost more than a read does."""

    def __init__(self, least: int) -> None:
        self._size, self._idle = least + -least % mmap.PAGESIZE, list[memoryview]()

    @contextlib.contextmanager
    def borrow(self) -> Iterator[memoryview]:
        try:
            buffer = self._idle.pop()
        except IndexError:
            buffer = aligned_buffer(self._size)
        yield buffer
        self._idle.append(buffer)


def advise(address: int, nbytes: int, advice: int) -> None:
    """`madvise`, which the kernel is free to ignore."""
    _libc().madvise(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), advice)


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """For fresh memory that is about to be filled: a fault for each 4 KiB would cost more than the copy."""
    if sys.platform == "linux":
        advise(address - address % mmap.PAGESIZE, nbytes, mmap.MADV_HUGEPAGE)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
