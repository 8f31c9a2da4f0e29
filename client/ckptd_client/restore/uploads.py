"""Putting verified elements into live tensors. Those for a GPU go from pinned buffers while the next are read."""

import contextlib
import functools
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence

import torch

from ckptd.reading.reader import Lender, Reading
from ckptd.reading.targets import Elements, Put, Send
from ckptd.system.memory import MADV_POPULATE_WRITE, address_of, advise, aligned_buffer, prefer_node
from ckptd_client.runtime import devices
from ckptd_client.runtime.devices.base import Copy, Device, Transfer, Wait
from ckptd_client.runtime.tensors import as_bits, flat_address, host_address

_IN_FLIGHT = 2
"""How many buffers may be on their way to a GPU before a reader takes the oldest back, and waits for it."""
_Queued = dict[Device, tuple[list[Copy], list[Transfer]]]


class Uploads:
    def __init__(self) -> None:
        self._gpus: set[torch.device] = set()
        self._lent = threading.local()
        """`queued`, while this thread has a pinned buffer, is what to copy from it."""

    def destination(self, local: torch.Tensor, dtype: torch.dtype) -> tuple[Put, int, Send | None]:
        """How to fill a tensor with stored elements of `dtype`, and its address if they can go straight there."""
        put, device = functools.partial(_put, self._lent, local, dtype), devices.of(place := local.device)
        if not device.queues:
            return put, host_address(local) if dtype is local.dtype else 0, None
        self._gpus.add(place)
        address = flat_address(local) if device.transfers and dtype is local.dtype else 0
        return put, address, functools.partial(_send, self._lent, device)

    def run(self, reading: Reading, read: Callable[[Lender | None], None]) -> None:
        """`read` does the reads, through the buffers given. On return, and on an error, every copy has ended."""
        gpus = list(devices.gpus(self._gpus).values())
        if not gpus:
            return read(None)
        for gpu in gpus:
            gpu.synchronize()  # whatever training has queued may use the tensors, or the memory of new ones
        with contextlib.closing(_PinnedBuffers(gpus, reading.buffer_bytes, self._lent)) as buffers:
            read(buffers)


class _Buffer:
    def __init__(self, memory: memoryview) -> None:
        self.memory, self.waits = memory, list[Wait]()
        self.queueing = threading.Lock()
        """Its own, since torch lets go of the GIL in there, and readers that shared a lock would go in single file."""


class _PinnedBuffers:
    def __init__(self, gpus: Sequence[Device], nbytes: int, lent: threading.local) -> None:
        self._gpus, self._nbytes, self._lent = gpus, nbytes, lent
        self._all, self._idle = list[_Buffer](), deque[_Buffer]()
        self._unpin = contextlib.ExitStack()
        self._taking, self._pinning, self._closed = threading.Lock(), threading.Lock(), False

    @contextlib.contextmanager
    def borrow(self) -> Iterator[memoryview]:
        with self._taking:
            oldest = self._idle.popleft() if len(self._idle) >= _IN_FLIGHT else None
        buffer = oldest or self._new()
        for wait in buffer.waits:
            wait()
        queued: _Queued = defaultdict(lambda: ([], []))
        self._lent.queued = queued
        try:
            yield buffer.memory
        finally:
            del self._lent.queued
        with buffer.queueing:
            if not self._closed:  # Ctrl-C does not wait for the readers
                buffer.waits = [gpu.copy(*each) for gpu, each in queued.items()]
                self._idle.append(buffer)

    def close(self) -> None:
        with self._pinning, self._unpin:
            self._closed = True
            for buffer in self._all:
                with buffer.queueing:
                    pass
            for gpu in self._gpus:
                gpu.run(tuple)()

    def _new(self) -> _Buffer:
        buffer, gpu = _Buffer(aligned_buffer(self._nbytes)), self._gpus[0]
        prefer_node(address := address_of(buffer.memory), self._nbytes, gpu.numa_node)
        advise(address, self._nbytes, MADV_POPULATE_WRITE)  # which the driver would do for one reader at a time
        with self._pinning:
            if not self._closed:
                self._all.append(buffer)  # which keeps it mapped for as long as it is pinned
                self._unpin.callback(gpu.pin(address, self._nbytes))
        return buffer


def _put(
    lent: threading.local, local: torch.Tensor, dtype: torch.dtype, index: tuple[slice, ...], elements: Elements
) -> None:
    stored, target = torch.from_numpy(elements).view(dtype), local.detach()[index]
    if dtype == local.dtype and not (target.is_conj() or target.is_neg()):
        stored, target = as_bits(stored), as_bits(target)
    copy = _without_repeats(target, target), _without_repeats(stored, target)
    if hasattr(lent, "queued") and (device := devices.of(local.device)).queues:
        lent.queued[device][0].append(copy)
    else:
        devices.AT_ONCE.copy([copy])


def _send(lent: threading.local, device: Device, target: int, source: int, nbytes: int) -> None:
    lent.queued[device][1].append((target, source, nbytes))


def _without_repeats(tensor: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """torch refuses to write to an expanded tensor, whose repeats are one element in memory."""
    if 0 not in target.stride():
        return tensor
    return tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in target.stride())]
