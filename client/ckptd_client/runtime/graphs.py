"""Whether the process has a CUDA graph. Its replay writes to bare addresses, and cannot be made to wait."""

import functools
import gc
import itertools
import operator

import torch

from ckptd_client.runtime import _torch
from ckptd_client.runtime.owners import census


def may_exist() -> bool:
    return _search(census(_kinds()))


@functools.lru_cache(1)
def _search(census: int) -> bool:
    """The answer holds for as long as the census does."""
    objects, cuda = gc.get_objects(), torch.cuda.CUDAGraph
    if not any(map(operator.is_, objects, itertools.repeat(cuda))):  # gc.freeze hides it, and so may hide instances
        return True
    return any(issubclass(kind, _kinds()) for kind in set(map(type, objects)))


def _kinds() -> tuple[type, ...]:
    return torch.cuda.CUDAGraph, *_torch.loaded("torch.accelerator", "Graph")
