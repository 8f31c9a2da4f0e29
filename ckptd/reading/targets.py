"""Where the bytes of one chunk go, and the two ways to get them there: from a buffer, or straight from a cache."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ckptd.format.boxes import Box
from ckptd.format.dtypes import DTYPES
from ckptd.system.memory import address_of, move, view_of
from ckptd.system.pages import SMALLEST, FreshMemory

Elements = np.ndarray[Any, Any]
Put = Callable[[tuple[slice, ...], Elements], object]
"""Takes an index into the wanted box, and its elements as `Dtype.zarr`. The array is only lent."""
Move = tuple[int, int, int]
"""Bytes of a chunk, as an offset and a count, and the address that they go to."""
Send = Callable[[int, int, int], object]
"""Copies to an address on a device from one on the host, a count of bytes. The bytes are only lent."""

_DIRECT_BYTES = 4 << 10
"""Smaller moves go through the buffer. So a lot has fewer places than the 1,024 that one `preadv` takes."""
_LOT_BYTES = 1 << 20
"""Hashed as soon as it has been copied, while it is in the CPU's cache."""


class Scatter(NamedTuple):
    """The boxes of a piece that lie in one chunk, each with its offset there and the part that is wanted."""

    boxes: list[tuple[int, Box, Box]]
    dtype: str
    outer: Box
    put: Put


class ChunkTargets:
    __slots__ = ("moves", "scatters", "sends")

    def __init__(self) -> None:
        self.moves: list[Move] = []
        self.sends: list[tuple[Send, Move]] = []
        self.scatters: list[Scatter] = []

    def prepare(self, fresh: FreshMemory) -> None:
        for _, nbytes, address in self.moves:
            if nbytes >= SMALLEST:
                fresh.prepare(address, nbytes)

    def from_buffer(self, data: memoryview) -> None:
        """`data` is the whole chunk, verified."""
        _move_all(self.moves, data)
        for send, (offset, nbytes, address) in self.sends:
            send(address, address_of(data) + offset, nbytes)
        for boxes, dtype, outer, put in self.scatters:
            elements = np.frombuffer(data, DTYPES[dtype].zarr)
            for offset, box, wanted in boxes:
                held = elements[offset : offset + box.size].reshape(box.shape)
                put(wanted.slices(outer), held[wanted.slices(box)] if box.shape else held)

    def from_cache(self, read: Callable[[int, list[memoryview]], bool], expected: str, buffer: memoryview) -> bool:
        """`read` fills buffers from an offset in what may be the chunk. After False, the places may hold anything.

        What is hashed is the copy, since the cache may change under it.
        """
        direct, rest = self._split()
        hashed, start = xxhash.xxh3_128(), 0
        # A GPU's chunk is read in one piece. Its readers have only that to do, and would mostly wait for the GIL.
        for lot in [[buffer]] if self.sends else _lots(direct, buffer):
            if not read(start, lot):
                return False
            for place in lot:
                hashed.update(place)
                start += len(place)
        if hashed.hexdigest() != expected:
            return False
        if direct:
            _move_all(rest, buffer)
        else:
            self.from_buffer(buffer)
        return True

    def _split(self) -> tuple[list[Move], list[Move]]:
        """The moves that can bypass the buffer, in order, and the others. None can if any bytes are wanted twice."""
        direct, rest, done = list[Move](), list[Move](), 0
        for each in () if self.scatters or self.sends else sorted(self.moves):
            if each[0] < done:
                return [], []
            (direct if each[1] >= _DIRECT_BYTES else rest).append(each)
            done = each[0] + each[1]
        return direct, rest


def _move_all(moves: list[Move], data: memoryview) -> None:
    base = address_of(data)
    for offset, nbytes, address in moves:
        move(address, base + offset, nbytes)


def _lots(direct: list[Move], buffer: memoryview) -> Iterator[list[memoryview]]:
    """Where a chunk's bytes are read to, in order: `buffer` for those that no direct move takes."""
    places, done = [], 0
    for offset, nbytes, address in direct:
        places += [buffer[done:offset], view_of(address, nbytes)]
        done = offset + nbytes
    lot, room = list[memoryview](), _LOT_BYTES
    for place in (*places, buffer[done:]):
        while len(place) >= room:
            yield [*lot, place[:room]]
            lot, place, room = [], place[room:], _LOT_BYTES
        if place:
            lot.append(place)
            room -= len(place)
    if lot:
        yield lot
