"""A connection between two ranks: a gloo group of their own, of which `torch.distributed` keeps no record.

`new_group` would need every rank of the job, and would shift the names of the groups that the user makes later.
"""

import contextlib
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]

from ckptd.system.threads import Errand
from ckptd_client.runtime import _torch

_NEVER_SENT = range(2**31 - 16, 2**31)
"""Tags. gloo has a socket for each interface that it was given, and chooses among them by tag."""


class Pair:
    """What fails or runs out of time raises `RuntimeError`, and ends the connection for both sides."""

    def __init__(self, name: str, side: int, patience: float) -> None:
        """Side 0 meets side 1 under a name that is new to the job."""
        if not dist.is_gloo_available():
            raise RuntimeError("this build of torch has no gloo")
        self._side, self._store = side, _Polled(PrefixStore(name, _torch.rendezvous_store()), patience)
        # gloo waits five times its timeout for a connection.
        self._group: Any = dist.ProcessGroupGloo(self._store, side, 2, timedelta(seconds=patience / 5))

    def send(self, data: memoryview, tag: int, patience: float) -> Callable[[], object]:
        """Begin to send, and return how to wait until `data` is no longer needed."""
        work = self._group.send([torch.frombuffer(data, dtype=torch.uint8)], 1 - self._side, tag)
        return lambda: work.wait(timedelta(seconds=patience))

    def receive(self, buffer: memoryview, tag: int, patience: float) -> None:
        """The message may be shorter than `buffer`. gloo would abort the process for a longer one."""
        work = self._group.recv([torch.frombuffer(buffer, dtype=torch.uint8)], 1 - self._side, tag)
        work.wait(timedelta(seconds=patience))

    def cut(self) -> None:
        """End the waits on both sides, except that for a message which is half way, which lasts out its patience.

        gloo has no call for this, but does it whenever a wait times out.
        """
        for tag in _NEVER_SENT:
            with contextlib.suppress(RuntimeError):
                self.receive(memoryview(bytearray(1)), tag, 0.001)


class _Polled(Store):
    """The job's own `get` would wait for an absent key by the job's timeout, and keep its other callers waiting."""

    def __init__(self, store: Store, patience: float) -> None:
        super().__init__()
        self._store, self._patience = store, patience

    def set(self, key: str, value: Any) -> None:
        self._call(self._store.set, key, value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return bytes(self._call(self._store.get, key))

    def wait(self, keys: list[str], timeout: object = None) -> None:
        began = time.monotonic()
        while not self._call(self._store.check, keys):
            if (waited := time.monotonic() - began) > self._patience:
                raise RuntimeError("the other rank gave no address")
            time.sleep(min(0.002 + waited / 4, 0.2))

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """A call to a frozen store has no deadline, and this thread would keep the process from ending."""
        return Errand(lambda: method(*arguments)).result(self._patience, "the rendezvous store")
