"""Reading boxes of stored tensors into buffers. Every chunk is verified, whether from the store or from a cache."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import xxhash

from ckptd.catalog import Catalog, Located, Source
from ckptd.errors import MismatchError
from ckptd.format import keys
from ckptd.format.boxes import Box
from ckptd.format.dtypes import DTYPES
from ckptd.format.shard import CHUNK, digest
from ckptd.memory import Buffers, address_of, move, view_of
from ckptd.spans import Span
from ckptd.threads import run_each

Elements = np.ndarray[Any, Any]
Put = Callable[[tuple[slice, ...], Elements], object]
"""Takes an index into the wanted box, and its elements as `Dtype.zarr`. The array is only lent."""

SPAN_CHUNKS = 4
"""Chunks are fetched in aligned groups, so that the ranks of a node ask for the same ranges."""
_DIRECT_MOVES = 64
"""A cached chunk that goes to no more places than this is read straight into them."""


class Cache(Protocol):
    def holding(self, span: Span) -> contextlib.AbstractContextManager[object]:
        """Bring a span into the cache for a while, if that is worth it."""

    def read(self, digest: str, buffers: list[memoryview]) -> bool:
        """Fill `buffers`, one after another, with what may be that chunk, or return False."""


_Move = tuple[int, int, int]
"""Bytes of a chunk, as an offset and a count, and the address that they go to."""


class _Scatter(NamedTuple):
    """The boxes of a piece that lie in one chunk, each with its offset there and the part that is wanted."""

    boxes: list[tuple[int, Box, Box]]
    dtype: str
    outer: Box
    put: Put


_Chunk = tuple[int, str, int]
"""A part's rank, an array's dtype, and an index."""


class Reading:
    """A batch of reads, in which each chunk is fetched once."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._uses: defaultdict[_Chunk, list[_Move | _Scatter]] = defaultdict(list)
        self._owners: list[Put] = []

    def add(self, source: Source, box: Box | None, put: Put, address: int = 0) -> None:
        """Ask for a box, or the whole tensor. `address`, if given, is that of row-major host memory for it, which
        `put` keeps alive."""
        self._owners.append(put)
        tensor, dtype = source.tensor, source.tensor.dtype
        size = DTYPES[dtype].size
        if address and not box and self._catalog.is_one_piece(source):
            self._add_moves(source.rank, dtype, tensor.pieces[0].offset * size, math.prod(tensor.shape) * size, address)
            return
        box = box or Box.whole(tensor.shape)
        for located in self._catalog.locate(source, box) if 0 not in box.shape else ():
            rank, offset, piece, wanted = located
            (first, last), (begin, end) = wanted.span(piece), wanted.span(box)
            if address and last - first == end - begin == wanted.size:
                self._add_moves(rank, dtype, (offset + first) * size, (last - first) * size, address + begin * size)
                continue
            step = self._catalog.parts[rank].arrays[dtype].chunk_bytes // size
            for chunk in range((offset + first) // step, (offset + last - 1) // step + 1):
                start, stop = max(offset + first, chunk * step), min(offset + last, (chunk + 1) * step)
                if boxes := _boxes_between(located, start, stop, chunk * step):
                    self._uses[rank, dtype, chunk].append(_Scatter(boxes, dtype, box, put))

    def add_array(self, source: Source, box: Box | None = None) -> Elements:
        """Ask for a box as a new array, which is filled by `run`."""
        array = np.empty(box.shape if box else source.tensor.shape, DTYPES[source.tensor.dtype].zarr)
        self.add(source, box, array.__setitem__, array.ctypes.data)
        return array

    def add_everything(self) -> None:
        """Ask for every chunk, only to verify it."""
        for part in self._catalog.parts:
            for dtype, array in part.arrays.items():
                self._uses.update({(part.rank, dtype, chunk): [] for chunk in range(array.chunks)})

    def spans(self) -> list[tuple[Span, list[_Chunk]]]:
        def group(numbered: tuple[int, _Chunk]) -> tuple[object, ...]:
            position, (rank, dtype, chunk) = numbered
            width = min(SPAN_CHUNKS, self._catalog.parts[rank].arrays[dtype].shard_chunks)
            shard, within = divmod(chunk, self._catalog.parts[rank].arrays[dtype].shard_chunks)
            return rank, dtype, shard, within // width, chunk - position

        snapshot, spans = self._catalog.snapshot, []
        for _, members in itertools.groupby(enumerate(sorted(self._uses)), group):
            chunks = [chunk for _, chunk in members]
            rank, dtype, first = chunks[0]
            array = self._catalog.parts[rank].arrays[dtype]
            shard, offset = array.place(first)
            key = keys.shard_key(keys.part_folder(snapshot.run, snapshot.id, rank), dtype, shard)
            which = slice(first, first + len(chunks))
            spans.append(
                (Span(key, offset, array.chunk_bytes, array.digests[which], (array.lengths or [])[which]), chunks)
            )
        return spans

    def run(self, cache: Cache | None = None, progress: Callable[[int], object] | None = None) -> None:
        """Do the reads, in parallel and through bounded buffers. `progress` is told of the bytes as they come."""
        store, spans = self._catalog.repository.store, self.spans()
        longest = max((len(span.digests) * span.chunk_bytes for span, _ in spans), default=0)
        buffers = Buffers(min(longest, max(store.read_size, CHUNK)))

        def read(work: tuple[Span, list[_Chunk]]) -> None:
            with buffers.borrow() as buffer:
                self._read_span(*work, buffer, cache)
            if progress:
                progress(len(work[1]) * work[0].chunk_bytes)

        run_each(read, spans, store.readers)

    def _add_moves(self, rank: int, dtype: str, start: int, nbytes: int, address: int) -> None:
        step = self._catalog.parts[rank].arrays[dtype].chunk_bytes
        chunk, offset = divmod(start, step)
        while offset + nbytes > step:
            self._uses[rank, dtype, chunk].append((offset, step - offset, address))
            chunk, offset, nbytes, address = chunk + 1, 0, nbytes - step + offset, address + step - offset
        self._uses[rank, dtype, chunk].append((offset, nbytes, address))

    def _read_span(self, span: Span, chunks: list[_Chunk], buffer: memoryview, cache: Cache | None) -> None:
        step, missed = span.chunk_bytes, list(range(len(chunks)))
        if cache:
            with cache.holding(span):
                missed = [i for i in missed if not self._read_cached(chunks[i], span.digests[i], buffer[:step], cache)]
        while missed:
            batch = [index for index in missed if index < missed[0] + len(buffer) // step]
            missed, wanted = missed[len(batch) :], span.cut(batch[0], batch[-1] + 1)
            if wanted.fetch(self._catalog.repository.store, buffer) < len(wanted.digests):
                raise self._damage(span, f"is missing{', garbled' * bool(span.lengths)} or cut short")
            for index in batch:
                data = buffer[(index - batch[0]) * step :][:step]
                if digest(data) != span.digests[index]:
                    raise self._damage(span, "does not match its digest")
                self._deliver(chunks[index], data)

    def _read_cached(self, chunk: _Chunk, expected: str, buffer: memoryview, cache: Cache) -> bool:
        """What is hashed is the copy, since the cache may change under it. After a miss, the store's overwrites it."""
        places = _places(self._uses[chunk], buffer)
        if not cache.read(expected, places or [buffer]):
            return False
        hashed = xxhash.xxh3_128()
        for place in places or [buffer]:
            hashed.update(place)
        if hashed.hexdigest() != expected:
            return False
        if not places:
            self._deliver(chunk, buffer)
        return True

    def _deliver(self, chunk: _Chunk, data: memoryview) -> None:
        base = address_of(data)
        for use in self._uses[chunk]:
            if not isinstance(use, _Scatter):
                move(use[2], base + use[0], use[1])
                continue
            elements = np.frombuffer(data, DTYPES[use.dtype].zarr)
            for offset, box, wanted in use.boxes:
                held = elements[offset : offset + box.size].reshape(box.shape)
                use.put(wanted.slices(use.outer), held[wanted.slices(box)] if box.shape else held)

    def _damage(self, span: Span, fault: str) -> Exception:
        return self._catalog.repository.damage(self._catalog.snapshot, span.key, fault)


def _places(uses: list[_Move | _Scatter], spare: memoryview) -> list[memoryview] | None:
    """Where a chunk's bytes go, in order, with `spare` for those that go nowhere. None if it is not that simple."""
    moves = sorted(use for use in uses[:_DIRECT_MOVES] if not isinstance(use, _Scatter))
    places, done = [], 0
    for offset, nbytes, address in moves:
        if offset < done:
            return None
        places += [spare[done:offset], view_of(address, nbytes)]
        done = offset + nbytes
    return [place for place in (*places, spare[done:]) if place] if len(moves) == len(uses) else None


def _boxes_between(located: Located, start: int, stop: int, chunk_start: int) -> list[tuple[int, Box, Box]]:
    """The wanted boxes among a piece's elements from `start` to `stop` of its array."""
    boxes, position = [], start - chunk_start
    for box in located.box.cut(start - located.offset, stop - located.offset):
        if (wanted := box.meet(located.wanted)) is not None:
            boxes.append((position, box, wanted))
        position += box.size
    return boxes


def stream(
    catalog: Catalog, sources: Iterable[Source], batch_bytes: int = 64 << 20
) -> Iterator[tuple[int, Box, Elements]]:
    """Whole tensors in row-major blocks, with `batch_bytes` of them in memory at a time.

    Each block comes with the position of its tensor in `sources`. An empty tensor has no blocks.
    """
    reading, batch, room = Reading(catalog), [], batch_bytes
    for position, source in enumerate(sources):
        whole, size = Box.whole(source.tensor.shape), DTYPES[source.tensor.dtype].size
        done, total = 0, whole.size
        while done < total:
            count = min(total - done, max(room // size, 1))
            batch += [(position, box, reading.add_array(source, box)) for box in whole.cut(done, done + count)]
            done, room = done + count, room - count * size
            if room <= 0:
                reading.run()
                yield from batch
                reading, batch, room = Reading(catalog), [], batch_bytes
    reading.run()
    yield from batch


def content_digests(catalog: Catalog, sources: Sequence[Source]) -> list[str]:
    """A digest of each tensor that does not depend on how it was cut up and stored."""
    hashes = [xxhash.xxh3_128(f"{source.tensor.dtype}{source.tensor.shape}".encode()) for source in sources]
    for position, _, block in stream(catalog, sources):
        hashes[position].update(block.reshape(-1).view(np.uint8).data)
    return [each.hexdigest() for each in hashes]


def check_matches(
    catalog: Catalog, digests_of: Callable[[Catalog, Sequence[Source]], list[str]] = content_digests
) -> None:
    """Raise unless the copies in `catalog.must_match` are equal."""
    checks, catalog.must_match = catalog.must_match, []
    sources = {(source.rank, source.name): source for _, copies in checks for source in copies}
    found = dict(zip(sources, digests_of(catalog, list(sources.values())), strict=True))
    for complaint, copies in checks:
        if len({found[source.rank, source.name] for source in copies}) > 1:
            raise MismatchError(complaint)
