"""Tensor subclasses that consist of other tensors, by torch's protocol `__tensor_flatten__`."""

from typing import Any

import torch

from ckptd_client.runtime import _torch
from ckptd_client.runtime.tensors import PLAIN


def is_flattened(value: Any) -> bool:
    """Whether this is such a subclass, or a DTensor of one. torch's nested tensors are stored in their own way."""
    if type(value) in PLAIN or not isinstance(value, torch.Tensor):
        return False
    kind = type(local := _torch.local_tensor(value))
    return hasattr(kind, "__tensor_flatten__") and _torch.dispatches(kind) and not local.is_nested


def flatten(tensor: Any) -> tuple[dict[str, Any], Any]:
    """Its inner tensors by name, and its context."""
    names, context = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names}, context


def inner_names(tensor: Any) -> list[str]:
    """The attributes that hold the tensors which a DTensor or such a subclass consists of."""
    if _torch.is_dtensor(tensor):
        return ["_local_tensor"] if hasattr(tensor, "_local_tensor") else []
    return list(tensor.__tensor_flatten__()[0]) if is_flattened(tensor) else []


def name_of(thing: Any) -> str:
    return f"{thing.__module__}:{thing.__qualname__}"


def trusted(name: str) -> Any:
    """The class or function of this name, if the program lets `torch.load` use it with `weights_only`."""
    for each in torch.serialization.get_safe_globals():
        thing = each[0] if isinstance(each, tuple) else each
        if hasattr(thing, "__qualname__") and name_of(thing) == name.replace("__mp_main__:", "__main__:"):
            return thing
    return None


def shell(kind: type, shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """An instance with no attributes and no memory, made as `torch.load` makes one."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, strides=strides, dtype=dtype, device=device)


def as_parameter(tensor: torch.Tensor) -> None:
    """As `nn.Parameter` does with a subclass, less the `detach` that a shell could not do."""
    tensor._is_param = True


def dtensor_like(example: Any, local: torch.Tensor) -> torch.Tensor:
    """Unlike `from_local`, this runs no operation on `local`."""
    from torch.distributed.tensor import DTensor

    spec = example._spec
    if spec.tensor_meta.dtype is not local.dtype:
        spec = type(spec)(spec.mesh, spec.placements, spec.tensor_meta._replace(dtype=local.dtype))
    return DTensor(local, spec, requires_grad=False)


def _plain_pattern(tensor: torch.Tensor) -> torch.Tensor:
    """For `empty_like`, which would give another of the subclass, or fail."""
    local = torch.empty(_torch.local_tensor(tensor).shape, dtype=tensor.dtype, device="meta")
    return dtensor_like(tensor, local) if _torch.is_dtensor(tensor) else local


def empty_like(example: torch.Tensor, *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A plain tensor, or a DTensor of one. torch takes milliseconds to work out the placements for each new shape."""
    example = _plain_pattern(example) if is_flattened(example) else example
    if _torch.is_dtensor(example) and example.dtype is dtype and example.is_contiguous():
        return dtensor_like(example, torch.empty_like(_torch.local_tensor(example), dtype=dtype, device=device))
    return torch.empty_like(example, dtype=dtype, device=device)
