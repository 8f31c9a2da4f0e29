"""Tensors, NumPy values and generators, from the parts that their pickles consist of.

Their own unpickling trusts those parts, so only public constructors that check their arguments are used.
"""

import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ckptd.errors import UnsupportedError
from ckptd.format.decoder import new_generator, new_random_state
from ckptd.system.units import format_size
from ckptd_client.convert.files.pickles import Record, name_of
from ckptd_client.runtime.tensors import SPARSE_LAYOUTS
from ckptd_client.state.composites import put_together

CONSTANTS = {f"torch.{name}": each for name, each in vars(torch).items() if type(each) in (torch.dtype, torch.qscheme)}

_MOST_REPEATED = 4 << 30
"""Bytes by which an expanded tensor may outgrow its storage."""


class Storage(NamedTuple):
    data: torch.Tensor
    dtype: torch.dtype


def as_bytes(data: memoryview) -> torch.Tensor:
    """Read-only bytes as a tensor, which nothing may write to."""
    with warnings.catch_warnings(action="ignore"):
        return torch.frombuffer(data, dtype=torch.uint8) if len(data) else torch.empty(0, dtype=torch.uint8)


def elements_of(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    count = len(data) // dtype.itemsize
    return data[: count * dtype.itemsize].view(dtype) if count else torch.empty(0, dtype=dtype)


def storage_dtype(storage_type: Any) -> torch.dtype:
    name = str(name_of(storage_type)).rpartition(".")[2]
    return torch.uint8 if name == "UntypedStorage" else torch.serialization.StorageType(name).dtype


def bare_storage(storage: Storage, storage_type: Any) -> Any:
    """One that was saved by itself, and not as part of a tensor."""
    data = torch.from_numpy(storage.data.numpy())  # whose storage is these bytes alone, even if they are a view
    untyped = str(name_of(storage_type)).endswith(".UntypedStorage")
    dtype = None if untyped else str(storage.dtype).removeprefix("torch.")
    return put_together("storage", [data], [dtype], data.device)


def attributes(record: Record) -> dict[Any, Any]:
    """Those of a tensor or a parameter."""
    dressed = record.name in ("torch._tensor._rebuild_from_type_v2", "torch._utils._rebuild_parameter_with_state")
    return record.args[3] if dressed and type(record.args[3]) is dict else {}


def refusal(record: Record) -> str | None:
    """Why an object that torch can save cannot be imported."""
    kinds = [str(name_of(each)) for each in (record, *record.args[:2])]
    if any(kind.endswith((".DTensor", ".ShardedTensor")) for kind in kinds):
        return "is one rank's piece of a sharded tensor (import a DCP folder or a full state_dict instead)"
    meta = record.name == "torch._utils._rebuild_meta_tensor_no_storage"
    return "was saved on the meta device, so it has no values" if meta else None


def essentials(record: Record) -> tuple[str, tuple[Any, ...], Any]:
    """A record's name, arguments and state, less the classes and functions that say nothing about its value."""
    name, args, state = record.name, record.args, record.state
    if name == "torch._tensor._rebuild_from_type_v2":  # a tensor with attributes, or of a subclass
        plain = name_of(args[1]) in ("torch.Tensor", "torch.nn.parameter.Parameter")
        name, args = str(name_of(args[0 if plain else 1])), args[2]
    if name == "torch._utils._rebuild_parameter_with_state":
        return "torch._utils._rebuild_parameter", args[:3], None
    if name == "numpy._core.multiarray._reconstruct":
        return str(name_of(args[0])), (), state
    if name == "numpy.random._pickle.__generator_ctor" and state is None:  # NumPy 2 keeps it in the bit generator
        return name, (), args[0].state[0]
    return name, () if name.startswith("numpy.random._pickle.") else args, state


def _tensor(storage: Storage, offset: int, size: Any, stride: Any, learns: bool = False, *rest: Any) -> torch.Tensor:
    dtype = next((each for each in rest if isinstance(each, torch.dtype)), storage.dtype)
    if str(dtype).startswith("torch.q"):  # torch would make the view, and fail only when it is used
        raise ValueError(f"{dtype} without a scale")
    flags = rest[-1] if len(rest) > 1 and isinstance(rest[-1], dict) else {}
    flat = elements_of(storage.data, dtype)
    tensor = flat.as_strided(size, stride, offset + flat.storage_offset())
    if tensor.nbytes > flat.nbytes + _MOST_REPEATED:
        raise UnsupportedError(f"repeats {format_size(flat.nbytes)} of elements to {format_size(tensor.nbytes)}")
    tensor = tensor.conj() if flags.get("conj") else tensor
    return (tensor.neg() if flags.get("neg") else tensor).detach().requires_grad_(learns)


def _sparse(layout: torch.layout, parts: tuple[Any, ...]) -> torch.Tensor:
    if layout == torch.sparse_coo:
        coalesced = parts[3] if len(parts) > 3 else None
        return torch.sparse_coo_tensor(*parts[:3], is_coalesced=coalesced, check_invariants=True)
    return torch.sparse_compressed_tensor(*parts, layout=layout, check_invariants=True)


def _quantized(storage: Storage, offset: int, size: Any, stride: Any, scheme: tuple[Any, ...], *_: Any) -> Any:
    name = str(storage.dtype).removeprefix("torch.")
    integers = torch.int32 if storage.dtype.itemsize == 4 else torch.uint8
    packed = name in ("quint4x2", "quint2x4")
    codes = storage.data if packed else _tensor(Storage(storage.data, integers), offset, size, stride).contiguous()
    kinds = (torch.float64, torch.int64)
    scales, zeros = (
        torch.as_tensor(each, dtype=None if scheme[3:] else k) for each, k in zip(scheme[1:3], kinds, strict=True)
    )
    details = [name, list(size), scheme[3] if scheme[3:] else None]
    return put_together("quantized", [codes, scales, zeros], details, torch.device("cpu"))


def _nested(buffer: torch.Tensor, sizes: torch.Tensor, strides: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    storage = Storage(buffer.contiguous().view(torch.uint8), buffer.dtype)
    parts = [_tensor(storage, *each) for each in zip(offsets.tolist(), sizes.tolist(), strides.tolist(), strict=True)]
    if sum(part.nbytes for part in parts) > buffer.untyped_storage().nbytes():
        raise ValueError("overlapping components")
    return torch.nested.nested_tensor(parts, dtype=buffer.dtype)


def _from_host(data: Any, dtype: torch.dtype, *_: Any) -> torch.Tensor:
    """A tensor of a device without storages, such as a TPU."""
    return torch.as_tensor(data).to(dtype)


def _torch_generator(args: tuple[Any, ...], state: tuple[Any, ...]) -> torch.Generator:
    if args[0].type != "cpu":
        raise UnsupportedError(f"is a generator on {args[0].type}, which cannot be made without that device")
    return torch.Generator().manual_seed(state[0]).set_state(state[2].clone())


def _dtype(args: tuple[Any, ...], state: tuple[Any, ...]) -> np.dtype[Any]:
    code = args[0]
    if not re.fullmatch(r"[biufcSUOMm][0-9]{1,9}", code):
        raise UnsupportedError(f"has the NumPy dtype {code!r:.40}, and only plain ones are imported")
    if code[0] in "Mm":
        unit, count = state[8][1][:2]
        code += f"[{count}{unit.decode()}]" * (unit != b"generic")
    return np.dtype(object if code[0] == "O" else state[1] + code)


def _array(data: Any, dtype: np.dtype[Any], shape: tuple[int, ...], order: Any, axes: Any = None) -> Any:
    if dtype.hasobject:
        raise UnsupportedError("is a NumPy array of objects, which a snapshot cannot hold")
    flat = np.frombuffer(data.encode("latin-1") if isinstance(data, str) else data, dtype)
    return flat.reshape(shape).transpose(axes) if order == "K" and axes else flat.reshape(shape, order=order)


def _scalar(dtype: np.dtype[Any], data: Any) -> Any:
    return _array(data, dtype, (), "C")[()] if dtype.itemsize else dtype.type()


CALLS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor,
    "torch._utils._rebuild_parameter": lambda data, learns, _: nn.Parameter(data, learns),
    "torch.nn.parameter.Parameter": nn.Parameter,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_nested_tensor": _nested,
    "torch._utils._rebuild_device_tensor_from_numpy": _from_host,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _from_host,
    "torch.serialization._get_layout": lambda name: (SPARSE_LAYOUTS | {"strided": torch.strided})[
        name.removeprefix("torch.")
    ],
    "numpy._core.multiarray.scalar": _scalar,
    "numpy._core.numeric._frombuffer": _array,
}
STATEFUL: dict[str, Callable[[Any, Any], Any]] = {
    "torch._C.Generator": _torch_generator,
    "numpy.dtype": _dtype,
    "numpy.ndarray": lambda _, state: _array(state[4], state[2], state[1], "F" if state[3] else "C"),
    "numpy.random._pickle.__generator_ctor": lambda _, state: new_generator(state, None),
    "numpy.random._pickle.__randomstate_ctor": lambda _, state: new_random_state(state),
}
