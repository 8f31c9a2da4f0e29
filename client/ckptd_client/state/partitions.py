"""Optimizers of DDP's parameters whose ranks hold different state, as Muon's do.

A save has no collective, so each rank must tell this by itself, and by signs that all ranks see alike.
"""

import inspect
import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from ckptd_client.runtime import _torch

_RANK_AWARE = ("get_rank", "broadcast", "all_gather", "all_gather_into_tensor", "all_gather_single", "all_to_all")

_handed: weakref.WeakKeyDictionary[Optimizer, dict[int, object]] = weakref.WeakKeyDictionary()
"""By parameter, the traces of the state that a restore gave to a rank without knowing whose it is."""


def knows_ranks(optimizer: Optimizer) -> bool:
    """Whether the code of its class asks for its rank, or passes tensors between ranks."""
    classes = (base for base in type(optimizer).__mro__ if not base.__module__.startswith("torch."))
    members = (inspect.unwrap(each) for base in classes for each in vars(base).values() if inspect.isfunction(each))
    return any(name in _RANK_AWARE for each in members if inspect.isfunction(each) for name in each.__code__.co_names)


def has_gaps(optimizer: Optimizer, owned: Mapping[int, Any], may_be_unused: Collection[int]) -> bool:
    """Whether, in one group, this rank has state for some of the parameters that learn and not for others."""
    for group in optimizer.param_groups:
        if without := [each for each in group["params"] if not owned.get(id(each))]:
            learns = any(each.requires_grad and id(each) not in may_be_unused for each in without)
            if learns and len(without) < len(group["params"]):
                return True
    return False


def was_handed_state(optimizer: Optimizer) -> bool:
    return optimizer in _handed


def note_handed(optimizer: Optimizer, parameters: Iterable[torch.Tensor] | None) -> None:
    """After a restore: the parameters whose state may be another rank's, or None if the state is not partitioned."""
    if parameters is None:
        _handed.pop(optimizer, None)
    else:
        state = getattr(optimizer, "state", {})
        _handed[optimizer] = {id(each): _trace(state[each]) for each in parameters if each in state}


def idle(optimizer: Optimizer) -> set[int]:
    """The parameters whose state this rank was handed and has not touched. Another rank's is the one that counts."""
    handed, state = _handed.get(optimizer, {}), getattr(optimizer, "state", {})
    return {id(key) for key, each in state.items() if id(key) in handed and handed[id(key)] == _trace(each)}


def _trace(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return id(value), _torch.writes(value)
    if isinstance(value, dict | list | tuple):
        return [_trace(each) for each in (value.values() if isinstance(value, dict) else value)]
    return value if isinstance(value, int | float | str) else id(value)
