"""A store in a directory, local or shared.

The store and its runs may be symbolic links. Inside a run none is followed, since a snapshot may come from anyone.
"""

import contextlib
import copy
import errno
import io
import os
import secrets
import stat
import threading
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TypeVar

from ckptd.errors import DamageError, StoreError, printable
from ckptd.stores.base import Buffer, Store

T = TypeVar("T")

_ABSENT = (FileNotFoundError, NotADirectoryError)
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

    def __init__(self, root: str) -> None:
        self.url = root
        self._files: _LastFiles | None = None

    def prepare(self) -> None:
        with self._doing("create", ""):
            root = Path(self.url)
            missing = [folder for folder in (root, *root.parents) if not folder.exists()]
            root.mkdir(parents=True, exist_ok=True)
            for folder in missing:
                sync(str(folder.parent))
        if not os.access(self.url, os.W_OK | os.X_OK):
            raise StoreError(f"cannot write to the store {printable(self.url)}: it is read-only for this user")

    def read(self, key: str, limit: int) -> bytes | None:
        with self._doing("read", key) as path, contextlib.suppress(*_ABSENT), open(_open_file(path, 0), "rb") as file:
            return file.read(min(limit, os.fstat(file.fileno()).st_size))
        return None

    def read_into(self, key: str, offset: int, buffer: memoryview) -> int:
        def fill(flags: int) -> int:
            file, size = files.get((key, flags), lambda: _open_file(self._path(key), flags))
            file.seek(offset)
            done, wanted = 0, min(len(buffer), size - offset)
            while done < wanted and (count := file.readinto(buffer[done:])):
                done += count
            return done

        kept = contextlib.nullcontext(self._files) if self._files else contextlib.closing(_LastFiles())
        with self._blaming("read", key), kept as files, contextlib.suppress(*_ABSENT):
            return direct_if_possible(fill)
        return 0

    @contextlib.contextmanager
    def batch(self) -> Iterator[Store]:
        view = copy.copy(self)
        with contextlib.closing(_LastFiles()) as view._files:
            yield view

    def write(self, key: str, data: Buffer) -> str:
        with self._doing("write", key) as path:
            self._make_folders(key)
            if isinstance(data, memoryview):
                stamp = direct_if_possible(lambda flags: _write_file(path, data, flags))
            else:
                stamp = _write_file(path, data, 0)
            sync(os.path.dirname(path))
            return stamp

    def publish(self, key: str, data: bytes) -> None:
        with self._doing("write", key) as path:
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

    def secure(self, key: str) -> None:
        with self._doing("sync", key) as path:
            sync(os.path.dirname(path))

    def reuse(self, source: str, stamp: str, key: str) -> str | None:
        with self._doing("link", key) as path:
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

    def children(self, folder: str) -> list[str]:
        with self._doing("list", folder, enter=True) as path, contextlib.suppress(*_ABSENT):
            return os.listdir(path)
        return []

    def walk(self, folder: str) -> dict[str, int]:
        sizes = {}
        with self._doing("list", folder, enter=True) as path, contextlib.suppress(*_ABSENT):
            for entry in list(os.scandir(path)):
                key = f"{folder}/{entry.name}" if folder else entry.name
                if entry.is_dir(follow_symlinks=False):
                    sizes.update(self.walk(key))
                else:
                    with contextlib.suppress(FileNotFoundError):
                        sizes[key] = entry.stat(follow_symlinks=False).st_size
        return sizes

    def delete(self, keys: Collection[str]) -> None:
        for key in keys:
            with self._doing("delete", key) as path, contextlib.suppress(*_ABSENT):
                os.unlink(path)
        for folder in {key.rpartition("/")[0] for key in keys}:
            with self._doing("sync", folder) as path, contextlib.suppress(*_ABSENT):
                sync(path)

    def drop_empty(self, folder: str) -> None:
        with self._doing("delete", folder, enter=True) as top:
            for path, _, _ in os.walk(top, topdown=False):
                try:
                    os.rmdir(path)
                except OSError as error:
                    if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT):
                        raise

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

    @contextlib.contextmanager
    def _blaming(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            path = os.path.join(self.url, key) if key else self.url
            raise StoreError(f"cannot {verb} {printable(path)}: {error.strerror or error}") from error

    @contextlib.contextmanager
    def _doing(self, verb: str, key: str, *, enter: bool = False) -> Iterator[str]:
        with self._blaming(verb, key):
            yield self._path(key, enter=enter)


class _LastFiles:
    """The file that each thread last read. Opening one gives up the GIL several times, and on NFS asks the server."""

    def __init__(self) -> None:
        self._held: dict[int, tuple[object, io.FileIO, int]] = {}

    def get(self, which: object, descriptor: Callable[[], int]) -> tuple[io.FileIO, int]:
        """A file and its size."""
        thread = threading.get_ident()
        if thread in self._held and self._held[thread][0] != which:
            self._held.pop(thread)[1].close()
        if thread not in self._held:
            file = io.FileIO(descriptor())
            self._held[thread] = which, file, os.fstat(file.fileno()).st_size
        return self._held[thread][1:]

    def close(self) -> None:
        while self._held:
            self._held.popitem()[1][1].close()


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
    finally:
        os.close(descriptor)


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}"
