"""Single files and folders: durable writes, reads that bypass the page cache, and retries past NFS's cache."""

import contextlib
import errno
import io
import itertools
import os
import stat
import threading
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from ckptd.errors import DamageError, StoreError, printable
from ckptd.stores.base import Buffer

T = TypeVar("T")

_ABSENT = (FileNotFoundError, NotADirectoryError)
_RETRIES: dict[int | None, int] = {errno.ENOENT: 1, errno.ESTALE: 4}
"""A handle is stale once another node has deleted or replaced its file. If it stays so, it is the mount's own."""
# Only Linux has all of these, and reading must work anywhere.
_DIRECT: int = getattr(os, "O_DIRECT", 0)
_READ: int = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | getattr(os, "O_NOFOLLOW", 0)
_REMEMBERED = 4096
_NO_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EXDEV)
LINK = "is a symbolic link, and none is followed inside a run; put a copy of its target there (cp -L)"


class OpenFiles:
    """The file that each thread last read. Opening one gives up the GIL several times, and on NFS asks the server."""

    def __init__(self, *, keep: bool) -> None:
        self.keep = keep
        self._by_thread: dict[int, tuple[tuple[str, int], io.FileIO, int]] = {}

    def read_into(self, path_of: Callable[[str], str], key: str, offset: int, buffer: memoryview, flags: int) -> int:
        thread = threading.get_ident()
        which, file, size = self._by_thread.pop(thread, (None, None, 0))
        try:
            if not file or which != (key, flags):
                if file:
                    file.close()
                file = io.FileIO(open_file(path_of(key), flags))
                size = os.fstat(file.fileno()).st_size
            file.seek(offset)
            done, wanted = 0, min(len(buffer), size - offset)
            while done < wanted and (count := file.readinto(buffer[done:])):
                done += count
            if self.keep:
                self._by_thread[thread], file = ((key, flags), file, size), None
            return done
        finally:
            if file:
                file.close()

    def close(self) -> None:
        while self._by_thread:
            self._by_thread.popitem()[1][1].close()


class Folders:
    """Which of the folders that were written to are durable in their parents, so that many writers share one sync."""

    def __init__(self) -> None:
        self._clock = itertools.count(1)
        self._seen: dict[str, int] = {}
        """Since when each is known to exist."""
        self._synced: dict[str, int] = {}
        """When the last sync of each began."""
        self._syncing = threading.Lock()

    def make(self, chain: list[str]) -> None:
        """Create `chain`, but never the root that it begins with.

        If that has gone, so may its mount, and the bytes would land on some other disk.
        """
        if not os.path.isdir(chain[-1]):
            for folder in chain[1:]:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(folder)
                    self._seen.pop(folder, None)

    def make_and_note(self, chain: list[str]) -> None:
        self.make(chain)
        if len(self._seen) > _REMEMBERED:
            self._seen, self._synced = {}, {}
        for folder in chain[1:]:
            self._seen.setdefault(folder, next(self._clock))

    def secure(self, chain: list[str]) -> None:
        """Make the way to the last folder durable.

        The way to a snapshot that was not written to is synced whole: another process may have made any of it anew.
        """
        with self._syncing:
            known = any(folder in self._seen for folder in chain[2:])
            for parent, folder in itertools.pairwise(chain):
                began = next(self._clock)
                if not known or self._synced.get(parent, 0) < self._seen.get(folder, began):
                    sync(parent)
                    self._synced[parent] = began


def attempt(verb: str, path: str, work: Callable[[], T], absent: Callable[[], T] | None = None) -> T:
    """Call `work`, and again if what it ran into may have come from NFS's cache."""
    failures = Counter[int | None]()
    while True:
        try:
            return work()
        except OSError as error:
            failures[error.errno] += 1
            if failures[error.errno] > _RETRIES.get(error.errno, 0):
                if absent and isinstance(error, _ABSENT):
                    return absent()
                raise StoreError(f"cannot {verb} {printable(path)}: {error.strerror or error}") from error
        refresh(os.path.dirname(path))


def refresh(folder: str) -> None:
    """NFS remembers for a minute which names a folder has and lacks, but asks the server whenever it is opened."""
    try:
        os.scandir(folder).close()
    except OSError as error:
        if error.errno in _RETRIES and folder != os.path.dirname(folder):
            refresh(os.path.dirname(folder))
            with contextlib.suppress(OSError):
                os.scandir(folder).close()


def open_file(path: str, flags: int) -> int:
    mode = os.lstat(path).st_mode
    if not stat.S_ISREG(mode):
        raise DamageError(f"{printable(path)} {LINK if stat.S_ISLNK(mode) else 'is not a regular file'}")
    return os.open(path, _READ | flags)


def direct_if_possible(transfer: Callable[[int], T]) -> T:
    """Bypass the page cache, unless the file system or the buffer's alignment rules that out."""
    try:
        return transfer(_DIRECT)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return transfer(0)


def write_file(path: str, data: Buffer, flags: int) -> str:
    # A file left by an earlier attempt may be a hard link into another snapshot.
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    descriptor = os.open(path, _CREATE | flags, 0o666)
    try:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(descriptor, rest) :]
        os.fsync(descriptor)
        return stamp_of(os.fstat(descriptor))
    finally:
        os.close(descriptor)


def replace(draft: str, path: str) -> None:
    try:
        os.replace(draft, path)
    except OSError as error:
        if error.errno not in _NO_RENAME:
            raise
        raise OSError(
            error.errno,
            "this file system cannot rename, so a commit could be seen half-written. "
            "If it is a mounted bucket, name the bucket itself, as in 's3://bucket/prefix'",
        ) from error


def sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder, whose changes their server has made durable already.
        if error.errno != errno.EINVAL or not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise
    finally:
        os.close(descriptor)


def stamp_of(status: os.stat_result) -> str:
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}"
