"""A snapshot as a Zarr hierarchy that has one array for each tensor. It is made up on demand, from verified reads."""

import asyncio
import contextlib
import json
import logging
import threading
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, SuffixByteRequest
from zarr.abc.store import Store as ZarrStore
from zarr.core.buffer import Buffer, BufferPrototype

from ckptd.errors import DisagreementError, UsageError, name_ranks, printable
from ckptd.format import keys
from ckptd.format.boxes import Box
from ckptd.format.dtypes import DTYPES
from ckptd.format.floats import WIDER, widen
from ckptd.format.shard import digest
from ckptd.reading.catalog import Catalog, Source
from ckptd.reading.contents import contents
from ckptd.reading.reader import read_arrays
from ckptd.reading.spans import Span
from ckptd.stores import Location, Store
from ckptd.system.memory import aligned_buffer
from ckptd.tools import hierarchy

log = logging.getLogger("ckptd")

_Node = hierarchy.Group[list[Source]] | list[Source]
"""An array is the list of its stored copies."""

_RECENT_CHUNKS = 24
"""Zarr reads ten chunks at once, and each overlaps two stored ones."""


def open_zarr(ref: str, *, store: Location = None, rank: int | None = None, bits: bool = False) -> zarr.Group:
    """A read-only group with every tensor by name at its full shape, such as `group["model/fc.weight"]`.

    bfloat16 and float8, which Zarr lacks, read as float32, or with `bits=True` as their unsigned bit patterns.
    Where the ranks saved different values, `rank` says whose to take.
    """
    return zarr.open_group(_View(ref, store, rank, bits), mode="r", zarr_format=3, use_consolidated=False)


class _View(ZarrStore):
    supports_writes = supports_deletes = supports_partial_writes = False
    supports_listing = True

    def __init__(self, ref: str, location: Location, rank: int | None, bits: bool) -> None:
        super().__init__(read_only=True)
        self._catalog, self._bits = Catalog.open(ref, location, rank), bits
        self._arguments = str(self._catalog.snapshot), self._catalog.repository.store.url, rank, bits
        self._root = hierarchy.arrange(_tensors(self._catalog))
        self._recent = _RecentChunks(self._catalog.repository.store)
        self._warned: set[str] = set()
        for note in self._catalog.snapshot.notes:
            log.warning("ckptd: %s", note)

    def __reduce__(self) -> tuple[Any, ...]:
        return _View, self._arguments

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _View) and self._arguments == other._arguments

    def __repr__(self) -> str:
        return "{1}/{0}".format(*self._arguments)

    async def get(self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None) -> Buffer | None:
        folder, _, name = key.rpartition("/")
        node = self._find(folder)
        if node is not None and name == keys.ZARR_JSON:
            data = json.dumps(self._metadata(node), allow_nan=False).encode()
        elif isinstance(node, list) and (box := hierarchy.chunk_box(node[0].tensor, name)):
            data = await asyncio.to_thread(self._chunk, folder, node, box)
        else:
            return None
        match byte_range:
            case RangeByteRequest(start, end):
                data = data[start:end]
            case OffsetByteRequest(offset):
                data = data[offset:]
            case SuffixByteRequest(suffix):
                data = data[max(len(data) - suffix, 0) :]
        return prototype.buffer.from_bytes(data)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return await asyncio.gather(*(self.get(key, prototype, byte_range) for key, byte_range in key_ranges))

    async def exists(self, key: str) -> bool:
        folder, _, name = key.rpartition("/")
        node = self._find(folder)
        if node is None or name == keys.ZARR_JSON:
            return node is not None
        return isinstance(node, list) and bool(hierarchy.chunk_box(node[0].tensor, name))

    async def _refuse(self, *_: object, **__: object) -> None:
        raise UsageError("a snapshot cannot be changed")

    set = delete = set_partial_values = _refuse  # older releases of Zarr require the last

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        if (node := self._find(prefix)) is not None:
            for name in _names(node):
                yield name

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        folder = prefix.rpartition("/")[0]
        if (node := self._find(folder)) is not None:
            for key in _keys(node, f"{folder}/" if folder else ""):
                if key.startswith(prefix):
                    yield key

    def _find(self, path: str) -> _Node | None:
        node: _Node | None = self._root
        for name in filter(None, path.split("/")):
            node = node.members.get(name) if isinstance(node, hierarchy.Group) else None
        return node

    def _metadata(self, node: _Node) -> dict[str, object]:
        if isinstance(node, hierarchy.Group):
            return hierarchy.group_metadata(hierarchy.about(self._catalog.snapshot) if node is self._root else {})
        tensor = node[0].tensor
        widened = tensor.dtype in WIDER and not self._bits
        return hierarchy.array_metadata(tensor, WIDER[tensor.dtype] if widened else DTYPES[tensor.dtype].zarr)

    def _chunk(self, name: str, copies: list[Source], box: Box) -> bytes:
        first, data = copies[0], self._read(copies[0], box)
        for other in copies[1:]:
            if self._read(other, box).tobytes() == data.tobytes():
                continue
            conflict = f"{name_ranks([first.rank, other.rank])} saved different values of {printable(name)}"
            if first.tensor.role != "buffer" and not self._catalog.is_apart(first):
                raise DisagreementError(f"{conflict}; choose one, as in open_zarr(..., rank={first.rank})")
            if name not in self._warned:  # a restore on another layout takes these from the first rank too
                self._warned.add(name)
                log.warning("ckptd: %s, and this is rank %d's", conflict, first.rank)
            break
        values = data if self._bits else widen(data, first.tensor.dtype)
        if box.shape != (shape := hierarchy.chunk_shape(first.tensor)):
            values = np.pad(values, [(0, full - held) for full, held in zip(shape, box.shape, strict=True)])
        return values.tobytes()

    def _read(self, source: Source, box: Box) -> np.ndarray[Any, Any]:
        return read_arrays(self._catalog, [(source, box)], self._recent)[0]

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")


class _RecentChunks:
    """The last few stored chunks. Tensors are packed end to end, so one serves several of the view's."""

    threads: int | None = None
    shares = False

    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, threading.Lock()
        self._chunks: OrderedDict[str, tuple[threading.Lock, list[memoryview]]] = OrderedDict()

    @contextlib.contextmanager
    def holding(self, span: Span) -> Iterator[None]:
        for index, expected in enumerate(span.digests):
            with self._lock:
                turn, held = self._chunks.setdefault(expected, (threading.Lock(), []))
                self._chunks.move_to_end(expected)
                if len(self._chunks) > _RECENT_CHUNKS:
                    self._chunks.popitem(last=False)
            with turn:
                if not held:
                    buffer = aligned_buffer(span.chunk_bytes)
                    # The reader meets any damage again, and reports it.
                    if span.cut(index, index + 1).fetch(self._store, buffer) and digest(buffer) == expected:
                        held.append(buffer)
        yield

    def read(self, digest: str, start: int, buffers: list[memoryview]) -> bool:
        with self._lock:
            held = self._chunks[digest][1] if digest in self._chunks else []
        for chunk in held:
            for buffer in buffers:
                buffer[:] = chunk[start : (start := start + len(buffer))]
            return True
        return False


def _tensors(catalog: Catalog) -> Iterator[tuple[str, list[Source]]]:
    """Each tensor with the copies that must agree. Copies that cannot be one array are each an array of their own."""
    for entry in contents(catalog)[0].walk(to_tensors=True):
        versions = entry.seen_by(catalog.rank)
        copies = [version.content for version in versions if isinstance(version.content, Source)]
        if len(copies) == len(versions) and len({(copy.tensor.dtype, copy.tensor.shape) for copy in copies}) == 1:
            yield entry.name, copies
        else:
            yield from ((f"{entry.name}/rank-{copy.rank}", [copy]) for copy in copies)


def _names(node: _Node) -> Iterator[str]:
    yield keys.ZARR_JSON
    if isinstance(node, hierarchy.Group):
        yield from node.members
    else:
        yield from hierarchy.chunk_names(node[0].tensor)


def _keys(node: _Node, prefix: str) -> Iterator[str]:
    for name in _names(node):
        if isinstance(node, hierarchy.Group) and name in node.members:
            yield from _keys(node.members[name], f"{prefix}{name}/")
        else:
            yield prefix + name
