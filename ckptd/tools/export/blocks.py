"""Streaming tensors into an output, a batch at a time, each as one block of memory."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ckptd.format.dtypes import DTYPES
from ckptd.format.shard import whole_pages
from ckptd.reading import batches
from ckptd.stores.files import direct_if_possible
from ckptd.system.memory import Buffers
from ckptd.system.threads import run_each
from ckptd.tools.export.rearranging import Gathering, Made
from ckptd.tools.export.request import Request
from ckptd.tools.export.tensors import Chosen


class Run(NamedTuple):
    """A tensor's row-major elements from `begin` to `end`, and their offset in a block."""

    tensor: Chosen
    begin: int
    end: int
    offset: int

    @property
    def nbytes(self) -> int:
        return (self.end - self.begin) * self.tensor.width


class Block(NamedTuple):
    runs: list[Run]
    write: Callable[[memoryview], object]
    """Takes a batch's aligned memory. What lies outside the runs is left over from other blocks."""


def stream_blocks(request: Request, blocks: Sequence[Block]) -> None:
    buffers = Buffers(batches.BYTES)

    def work(block: Block) -> None:
        with buffers.borrow() as buffer:
            _fill(request, block.runs, buffer)
            block.write(buffer)
        request.advance(sum(run.nbytes for run in block.runs))

    run_each(work, blocks, batches.AT_ONCE)


def write_pages(path: Path, offset: int, buffer: memoryview, nbytes: int) -> None:
    """Write `nbytes` and the rest of their last page, to bypass the page cache. The caller cuts the file."""

    def write(flags: int) -> None:
        rest = buffer[: whole_pages(nbytes)]
        with open(path, "r+b", buffering=0, opener=lambda name, usual: os.open(name, usual | flags)) as file:
            file.seek(offset)
            while rest:
                rest = rest[file.write(rest) :]

    direct_if_possible(write)


def _fill(request: Request, runs: list[Run], buffer: memoryview) -> None:
    gathering = Gathering(request)
    for tensor, begin, end, offset in runs:
        target = np.frombuffer(buffer, DTYPES[tensor.dtype].zarr, end - begin, offset)
        gathering.add(tensor.made[1] if tensor.made else Made.of(tensor.values), begin, target, tensor.dtype)
    gathering.run()
