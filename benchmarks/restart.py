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
    _FILE_BYTES, _LOT, _THREADS, _FLAGS = 512 << 20, 1 << 20, CORES, 0

    @classmethod
    def before_restart(cls, root: Path, *, cold: bool) -> None:
        if not (source := root / "source").exists():
            source.write_bytes(np.random.default_rng().bytes(cls._FILE_BYTES))
            os.sync()

    def load(self, step: int) -> None:
        import xxhash

        from benchmarks.floors import huge_pages

        for library in "grpc", "google.protobuf.descriptor_pb2":
            importlib.import_module(library)
        weights = [each.detach().view(-1).view(torch.uint8).numpy().data for each in self.job.model.parameters()]
        self.state = huge_pages(2 * sum(map(len, weights)) * bool(self.job.with_state) + 1)
        buffers = [*weights, self.state]
        lots = [each[start : start + self._LOT] for each in buffers for start in range(0, len(each), self._LOT)]

        def fill(thread: int) -> None:
            own = huge_pages(self._LOT)
            for index in range(len(lots) * thread // self._THREADS, len(lots) * (thread + 1) // self._THREADS):
                lot, offset = lots[index], index * self._LOT % self._FILE_BYTES
                is_aligned = lot.obj is self.state.obj and not len(lot) % mmap.PAGESIZE
                if self._FLAGS & os.O_DIRECT and not is_aligned:
                    os.preadv(source, [own[: len(lot) + -len(lot) % mmap.PAGESIZE]], offset)
                    np.copyto(np.asarray(lot), own[: len(lot)])
                else:
                    os.preadv(source, [lot], offset)
                xxhash.xxh3_128_digest(lot)

        source = os.open(self.folder.parent / "source", os.O_RDONLY | self._FLAGS)
        with ThreadPoolExecutor(self._THREADS) as pool:
            list(pool.map(fill, range(self._THREADS)))
        os.close(source)


class ColdFloor(Floor):
    """The same from the disk, with no daemon to wait for. The optimizer's state is read straight into its pages."""

    name = "gRPC's import, the disk and a hash"
    _LOT, _THREADS, _FLAGS = 4 << 20, max(CORES, 4), os.O_DIRECT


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
