"""A store that keeps only the sizes of shards, and counts as S3 would."""

import bisect
import threading
from collections import Counter
from collections.abc import Collection

from ckptd.stores import Store
from ckptd.stores.base import Buffer

_PAGE = 1000
_ENTRY = 285
"""Bytes of XML around each key in a listing: its date, ETag, kind of checksum, size and storage class."""


class CountingStore(Store):
    """It also has the time, which only `wait` moves, and passes for the committer's clock and condition."""

    url, writers, readers, read_size = "simulated:", 32, 12, 16 << 20

    def __init__(self) -> None:
        self.objects: dict[str, bytes] = {}
        self.sizes: dict[str, int] = {}
        self.arrivals: dict[str, float] = {}
        """Until when an object cannot be read."""
        self.cost, self.now = Counter[str](), 0.0
        self._keys: list[str] = []
        self._lock = threading.Lock()

    def add(self, objects: dict[str, bytes], sizes: dict[str, int]) -> None:
        self.objects |= objects
        self.sizes |= sizes | {key: len(data) for key, data in objects.items()}
        self._keys = sorted(self.sizes)

    def read(self, key: str, limit: int) -> bytes | None:
        data = self.objects.get(key) if self.arrivals.get(key, 0) <= self.now else None
        self._count(requests=1, read=min(len(data or b""), limit))
        return data and bytes(memoryview(data)[:limit])  # a copy, which counts as the reader's memory

    def publish(self, key: str, data: Buffer) -> None:
        self._count(requests=1)
        if key not in self.sizes:
            bisect.insort(self._keys, key)
        self.objects[key], self.sizes[key] = bytes(data), len(data)

    def children(self, folder: str) -> list[str]:
        names, at = [], bisect.bisect(self._keys, f"{folder}/")
        while at < len(self._keys) and self._keys[at].startswith(f"{folder}/"):
            name, is_folder, _ = self._keys[at][len(folder) + 1 :].partition("/")
            names.append(name)
            at = bisect.bisect(self._keys, f"{folder}/{name}0") if is_folder else at + 1
        self._listed([f"{folder}/{name}" for name in names])
        return names

    def walk(self, folder: str) -> dict[str, int]:
        first, last = (bisect.bisect(self._keys, folder + end) for end in "/0")
        self._listed(found := {key.encode().decode(): self.sizes[key] for key in self._keys[first:last]})
        return found

    def prepare(self, *_: object) -> None:
        raise NotImplementedError("the simulation writes no shard, reads none and deletes nothing")

    read_into = write = reuse = delete = drop_empty = prepare

    def monotonic(self) -> float:
        return self.now

    def wait(self, seconds: float) -> None:
        self.now += seconds + 1e-9

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass

    def _listed(self, keys: Collection[str]) -> None:
        self._count(requests=1 + len(keys) // _PAGE, listed=sum(map(len, keys)) + _ENTRY * len(keys))

    def _count(self, **amounts: int) -> None:
        with self._lock:
            self.cost.update(amounts)
