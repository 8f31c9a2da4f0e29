"""An optimizer as ckptd sees it: groups of parameters, and the state that this rank holds for them."""

from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from ckptd.errors import UnsupportedError
from ckptd_client.runtime import _torch, graphs
from ckptd_client.state.flat import FlatOptimizer

EXECUTION_FLAGS = ("foreach", "fused", "capturable", "differentiable")
"""These say how a step runs, not what it computes. They belong to the live optimizer."""


def state_holder(optimizer: Optimizer, item: str) -> Optimizer:
    """The optimizer whose `state` is the real one: under ZeRO, this rank's partition."""
    if isinstance(optimizer, FlatOptimizer):
        return optimizer.inner
    if not _torch.is_zero(optimizer):
        return optimizer
    holder = getattr(optimizer, "optim", None)
    if not isinstance(holder, Optimizer):
        raise UnsupportedError(
            f"{item} is a ZeroRedundancyOptimizer with overlap_with_ddp=True, which has no state_dict"
        )
    return holder


def groups_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    """A wrapper that never ran `Optimizer.__init__` may have none."""
    return getattr(optimizer, "param_groups", [])


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in groups_of(optimizer) for parameter in group["params"]]


def is_replayable(optimizer: Optimizer) -> bool:
    """Whether a graph may hold its step, which then runs no Python. Only torch's own refuse to be captured."""
    groups = groups_of(optimizer)
    if _torch.is_stock(optimizer) and all(group.get("capturable") is False for group in groups):
        return False
    if any(parameter.is_cuda for parameter in parameters_of(optimizer)):
        return graphs.may_exist()
    return any(group.get("capturable") for group in groups)  # other devices' graphs cannot be found


class Contents(NamedTuple):
    owned: dict[int, Any]
    """The state of each parameter, by `id`."""
    settings: list[dict[str, Any]]
    loose: dict[Any, Any]
    """State that belongs to no parameter."""
    extra: Any
    """Whatever else a custom `state_dict` returns."""
    opaque: bool = False
    """Whether that is all of it, since it has a layout of its own."""


def read_optimizer(optimizer: Optimizer, item: str) -> Contents:
    """Nothing is copied, and no step is taken."""
    holder = state_holder(optimizer, item)
    groups, extra = groups_of(optimizer), {}
    if _torch.saves_plainly(holder):
        owned = {id(key): state for key, state in holder.state.items() if isinstance(key, torch.Tensor)}
        loose = {key: state for key, state in holder.state.items() if not isinstance(key, torch.Tensor)}
    else:
        if not _is_laid_out_by_parameter(whole := holder.state_dict(), holder):
            return Contents({}, [{} for _ in groups], {}, whole, opaque=True)
        extra = dict(whole)
        loose, saved = dict(extra.pop("state")), extra.pop("param_groups")
        indices = [index for group in saved for index in group["params"]]
        pairs = zip(parameters_of(holder), indices, strict=True)
        owned = {id(parameter): loose.pop(index) for parameter, index in pairs if index in loose}
        groups = saved if holder is optimizer else groups
    settings = [{name: value for name, value in group.items() if name != "params"} for group in groups]
    return Contents(
        optimizer.by_parameter(owned) if isinstance(optimizer, FlatOptimizer) else owned, settings, loose, extra
    )


def is_optimizer_state(value: Any) -> bool:
    """Whether `value` is laid out as the state_dicts of torch's optimizers are."""
    groups = value.get("param_groups") if isinstance(value, dict) else None
    return (
        isinstance(groups, list)
        and isinstance(value.get("state"), dict)
        and all(isinstance(group, dict) and isinstance(group.get("params"), list) for group in groups)
    )


def _is_laid_out_by_parameter(state_dict: Any, optimizer: Optimizer) -> bool:
    if not is_optimizer_state(state_dict):
        return False
    saved, live = ([group["params"] for group in each] for each in (state_dict["param_groups"], groups_of(optimizer)))
    return list(map(len, saved)) == list(map(len, live)) and all(type(index) is int for each in saved for index in each)
