"""Room for the tensors that a checkpoint has only in pieces."""

import math
import mmap
import os
import tempfile

import torch

from ckptd.errors import StoreError
from ckptd.system.units import format_size

IN_MEMORY = 1 << 30
"""Bytes that are put together in memory. More than that goes to temporary files."""
_SLAB = 128 << 20
"""Each mapping of a file holds a descriptor, so small tensors share one."""


class Scratch:
    def __init__(self) -> None:
        self._taken, self._left = 0, memoryview(b"")

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if not (size := math.prod(shape) * dtype.itemsize):
            return torch.empty(shape, dtype=dtype)
        if size > len(self._left):
            self._left = self._slab(max(size, _SLAB))
        room, self._left = self._left[:size], self._left[size + -size % 64 :]
        return torch.frombuffer(room, dtype=dtype).view(shape)

    def _slab(self, size: int) -> memoryview:
        self._taken += size
        if self._taken <= IN_MEMORY:
            return memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
        try:
            with tempfile.TemporaryFile() as file:
                os.posix_fallocate(file.fileno(), 0, size)  # a full disk would otherwise be a bus error
                return memoryview(mmap.mmap(file.fileno(), size))
        except OSError as error:
            raise StoreError(
                f"joining the sharded tensors takes at least {format_size(self._taken)} in {tempfile.gettempdir()}: "
                f"{error.strerror}; set TMPDIR to a folder with more room"
            ) from error
