"""A part's 1-D Zarr arrays: how each is cut into shards and chunks, and the bytes that Zarr expects around them."""

import struct
from typing import Annotated

import google_crc32c
import msgspec
import xxhash

from ckptd.format import compression
from ckptd.format.boxes import Shape
from ckptd.format.dtypes import DTYPES

PAGE = 4096
HEADER = PAGE
"""A shard's index, padded so that the chunks stay aligned for O_DIRECT."""
CHUNK = 4 << 20
SHARD = 64 << 20
PLAIN = {"name": "bytes", "configuration": {"endian": "little"}}
"""Zarr's codec for elements as they are."""

Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
Digest = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]


def digest(data: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def whole_pages(nbytes: int) -> int:
    return nbytes + -nbytes % PAGE


class Array(msgspec.Struct, omit_defaults=True):
    """All of a part's tensors of one dtype, end to end."""

    nbytes: Count
    chunk_bytes: Annotated[int, msgspec.Meta(ge=PAGE, le=CHUNK, multiple_of=PAGE)]
    shard_chunks: Annotated[int, msgspec.Meta(ge=1, le=64)]
    digests: list[Digest] = []
    """One for each chunk: of its elements and padding, before any compression."""
    lengths: list[Annotated[int, msgspec.Meta(ge=16, le=CHUNK + 16)]] | None = None
    """If the chunks are compressed, the stored length of each."""

    @classmethod
    def holding(cls, nbytes: int, largest_shard: int = SHARD, *, compress: bool = False) -> "Array":
        # Equal chunks keep the padding of the last one small. Sixteen shards or more keep the writers busy, and
        # let most of a frozen model stay unchanged.
        chunks = -(-nbytes // min(CHUNK, largest_shard))
        chunk_bytes = -(-nbytes // (chunks * PAGE)) * PAGE
        wanted = min(max(chunks // 16, 2), chunks, largest_shard // min(CHUNK, largest_shard))
        return cls(nbytes, chunk_bytes, 1 << (wanted.bit_length() - 1), lengths=[] if compress else None)

    @property
    def chunks(self) -> int:
        return -(-self.nbytes // self.chunk_bytes)

    @property
    def shards(self) -> int:
        return -(-self.chunks // self.shard_chunks)

    @property
    def shard_bytes(self) -> int:
        """How much of the array a full shard holds."""
        return self.shard_chunks * self.chunk_bytes

    @property
    def stored_bytes(self) -> int:
        return self.shards * HEADER + self._length_of(range(self.chunks))

    def chunks_of(self, shard: int) -> range:
        return range(shard * self.shard_chunks, min((shard + 1) * self.shard_chunks, self.chunks))

    def object_bytes(self, shard: int) -> int:
        return HEADER + self._length_of(self.chunks_of(shard))

    def slot_bytes(self, shard: int) -> int:
        """A shard's size before any compression."""
        return HEADER + len(self.chunks_of(shard)) * self.chunk_bytes

    def stored_length(self, chunk: int) -> int:
        return self._length_of(range(chunk, chunk + 1))

    def is_chunk(self, chunk: int, stored: memoryview) -> bool:
        """Whether `stored` is what was written of a chunk. Readers, who want its elements, use `Span.fetch`."""
        data = memoryview(bytearray(self.chunk_bytes)) if self.lengths else stored
        return (not self.lengths or compression.decompress(stored, data)) and digest(data) == self.digests[chunk]

    def place(self, chunk: int) -> tuple[int, int]:
        """The shard that holds a chunk, and the chunk's offset in that object."""
        shard, index = divmod(chunk, self.shard_chunks)
        return shard, HEADER + self._length_of(range(chunk - index, chunk))

    def header(self, shard: int) -> bytes:
        entries = [struct.pack("<QQ", self.place(c)[1], self.stored_length(c)) for c in self.chunks_of(shard)]
        index = b"".join(entries).ljust(16 * self.shard_chunks, b"\xff")
        return (index + struct.pack("<I", google_crc32c.value(index))).ljust(HEADER, b"\0")

    def zarr_json(self, dtype: str) -> bytes:
        size, stored_as, _ = DTYPES[dtype]
        sharding = {
            "chunk_shape": [self.chunk_bytes // size],
            "codecs": [PLAIN, compression.codec(size)] if self.lengths else [PLAIN],
            "index_codecs": [PLAIN, {"name": "crc32c"}],
            "index_location": "start",
        }
        codec = {"name": "sharding_indexed", "configuration": sharding}
        document = array_document((self.nbytes // size,), stored_as, (self.shard_bytes // size,), codec)
        return msgspec.json.encode(document)

    def _length_of(self, chunks: range) -> int:
        return sum(self.lengths[chunks.start : chunks.stop]) if self.lengths else len(chunks) * self.chunk_bytes


def array_document(shape: Shape, data_type: str, chunk_shape: Shape, codec: object) -> dict[str, object]:
    """What a Zarr array's zarr.json says."""
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": data_type,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk_shape}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": False if data_type == "bool" else [0, 0] if data_type.startswith("complex") else 0,
        "codecs": [codec],
    }
