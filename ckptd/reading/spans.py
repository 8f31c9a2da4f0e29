"""Getting chunks out of a store, as readers do for themselves and the daemon does for a node."""

from collections.abc import Sequence
from typing import NamedTuple

from ckptd.format import compression
from ckptd.stores import Store


class Span(NamedTuple):
    """Consecutive chunks of one shard."""

    key: str
    offset: int
    chunk_bytes: int
    digests: Sequence[str]
    lengths: Sequence[int] = ()
    """The stored length of each, if they are compressed."""

    @property
    def nbytes(self) -> int:
        return len(self.digests) * self.chunk_bytes

    def stored_bytes(self, chunks: int) -> int:
        """Of the first few chunks."""
        return sum(self.lengths[:chunks]) if self.lengths else chunks * self.chunk_bytes

    def cut(self, first: int, stop: int) -> "Span":
        offset = self.offset + self.stored_bytes(first)
        return Span(self.key, offset, self.chunk_bytes, self.digests[first:stop], self.lengths[first:stop])

    def fetch(self, store: Store, buffer: memoryview) -> int:
        """Put the chunks in `buffer`, unverified, and return how many of them could be had."""
        step, total = self.chunk_bytes, self.stored_bytes(len(self.digests))
        if not self.lengths:
            return store.read_into(self.key, self.offset, buffer[:total]) // step
        stored = memoryview(bytearray(total))
        stored = stored[: store.read_into(self.key, self.offset, stored)]
        for index, length in enumerate(self.lengths):
            if not compression.decompress(stored[:length], buffer[index * step :][:step]):
                return index
            stored = stored[length:]
        return len(self.lengths)
