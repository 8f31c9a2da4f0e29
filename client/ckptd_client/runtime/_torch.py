"""The use of torch's private or optional parts. Where one is missing or behaves otherwise, a slower way is taken."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from ckptd_client.runtime.slices import Slice
from ckptd_client.runtime.trials import sample_module, sample_tensor, tried

F = TypeVar("F", bound=Callable[..., Any])

_USUAL = frozenset([torch.Tensor, nn.Parameter, type(None)])
_TORCH_MARKS = ("_is_param", "_dynamo", "_fsdp", "_in_backward_", "_optimizer_")
_ENGINE_MARKS = ("ds_", "_hp_mapping", "_index_in_param_group", "param_idx_in_group", "grad_accum", "cpu_data")
_MARKS = ("__", "_ckptd", "_is_hf_", "_hf_", "main_grad", *_TORCH_MARKS, *_ENGINE_MARKS)

PARALLEL, COMPILED, RECOMPUTED = "module", "_orig_mod", "_checkpoint_wrapped_module"
"""What DDP, `torch.compile` and activation checkpointing call the module that they wrap."""
PRIVATE_WRAPPERS = (COMPILED, RECOMPUTED, "_fsdp_wrapped_module")
"""Unlike `PARALLEL`, these are never a user's own names."""


def loaded(module: str, name: str) -> tuple[type, ...]:
    """A class, for `isinstance`. If its module has not been imported, it has no instances, and need not be."""
    found = getattr(sys.modules.get(module), name, None)
    return (found,) if found else ()


def is_dtensor(value: object) -> bool:
    return type(value) not in _USUAL and isinstance(value, loaded("torch.distributed.tensor", "DTensor"))


def is_spread(value: object) -> bool:
    """Whether it stands for a tensor that several ranks hold together."""
    return type(value) is Slice or is_dtensor(value)


def local_tensor(tensor: Any) -> torch.Tensor:
    """This rank's part of a spread tensor, or a plain tensor itself."""
    if not is_dtensor(tensor):
        return tensor.local if type(tensor) is Slice else tensor
    local: torch.Tensor | None = getattr(tensor, "_local_tensor", None)
    return tensor.detach().to_local() if local is None else local


def viewed(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if (base := getattr(tensor, "_base", None)) is None else base


def dispatches(kind: type[torch.Tensor]) -> bool:
    """Whether a subclass computes in its own way, so that its elements need not be what its memory holds."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def unmarked(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor for a subclass that only adds to one. Other subclasses may not even detach."""
    if type(tensor) in _USUAL or dispatches(type(tensor)):
        return tensor
    return torch.Tensor.as_subclass(tensor, torch.Tensor).detach()


def is_mark(attribute: object) -> bool:
    """Whether an attribute of a tensor is the bookkeeping of torch or a framework."""
    return type(attribute) is not str or attribute.startswith(_MARKS)


def uncompiled(function: F) -> F:
    """The public way imports the compiler at once, which takes a second."""
    return getattr(torch, "_disable_dynamo", torch.compiler.disable)(function)  # type: ignore[no-any-return]


def run_while_tracing(function: F) -> F:
    """As `torch.compiler.assume_constant_result`, which imports the compiler too."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@run_while_tracing
def in_full_graph() -> bool:
    """Whether the compiler is tracing the caller with `fullgraph=True`, where a call of `uncompiled` is an error."""
    try:
        tracer = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
        return bool(tracer.one_graph or getattr(tracer, "error_on_graph_break", False))
    except (AttributeError, KeyError):
        return False


def is_being_compiled() -> bool:
    """Whether the compiler is tracing the caller, or has called it itself to look at a value."""
    return torch.compiler.is_dynamo_compiling() or torch._guards.CompileContext.try_get() is not None


def trace_again() -> NoReturn:
    """Have the compiler start over with the function that it is tracing."""
    raise sys.modules["torch._dynamo.exc"].RestartAnalysis


def replicated_beside(example: Any, shape: tuple[int, ...]) -> torch.Tensor:
    """A pattern for `empty_like`. It is on the meta device, since `from_local` copies from any other to the mesh's."""
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(torch.empty(shape, device="meta"), example.device_mesh, run_check=False)


def describe_placement(placement: Any) -> tuple[str, int, int]:
    """The kind of a DTensor placement, the dimension that it shards, and its split factor."""
    kind = type(placement).__name__
    if not type(placement).__module__.startswith("torch.") or kind not in ("Replicate", "Shard", "_StridedShard"):
        return "unknown", 0, 0
    return kind.strip("_"), getattr(placement, "dim", 0), int(getattr(placement, "split_factor", 1))


def counts_strided_shards(tensor: Any, dim: int, shards: int) -> bool:
    """Around 2.11, torch leaves them out. FSDP2 then marks its own shards of them as if it had cut first."""
    counts = getattr(getattr(tensor, "_spec", None), "num_shards_map", None)
    return bool(counts and counts[dim] == shards)


def forward_pre_hooks(module: nn.Module) -> Iterable[Any]:
    return getattr(module, "_forward_pre_hooks", {}).values()


def wrapper_children() -> list[tuple[tuple[type, ...], str]]:
    """The classes that only wrap a module, each with the name that it gives to that module."""
    return [
        ((nn.DataParallel, nn.parallel.DistributedDataParallel), PARALLEL),
        (loaded("torch._dynamo.eval_frame", "OptimizedModule"), COMPILED),
        (loaded("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "ActivationWrapper"), RECOMPUTED),
    ]


def has_synced_gradients(ddp: Any) -> bool:
    """Whether DDP's last forward pass was one whose gradients it averages."""
    return bool(getattr(ddp, "require_forward_param_sync", False) and getattr(ddp, "require_backward_grad_sync", False))


def _public_children(module: nn.Module) -> dict[str, Any]:
    return {name: each for name, each in module.named_modules(remove_duplicate=False) if name and "." not in name}


@tried(lambda children: list(children(sample_module())) == ["child"], _public_children)
def children(module: nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, with every name of a shared child."""
    return module._modules


def _public_registered(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    own: dict[str, Any] = {"recurse": False, "remove_duplicate": False}
    return dict(module.named_parameters(**own)), dict(module.named_buffers(**own))


@tried(lambda own: list(map(list, own(sample_module()))) == [["weight"], ["saved", "unsaved"]], _public_registered)
def registered(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """A module's own parameters and buffers."""
    return module._parameters, module._buffers


def _public_unsaved_buffers(module: nn.Module) -> Iterable[str]:
    names = _public_registered(module)[1].keys()
    return names - module.state_dict().keys() if names else ()


@tried(lambda unsaved: list(unsaved(sample_module())) == ["unsaved"], _public_unsaved_buffers)
def unsaved_buffers(module: nn.Module) -> Iterable[str]:
    return (name for name in module._non_persistent_buffers_set if module._buffers.get(name) is not None)


def averages_now_and_then(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, loaded("torch.distributed.optim.post_localSGD_optimizer", "PostLocalSGDOptimizer"))


def is_zero(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, loaded("torch.distributed.optim.zero_redundancy_optimizer", "ZeroRedundancyOptimizer"))


def without_accelerate(value: Any) -> Any:
    """The optimizer inside accelerate's wrapper, or `value` itself."""
    while isinstance(value, loaded("accelerate.optimizer", "AcceleratedOptimizer")):
        value = value.optimizer  # type: ignore[attr-defined]
    return value


def around_next_iterator(loader: Any, context: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    """Have a DataLoader make its next iterator, and only that, inside `context`."""

    def once() -> Any:
        owner: Any = reference()
        del vars(owner)["_get_iterator"]
        with context():
            return owner._get_iterator()

    reference = weakref.ref(loader)
    if hasattr(type(loader), "_get_iterator"):
        vars(loader)["_get_iterator"] = once


def runs_hooks(optimizer: Optimizer) -> bool:
    """False for a wrapper that never ran `Optimizer.__init__`."""
    return {"defaults", "_optimizer_step_pre_hooks"} <= vars(optimizer).keys()


def is_stock(optimizer: Optimizer) -> bool:
    """Muon and Adafactor give the package itself as their module."""
    return f"{type(optimizer).__module__}.".startswith("torch.optim.")


def saves_plainly(optimizer: Optimizer) -> bool:
    return _is_plain(optimizer, "state_dict")


def loads_plainly(optimizer: Optimizer) -> bool:
    return _is_plain(optimizer, "load_state_dict")


def _is_plain(optimizer: Optimizer, method: str) -> bool:
    """Whether a method is torch's own, with no hooks. Hooks that cannot be found are taken to be there."""
    hooks = (getattr(optimizer, f"_optimizer_{method}_{when}_hooks", True) for when in ("pre", "post"))
    return getattr(type(optimizer), method) is getattr(Optimizer, method) and not (
        method in vars(optimizer) or any(hooks)
    )


def _tells_storages_apart(identity: Callable[[torch.Tensor], int]) -> bool:
    whole, empty, other = sample_tensor(), sample_tensor(0), sample_tensor(0)
    return identity(whole) == identity(whole[1:]) and identity(empty) != identity(other)


@tried(_tells_storages_apart, lambda tensor: tensor.untyped_storage().data_ptr() or id(tensor))
def storage_identity(tensor: torch.Tensor) -> int:
    """Unlike an address, this also tells empty storages apart."""
    return int(tensor.untyped_storage()._cdata)


@tried(lambda version: version(tensor := sample_tensor()) != version(tensor.add_(1)), lambda tensor: None)
def version(tensor: torch.Tensor) -> int | None:
    """Counts in-place writes, except fused ones and those through `.data`. None if they cannot be counted."""
    return 0 if tensor.is_inference() else tensor._version


def writes(tensor: torch.Tensor) -> int | None:
    """As `version`, with the writes to a DTensor's local tensor."""
    if type(tensor) is torch.Tensor or (count := version(tensor)) is None:
        return version(tensor)
    return count + (version(local_tensor(tensor)) or 0) if is_dtensor(tensor) else count


def _public_coo_components(tensor: torch.Tensor) -> list[torch.Tensor]:
    return [(tensor := tensor.coalesce()).indices(), tensor.values()]


@tried(lambda _: (torch.Tensor._indices, torch.Tensor._values), _public_coo_components)
def coo_components(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Without coalescing, which would change the order of the sums."""
    return [tensor._indices(), tensor._values()]


def sparse_components(tensor: torch.Tensor) -> list[torch.Tensor]:
    if tensor.layout == torch.sparse_coo:
        return coo_components(tensor)
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


@tried(lambda _: dist.distributed_c10d._get_default_store, lambda: dist.group.WORLD.get_group_store())  # type: ignore[union-attr]
def rendezvous_store() -> Any:
    return dist.distributed_c10d._get_default_store()
