"""Making arenas and mapping slots, as both the daemon and its clients do."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import weakref

from ckptd.system.memory import (
    HUGE_PAGE,
    MADV_COLLAPSE,
    MADV_POPULATE_WRITE,
    address_of,
    advise,
    libc,
    move,
    prefer_node,
    view_of,
)

_MAP_FIXED = 0x10
_ARENA_SPAN = 1 << 44
_MFD_CLOEXEC, _MFD_ALLOW_SEALING, _F_ADD_SEALS, _F_SEAL_SEAL, _F_SEAL_SHRINK = 1, 2, 1033, 1, 2


def new_memfd(name: bytes) -> int:
    """It comes from libc, since conda's Python is built without `os.memfd_create`."""
    return _checked(libc().memfd_create(name, _MFD_CLOEXEC | _MFD_ALLOW_SEALING))


def new_arena() -> int:
    """The descriptor of an empty memfd."""
    descriptor = new_memfd(b"ckptd-slots")
    fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_SEAL)  # shrinking would crash the daemon with SIGBUS
    os.fchmod(descriptor, 0o400)
    return descriptor


def place_arena(descriptor: int, node: int | None) -> None:
    """A policy on shared memory belongs to the file, even past its end, and so holds for the daemon's allocations."""
    with contextlib.suppress(OSError):  # under a limit on the address space
        address = _map(0, _ARENA_SPAN, 0, mmap.MAP_SHARED, descriptor, 0)
        prefer_node(address, _ARENA_SPAN, node)
        libc().munmap(address, _ARENA_SPAN)


class Mapping:
    """A range of an arena in this process. Python's own mmap would keep a descriptor for each."""

    def __init__(self, descriptor: int, offset: int, size: int, *, allocate: bool = False) -> None:
        """With `allocate`, the range is new, and is backed with pages here."""
        self.size = size
        self._reserved, self.address = _reserve(size)
        self.view = view_of(self.address, size)
        try:
            _map(self.address, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED, descriptor, offset)
            # A forked child must neither keep the memory alive nor be able to write to it.
            advise(self.address, size, mmap.MADV_DONTFORK)
            if allocate:
                self._allocate(descriptor, offset)
        except OSError:
            self.close(free=allocate)
            raise
        advise(self.address, size, MADV_POPULATE_WRITE)

    def close(self, *, free: bool = False) -> None:
        """Unmap the range. With `free`, its pages also go back to the system."""
        if free:
            advise(self.address, self.size, mmap.MADV_REMOVE)
        self.view.release()
        libc().munmap(self._reserved, self.size + HUGE_PAGE)

    def _allocate(self, descriptor: int, offset: int) -> None:
        # A client maps huge pages hundreds of times faster. Most systems give none for shared memory, but Linux 6.1
        # and later collapse a range into them on request, once each has a small page in it.
        for start in range(0, self.size, HUGE_PAGE):
            os.posix_fallocate(descriptor, offset + start, 1)
        advise(self.address, self.size, MADV_COLLAPSE)
        os.posix_fallocate(descriptor, offset, self.size)


class Window:
    """All that an arena has now, to read. It is unmapped once no thread refers to it."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._size = descriptor, os.fstat(descriptor).st_size
        reserved, self._address = _reserve(self._size)
        weakref.finalize(self, libc().munmap, reserved, self._size + HUGE_PAGE).atexit = False
        _map(self._address, self._size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0)
        advise(self._address, self._size, mmap.MADV_DONTFORK)

    def read(self, offset: int, buffer: memoryview) -> bool:
        """False where the daemon has freed the slot, since a read there would fill in pages that nobody counts."""
        if offset + len(buffer) > self._size or os.lseek(self._descriptor, offset, os.SEEK_DATA) != offset:
            return False
        move(address_of(buffer), self._address + offset, len(buffer))
        return True


def _reserve(size: int) -> tuple[int, int]:
    """A range of addresses, and the first in it that is aligned as a slot's offset is, which huge pages need."""
    start = _map(0, size + HUGE_PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    return start, start + -start % HUGE_PAGE


def _map(*arguments: int) -> int:
    return _checked(libc().mmap(*arguments))


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
