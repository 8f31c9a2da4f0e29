"""Finding the `Device` for a tensor: `base` is the interface, and `cuda` its one form with a queue."""

import functools
from collections.abc import Iterable

import torch

from ckptd_client.runtime.devices.base import Device
from ckptd_client.runtime.devices.cuda import Cuda

AT_ONCE = Device()


@functools.cache
def of(device: torch.device) -> Device:
    return Cuda(device) if device.type == "cuda" else AT_ONCE


def gpus(among: Iterable[torch.device]) -> dict[torch.device, Device]:
    return {device: of(device) for device in sorted(among, key=str) if of(device).queues}


def first_gpu(among: Iterable[torch.device]) -> Device | None:
    """The one that pins memory for all of them."""
    return next(iter(gpus(among).values()), None)
