"""The small file that stands where a framework expects its checkpoint, and names the snapshot that holds it."""

import functools
import os
import shutil
from dataclasses import dataclass

import msgspec

from ckptd.errors import DamageError, NotFoundError, printable
from ckptd.format import keys
from ckptd.format.metadata import parse
from ckptd.repository import Repository
from ckptd.repository.snapshot import Snapshot
from ckptd.stores import Store, open_store

START = b'{"ckptd":'
_LARGEST = 1 << 20


class Pointer(msgspec.Struct, frozen=True, kw_only=True):
    """It is written before its snapshot commits, so only the store can say whether that happened."""

    ckptd: int = 1
    store: str
    run: str
    id: str
    step: int
    lineage: str
    items: list[str]
    replaces: list[str] = []
    """The snapshots that this file named before, and that may not have been deleted yet."""

    def __post_init__(self) -> None:
        if self.ckptd != 1:
            raise ValueError("it was written by a newer ckptd")
        if not keys.is_name(self.run) or not all(map(keys.ID.fullmatch, [self.id, *self.replaces])):
            raise ValueError("it names no run and snapshot")

    def snapshot(self, repository: Repository, path: str) -> Snapshot:
        if snapshot := repository.snapshot(self.run, self.id):
            return snapshot
        url = repository.store.url
        elsewhere = "" if url == self.store else f", or is still in {printable(self.store)}, where it was saved"
        raise NotFoundError(
            f"{printable(path)} stands for {self.run}@{self.id} (step {self.step}), which is not in {url}: its save "
            f"did not commit, or it has been deleted{elsewhere}. Choose another checkpoint; try: ckptd ls {self.run}"
        )


@dataclass(frozen=True)
class Checkpoint:
    """What a framework calls a checkpoint: a file, or with `inside` a folder that holds a pointer of that name."""

    path: str
    inside: str | None = None

    def read(self) -> Pointer | None:
        """None if there is nothing here, or a checkpoint of the framework's own."""
        path = os.path.join(self.path, self.inside) if self.inside else self.path
        if os.path.isdir(path):
            return None
        # Stores follow no links, and Lightning's `last.ckpt` may be one.
        store, name = _file(path if "://" in path else os.path.realpath(path))
        if store.read(name, len(START)) != START:
            return None
        try:
            pointer: Pointer = parse(store.read(name, _LARGEST) or b"", Pointer, printable(f"{store.url}/{name}"))
        except DamageError as error:
            raise DamageError(f"{error}. Its snapshot may be whole; try: ckptd ls") from None
        return pointer

    def exists(self) -> bool:
        if "://" not in self.path:
            return os.path.exists(self.path)
        store, name = _file(self.path, self.inside)
        return store.read(name, 1) is not None

    def is_link(self) -> bool:
        return os.path.islink(self.path)

    def is_folder(self) -> bool:
        """Lightning's sharded strategies write one where a pointer is a file."""
        return not self.is_link() and bool(self.inside or os.path.isdir(self.path))

    def write(self, pointer: Pointer) -> None:
        store, name = _file(self.path, self.inside)
        if not store.is_bucket:
            store.prepare()
        store.publish(name, msgspec.json.encode(pointer) + b"\n")

    def delete(self) -> None:
        if self.is_folder():
            shutil.rmtree(self.path, ignore_errors=True)
        else:
            store, name = _file(self.path)
            store.delete([name])


def _file(path: str, inside: str | None = None) -> tuple[Store, str]:
    folder, name = (path, inside) if inside else os.path.split(path)
    return _remote(folder) if "://" in folder else open_store(folder or "."), name


_remote = functools.lru_cache(8)(open_store)
