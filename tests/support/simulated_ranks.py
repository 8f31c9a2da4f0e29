"""Ranks as threads of this process, around one real rendezvous store."""

import collections
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from ckptd_client.job import ranks as module


class Counting:
    """One rank's view of the store. It counts the calls, and the bytes that they bring."""

    def __init__(self, store):
        self.store, self.calls, self.received = store, collections.Counter(), 0

    def __getattr__(self, name):
        def call(*arguments):
            self.calls[name] += 1
            result = getattr(self.store, name)(*arguments)
            self.received += sum(len(r) for r in (result if isinstance(result, list) else [result]) if type(r) is bytes)
            return result

        return call


def on_threads(work, size, store, timeout=120):
    """Each rank's `work(ranks, its Counting store)`."""
    here = threading.local()

    def run(rank):
        here.rank, here.store = rank, Counting(store)
        with contextlib.closing(module.Ranks(timeout)) as ranks:
            return work(ranks, here.store)

    with (
        mock.patch.object(module, "my_place", lambda: (here.rank, size)),
        mock.patch.object(module._torch, "rendezvous_store", lambda: here.store),
        ThreadPoolExecutor(size) as pool,
    ):
        return list(pool.map(run, range(size)))
