"""What a user waits for: a new process that has built its job, from the import of the library to a whole state."""

import gc
import mmap
import sys
import time
from pathlib import Path

import torch

from benchmarks.contender import Contender, barrier
from benchmarks.jobs import Digests, Job, Shape


class NewMemory(Contender):
    """No checkpointer: the first touch of as much memory as the optimizer's state takes."""

    name = "new memory alone"
    resumes = ("warm", "used")

    def load(self, step: int) -> None:
        self.memory = _touch(_state_bytes(self.job))


def restart(kind: type[Contender], root: Path, shape: Shape, step: int, case: str) -> tuple[float, float, Digests]:
    """Milliseconds in all, those after the library was open, and what the job then holds."""
    job = shape(filled=False)
    if "ckptd" in sys.modules:
        raise RuntimeError("ckptd was imported before its time was taken")
    gc.collect()  # or the collection that building has made due would fall to whoever comes next
    if case == "used":
        _touch(job.bytes + _state_bytes(job)).close()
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


def _state_bytes(job: Job) -> int:
    return 2 * sum(each.nbytes for each in job.with_state.values() if each.is_cpu)


def _touch(nbytes: int) -> mmap.mmap:
    memory = mmap.mmap(-1, nbytes + mmap.PAGESIZE, access=mmap.ACCESS_COPY)
    memory.madvise(mmap.MADV_HUGEPAGE)
    torch.frombuffer(memory, dtype=torch.uint8)[:: mmap.PAGESIZE] = 1
    return memory
