"""A CUDA or ROCm GPU as a `Device`."""

import contextlib
import ctypes
import functools
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from ckptd_client.runtime.devices.base import Copy, Device, Transfer, Wait

log = logging.getLogger("ckptd")

_NON_BLOCKING, _PORTABLE, _RELAXED = 1, 1, 2
_PIN_PATIENCE = 10.0


class Cuda(Device):
    queues = True
    transfers = not torch.version.hip

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._context = ctypes.c_void_p()
        _driver("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), _handle(device))
        self._stream = _own_stream(device, self._context)
        self.numa_node = _numa_node(device)

    def follow(self) -> None:
        with torch.cuda.device(self._device):
            self._stream.wait_stream(torch.cuda.current_stream())

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._device)

    def run(self, work: Callable[[], object]) -> Wait:
        return self._queue(work, by_torch=True)

    def copy(self, copies: Sequence[Copy], transfers: Sequence[Transfer] = ()) -> Wait:
        return self._queue(functools.partial(self._copy, copies, transfers), by_torch=bool(copies))

    def _queue(self, work: Callable[[], object], *, by_torch: bool) -> Wait:
        """Transfers name the stream themselves. Making it torch's current one would cost more than they do."""
        event = torch.cuda.Event(blocking=True)  # sleeps where a plain one would spin
        with self._entered(), torch.cuda.stream(self._stream) if by_torch else contextlib.nullcontext():
            work()
            event.record(self._stream)

        def wait() -> None:
            with self._entered():
                if not event.query():  # which keeps the GIL
                    event.synchronize()

        return wait

    def pin(self, address: int, nbytes: int) -> Callable[[], None]:
        pinned, tried = [], threading.Event()

        def register() -> None:
            try:
                with self._entered():
                    pinned.append(int(torch.cuda.cudart().cudaHostRegister(address, nbytes, _PORTABLE)) == 0)
            finally:
                tried.set()

        def unregister() -> None:
            if any(pinned):
                with contextlib.suppress(RuntimeError), self._entered():  # after a fault on the GPU, every call raises
                    torch.cuda.cudart().cudaHostUnregister(address)

        # A failure leaves an error for the thread's next CUDA call to raise, so this thread makes no other.
        try:
            threading.Thread(target=register, name="ckptd-pin").start()
            tried.wait()
        except RuntimeError:  # the interpreter is exiting, and starts no thread
            return unregister
        except BaseException:  # pages that stayed pinned would get the copies meant for the next slot at this address
            tried.wait(_PIN_PATIENCE)
            unregister()
            raise
        if not any(pinned):
            _warn_unpinned()
        return unregister

    def _transfer(self, transfers: Sequence[Transfer]) -> None:
        copy, stream = _library().cuMemcpyAsync, self._stream.cuda_stream
        _driver("cuCtxPushCurrent_v2", self._context)
        try:
            for target, source, nbytes in transfers:
                if code := copy(target, source, nbytes, stream):
                    _driver("cuGetErrorString", code, ctypes.byref(text := ctypes.c_char_p()))
                    raise RuntimeError(f"CUDA error: {(text.value or b'%d' % code).decode()}")
        finally:
            _driver("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))

    @contextlib.contextmanager
    def _entered(self) -> Iterator[None]:
        """Every call is made in here. A new thread would otherwise create a context on GPU 0, and while the trainer
        captures a CUDA graph, some calls of other threads break it unless those are 'relaxed'."""
        mode = ctypes.c_int(_RELAXED)
        with torch.cuda.device(self._device.index):
            _driver("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
            try:
                yield
            finally:
                _driver("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))


def _own_stream(device: torch.device, context: ctypes.c_void_p) -> torch.cuda.Stream:
    """`torch.cuda.Stream()` hands out the same 32 streams in turn, so one of them may be the trainer's or NCCL's."""
    stream = ctypes.c_void_p()
    if _driver("cuCtxPushCurrent_v2", context):
        _driver("cuStreamCreate", ctypes.byref(stream), _NON_BLOCKING)
        _driver("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))
    return torch.cuda.ExternalStream(stream.value, device) if stream.value else torch.cuda.Stream(device)


def _numa_node(device: torch.device) -> int | None:
    bus = ctypes.create_string_buffer(32)
    if _driver("cuDeviceGetPCIBusId", bus, len(bus), _handle(device)):
        with contextlib.suppress(OSError):
            node = int(Path("/sys/bus/pci/devices", bus.value.decode().lower(), "numa_node").read_text())
            return node if node >= 0 else None
    return None


def _handle(device: torch.device) -> ctypes.c_int:
    handle = ctypes.c_int(-1)
    _driver("cuDeviceGet", ctypes.byref(handle), device.index)
    return handle


def _driver(function: str, *arguments: object) -> bool:
    """Whether a call of NVIDIA's driver succeeded. torch offers none of these, and ROCm does without them."""
    return not torch.version.hip and getattr(_library(), function)(*arguments) == 0


@functools.cache
def _library() -> ctypes.PyDLL:
    """Its calls keep the GIL. They take microseconds, and getting it back from another thread takes far longer."""
    library = ctypes.PyDLL("libcuda.so.1")
    library.cuMemcpyAsync.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p
    return library


@functools.cache
def _warn_unpinned() -> None:
    log.warning("CUDA would not pin ckptd's memory, so copies to and from the GPU will be slower")
