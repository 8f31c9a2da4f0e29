"""The daemon's memory, as a reader's cache."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from ckptd.connection.attachment import Attachment
from ckptd.connection.greeting import greet
from ckptd.errors import DaemonError
from ckptd.ipc import daemon_pb2 as pb
from ckptd.ipc.slots import Window
from ckptd.reading.spans import Span
from ckptd.system.threads import copy_threads


class DaemonCache:
    """Whatever goes wrong here is only a miss: the store has every chunk."""

    def __init__(self, attachment: Attachment) -> None:
        self._attachment, self.address = attachment, attachment.address
        self._places: dict[str, pb.Place] = {}
        self._shared: set[str] = set()
        self._arenas: dict[int, int | None] = {}
        self._window = functools.cache(Window)
        self._lock = threading.Lock()
        self._hit_bytes = 0
        self._broken = False
        self.threads: int | None = None
        self.shares = False

    def locate(self, spans: Iterable[Span]) -> None:
        """Say what is needed. Once the node's other ranks have too, a second call learns what to fetch together."""
        needed = {digest for span in spans for digest in span.digests}
        if response := self._call("Locate", digests=needed):
            self._places, self._shared = {place.digest: place for place in response.places}, set(response.shared)
            self.threads, self.shares = copy_threads() if needed <= self._places.keys() else None, bool(self._shared)

    def holds(self, digest: str) -> bool:
        return digest in self._places

    @contextlib.contextmanager
    def holding(self, span: Span) -> Iterator[None]:
        shared = not self._shared.isdisjoint(span.digests)
        if shared and (response := self._call("Fetch", **span._asdict())):
            self._places |= {place.digest: place for place in response.places}
        yield
        if shared:
            self._call("Release", digests=span.digests)

    def read(self, digest: str, start: int, buffers: list[memoryview]) -> bool:
        place = self._places.get(digest)
        if place is None or (descriptor := self._descriptor(place.arena)) is None:
            return False
        offset = place.offset + start
        count = self._copy(descriptor, offset, buffers) or os.preadv(descriptor, buffers, offset)
        with self._lock:
            self._hit_bytes += 0 if digest in self._shared else count
        return count == sum(map(len, buffers))

    def close(self) -> None:
        self._window.cache_clear()
        for descriptor in self._arenas.values():
            if descriptor is not None:
                os.close(descriptor)
        self._call("Locate", cached_bytes=self._hit_bytes)

    def _copy(self, descriptor: int, offset: int, buffers: list[memoryview]) -> int:
        """The kernel fills many small buffers sooner, in one call, but it copies a large one more slowly."""
        with contextlib.suppress(OSError):
            if len(buffers) == 1 and self._window(descriptor).read(offset, buffers[0]):
                return len(buffers[0])
        return 0

    def _descriptor(self, arena: int) -> int | None:
        if arena == self._attachment.arena_id:
            return self._attachment.arena_descriptor
        with self._lock:
            if arena not in self._arenas:
                self._arenas[arena] = None
                with contextlib.suppress(DaemonError):
                    if greeting := greet(self._attachment.address, pb.Hello(arena=arena), self._attachment.timeout):
                        greeting.connection.close()
                        self._arenas[arena] = greeting.arena
            return self._arenas[arena]

    def _call(self, method: str, **fields: Any) -> Any:
        try:
            return None if self._broken else self._attachment.call(method, **fields)
        except DaemonError:
            self._broken = True
            return None
