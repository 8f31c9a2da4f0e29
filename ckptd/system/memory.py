"""Raw memory, for copies that neither make an object per tensor nor hold the GIL."""

import contextlib
import ctypes
import functools
import mmap
import os
import sys
from collections.abc import Iterator

_START = mmap.PAGESIZE
_ALL = memoryview((ctypes.c_char * (sys.maxsize - _START)).from_address(_START)).cast("B")
"""The address space. A slice of it costs a tenth of a new ctypes object."""

SMALL_MOVE = 64 << 10
"""Bytes up to which a copy keeps the GIL."""
HUGE_PAGE = 2 << 20
MADV_FREE, MADV_HUGEPAGE, MADV_POPULATE_WRITE, MADV_COLLAPSE = 8, 14, 23, 25
_MBIND = {"x86_64": 237, "aarch64": 235, "ppc64le": 259}
_MPOL_PREFERRED = 1


def move(target: int, source: int, nbytes: int) -> None:
    if nbytes > SMALL_MOVE:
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
    """Fresh memory for direct I/O, which runs faster on huge pages. The heap might give it used, small ones."""
    memory = memoryview(mmap.mmap(-1, nbytes + 2 * HUGE_PAGE, access=mmap.ACCESS_COPY))
    start = -address_of(memory) % HUGE_PAGE
    if nbytes >= HUGE_PAGE // 2:
        advise(address_of(memory) + start, nbytes + -nbytes % HUGE_PAGE, MADV_HUGEPAGE)
    return memory[start : start + nbytes]


class Buffers:
    """Aligned buffers of whole pages for threads to share, since fresh pages cost more than a read does."""

    def __init__(self, least: int) -> None:
        self.size, self._idle = least + -least % mmap.PAGESIZE, list[memoryview]()

    @contextlib.contextmanager
    def borrow(self) -> Iterator[memoryview]:
        try:
            buffer = self._idle.pop()
        except IndexError:
            buffer = aligned_buffer(self.size)
        yield buffer
        self._idle.append(buffer)


def advise(address: int, nbytes: int, advice: int) -> None:
    """Linux's `madvise`, which the kernel is free to ignore."""
    if sys.platform == "linux":
        libc().madvise(address, nbytes, advice)


def prefer_node(address: int, nbytes: int, node: int | None) -> None:
    """Have pages that are yet to be touched come from a NUMA node while it has any. A container may forbid this."""
    if node is not None and (mbind := _MBIND.get(os.uname().machine)):  # libc has no wrapper
        mask = (1 << node).to_bytes(8 * (node // 64 + 1), "little")
        start, length, bits = map(ctypes.c_ulong, (address, nbytes, 8 * len(mask) + 1))
        libc().syscall(ctypes.c_long(mbind), start, length, ctypes.c_long(_MPOL_PREFERRED), mask, bits, ctypes.c_long())


@functools.cache
def libc() -> ctypes.CDLL:
    library, span = ctypes.CDLL(None, use_errno=True), (ctypes.c_void_p, ctypes.c_size_t)
    library.munmap.argtypes, library.madvise.argtypes = span, (*span, ctypes.c_int)
    library.mmap.argtypes = (*span, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
    library.mmap.restype = ctypes.c_ssize_t
    return library
