"""Files of any size in a folder of any fsspec file system, even one that could not be a store."""

import contextlib
import math
import posixpath
from collections.abc import Iterable, Iterator
from pathlib import Path

from fsspec import AbstractFileSystem

from ckptd.errors import StoreError
from ckptd.stores import urls
from ckptd.stores.generic.requester import Requester
from ckptd.stores.generic.store import BUCKETS

_TIMEOUT = 60.0
_PIECE = 16 << 20
"""A transfer has the timeout for each so many bytes."""


class Uploads:
    def __init__(self, url: str) -> None:
        self.url = urls.canonical(url, any_protocol=True)
        self.is_bucket = urls.protocol_of(self.url) in {"s3", *BUCKETS}
        self._requester = Requester(self.url, _TIMEOUT, is_bucket=self.is_bucket, is_flat=False)
        self._call = self._requester.call
        self._pieces: dict[str, int] = {}

    def names(self, folder: str = "") -> Iterator[str]:
        """Of all the files below. If the folder is itself a file, that is ''."""
        root = self._requester.path("").strip("/")
        for entry in self._call("list", folder, "ls", detail=True, absent=[]):
            name = entry["name"].strip("/").removeprefix(root).lstrip("/")
            if entry["type"] != "directory" and not entry["name"].endswith("/"):
                yield name
            elif len(name) > len(folder):
                yield from self.names(name)

    def send(self, file: Path, name: str) -> None:
        size = file.stat().st_size
        self._pieces[name] = pieces = math.ceil(size / _PIECE) or 1
        self._make_folder(name)
        self._call("write", name, "put_file", source=str(file), pieces=pieces)
        if self._call("look at", name, "info")["size"] != size:
            raise StoreError(f"cannot write {self._requester.where(name)}: it does not hold what was sent")

    def move(self, name: str, to: str) -> None:
        kind = self._requester.connections.kind
        self._make_folder(to)
        # fsspec's own `mv` would read the name as a pattern.
        if self.is_bucket or kind.async_impl or kind.mv is AbstractFileSystem.mv:
            self._call("copy", name, "cp_file", self._requester.path(to), pieces=self._pieces[name])
        else:
            self._call("rename", name, "mv", self._requester.path(to))
        self.delete([name])

    def delete(self, names: Iterable[str], patience: float = _TIMEOUT) -> None:
        """In their order, and with the folders that they leave empty."""
        for name in names:
            self._call("delete", name, "rm_file", absent=None, patience=patience)
            with contextlib.suppress(StoreError):
                while not self.is_bucket and (name := posixpath.dirname(name)) and next(self.names(name), None) is None:
                    self._call("delete", name, "rmdir", patience=patience)

    def _make_folder(self, name: str) -> None:
        if not self.is_bucket:
            self._call("create", posixpath.dirname(name), "makedirs", exist_ok=True)
