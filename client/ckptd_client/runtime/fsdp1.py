"""What FSDP1 keeps in private: its flat parameters, and which parameters lie where in them."""

import itertools
import sys
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from ckptd_client.runtime._torch import loaded


def wrappers() -> tuple[type, ...]:
    return loaded("torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel")


def sharded_tensors() -> tuple[type, ...]:
    return loaded("torch.distributed._shard.sharded_tensor", "ShardedTensor")


def is_flat(tensor: torch.Tensor) -> bool:
    return bool(getattr(tensor, "_is_flat_param", False) or getattr(tensor, "_fsdp_flattened", False))


def manages(module: nn.Module) -> bool:
    """Whether FSDP1 or FSDP2 does."""
    return "_is_fsdp_managed_module" in vars(module)


def process_group(sharded_tensor: Any) -> Any:
    return sharded_tensor._process_group


class Original(NamedTuple):
    """A parameter as it was before it was flattened."""

    places: list[tuple[nn.Module, str]]
    shape: tuple[int, ...]
    offset: int
    parameter: nn.Parameter | None
    """With `use_orig_params`, what an optimizer steps."""


class Unit:
    """One wrapper's flat parameter."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper, self._handle = wrapper, wrapper._handle
        self.parameter = flat = self._handle.flat_param
        # Before the first forward pass there is only the parameter. After one, that may be the gathered copy.
        self.shard: torch.Tensor = getattr(flat, "_local_shard", flat).detach()
        ranks = dist.get_process_group_ranks(self._handle.process_group)
        self.shards, self.replicas = (ranks, []) if self._handle.uses_sharded_strategy else ([], ranks)
        if "HYBRID" in self._handle._sharding_strategy.name:
            self.replicas = dist.get_process_group_ranks(wrapper._inter_node_pg)

    @classmethod
    def of(cls, wrapper: Any) -> "Unit | None":
        return cls(wrapper) if wrapper._handle else None

    def obstacle(self) -> str | None:
        """What makes its elements other than those of its parameters, in row-major order."""
        if any(self.parameter._param_extensions):
            return "tensor parallelism"
        if self._handle._training_state.name == "SUMMON_FULL_PARAMS":
            return "summon_full_params"
        return None if all(self.parameter._contiguities) else "a parameter that is not contiguous, as in channels_last"

    def originals(self) -> list[Original]:
        flat = self.parameter
        starts = itertools.accumulate(flat._numels_with_padding, initial=0)
        offsets = [start for start, padding in zip(starts, flat._is_padding_mask, strict=False) if not padding]
        parameters = flat._params or [None] * len(offsets)
        found = {
            (id(module), name): Original([(module, name)], tuple(shape), offset, parameter)
            for (name, module, _), shape, offset, parameter in zip(
                flat._param_infos, flat._shapes, offsets, parameters, strict=True
            )
        }
        for name, module, _, first_name, first_module, _ in flat._shared_param_infos:
            found[id(first_module), first_name].places.append((module, name))
        return list(found.values())

    def drop_gathered(self) -> None:
        """A forward pass leaves a copy behind, which the next would use."""
        handle, flat = self._handle, self.parameter
        if hasattr(flat, "_local_shard") and (
            not handle.needs_unshard() if handle.uses_sharded_strategy else flat.data_ptr() != self.shard.data_ptr()
        ):
            sys.modules["torch.distributed.fsdp._runtime_utils"]._reshard(self._wrapper, handle, True)
