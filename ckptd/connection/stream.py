"""A launch of one rank that saves what no process holds: it is made in the daemon's slots, a few at a time."""

import contextlib
import importlib
import os
import select
import threading
from collections.abc import Callable, Mapping
from typing import TypeVar

import msgspec

from ckptd.connection import finder
from ckptd.errors import CkptdError, DaemonError, SaveError, StoreError
from ckptd.format.metadata import Commit, Part, parse
from ckptd.format.shard import HEADER, Array
from ckptd.ipc import daemon_pb2 as pb
from ckptd.ipc.addresses import Address
from ckptd.reading.batches import AT_ONCE
from ckptd.system.threads import run_each

T = TypeVar("T")

_TIMEOUT = 600.0
_SHARD = 32 << 20


class Stream(contextlib.AbstractContextManager["Stream"]):
    def __init__(self, run: str, store: str, meanwhile: Callable[[], object]) -> None:
        """`meanwhile` is called if a daemon has to be awaited. The run is untouched until `open`."""

        def while_it_starts() -> None:
            importlib.import_module("ckptd.connection.attachment")  # and so gRPC
            meanwhile()

        wish, address = pb.Attach(run=run), os.environ.get("CKPTD_ADDRESS")
        if address:
            greeting = finder.attach_at(Address.parse(address), wish, _TIMEOUT, 0)
        else:
            greeting = finder.attach_for(store, wish, _TIMEOUT, while_it_starts)
        from ckptd.connection.attachment import Attachment

        self._store, self._attachment = store, Attachment(greeting, _TIMEOUT)

    def open(self) -> str:
        """Begin the launch, and return its name."""
        attachment = self._attachment
        if attachment.store != self._store:
            raise StoreError(f"the daemon at {attachment.address} serves {attachment.store}, not {self._store}")
        return str(attachment.call("Open", parts=1, timeout=_TIMEOUT).launch)

    def arrays(self, nbytes: Mapping[str, int]) -> dict[str, Array]:
        largest = min(self._attachment.largest_shard, _SHARD)
        return {dtype: Array.holding(count, largest) for dtype, count in nbytes.items() if count}

    def save(self, part: Part, header: bytes, fill: Callable[[str, int, memoryview], object]) -> Commit:
        """Once. Several threads call `fill` with a dtype, an offset in its array, and memory for the bytes there."""
        call, reserving, slots = self._attachment.call, threading.Lock(), list[memoryview]()
        shards = [
            pb.Shard(dtype=dtype, index=index, checked_stop=array.shard_bytes)
            for dtype, array in part.arrays.items()
            for index in range(array.shards)
        ]
        size = max((array.slot_bytes(0) for array in part.arrays.values()), default=0)
        numbers = iter(range(len(shards)))

        def reserve() -> list[pb.Slot] | None:
            # The daemon allocates twice what it is first asked for, whatever its budget.
            response = call("Reserve", save=1, first=len(slots), sizes=[size] * min(AT_ONCE, len(shards) - len(slots)))
            if response.stopping:
                raise DaemonError(f"the daemon at {self._attachment.address} is stopping")
            if response.failed:
                self._wait(self._outcome)
            self._attachment.keep_only(response.live, response.top)
            return list(response.slots) or None

        def work(_: object) -> None:
            with reserving:
                number = next(numbers)
                while number >= len(slots):
                    slots.extend(self._attachment.map(slot, None).view for slot in self._wait(reserve))
            shard, array = shards[number], part.arrays[shards[number].dtype]
            offset = shard.index * array.shard_bytes
            fill(shard.dtype, offset, slots[number][HEADER:][: min(array.shard_bytes, array.nbytes - offset)])
            call("Stage", save=1, filled=[number])

        call("Stage", save=1, contents=pb.Contents(part=msgspec.json.encode(part), shards=shards, header=header))
        run_each(work, shards, AT_ONCE, brief=True)
        call("Stage", save=1, closing=pb.Closing())
        return self._wait(self._outcome)

    def __exit__(self, *_: object) -> None:
        """The daemon deletes what there is of a save that was not staged."""
        with contextlib.suppress(CkptdError):
            self._attachment.call("Close", 1.0)
        self._attachment.close()

    def _outcome(self) -> Commit | None:
        for outcome in self._attachment.call("Poll", unknown_from=1).outcomes:
            if outcome.failure:
                raise SaveError(outcome.failure)
            return parse(outcome.commit, Commit, "the daemon's answer")
        return None

    def _wait(self, ask: Callable[[], T | None]) -> T:
        """Ask again at each wake-up. The daemon fails a save that has stalled, and a call fails if it has."""
        news = select.poll()
        news.register(self._attachment.greeting.connection, select.POLLIN)
        while (answer := ask()) is None:
            if news.poll(1000):
                self._attachment.listen()
            else:
                self._outcome()
        return answer
