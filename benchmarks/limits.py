"""What the machine can do with the same number of bytes and no checkpointer."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

_THREADS = 4
_FILE_BYTES = 64 << 20


class Disk:
    """Direct I/O on files of 64 MiB, four at a time, through huge pages that are already touched."""

    def __init__(self, root: Path, size: int = 0) -> None:
        """Without a size, it is for reading what was last written."""
        from ckptd.system.memory import aligned_buffer  # late, since a restart imports this file

        self.folder = root / "disk"
        self.folder.mkdir(exist_ok=True)
        self.size = size + -size % 4096 or sum(path.stat().st_size for path in self.folder.iterdir())
        self.buffers = [aligned_buffer(_FILE_BYTES) for _ in range(_THREADS)]
        for buffer in self.buffers:
            buffer[:] = np.random.default_rng().bytes(_FILE_BYTES)

    def write(self) -> None:
        def write_file(descriptor: int, data: memoryview) -> int:
            os.posix_fallocate(descriptor, 0, len(data))
            written = os.write(descriptor, data)
            os.fsync(descriptor)
            return written

        self._each_file(os.O_WRONLY | os.O_CREAT | os.O_EXCL, write_file)

    def read(self) -> None:
        self._each_file(os.O_RDONLY, lambda descriptor, data: os.readv(descriptor, [data]))

    def clear(self) -> None:
        for path in self.folder.iterdir():
            path.unlink()

    def _each_file(self, flags: int, transfer: Callable[[int, memoryview], int]) -> None:
        def work(thread: int) -> int:
            moved = 0
            for start in range(thread * _FILE_BYTES, self.size, _THREADS * _FILE_BYTES):
                descriptor = os.open(self.folder / str(start), flags | os.O_DIRECT)
                moved += transfer(descriptor, self.buffers[thread][: self.size - start])
                os.close(descriptor)
            return moved

        with ThreadPoolExecutor(_THREADS) as pool:
            if (moved := sum(pool.map(work, range(_THREADS)))) != self.size:
                raise OSError(f"the disk moved {moved} of {self.size} bytes")


class Memory:
    """Copies on all cores between buffers that are already touched, and larger than the CPU's caches."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.source, self.target = torch.ones(2, min(size, 512 << 20), dtype=torch.uint8)

    def copy(self) -> None:
        for start in range(0, self.size, len(self.source)):
            self.target[: self.size - start].copy_(self.source[: self.size - start])
