"""A store on any fsspec file system.

It uses only the calls that take one path literally: `cat`, `rm`, `copy` and `pipe` would read a key as a pattern, and
`exists`, `walk` and the usual `find` pass errors off as absence. A request never sees the caller's memory, so one that
hangs can be left behind.
"""

import contextlib
import math
import posixpath
import secrets
from collections.abc import Collection, Iterator
from typing import Any

from fsspec import AbstractFileSystem

from ckptd.errors import StoreError, printable
from ckptd.stores.base import Buffer, Store
from ckptd.stores.generic.requester import Requester, is_refusal
from ckptd.stores.urls import protocol_of

_FLAT = {"az", "gs"}
"""Their `find` is known to be one listing that hides no error."""
BUCKETS = _FLAT | {"lakefs", "oci", "oss", "tos"}
"""An upload appears whole, and a folder is only the keys in it. Elsewhere, `publish` takes a draft and a rename."""
_LISTINGS = 20
_VERSIONS = ("etag", "ETag", "generation", "mtime")


class GenericStore(Store):
    # Each transfer holds copies of its bytes, outside the daemon's budget.
    writers = 8
    readers = 8
    read_size = 16 << 20

    def __init__(self, url: str, timeout: float) -> None:
        self.url, self._protocol = url, protocol_of(url)
        self.is_bucket, self._is_flat = self._protocol in BUCKETS, self._protocol in _FLAT
        self._requester = requester = Requester(url, timeout, is_bucket=self.is_bucket, is_flat=self._is_flat)
        self._call, self._path, self._where = requester.call, requester.path, requester.where

    def prepare(self) -> None:
        if not self.is_bucket:
            # fsspec's own `mv` is a copy and a delete.
            if self._requester.connections.kind.mv is AbstractFileSystem.mv:
                raise StoreError(
                    f"cannot write to {printable(self.url)}: {self._protocol}:// cannot rename, so a commit could be "
                    "seen half-written. If its server also speaks S3, use 's3://bucket/prefix'"
                )
            self._call("create", "", "makedirs", exist_ok=True)
        # Only doing these things shows that they are allowed, and that no cache stands in the way.
        probe = f".probe-{secrets.token_hex(8)}"
        self.children("")
        try:
            for data in [b"new"] if self.is_bucket else [b"new", b"over"]:  # not every rename replaces
                self.publish(probe, data)
                if self.read(probe, 9) != data or probe not in self.children(""):
                    raise StoreError(f"cannot use {printable(self.url)}: it does not show what was just written")
        except StoreError:
            self._discard(probe)
            raise
        self.delete([probe])

    def read(self, key: str, limit: int) -> bytes | None:
        # A file system may allocate all that is asked for. Each try starts over, since the object may be replaced.
        size = min(limit, self.read_size)
        while (data := self._read(key, 0, size)) and len(data) == size < limit:
            size = min(limit, 4 * size)
        return data

    def read_into(self, key: str, offset: int, buffer: memoryview) -> int:
        with buffer.cast("B") as view:
            if (data := self._read(key, offset, len(view))) is None:
                return 0
            if len(data) < len(view) and (info := self._info(key)) and info["size"] > offset + len(data):
                raise StoreError(f"cannot read {self._where(key)}: the reply ended before the object did")
            view[: len(data)] = data
        return len(data)

    def write(self, key: str, data: Buffer) -> str:
        self._put(key, sent := bytes(data))
        if not (info := self._info(key)) or info["size"] != len(sent):
            raise StoreError(f"cannot write {self._where(key)}: the store does not hold what was sent")
        return _stamp(info)

    def publish(self, key: str, data: Buffer) -> None:
        if self.is_bucket:
            return self._put(key, bytes(data))
        draft = f"{key}.{secrets.token_hex(4)}.tmp"
        try:
            self.write(draft, data)
            self._call("rename", draft, "mv", self._path(key))
        except StoreError:
            self._discard(draft)
            raise

    def reuse(self, source: str, stamp: str, key: str) -> str | None:
        def unchanged() -> bool:
            info = self._info(source)
            return bool(info and any(map(info.get, _VERSIONS)) and _stamp(info) == stamp)

        if not unchanged():
            return None
        self._make_folder(key)
        # If the refusal is not just of copies, the write that follows will report it.
        with contextlib.suppress(StoreError):
            self._call("copy", source, "cp_file", self._path(key))
            # fsspec has no conditional copy, so look again.
            if unchanged() and (info := self._info(key)) and stamp.startswith(f"{info['size']}:"):
                return _stamp(info)
        self.delete([key])
        return None

    def children(self, folder: str) -> list[str]:
        return sorted({posixpath.basename(key) for key, _ in self._list(folder)})

    def walk(self, folder: str) -> dict[str, int]:
        flat, sizes = self._is_flat, {}
        for key, size in self._list(folder, "find" if flat else "ls"):
            if size is not None:
                sizes[key] = size
            elif not flat:
                sizes |= self.walk(key)
        return sizes

    def delete(self, keys: Collection[str]) -> None:
        self.each(lambda key: self._call("delete", key, "rm_file", absent=None), list(keys))

    def drop_empty(self, folder: str) -> None:
        # Some buckets have real folders too, which are deleted as objects.
        for key, size in (entries := list(self._list(folder))):
            if size is None:
                self.drop_empty(key)
        if folder and not (entries and self.children(folder)) and not self._info(folder):
            with contextlib.suppress(StoreError):  # it has gone, or been written to since
                self._call("delete", folder, "rm_file" if self.is_bucket else "rmdir")

    def _read(self, key: str, offset: int, size: int) -> bytes | None:
        if not size:
            return b"" if self._info(key) else None
        try:
            data: bytes | None = self._call("read", key, "cat_file", start=offset, end=offset + size, absent=None)
        except StoreError as error:
            # Each library has its own error for a range past the end.
            if is_refusal(error) and (info := self._info(key)) and info["size"] <= offset:
                return b""
            raise
        if data and len(data) > size:
            raise StoreError(f"cannot read {self._where(key)}: the server sent another range than the one asked for")
        return data

    def _info(self, key: str) -> dict[str, Any] | None:
        info: dict[str, Any] | None = self._call("look at", key, "info", absent=None)
        return info if info and info["type"] != "directory" else None

    def _put(self, key: str, data: bytes) -> None:
        self._make_folder(key)
        self._call("write", key, "pipe_file", data, pieces=math.ceil(len(data) / self.read_size) or 1)

    def _make_folder(self, key: str) -> None:
        if not self.is_bucket and (folder := posixpath.dirname(key)):
            # Never the root, or a store that has gone would come back empty.
            self._call("find", "", "info")
            for tries_left in reversed(range(folder.count("/") + 2)):
                try:
                    self._call("create", folder, "makedirs", exist_ok=True)
                    return
                except StoreError as error:  # another writer may have made one of them at the same moment
                    if not (tries_left and is_refusal(error)):
                        raise

    def _discard(self, key: str) -> None:
        with contextlib.suppress(StoreError):  # the store may be down, and has been waited for once
            self._call("delete", key, "rm_file", patience=5.0)

    def _list(self, folder: str, method: str = "ls") -> Iterator[tuple[str, int | None]]:
        """The key of each entry, with its size, or None for a folder."""
        found, path = self._listing(folder, method), self._path(folder).strip("/")
        for entry in found.values() if isinstance(found, dict) else found:
            if not (name := entry["name"].strip("/")).startswith(path):
                raise StoreError(f"cannot list {self._where(folder)}: the listing has {name!r}, which is not in it")
            # The folder is listed itself if it has a marker or is an object. Older gcsfs adds names that begin alike.
            if name == path or (path and name[len(path)] != "/"):
                continue
            is_folder = entry["type"] == "directory" or entry["name"].endswith("/")
            yield name.removeprefix(self._path("").strip("/")).lstrip("/"), None if is_folder else entry["size"]

    def _listing(self, folder: str, method: str) -> Any:
        """Some file systems look at each name in turn, and report the folder as missing if one has just gone."""
        for _ in range(_LISTINGS):
            if (found := self._call("list", folder, method, detail=True, absent=None)) is not None:
                return found
            if self.is_bucket or self._call("look at", folder, "info", absent={}).get("type") != "directory":
                return []
        raise StoreError(f"cannot list {self._where(folder)}: it exists, but is reported as missing")


def _stamp(info: dict[str, Any]) -> str:
    return ":".join(str(info.get(name)) for name in ("size", *_VERSIONS))
