"""One session with one daemon: its calls, its wake-ups and its slots."""

import contextlib
import os
import select
import socket
import threading
from collections.abc import Callable, Collection
from typing import Any, Protocol

from ckptd.connection.channel import Channel
from ckptd.connection.greeting import Greeting
from ckptd.errors import DaemonError
from ckptd.ipc import daemon_pb2 as pb
from ckptd.ipc.slots import Mapping, place_arena
from ckptd.system.units import format_size


class Pinner(Protocol):
    """A GPU that copies to the slots."""

    numa_node: int | None

    def pin(self, address: int, nbytes: int) -> Callable[[], None]:
        """Returns how to unpin."""


_open: set["Attachment"] = set()


class Attachment:
    def __init__(self, greeting: Greeting, timeout: float) -> None:
        if greeting.arena is None:
            greeting.close()
            raise DaemonError(
                f"the daemon at {greeting.address} sent no memory; this process may be out of descriptors"
            )
        self.greeting = greeting
        self.arena_id, self.arena_descriptor = greeting.welcome.arena, greeting.arena
        self.address, self.store = greeting.address, os.fsdecode(greeting.welcome.store)
        self.largest_shard: int = greeting.welcome.largest_shard
        self.timeout = timeout
        self._lock = threading.Lock()
        self._mappings: dict[int, Mapping] = {}
        self._unpins: dict[int, Callable[[], None]] = {}
        self._numa_node: int | None = None
        greeting.connection.settimeout(None)
        self._channel = Channel(self.address, timeout, self.is_alive)
        _open.add(self)

    def call(self, method: str, patience: float | None = None, /, **fields: Any) -> Any:
        return self._channel.call(method, patience, session=self.greeting.welcome.session, **fields)

    def is_alive(self) -> bool:
        if self not in _open:
            return False
        hangup = select.poll()
        hangup.register(self.greeting.connection, select.POLLRDHUP)
        return not hangup.poll(0)

    def listen(self) -> set[bytes]:
        """Wait for wake-ups, and return those that have come. b"" among them means that the session is over."""
        connection, heard = self.greeting.connection, set()
        try:
            heard.add(connection.recv(1))
            while b"" not in heard:
                heard.add(connection.recv(1, socket.MSG_DONTWAIT))
        except BlockingIOError:
            pass
        except OSError:
            heard.add(b"")
        return heard

    def place_near(self, gpu: Pinner | None) -> None:
        """Have the slots that the daemon allocates from now on lie in the memory that is closest to a GPU."""
        with self._lock:
            if gpu and gpu.numa_node != self._numa_node and self in _open:
                self._numa_node = gpu.numa_node
                place_arena(self.arena_descriptor, gpu.numa_node)

    def map(self, slot: pb.Slot, gpu: Pinner | None) -> Mapping:
        with self._lock:
            if self not in _open:
                raise DaemonError(f"the connection to the daemon at {self.address} is closed")
            if slot.offset not in self._mappings:
                try:
                    self._mappings[slot.offset] = Mapping(self.arena_descriptor, slot.offset, slot.size)
                except OSError as error:
                    raise DaemonError(f"cannot map a slot of {format_size(slot.size)}: {error.strerror}") from error
            if gpu and slot.offset not in self._unpins:
                self._unpins[slot.offset] = gpu.pin(self._mappings[slot.offset].address, slot.size)
            return self._mappings[slot.offset]

    def keep_only(self, live: Collection[int], top: int) -> None:
        """Unmap the slots that the daemon has freed. Those from `top` on are newer than its list."""
        with self._lock:
            for offset in self._mappings.keys() - set(live):
                if offset < top:
                    self._unmap(offset, free=True)

    def end_calls(self) -> None:
        """Make the calls in flight fail now, and all later ones."""
        self._channel.close()

    def close(self) -> None:
        """End the session, once nothing copies to its slots any more."""
        with self._lock:
            if self not in _open:
                return
            _open.remove(self)
            # The daemon hands the arena on as soon as the socket closes, so the mappings go first.
            for offset in list(self._mappings):
                self._unmap(offset, free=False)
        with contextlib.suppress(OSError):
            self.greeting.connection.shutdown(socket.SHUT_RDWR)
        self.greeting.close()
        self._channel.close()

    def _unmap(self, offset: int, *, free: bool) -> None:
        if unpin := self._unpins.pop(offset, None):
            unpin()
        self._mappings.pop(offset).close(free=free)


_inherited: list[Attachment] = []


def _drop_in_child() -> None:
    """A child must not hide its parent's death from the daemon, nor run the destructors of its gRPC channels."""
    _inherited.extend(_open)
    while _open:
        _open.pop().greeting.close()


os.register_at_fork(after_in_child=_drop_in_child)
