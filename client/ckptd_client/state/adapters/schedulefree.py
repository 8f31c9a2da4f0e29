"""A schedule-free optimizer in training mode has put other values in the weights than the ones to publish."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ckptd_client.runtime.slices import Slice
from ckptd_client.state.adapters import deepspeed
from ckptd_client.state.optimizers import groups_of, parameters_of


def in_training_mode(module: nn.Module, items: Mapping[str, Any], others: Iterable[Optimizer]) -> list[str]:
    """The names of the items that are such optimizers of `module`, with '' for one among `others`."""
    wrappers = {name: each for name, each in items.items() if _is_wrapper(each)}
    optimizers = [(name, each) for name, each in items.items() if isinstance(each, Optimizer)]
    # A wrapper alone knows the mode. Where it is not in the state, all that shows is its `z` in the optimizer within.
    wrapped = {id(each.base) for each in wrappers.values()}
    known = {id(each): (name, each) for name, each in [*(("", each) for each in others), *optimizers]}
    training = [(name, each) for name, each in wrappers.items() if each.train_mode]
    for name, optimizer in known.values():
        if any(group.get("train_mode") for group in groups_of(optimizer)):
            training.append((name, optimizer))
        elif id(optimizer) not in wrapped and _is_wrapped(optimizer):
            training.append(("", optimizer))
    parameters = list(module.parameters()) if training else []
    if deepspeed.in_use() or any(isinstance(each, Slice) for each in parameters):  # it steps buffers that they lie in
        return [name for name, _ in training]
    own = set(map(id, parameters))
    return [name for name, each in training if not own.isdisjoint(map(id, parameters_of(each)))]


def _is_wrapper(value: object) -> bool:
    return type(value).__module__.startswith("schedulefree.wrap_")


def _is_wrapped(optimizer: Optimizer) -> bool:
    if "schedulefree" not in sys.modules or "weight_lr_power" in getattr(optimizer, "defaults", ()):
        return False
    state = next(iter(vars(optimizer).get("state", {}).values()), None)
    return isinstance(state, dict) and "z" in state
