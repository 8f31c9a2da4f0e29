"""Reading boxes of stored tensors into buffers. Every chunk is verified, whether from the store or from a cache."""

import contextlib
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np
import xxhash

from ckptd.errors import DisagreementError
from ckptd.format import keys
from ckptd.format.boxes import Box
from ckptd.format.dtypes import DTYPES
from ckptd.format.shard import CHUNK, SHARD, digest
from ckptd.reading import batches
from ckptd.reading.catalog import Catalog, Source
from ckptd.reading.pieces import Located
from ckptd.reading.spans import Span
from ckptd.reading.targets import ChunkTargets, Elements, Put, Scatter, Send
from ckptd.stores import Store
from ckptd.system.pages import FreshMemory
from ckptd.system.threads import run_each


class Holder(Protocol):
    """Somewhere other than the store that may have chunks. It is never trusted."""

    def holding(self, span: Span) -> contextlib.AbstractContextManager[object]:
        """Get hold of a span for a while, if that is worth it."""

    def read(self, digest: str, start: int, buffers: list[memoryview]) -> bool:
        """Fill `buffers`, one after another, from an offset in what may be that chunk, or return False."""


class Cache(Holder, Protocol):
    threads: int | None
    """How many threads to read it with, if it expects to have all that is needed."""
    shares: bool
    """Whether `holding` fetches any spans for several readers."""


class Lender(Protocol):
    def borrow(self) -> contextlib.AbstractContextManager[memoryview]:
        """A buffer of `Reading.buffer_bytes`. What a `Put` is given from it stays there until it has been returned."""


_Chunk = tuple[int, str, int]
"""A part's rank, an array's dtype, and an index."""
_Work = tuple[Span, list[_Chunk]]


class Reading:
    """A batch of reads, in which each chunk is fetched once."""

    def __init__(self, catalog: Catalog, at_once: int = 1) -> None:
        """`at_once` is how many batches run side by side. They divide the store's readers between them."""
        self._catalog, self._at_once = catalog, at_once
        self._targets = defaultdict[_Chunk, ChunkTargets](ChunkTargets)
        self._owners: list[object] = []
        self._chunk_bytes = functools.cache(lambda rank, dtype: catalog.parts[rank].arrays[dtype].chunk_bytes)
        self.buffer_bytes = catalog.buffers.size
        self.fresh = FreshMemory()
        """The targets that have just been allocated."""

    def add(self, source: Source, box: Box | None, put: Put, address: int = 0, send: Send | None = None) -> None:
        """Ask for a box, or the whole tensor. `address`, if given, is that of row-major memory for it, which `put`
        keeps alive: on the host, or on the device that `send` copies to."""
        if address and self.add_piece(source, box, put, address, send):
            return
        self._owners.append(put)
        tensor, dtype = source.tensor, source.tensor.dtype
        size = DTYPES[dtype].size
        box = box or Box.whole(tensor.shape)
        for located in self._catalog.locate(source, box) if 0 not in box.shape else ():
            rank, offset, piece, wanted = located
            (first, last), (begin, end) = wanted.span(piece), wanted.span(box)
            if address and last - first == end - begin == wanted.size:
                self._add_moves(
                    rank, dtype, (offset + first) * size, (last - first) * size, address + begin * size, send
                )
                continue
            step = self._chunk_bytes(rank, dtype) // size
            for chunk in range((offset + first) // step, (offset + last - 1) // step + 1):
                start, stop = max(offset + first, chunk * step), min(offset + last, (chunk + 1) * step)
                if boxes := _boxes_between(located, start, stop, chunk * step):
                    self._targets[rank, dtype, chunk].scatters.append(Scatter(boxes, dtype, box, put))

    def add_piece(self, source: Source, box: Box | None, owner: object, address: int, send: Send | None) -> bool:
        """As `add`, if what is wanted is one stored piece. That needs no `Put`, but only its memory's `owner`."""
        if not (piece := self._catalog.whole_piece(source, box)):
            return False
        self._owners.append(owner)
        size = DTYPES[dtype := source.tensor.dtype].size
        self._add_moves(piece[0], dtype, piece[1] * size, math.prod((box or source.tensor).shape) * size, address, send)
        return True

    def add_array(self, source: Source, box: Box | None = None) -> Elements:
        """Ask for a box as a new array, which is filled by `run`."""
        if not box and not self._catalog.whole_piece(source):  # or metadata could ask for more than is stored
            self._catalog.locate(source, Box.whole(source.tensor.shape))
        array = np.empty(box.shape if box else source.tensor.shape, DTYPES[source.tensor.dtype].zarr)
        self.add(source, box, array.__setitem__, array.ctypes.data)
        return array

    def spans(self, nbytes: int = SHARD) -> list[_Work]:
        """The chunks in groups of up to `nbytes`, aligned so that the ranks of a node ask for the same ranges."""

        def group(numbered: tuple[int, _Chunk]) -> tuple[object, ...]:
            position, (rank, dtype, chunk) = numbered
            width = min(nbytes // CHUNK, self._catalog.parts[rank].arrays[dtype].shard_chunks)
            shard, within = divmod(chunk, self._catalog.parts[rank].arrays[dtype].shard_chunks)
            return rank, dtype, shard, within // width, chunk - position

        snapshot, spans = self._catalog.snapshot, []
        for _, members in itertools.groupby(enumerate(sorted(self._targets)), group):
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

    def take(self, holder: Holder, spans: Iterable[_Work], threads: int, buffers: Lender | None = None) -> None:
        """Read some of the spans, in their order, from a holder alone. What it does not have is left for `run`."""

        def read(work: _Work) -> None:
            missed = self._missed(*work, holder, buffers or self._catalog.buffers)
            for index, chunk in enumerate(work[1]):
                if index not in missed:
                    del self._targets[chunk]

        self.fresh.advise()
        run_each(read, spans, threads)

    def run(
        self, cache: Cache | None = None, progress: Callable[[int], object] = int, buffers: Lender | None = None
    ) -> None:
        """Do the reads, in parallel and through bounded buffers. `progress` is told of the bytes as they come."""
        lender = buffers or self._catalog.buffers

        def read(work: _Work, *, from_store: bool = True) -> None:
            if from_store:
                self._read_span(*work, store, cache, lender)
            elif cache and self._missed(*work, cache, lender):
                spans.append(work)
                return
            progress(work[0].nbytes)

        self.fresh.advise()
        with self._catalog.repository.store.batch() as store:
            spans = self.spans(store.share_size if cache and cache.shares else store.read_size)
            if cache and cache.threads:
                expected, spans = spans, []
                run_each(functools.partial(read, from_store=False), expected, cache.threads)
            run_each(read, spans, round(store.readers / self._at_once))

    def _add_moves(self, rank: int, dtype: str, start: int, nbytes: int, address: int, send: Send | None) -> None:
        step = self._chunk_bytes(rank, dtype)
        chunk, offset = divmod(start, step)
        while nbytes:
            count, targets = nbytes if offset + nbytes <= step else step - offset, self._targets[rank, dtype, chunk]
            if send:
                targets.sends.append((send, (offset, count, address)))
            else:
                targets.moves.append((offset, count, address))
            chunk, offset, nbytes, address = chunk + 1, 0, nbytes - count, address + count

    def _read_span(self, span: Span, chunks: list[_Chunk], store: Store, cache: Cache | None, lender: Lender) -> None:
        step = span.chunk_bytes
        missed = self._missed(span, chunks, cache, lender) if cache else list(range(len(chunks)))
        while missed:
            with lender.borrow() as buffer:
                batch = [index for index in missed if index < missed[0] + len(buffer) // step]
                missed, wanted = missed[len(batch) :], span.cut(batch[0], batch[-1] + 1)
                if wanted.fetch(store, buffer) < len(wanted.digests):
                    raise self._damage(span, f"is missing{', garbled' * bool(span.lengths)} or cut short")
                for index in batch:
                    data = buffer[(index - batch[0]) * step :][:step]
                    if digest(data) != span.digests[index]:
                        raise self._damage(span, "does not match its digest")
                    self._prepared(chunks[index]).from_buffer(data)

    def _missed(self, span: Span, chunks: list[_Chunk], cache: Holder, lender: Lender) -> list[int]:
        """Read a span's chunks from the cache, and return the positions of those that it did not have."""
        missed = []
        with cache.holding(span):
            for index, (chunk, expected) in enumerate(zip(chunks, span.digests, strict=True)):
                with lender.borrow() as buffer:
                    read = functools.partial(cache.read, expected)
                    if not self._prepared(chunk).from_cache(read, expected, buffer[: span.chunk_bytes]):
                        missed.append(index)
        return missed

    def _prepared(self, chunk: _Chunk) -> ChunkTargets:
        self._targets[chunk].prepare(self.fresh)
        return self._targets[chunk]

    def _damage(self, span: Span, fault: str) -> Exception:
        return self._catalog.repository.damage(self._catalog.snapshot, span.key, fault)


def _boxes_between(located: Located, start: int, stop: int, chunk_start: int) -> list[tuple[int, Box, Box]]:
    """The wanted boxes among a piece's elements from `start` to `stop` of its array."""
    boxes, position = [], start - chunk_start
    for box in located.box.cut(start - located.offset, stop - located.offset):
        if (wanted := box.meet(located.wanted)) is not None:
            boxes.append((position, box, wanted))
        position += box.size
    return boxes


def read_arrays(
    catalog: Catalog, wanted: Iterable[tuple[Source, Box | None]], cache: Cache | None = None
) -> list[Elements]:
    """Boxes of tensors, or whole ones, as new arrays."""
    reading = Reading(catalog)
    arrays = [reading.add_array(source, box) for source, box in wanted]
    reading.run(cache)
    return arrays


def content_digests(catalog: Catalog, sources: Sequence[Source]) -> list[str]:
    """A digest of each tensor that does not depend on how it was cut up and stored."""
    hashes = [xxhash.xxh3_128(f"{source.tensor.dtype}{source.tensor.shape}".encode()) for source in sources]
    sizes = ((i, math.prod(each.tensor.shape), DTYPES[each.tensor.dtype].size) for i, each in enumerate(sources))
    for batch in batches.pack(sizes):
        boxes = [(i, box) for i, begin, end, _ in batch for box in Box.whole(sources[i].tensor.shape).cut(begin, end)]
        for (i, _), array in zip(boxes, read_arrays(catalog, ((sources[i], box) for i, box in boxes)), strict=True):
            hashes[i].update(array.reshape(-1).view(np.uint8).data)
    return [each.hexdigest() for each in hashes]


_Digests = Callable[[Catalog, Sequence[Source]], list[str]]


def agree(catalog: Catalog, checks: list[list[Source]], digests_of: _Digests = content_digests) -> list[bool]:
    """For each list of copies, whether they are equal. A lone copy is not read."""
    sources = {(source.rank, source.name): source for copies in checks if copies[1:] for source in copies}
    found = dict(zip(sources, digests_of(catalog, list(sources.values())), strict=True))
    return [len({found.get((source.rank, source.name)) for source in copies}) < 2 for copies in checks]


def check_matches(catalog: Catalog, digests_of: _Digests = content_digests) -> None:
    """Raise unless the copies in `catalog.must_match` are equal."""
    checks, catalog.must_match = catalog.must_match, []
    if False in (agreed := agree(catalog, [copies for _, copies in checks], digests_of)):
        raise DisagreementError(checks[agreed.index(False)][0])
