"""A store in a directory, local or shared.

The store and its runs may be symbolic links. Inside a run none is followed, since a snapshot may come from anyone.
"""

import contextlib
import errno
import functools
import itertools
import os
import secrets
import stat
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from ckptd.errors import DamageError, StoreError, printable
from ckptd.stores import files
from ckptd.stores.base import Buffer, Store
from ckptd.stores.deadline import bounded

T = TypeVar("T")
U = TypeVar("U")


class LocalStore(Store):
    writers = 6
    readers = min(max(os.cpu_count() or 1, 4), 8)
    read_size = 4 << 20
    share_size = 32 << 20

    def __init__(self, root: str, timeout: float | None = None, opened: files.OpenFiles | None = None) -> None:
        """`timeout` does not apply to `write` and `reuse`, which a slow disk may take any time over."""
        self.url, self._timeout, self._opened = root, timeout, opened or files.OpenFiles(keep=False)
        self._folders = files.Folders()

    def prepare(self) -> None:
        def prepare(path: str) -> None:
            files.refresh(path)
            root = Path(path)
            missing = [folder for folder in (root, *root.parents) if not folder.exists()]
            root.mkdir(parents=True, exist_ok=True)
            for folder in missing:
                files.sync(str(folder.parent))
            if not os.access(path, os.W_OK | os.X_OK):
                raise StoreError(f"cannot write to the store {printable(path)}: it is read-only for this user")

        self._do("create", "", prepare)

    def each(self, read: Callable[[T], U], inputs: Sequence[T]) -> list[U]:
        return bounded(self._timeout, f"read {self.url}", lambda: [read(one) for one in inputs]) if inputs else []

    def read(self, key: str, limit: int) -> bytes | None:
        def read(path: str) -> bytes | None:
            with open(files.open_file(path, 0), "rb") as file:
                return file.read(min(limit, os.fstat(file.fileno()).st_size))

        return self._do("read", key, read, absent=lambda: None)

    def read_into(self, key: str, offset: int, buffer: memoryview) -> int:
        path, fill = f"{self.url}/{key}", functools.partial(self._opened.read_into, self._path, key, offset, buffer)
        read = functools.partial(files.direct_if_possible, fill)
        return bounded(self._timeout, f"read {path}", lambda: files.attempt("read", path, read, lambda: 0))

    @contextlib.contextmanager
    def batch(self) -> Iterator[Store]:
        opened, patience = files.OpenFiles(keep=True), self._timeout
        try:
            yield LocalStore(self.url, self._timeout, opened)
        except StoreError:  # the mount may hang, and has been waited for once
            patience = patience and min(patience, 1.0)
            raise
        finally:
            opened.keep = False
            with contextlib.suppress(StoreError, OSError):
                bounded(patience, f"close the files of {self.url}", opened.close)

    def write(self, key: str, data: Buffer) -> str:
        def write() -> str:
            path = self._path(key)
            self._folders.make_and_note(self._chain(key))
            if isinstance(data, memoryview):
                stamp = files.direct_if_possible(lambda flags: files.write_file(path, data, flags))
            else:
                stamp = files.write_file(path, data, 0)
            files.sync(os.path.dirname(path))
            return stamp

        return files.attempt("write", f"{self.url}/{key}", write)

    def publish(self, key: str, data: Buffer) -> None:
        def publish(path: str) -> None:
            self._folders.make(folders := self._chain(key))
            draft = f"{path}.{secrets.token_hex(4)}.tmp"
            try:
                files.write_file(draft, data, 0)
                self._folders.secure(folders)
                # The subfolders that `write` made must be durable before the object that vouches for them.
                files.sync(folders[-1])
                files.replace(draft, path)
            except OSError:
                with contextlib.suppress(OSError):
                    os.unlink(draft)
                raise
            files.sync(folders[-1])

        self._do("write", key, publish)

    def secure(self, key: str) -> None:
        self._do("sync", key, lambda path: files.sync(os.path.dirname(path)))

    def reuse(self, source: str, stamp: str, key: str) -> str | None:
        def link() -> str | None:
            path = self._path(key)
            self._folders.make_and_note(self._chain(key))
            try:
                os.link(os.path.join(self.url, source), path)
            except OSError:
                return None
            if files.stamp_of(os.stat(path)) != stamp:
                os.unlink(path)
                return None
            files.sync(path)  # the link count
            files.sync(os.path.dirname(path))
            return stamp

        return files.attempt("link", f"{self.url}/{key}", link)

    def children(self, folder: str) -> list[str]:
        return self._do("list", folder, os.listdir, absent=list, enter=True)

    def walk(self, folder: str) -> dict[str, int]:
        def walk(path: str) -> dict[str, int]:
            sizes = {}
            for entry in list(os.scandir(path)):
                key = f"{folder}/{entry.name}" if folder else entry.name
                status = files.attempt("list", entry.path, functools.partial(os.lstat, entry.path), lambda: None)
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
            self._do("sync", folder, files.sync, absent=lambda: None)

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
        path = os.path.join(self.url, key) if key else self.url
        tried = functools.partial(files.attempt, verb, path, lambda: work(self._path(key, enter=enter)), absent)
        return bounded(self._timeout, f"{verb} {path}", tried)

    def _chain(self, key: str) -> list[str]:
        """The folders that lead to `key`, from the root down."""
        return list(itertools.accumulate(key.split("/")[:-1], os.path.join, initial=self.url))

    def _path(self, key: str, *, enter: bool = False) -> str:
        """The path of `key`, which no link leads to. With `enter`, it is not itself a link either."""
        names = key.split("/")
        for depth in range(2, len(names) + enter):
            if os.path.islink(folder := "/".join([self.url, *names[:depth]])):
                raise DamageError(f"{printable(folder)} {files.LINK}")
        return os.path.join(self.url, key) if key else self.url
