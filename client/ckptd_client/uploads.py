"""Putting verified elements into live tensors."""

import functools

import torch

from ckptd.delivery import Elements, Put
from ckptd_client.tensors import as_bits, host_address


class Uploads:
    def destination(self, local: torch.Tensor, dtype: torch.dtype) -> tuple[Put, int]:
        """How to fill a tensor with stored elements of `dtype`, and its address if they can go straight there."""
        return functools.partial(_put, local, dtype), host_address(local) if dtype is local.dtype else 0


def _put(local: torch.Tensor, dtype: torch.dtype, index: tuple[slice, ...], elements: Elements) -> None:
    stored, target = torch.from_numpy(elements).view(dtype), local.detach()[index]
    with torch.inference_mode(local.is_inference()):
        if dtype == local.dtype and not (target.is_conj() or target.is_neg()):
            stored, target = as_bits(stored), as_bits(target)
        _without_repeats(target, target).copy_(_without_repeats(stored, target))


def _without_repeats(tensor: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """torch refuses to write to an expanded tensor, whose repeats are one element in memory."""
    if 0 not in target.stride():
        return tensor
    return tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in target.stride())]
