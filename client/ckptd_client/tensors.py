"""Small facts about tensors that saving and restoring share."""

from collections.abc import Hashable

import torch

from ckptd.format.dtypes import DTYPES
from ckptd_client import _torch

TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in DTYPES}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
SPARSE_LAYOUTS = {f"sparse_{kind}": getattr(torch, f"sparse_{kind}") for kind in ("coo", "csr", "csc", "bsr", "bsc")}

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def host_address(tensor: torch.Tensor) -> int:
    """Where a tensor's elements lie in host memory in row-major order, or 0 if they do not."""
    plain = tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
    return tensor.data_ptr() if plain else 0


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same elements in a dtype that every device can copy and gather, and that no copy rounds."""
    tensor = tensor.detach()
    if tensor.is_conj() or tensor.is_neg() or tensor.element_size() not in _INTEGERS:
        return tensor
    return tensor.view(_INTEGERS[tensor.element_size()])


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are the same elements in memory: tied weights, or a parameter and its `detach()`."""
    local = _torch.local_tensor(tensor)
    view = local.storage_offset(), local.stride(), local.is_conj(), local.is_neg()
    return _torch.storage_identity(local), tensor.shape, tensor.dtype, view
