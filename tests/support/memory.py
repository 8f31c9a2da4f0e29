"""A store in memory, for simulations and for images of a disk, and snapshots made without torch or a daemon."""

import threading
from collections import Counter, defaultdict

import msgspec
import numpy as np

from ckptd.format import keys
from ckptd.format.meshes import Mesh, as_runs
from ckptd.format.metadata import Item, Part, Rule, Table, Tensor, seal
from ckptd.format.shard import Array, digest
from ckptd.repository.commit import Header, StoredSaves
from ckptd.stores import Store

PAGE_KEYS = 1000


class MemoryStore(Store):
    """It counts requests as S3 would: a listing takes one for each 1,000 names."""

    url, writers, readers, read_size = "memory:", 2, 2, 4 << 20

    def __init__(self, objects=()):
        self.objects, self.requests, self.bytes_read, self.names_listed = {}, Counter(), 0, 0
        self._names = defaultdict(set)
        self._lock = threading.RLock()
        for key, data in dict(objects).items():
            self.write(key, data)
        self.requests.clear()

    def prepare(self):
        pass

    def read(self, key, limit):
        with self._lock:
            self.requests["GET"] += 1
            self.bytes_read += len(self.objects.get(key, b"")[:limit])
            return self.objects[key][:limit] if key in self.objects else None

    def read_into(self, key, offset, buffer):
        with self._lock:
            self.requests["GET"] += 1
            data = self.objects.get(key, b"")[offset : offset + len(buffer)]
        buffer[: len(data)] = data
        return len(data)

    def write(self, key, data):
        with self._lock:
            self.requests["PUT"] += 1
            self.objects[key] = bytes(data)
            while key:
                key, _, name = key.rpartition("/")
                self._names[key].add(name)
        return ""

    def publish(self, key, data):
        self.write(key, data)

    def reuse(self, source, stamp, key):
        return None

    def children(self, folder):
        return self._list(folder, "", "")

    def some_children(self, folder, *, prefix="", after=""):
        return self._list(folder, prefix, after)

    def _list(self, folder, prefix, after):
        with self._lock:
            names = sorted(name for name in self._names[folder] if name > after and name.startswith(prefix))
            self.requests["LIST"] += 1 + len(names) // PAGE_KEYS
            self.names_listed += len(names)
            return names

    def walk(self, folder):
        with self._lock:
            sizes = {key: len(data) for key, data in self.objects.items() if key.startswith(f"{folder}/")}
            self.requests["LIST"] += 1 + len(sizes) // PAGE_KEYS
            return sizes

    def delete(self, keys):
        with self._lock:
            self.requests["DELETE"] += -(-len(keys) // PAGE_KEYS)
            for key in keys:
                self.objects.pop(key, None)
                while key and not self._names[key]:
                    key, _, name = key.rpartition("/")
                    self._names[key].discard(name)

    def drop_empty(self, folder):
        pass


class Interleaved(MemoryStore):
    """Runs `meanwhile`, as another process might, just before the request numbered `at`."""

    meanwhile = at = None

    def each(self, read, inputs):
        """One by one, so that the requests have the same numbers every time."""
        return list(map(read, inputs))

    def __getattribute__(self, name):
        if name in ("read", "publish", "children", "some_children", "walk", "delete") and self.at is not None:
            self.at -= 1
            if self.at < 0:
                self.at = None
                self.meanwhile()
        return super().__getattribute__(name)


def write_part(ledger, count, step, rank=0, ranks=1):
    """Store a rank's part of a tensor 'rows', in which row r holds the step and r. Returns the part's metadata."""
    folder, store = keys.part_folder(ledger.run, ledger.id(count), rank), ledger.store
    array = Array.holding(16)
    chunk = np.array([step, rank], np.int64).tobytes().ljust(array.chunk_bytes, b"\0")
    array.digests = [digest(chunk)]
    store.write(keys.shard_key(folder, "int64", 0), array.header(0) + chunk)
    store.write(keys.array_key(folder, "int64"), array.zarr_json("int64"))
    table = Table({"rows": Tensor("int64", (ranks, 2), row=0)}, [Rule(Mesh((ranks,), ((0, 0),)), 1)])
    items, encoded = {"rows": Item("value", msgspec.Raw(b'["tensor","rows"]'))}, msgspec.Raw(msgspec.json.encode(table))
    part = Part(rank, step, {"int64": array}, encoded, items, msgspec.Raw(b"null"), [as_runs(range(ranks))])
    store.publish(f"{folder}/zarr.json", document := seal(part, group=True))
    return document


def new_launch(repository, run="run"):
    return StoredSaves(repository, run, repository.begin_launch(run))


def commit(ledger, count, step, document=None):
    """Commit a snapshot of one rank, whose part is written first unless its `document` is given."""
    header = Header(lineage="line", world_size=1)
    return ledger.commit(count, header, [document or write_part(ledger, count, step)])
