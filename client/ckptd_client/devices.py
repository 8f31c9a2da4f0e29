"""What copying from a GPU needs beyond copying from the CPU: pinned slots, and a stream beside training's."""

import contextlib
import ctypes
import functools
import logging
import threading
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING

import torch

from ckptd_client import _torch

if TYPE_CHECKING:  # reading uses this module too, and needs neither gRPC nor Linux
    from ckptd.connection.attachment import Pin
    from ckptd.slots import Mapping

log = logging.getLogger("ckptd")

_RELAXED = 2
_PIN_PATIENCE = 10.0


def pinner(devices: Collection[torch.device]) -> "Pin | None":
    gpus = [device for device in devices if device.type == "cuda"]
    return functools.partial(_pin, gpus[0]) if gpus else None


def _pin(device: torch.device, mapping: "Mapping") -> Callable[[], None]:
    pinned, tried = [], threading.Event()

    def register() -> None:
        try:
            with torch.cuda.device(device), _beside_graph_capture():
                pinned.append(_torch.register_host_memory(mapping.address, mapping.size))
        finally:
            tried.set()

    def unregister() -> None:
        if any(pinned):
            # After a fault on the GPU, every CUDA call raises.
            with contextlib.suppress(RuntimeError), torch.cuda.device(device), _beside_graph_capture():
                _torch.unregister_host_memory(mapping.address)

    # A failure leaves an error for the thread's next CUDA call to raise, so this thread makes no other.
    try:
        threading.Thread(target=register, name="ckptd-pin").start()
        tried.wait()
    except BaseException:  # pages that stayed pinned would get the copies meant for the next slot at this address
        tried.wait(_PIN_PATIENCE)
        unregister()
        raise
    if not any(pinned):
        _warn_unpinned()
    return unregister


@contextlib.contextmanager
def _beside_graph_capture() -> Iterator[None]:
    """While the trainer captures a CUDA graph, some calls of other threads break it, unless those are 'relaxed'."""
    mode = ctypes.c_int(_RELAXED)
    _capture_mode_exchange()(ctypes.byref(mode))
    try:
        yield
    finally:
        _capture_mode_exchange()(ctypes.byref(mode))


@functools.cache
def _capture_mode_exchange() -> Callable[[object], int]:
    if torch.version.hip:
        return lambda mode: 0
    return ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode


@functools.cache
def _warn_unpinned() -> None:
    log.warning("CUDA would not pin the slots, so copies from the GPU will be slower")


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Streams:
    """Made in the save call. Copies on these streams see all that training had queued by then, and nothing later
    is held up by them."""

    def __init__(self, devices: Collection[torch.device]) -> None:
        self._streams = [_side_stream(device) for device in devices if device.type == "cuda"]
        for stream in self._streams:
            stream.wait_stream(torch.cuda.current_stream(stream.device))

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        """Copies that are queued inside have finished on leaving, also after an error."""
        with contextlib.ExitStack() as stack:
            for stream in self._streams:
                # The device first: a new thread would otherwise create a context on GPU 0.
                stack.enter_context(torch.cuda.device(stream.device))
                stack.enter_context(torch.cuda.stream(stream))
                stack.enter_context(_beside_graph_capture())
                stack.callback(_finish, stream)
            yield


def _finish(stream: torch.cuda.Stream) -> None:
    event = torch.cuda.Event(blocking=True)  # sleeps where a plain one would spin
    event.record(stream)
    event.synchronize()


def synchronize(devices: Collection[torch.device]) -> None:
    for device in devices:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
