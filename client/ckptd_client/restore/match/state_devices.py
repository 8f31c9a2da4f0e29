"""Which device restored optimizer state belongs on: its parameter's, but for the counters that stay on the host."""

import contextlib
import weakref
from typing import Any

import torch
from torch.optim import Optimizer

from ckptd_client.runtime import _torch
from ckptd_client.state.optimizers import parameters_of

_hooks: weakref.WeakKeyDictionary[Optimizer, Any] = weakref.WeakKeyDictionary()


def counts_on_device(optimizer: Optimizer, group: dict[str, Any], saved_on: str, live: Any) -> bool:
    """Whether a `step` lies beside its parameter. Only its own tensor, or the saved one, shows a custom optimizer's."""
    if group.get("fused") or group.get("capturable") or isinstance(optimizer, torch.optim.ASGD):
        return True
    was_on = live.device.type if isinstance(live, torch.Tensor) else saved_on
    return was_on != "cpu" and not _torch.is_stock(optimizer)


def stays_on_host(optimizer: Optimizer, group: dict[str, Any], path: str) -> bool:
    """Whether the optimizer keeps this scalar on the CPU, as it does `step`."""
    return isinstance(optimizer, torch.optim.NAdam) and path.endswith("mu_product") and not group.get("capturable")


def follow_parameters(optimizer: Optimizer) -> None:
    """If the model is moved between a restore and the next step, have that step move the restored state too."""
    restored_on = {id(each): each.device for each in parameters_of(optimizer)}

    def before_step(optimizer: Optimizer, *_: object) -> None:
        # A hook cannot remove itself.
        if restored_on and not (torch.compiler.is_dynamo_compiling() and _torch.in_full_graph()):
            _move_state(optimizer, restored_on)

    if optimizer in _hooks:
        _hooks.pop(optimizer).remove()
    with contextlib.suppress(AttributeError):  # a wrapper that never ran Optimizer.__init__ runs no hooks
        _hooks[optimizer] = optimizer.register_step_pre_hook(before_step)


@_torch.uncompiled
def _move_state(optimizer: Optimizer, restored_on: dict[int, torch.device]) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            old, new = restored_on.get(id(parameter), parameter.device), parameter.device
            if old == new or not isinstance(state := optimizer.state.get(parameter), dict):
                continue
            for name, value in state.items():
                counter = name == "step" and not counts_on_device(optimizer, group, old.type, value)
                if not (counter or stays_on_host(optimizer, group, str(name))):
                    state[name] = _moved(value, old, new)
    restored_on.clear()


def _moved(value: Any, old: torch.device, new: torch.device) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(new) if value.device == old else value
    if type(value) in (list, tuple):
        return type(value)(_moved(each, old, new) for each in value)
    return {key: _moved(each, old, new) for key, each in value.items()} if type(value) is dict else value
