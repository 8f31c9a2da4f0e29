"""Raw memory, for copies that neither make an object per tensor nor hold the GIL."""

import ctypes
import functools
import mmap
import sys

_ARGUMENTS = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
_memmove_holding_gil = ctypes.PYFUNCTYPE(None, *_ARGUMENTS)(ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0)


def move(target: int, source: int, nbytes: int) -> None:
    # Getting the GIL back from another thread costs more than a small copy does.
    (ctypes.memmove if nbytes > 256 << 10 else _memmove_holding_gil)(target, source, nbytes)


def address_of(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def view_of(address: int, nbytes: int) -> memoryview:
    """Memory that the caller keeps alive for as long as it uses the view."""
    return memoryview((ctypes.c_char * nbytes).from_address(address)).cast("B")


def advise(address: int, nbytes: int, advice: int) -> None:
    """`madvise`, which the kernel is free to ignore."""
    _libc().madvise(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), advice)


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """For fresh memory that is about to be filled: a fault for each 4 KiB would cost more than the copy."""
    if nbytes >= 2 << 20 and sys.platform == "linux":
        advise(address - address % mmap.PAGESIZE, nbytes, mmap.MADV_HUGEPAGE)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
