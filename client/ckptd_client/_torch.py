"""Every use of torch's private or optional parts, so that a new torch has one file to break."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

_USUAL = frozenset([torch.Tensor, nn.Parameter, type(None)])


def _loaded(module: str, name: str) -> tuple[type, ...]:
    """A class, for `isinstance`. If its module has not been imported, it has no instances, and need not be."""
    found = getattr(sys.modules.get(module), name, None)
    return (found,) if found else ()


def is_dtensor(value: object) -> bool:
    return type(value) not in _USUAL and isinstance(value, _loaded("torch.distributed.tensor", "DTensor"))


def local_tensor(tensor: Any) -> torch.Tensor:
    """This rank's part of a DTensor, or a plain tensor itself."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor  # type: ignore[no-any-return]


def unmarked(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor for a subclass of Parameter that only marks one. Other subclasses may not even detach."""
    dispatches = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor if dispatches else tensor.detach()


def replicate_like(local: torch.Tensor, example: Any) -> torch.Tensor:
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(local, example.device_mesh, run_check=False)


def describe_placement(placement: Any) -> tuple[str, int, int]:
    """The kind of a DTensor placement, the dimension that it shards, and its split factor."""
    kind = type(placement).__name__
    if not type(placement).__module__.startswith("torch.") or kind not in ("Replicate", "Shard", "_StridedShard"):
        return "unknown", 0, 0
    return kind.strip("_"), getattr(placement, "dim", 0), int(getattr(placement, "split_factor", 1))


def wrapper_children() -> list[tuple[tuple[type, ...], str]]:
    """The classes that only wrap a module, each with the name that it gives to that module."""
    return [
        ((nn.DataParallel, nn.parallel.DistributedDataParallel), "module"),
        (_loaded("torch._dynamo.eval_frame", "OptimizedModule"), "_orig_mod"),
        (
            _loaded("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "ActivationWrapper"),
            "_checkpoint_wrapped_module",
        ),
    ]


def fsdp1_classes() -> tuple[type, ...]:
    return _loaded("torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel")


def is_in_fsdp(module: nn.Module) -> bool:
    """Whether FSDP1 or FSDP2 manages this module."""
    return "_is_fsdp_managed_module" in vars(module)


def is_flat_parameter(tensor: torch.Tensor) -> bool:
    return bool(getattr(tensor, "_is_flat_param", False) or getattr(tensor, "_fsdp_flattened", False))


def children(module: nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, with every name of a shared child."""
    return module._modules


def registered(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """A module's own parameters and buffers."""
    return module._parameters, module._buffers


def unsaved_buffers(module: nn.Module) -> Iterator[str]:
    return (name for name in module._non_persistent_buffers_set if module._buffers.get(name) is not None)


_COPYING_LOADERS = (
    nn.Module._load_from_state_dict,
    nn.BatchNorm1d._load_from_state_dict,
    nn.InstanceNorm1d._load_from_state_dict,
)


def loads_by_copying(module: nn.Module) -> bool:
    """Whether `load_state_dict` does no more for this module than copy into its tensors."""
    return type(module)._load_from_state_dict in _COPYING_LOADERS and not (
        module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    )


def resizes_on_load(module: nn.Module) -> bool:
    """The observers of quantization size their buffers at the first forward pass, or from a state_dict."""
    observer = _loaded("torch.ao.quantization.observer", "ObserverBase")
    return isinstance(module, observer + _loaded("torch.ao.quantization.fake_quantize", "FakeQuantizeBase"))


def is_zero(optimizer: Optimizer) -> bool:
    return isinstance(
        optimizer, _loaded("torch.distributed.optim.zero_redundancy_optimizer", "ZeroRedundancyOptimizer")
    )


def without_accelerate(value: Any) -> Any:
    """The optimizer inside accelerate's wrapper, or `value` itself."""
    while isinstance(value, _loaded("accelerate.optimizer", "AcceleratedOptimizer")):
        value = value.optimizer  # type: ignore[attr-defined]
    return value


def is_stock(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def saves_plainly(optimizer: Optimizer) -> bool:
    return type(optimizer).state_dict is Optimizer.state_dict and not (
        "state_dict" in vars(optimizer)
        or optimizer._optimizer_state_dict_pre_hooks
        or optimizer._optimizer_state_dict_post_hooks
    )


def loads_plainly(optimizer: Optimizer) -> bool:
    return type(optimizer).load_state_dict is Optimizer.load_state_dict and not (
        "load_state_dict" in vars(optimizer)
        or optimizer._optimizer_load_state_dict_pre_hooks
        or optimizer._optimizer_load_state_dict_post_hooks
    )


def owners(tensor: torch.Tensor) -> tuple[int, int, int]:
    """How many references C++ holds to a tensor and to its storage, and Python to that storage."""
    storage = tensor.untyped_storage()
    return tensor._use_count(), torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)  # type: ignore[attr-defined]


def local_references(tensor: Any) -> int:
    """Like `sys.getrefcount(container[key])`, for the local tensor of a DTensor."""
    return sys.getrefcount(tensor._local_tensor)


def storage_identity(tensor: torch.Tensor) -> int:
    """Unlike an address, this also tells empty storages apart."""
    return int(tensor.untyped_storage()._cdata)


def version(tensor: torch.Tensor) -> int:
    """Counts in-place writes, except fused ones and those through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def sparse_components(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Without coalescing, which would change the sums."""
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def rendezvous_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def register_host_memory(address: int, size: int) -> bool:
    portable = 1
    return int(torch.cuda.cudart().cudaHostRegister(address, size, portable)) == 0


def unregister_host_memory(address: int) -> None:
    torch.cuda.cudart().cudaHostUnregister(address)
