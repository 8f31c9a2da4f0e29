"""A store in a directory, local or shared.

The store and its runs may be symbolic links. Inside a run none is followed, since a snapshot may come from anyone.
"""

import contextlib
import copy
import errno
import functools
import io
import os
import secrets
import stat
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from ckptd.errors import DamageError, StoreError, printable
from ckptd.stores.base import Buffer, Store
from ckptd.stores.deadline import bounded

T = TypeVar("T")
U = TypeVar("U")

_Files = dict[int, tuple[object, io.FileIO, int]]
"""By thread: what it last read, the open file, and its size."""

_ABSENT = (FileNotFoundError, NotADirectoryError)
_RETRIES: dict[int | None, int] = {errno.ENOENT: 1, errno.ESTALE: 4}
"""A handle is stale once another node has deleted or replaced its file. If it stays so, it is the mount's own."""
# Only Linux has all of these, and reading must work anywhere.
_DIRECT: int = getattr(os, "O_DIRECT", 0)
_READ: int = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | getattr(os, "O_NOFOLLOW", 0)
_LINK = "is a symbolic link, and none is followed inside a run; put a copy of its target there (cp -L)"


class LocalStore(Store):
    writers = 6
    readers = min(max(os.cpu_count() or 1, 4), 8)
    read_size = 4 << 20
    share_size = 32 << 20

    def __init__(self, root: str, timeout: float | None = None) -> None:
        """`timeout` does not apply to `write` and `reuse`, which a slow disk may take any time over."""
        self.url, self._timeout = root, timeout
        self._files: _Files | None = None

    def prepare(self) -> None:
        def prepare(path: str) -> None:
            _refresh(path)
            root = Path(path)
            missing = [folder for folder in (root, *root.parents) if not folder.exists()]
            root.mkdir(parents=True, exist_ok=True)
            for folder in missing:
                sync(str(folder.parent))
            if not os.access(path, os.W_OK | os.X_OK):
                raise StoreError(f"cannot write to the store {printable(path)}: it is read-only for this user")

        self._do("create", "", prepare)

    def each(self, read: Callable[[T], U], inputs: Sequence[T]) -> list[U]:
        return bounded(self._timeout, f"read {self.url}", lambda: [read(one) for one in inputs]) if inputs else []

    def read(self, key: str, limit: int) -> bytes | None:
        def read(path: str) -> bytes | None:
            with open(_open_file(path, 0), "rb") as file:
                return file.read(min(limit, os.fstat(file.fileno()).st_size))

        return self._do("read", key, read, absent=lambda: None)

    def read_into(self, key: str, offset: int, buffer: memoryview) -> int:
        files, thread = self._files, threading.get_ident()

        def fill(flags: int) -> int:
            # Opening a file gives up the GIL several times, and on NFS asks the server.
            which, file, size = files.pop(thread) if files and thread in files else (None, None, 0)
            try:
                if not file or which != (key, flags):
                    if file:
                        file.close()
                    file = io.FileIO(_open_file(self._path(key), flags))
                    size = os.fstat(file.fileno()).st_size
                file.seek(offset)
                done, wanted = 0, min(len(buffer), size - offset)
                while done < wanted and (count := file.readinto(buffer[done:])):
                    done += count
                if files is not None and files is self._files:
                    files[thread], file = ((key, flags), file, size), None
                return done
            finally:
                if file:
                    file.close()

        path = f"{self.url}/{key}"
        attempt = functools.partial(direct_if_possible, fill)
        return bounded(self._timeout, f"read {path}", lambda: _attempt("read", path, attempt, lambda: 0))

    @contextlib.contextmanager
    def batch(self) -> Iterator[Store]:
        def close() -> None:
            while files:
                files.popitem()[1][1].close()

        view, patience = copy.copy(self), self._timeout
        files = view._files = _Files()
        try:
            yield view
        except StoreError:  # the mount may hang, and has been waited for once
            patience = patience and min(patience, 1.0)
            raise
        finally:
            view._files = None
            with contextlib.suppress(StoreError, OSError):
                bounded(patience, f"close the files of {self.url}", close)

    def write(self, key: str, data: Buffer) -> str:
        def write() -> str:
            path = self._path(key)
            self._make_folders(key)
            if isinstance(data, memoryview):
                stamp = direct_if_possible(lambda flags: _write_file(path, data, flags))
            else:
                stamp = _write_file(path, data, 0)
            sync(os.path.dirname(path))
            return stamp

        return _attempt("write", f"{self.url}/{key}", write)

    def publish(self, key: str, data: bytes) -> None:
        def publish(path: str) -> None:
            folders = self._make_folders(key)
            draft = f"{path}.{secrets.token_hex(4)}.tmp"
            try:
                _write_file(draft, data, 0)
                # The subfolders that `write` made must be durable before the object that vouches for them.
                for folder in folders:
                    sync(folder)
                os.replace(draft, path)
            except OSError:
                with contextlib.suppress(OSError):
                    os.unlink(draft)
                raise
            sync(folders[-1])

        self._do("write", key, publish)

    def secure(self, key: str) -> None:
        self._do("sync", key, lambda path: sync(os.path.dirname(path)))

    def reuse(self, source: str, stamp: str, key: str) -> str | None:
        def link() -> str | None:
            path = self._path(key)
            self._make_folders(key)
            try:
                os.link(os.path.join(self.url, source), path)
            except OSError:
                return None
            if _stamp(os.stat(path)) != stamp:
                os.unlink(path)
                return None
            sync(path)  # the link count
            sync(os.path.dirname(path))
            return stamp

        return _attempt("link", f"{self.url}/{key}", link)

    def children(self, folder: str) -> list[str]:
        return self._do("list", folder, os.listdir, absent=list, enter=True)

    def walk(self, folder: str) -> dict[str, int]:
        def walk(path: str) -> dict[str, int]:
            sizes = {}
            for entry in list(os.scandir(path)):
                key = f"{folder}/{entry.name}" if folder else entry.name
                status = _attempt("list", entry.path, functools.partial(os.lstat, entry.path), lambda: None)
                if status and stat.S_ISDIR(status.st_mode):
                    sizes.update(self.walk(key))
                elif status:
                    sizes[key] = status.st_size
            return sizes

        return self._do("list", folder, walk, absent=dict, enter=True)

    def delete(self, keys: Collection[str]) -> None:
        for key in keys:
            self._do("delete", key, os.unlink, absent=lambda: None)
        for folder in {key.rpartition("/")[0] for key in keys}:
            self._do("sync", folder, sync, absent=lambda: None)

    def drop_empty(self, folder: str) -> None:
        def drop(path: str) -> None:
            try:
                os.rmdir(path)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT, errno.ESTALE):
                    raise

        def drop_all(top: str) -> None:
            for path, _, _ in os.walk(top, topdown=False):
                bounded(self._timeout, f"delete {path}", functools.partial(drop, path))

        self._do("delete", folder, drop_all, enter=True)

    def _do(
        self,
        verb: str,
        key: str,
        work: Callable[[str], T],
        *,
        absent: Callable[[], T] | None = None,
        enter: bool = False,
    ) -> T:
        """Call `work` with the path of `key`, under the deadline."""

        def attempt() -> T:
            return _attempt(verb, path, lambda: work(self._path(key, enter=enter)), absent)

        path = os.path.join(self.url, key) if key else self.url
        return bounded(self._timeout, f"{verb} {path}", attempt)

    def _make_folders(self, key: str) -> list[str]:
        """Create the folders that lead to `key`, and return them from the root down.

        Never the root itself: if that has gone, so may its mount, and the bytes would land on some other disk.
        """
        folders = [self.url]
        for name in key.split("/")[:-1]:
            folders.append(os.path.join(folders[-1], name))
        if not os.path.isdir(folders[-1]):
            for folder in folders[1:]:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(folder)
        return folders

    def _path(self, key: str, *, enter: bool = False) -> str:
        """The path of `key`, which no link leads to. With `enter`, it is not itself a link either."""
        names = key.split("/")
        for depth in range(2, len(names) + enter):
            if os.path.islink(folder := "/".join([self.url, *names[:depth]])):
                raise DamageError(f"{printable(folder)} {_LINK}")
        return os.path.join(self.url, key) if key else self.url


def _attempt(verb: str, path: str, work: Callable[[], T], absent: Callable[[], T] | None = None) -> T:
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
        _refresh(os.path.dirname(path))


def _refresh(folder: str) -> None:
    """NFS remembers for a minute which names a folder has and lacks, but asks the server whenever it is opened."""
    try:
        os.scandir(folder).close()
    except OSError as error:
        if error.errno in _RETRIES and folder != os.path.dirname(folder):
            _refresh(os.path.dirname(folder))
            with contextlib.suppress(OSError):
                os.scandir(folder).close()


def _open_file(path: str, flags: int) -> int:
    mode = os.lstat(path).st_mode
    if not stat.S_ISREG(mode):
        raise DamageError(f"{printable(path)} {_LINK if stat.S_ISLNK(mode) else 'is not a regular file'}")
    return os.open(path, _READ | flags)


def direct_if_possible(transfer: Callable[[int], T]) -> T:
    """Bypass the page cache, unless the file system or the buffer's alignment rules that out."""
    try:
        return transfer(_DIRECT)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return transfer(0)


def _write_file(path: str, data: Buffer, flags: int) -> str:
    # A file left by an earlier attempt may be a hard link into another snapshot.
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    descriptor = os.open(path, _CREATE | flags, 0o666)
    try:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(descriptor, rest) :]
        os.fsync(descriptor)
        return _stamp(os.fstat(descriptor))
    finally:
        os.close(descriptor)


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


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}"
