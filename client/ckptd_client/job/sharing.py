"""Small objects that one rank reads for all, and leaves in the rendezvous store."""

import contextlib
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from ckptd.repository.parts import Read
from ckptd.system.threads import Worker
from ckptd_client.job.errands import on_worker

_LARGEST = 4 << 20
"""torch's store refuses a value above 8 MiB, and drops the connection."""
_BATCH = 256
_PATIENCE = 30.0


class Sharing:
    """The store waits for a key that is absent. So none is asked for unchecked, and only the last rank deletes any."""

    def __init__(self, store: Any, prefix: str, size: int, timeout: float, cleaner: Worker) -> None:
        self._store, self._prefix, self._size, self._cleaner = store, prefix, size, cleaner
        self._patience = min(timeout, _PATIENCE)
        self._worker: Worker | None = Worker("ckptd-sharing")
        self._lock = threading.Lock()

    def fetch(self, names: Sequence[str], read: Read) -> list[bytes | None]:
        """What some rank has fetched under each name. The rest comes from `read`, and is left for the others."""
        found: dict[str, bytes | None] = {}
        for start in range(0, len(names), _BATCH):
            posted = self._try(self._get, names[start : start + _BATCH]) or {}
            found |= {name: zlib.decompress(data) for name, data in posted.items()}
        if missing := [name for name in names if name not in found]:
            for name, data in zip(missing, read(missing), strict=True):
                found[name] = data
                if self._worker and data is not None and len(packed := zlib.compress(data, 1)) <= _LARGEST:
                    self._try(self._put, name, packed)
        return [found[name] for name in names]

    def close(self) -> None:
        """Later fetches only read."""
        with self._lock:
            if self._worker:
                self._stop(self._worker)
                self._cleaner.submit(self._leave)

    def _try(self, work: Callable[..., Any], *arguments: Any) -> Any:
        with self._lock:
            if self._worker:
                try:
                    return on_worker(self._worker, self._patience, lambda: work(*arguments))
                except RuntimeError:  # its call may still be under way, so this rank never counts as having left
                    self._stop(self._worker)

    def _stop(self, worker: Worker) -> None:
        self._worker = None
        worker.close()

    def _get(self, names: Sequence[str]) -> dict[str, bytes]:
        """A check tells only whether all its keys are there, so the absent ones are found by halving."""
        if self._store.check(keys := list(map(self._key, names))):
            return dict(zip(names, self._store.multi_get(keys), strict=True))
        half = len(names) // 2
        return self._get(names[:half]) | self._get(names[half:]) if half else {}

    def _put(self, name: str, data: bytes) -> None:
        self._store.append(f"{self._prefix}/names", f"{name}\n")
        self._store.set(self._key(name), data)

    def _leave(self) -> None:
        store, left, names = self._store, f"{self._prefix}/left", f"{self._prefix}/names"
        with contextlib.suppress(RuntimeError):
            if store.add(left, 1) == self._size:
                posted = store.get(names).decode().splitlines() if store.check([names]) else []
                for key in (*map(self._key, set(posted)), names, left):
                    store.delete_key(key)

    def _key(self, name: str) -> str:
        return f"{self._prefix}/objects/{name}"
