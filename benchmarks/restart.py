"""What a user waits for: a new process that has built its job, from the import of the library to a whole state."""

import gc
import importlib
import mmap
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from benchmarks.contender import Contender, barrier
from benchmarks.jobs import Digests, Shape
from benchmarks.processes import CORES


class Floor(Contender):
    """No checkpointer, and no names: gRPC's import, and a copy from the page cache into the job that is hashed."""

    name = "gRPC's import, a copy and a hash"
    _FILE_BYTES, _LOT = 512 << 20, 1 << 20

    @classmethod
    def before_restart(cls, root: Path, *, cold: bool) -> None:
        if not (source := root / "source").exists():
            source.write_bytes(np.random.default_rng().bytes(cls._FILE_BYTES))

    def load(self, step: int) -> None:
        import xxhash

        for library in "grpc", "google.protobuf.descriptor_pb2":
            importlib.import_module(library)
        weights = [each.detach().view(-1).view(torch.uint8).numpy().data for each in self.job.model.parameters()]
        self.state = mmap.mmap(-1, 2 * sum(map(len, weights)) * bool(self.job.with_state) + 1, access=mmap.ACCESS_COPY)
        self.state.madvise(mmap.MADV_HUGEPAGE)
        buffers = [*weights, memoryview(self.state)]
        lots = [each[start : start + self._LOT] for each in buffers for start in range(0, len(each), self._LOT)]

        def fill(core: int) -> None:
            with open(self.folder.parent / "source", "rb", buffering=0) as source:
                for index in range(len(lots) * core // CORES, len(lots) * (core + 1) // CORES):
                    os.preadv(source.fileno(), [lots[index]], index * self._LOT % self._FILE_BYTES)
                    xxhash.xxh3_128_digest(lots[index])

        with ThreadPoolExecutor(CORES) as pool:
            list(pool.map(fill, range(CORES)))


def restart(kind: type[Contender], root: Path, shape: Shape, step: int) -> tuple[float, float, Digests]:
    """Milliseconds in all, those after the library was open, and what the job then holds."""
    job = shape(filled=False)
    if "ckptd" in sys.modules:
        raise RuntimeError("ckptd was imported before its time was taken")
    gc.collect()  # or the collection that building has made due would fall to whoever comes next
    if kind is Floor:  # It gets pages that have just been freed, as ckptd's daemon arranges. NumPy asks for huge ones.
        np.ones(3 * job.bytes * bool(job.with_state), "u1")
    barrier()
    start = time.perf_counter()
    contender = kind(root, job)
    opened = time.perf_counter()
    contender.load(step)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    end = time.perf_counter()
    barrier()
    taken = 1000 * (time.perf_counter() - start)  # by the slowest rank
    found = job.digests()
    contender.leave()
    return taken, 1000 * (end - opened), found
