"""An optimizer as ckptd sees it: groups of parameters, and the state that this rank holds for them."""

from typing import Any

import torch
from torch.optim import Optimizer

from ckptd.errors import UnsupportedError
from ckptd_client import _torch

EXECUTION_FLAGS = ("foreach", "fused", "capturable", "differentiable")
"""These say how a step runs, not what it computes. They belong to the live optimizer."""


def state_holder(optimizer: Optimizer, item: str) -> Optimizer:
    """The optimizer whose `state` is the real one: under ZeRO, this rank's partition."""
    if not _torch.is_zero(optimizer):
        return optimizer
    holder = getattr(optimizer, "optim", None)
    if not isinstance(holder, Optimizer):
        raise UnsupportedError(
            f"{item} is a ZeroRedundancyOptimizer with overlap_with_ddp=True, which has no state_dict"
        )
    return holder


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_replayable(optimizer: Optimizer) -> bool:
    """Whether a CUDA graph may hold its step, which then runs no Python. Those with no `capturable` never refuse."""
    return any(
        group["capturable"] if "capturable" in group else any(parameter.is_cuda for parameter in group["params"])
        for group in optimizer.param_groups
    )


def read_optimizer(
    optimizer: Optimizer, item: str
) -> tuple[dict[int, Any], list[dict[str, Any]], dict[Any, Any], dict[Any, Any]]:
    """The state of each parameter by `id`, each group's settings, state that belongs to no parameter, and whatever
    else a custom `state_dict` returns. Nothing is copied, and no step is taken."""
    holder = state_holder(optimizer, item)
    groups, extra = optimizer.param_groups, {}
    if _torch.saves_plainly(holder):
        owned = {id(key): state for key, state in holder.state.items() if isinstance(key, torch.Tensor)}
        loose = {key: state for key, state in holder.state.items() if not isinstance(key, torch.Tensor)}
    else:
        extra = dict(holder.state_dict())
        if not is_laid_out_by_parameter(extra, holder):
            raise UnsupportedError(
                f"the state_dict of {item} does not have an optimizer's usual layout; "
                "put the result of its state_dict() in the state, and load it back yourself"
            )
        loose, saved = dict(extra.pop("state")), extra.pop("param_groups")
        indices = [index for group in saved for index in group["params"]]
        pairs = zip(parameters_of(holder), indices, strict=True)
        owned = {id(parameter): loose.pop(index) for parameter, index in pairs if index in loose}
        groups = saved if holder is optimizer else groups
    return owned, [{key: value for key, value in group.items() if key != "params"} for group in groups], loose, extra


def is_laid_out_by_parameter(state_dict: dict[str, Any], optimizer: Optimizer) -> bool:
    groups = state_dict.get("param_groups")
    return (
        isinstance(state_dict.get("state"), dict)
        and isinstance(groups, list)
        and [len(group.get("params", ())) for group in groups] == [len(g["params"]) for g in optimizer.param_groups]
    )
