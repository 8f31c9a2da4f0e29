"""What the machine can do with the same number of bytes and no checkpointer."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from benchmarks.processes import CORES

_THREADS = 4
_FILE_BYTES = 64 << 20
_CHUNK_BYTES = 4 << 20
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


class Disk:
    """Direct I/O on files of 64 MiB, four at a time, through huge pages that are already touched."""

    def __init__(self, root: Path, size: int = 0) -> None:
        """Without a size, it is for reading what was last written."""
        from ckptd.system.memory import aligned_buffer  # late, since a restart imports this file

        self.folder = root / "disk"
        self.folder.mkdir(exist_ok=True)
        self.size = size + -size % 4096 or sum(path.stat().st_size for path in self.folder.iterdir())
        self.buffers = [aligned_buffer(_FILE_BYTES) for _ in range(2 * _THREADS)]
        for buffer in self.buffers:
            buffer[:] = np.random.default_rng().bytes(_FILE_BYTES)

    def write(self) -> None:
        self._each_file(_CREATE, _write)

    def save(self, source: torch.Tensor) -> None:
        """As `write`, of bytes that are first copied and hashed. More threads do that while the others write."""
        import xxhash  # late, as above

        given, writing = source.numpy(), threading.Semaphore(_THREADS)

        def save_file(descriptor: int, data: memoryview, offset: int) -> int:
            for start in range(0, len(data), _CHUNK_BYTES):
                chunk = given[(offset + start) % len(given) :][: min(_CHUNK_BYTES, len(data) - start)]
                np.copyto(copy := np.frombuffer(data, np.uint8, len(chunk), start), chunk)
                xxhash.xxh3_128_digest(copy.data)
            with writing:
                return _write(descriptor, data, offset)

        self._each_file(_CREATE, save_file, len(self.buffers))

    def read(self) -> None:
        self._each_file(os.O_RDONLY, lambda descriptor, data, _: os.readv(descriptor, [data]))

    def clear(self) -> None:
        for path in self.folder.iterdir():
            path.unlink()

    def _each_file(self, flags: int, transfer: Callable[[int, memoryview, int], int], threads: int = _THREADS) -> None:
        def work(thread: int) -> int:
            moved = 0
            for start in range(thread * _FILE_BYTES, self.size, threads * _FILE_BYTES):
                descriptor = os.open(self.folder / str(start), flags | os.O_DIRECT)
                moved += transfer(descriptor, self.buffers[thread][: self.size - start], start)
                os.close(descriptor)
            return moved

        with ThreadPoolExecutor(threads) as pool:
            if (moved := sum(pool.map(work, range(threads)))) != self.size:
                raise OSError(f"the disk moved {moved} of {self.size} bytes")


def _write(descriptor: int, data: memoryview, _: int) -> int:
    os.posix_fallocate(descriptor, 0, len(data))
    written = os.write(descriptor, data)
    os.fsync(descriptor)
    return written


class Memory:
    """Copies on all cores between buffers that are already touched, and larger than the CPU's caches."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.source, self.target = torch.ones(2, min(size, 512 << 20), dtype=torch.uint8)

    def copy(self, size: int | None = None) -> None:
        size = self.size if size is None else size
        for start in range(0, size, len(self.source)):
            self.target[: size - start].copy_(self.source[: size - start])

    def copy_and_hash(self) -> None:
        """A chunk at a time, as for a GPU: each core has a buffer of its own, and hashes what it has copied there."""
        import xxhash  # late, since a restart imports this file

        source, target = self.source.numpy(), self.target.numpy()

        def work(core: int) -> None:
            for start in range(core * _CHUNK_BYTES, self.size, CORES * _CHUNK_BYTES):
                chunk = source[start % len(source) :][:_CHUNK_BYTES]
                np.copyto(buffer := target[core * _CHUNK_BYTES :][: len(chunk)], chunk)
                xxhash.xxh3_128_digest(buffer.data)

        with ThreadPoolExecutor(CORES) as pool:
            list(pool.map(work, range(CORES)))
