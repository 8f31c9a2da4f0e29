"""Putting verified elements into live tensors. Those for a GPU go from pinned buffers while the next are read."""

import contextlib
import functools
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence

import torch

from ckptd.reading.reader import Lender, Reading
from ckptd.reading.targets import Elements, Put, Send
from ckptd.system.memory import address_of, aligned_buffer, prefer_node
from ckptd_client.runtime import devices
from ckptd_client.runtime.devices.base import Copy, Device, Transfer, Wait
from ckptd_client.runtime.tensors import as_bits, flat_address, host_address

_IN_FLIGHT = 2
"""How many buffers may be on their way to a GPU before a reader takes the oldest back, and waits for it."""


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


class _PinnedBuffers:
    def __init__(self, gpus: Sequence[Device], nbytes: int, lent: threading.local) -> None:
        self._gpus, self._nbytes, self._lent = gpus, nbytes, lent
        self._idle = deque[tuple[memoryview, list[Wait]]]()
        self._unpin = contextlib.ExitStack()
        self._lock, self._closed = threading.Lock(), False

    @contextlib.contextmanager
    def borrow(self) -> Iterator[memoryview]:
        with self._lock:
            buffer, waits = self._idle.popleft() if len(self._idle) >= _IN_FLIGHT else (self._new(), [])
        for wait in waits:
            wait()
        queued = self._lent.queued = defaultdict[Device, tuple[list[Copy], list[Transfer]]](lambda: ([], []))
        try:
            yield buffer
        finally:
            del self._lent.queued
        with self._lock:
            if not self._closed:  # Ctrl-C does not wait for the readers
                self._idle.append((buffer, [gpu.copy(*each) for gpu, each in queued.items()]))

    def close(self) -> None:
        with self._lock, self._unpin:
            self._closed = True
            for gpu in self._gpus:
                gpu.run(tuple)()

    def _new(self) -> memoryview:
        buffer, gpu = aligned_buffer(self._nbytes), self._gpus[0]
        if not self._closed:
            prefer_node(address_of(buffer), len(buffer), gpu.numa_node)
            unpin = gpu.pin(address_of(buffer), len(buffer))
            self._unpin.callback(lambda _: unpin(), buffer)  # which keeps it mapped until then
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
