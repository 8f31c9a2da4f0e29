"""Sparse, quantized and nested tensors, and storages: each is stored as a few dense tensors and some details."""

from typing import Any

import torch

from ckptd_client.runtime import _torch
from ckptd_client.runtime.tensors import SPARSE_LAYOUTS, TORCH_DTYPES

STORAGES = (torch.UntypedStorage, torch.TypedStorage)


def is_composite(tensor: torch.Tensor) -> bool:
    return tensor.is_quantized or tensor.is_nested or tensor.layout in SPARSE_LAYOUTS.values()


def constant_node(value: Any) -> list[Any] | None:
    """The tree of a size, dtype or the like."""
    if (kind := type(value)) is torch.Size:
        return ["torch.Size", ["list", *value]]
    is_constant = kind in (torch.dtype, torch.device, torch.layout, torch.qscheme)
    return [f"torch.{kind.__name__}", _name(value)] if is_constant else None


def take_apart(value: Any) -> tuple[str, list[torch.Tensor], list[Any]]:
    """Its tag, components and details."""
    if isinstance(value, STORAGES):
        storage: Any = value
        return "storage", [_bytes_of(storage.untyped())], [_name(storage.dtype) if hasattr(storage, "dtype") else None]
    tensor, layout = value.detach(), _name(value.layout)
    if tensor.is_nested:
        return "nested", list(tensor.unbind()), [layout, _name(tensor.dtype)]
    if not tensor.is_quantized:
        coalesced = tensor.layout == torch.sparse_coo and tensor.is_coalesced()
        return "sparse", _torch.sparse_components(tensor), [layout, list(tensor.shape), coalesced]
    if tensor.qscheme() == torch.per_tensor_affine:
        scales, axis = torch.tensor(tensor.q_scale(), dtype=torch.float64, device="cpu"), None
        zeros = torch.tensor(tensor.q_zero_point(), device="cpu")
    else:
        scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        axis = tensor.q_per_channel_axis()
    return "quantized", [tensor.int_repr(), scales, zeros], [_name(tensor.dtype), list(tensor.shape), axis]


def put_together(tag: str, parts: list[Any], details: list[Any], device: torch.device) -> Any:
    """From untrusted components on the CPU."""
    if tag == "storage":
        (data,), (dtype,) = parts, details
        storage = data.to(device).untyped_storage()
        return torch.TypedStorage(wrap_storage=storage, dtype=TORCH_DTYPES[dtype]) if dtype else storage
    if tag == "nested":
        layout = {"strided": torch.strided, "jagged": torch.jagged}[details[0]]
        return torch.nested.nested_tensor(parts, layout=layout, dtype=TORCH_DTYPES[details[1]], device=device)
    if tag == "quantized":
        return _quantized(*parts, *details).to(device)
    layout, shape, coalesced = details[:3]
    options = {"size": shape, "device": device, "check_invariants": True}
    if layout == "sparse_coo":
        sparse = torch.sparse_coo_tensor(*parts, is_coalesced=coalesced, **options)
    else:
        sparse = torch.sparse_compressed_tensor(*parts, layout=SPARSE_LAYOUTS[layout], **options)
    return torch.nn.Parameter(sparse, details[3]) if details[3:] else sparse


def _quantized(codes: Any, scales: Any, zeros: Any, name: str, shape: list[int], axis: int | None) -> torch.Tensor:
    """Quantizing zeros has torch check the scales. The codes then take their place, so nothing is rounded."""
    if not 0 <= torch.Size(shape).numel() <= 4 * codes.numel():
        raise ValueError("too few codes")
    blank, dtype = torch.zeros(shape, dtype=torch.float32, device="cpu"), TORCH_DTYPES[name]
    if axis is None:
        tensor = torch.quantize_per_tensor(blank, scales.item(), zeros.item(), dtype)
    else:
        tensor = torch.quantize_per_channel(blank, scales, zeros, axis, dtype)
    _bytes_of(tensor.untyped_storage())[: codes.nbytes] = codes.reshape(-1).view(torch.uint8)
    return tensor


def _bytes_of(storage: Any) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _name(constant: object) -> str:
    return str(constant).removeprefix("torch.")
