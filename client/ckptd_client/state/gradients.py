"""Which gradients no optimizer step has used yet, and a module's by name, for a framework that keeps them itself.

Nothing in a tensor tells, so from `watch_steps` on, every step marks the gradients that it has used.
"""

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ckptd.errors import MismatchError, some
from ckptd_client.runtime import _torch
from ckptd_client.state.naming import name_module
from ckptd_client.state.optimizers import parameters_of

_USED = "_ckptd_used"
"""On a gradient: its version when a step used it, and a list which that step's gradients share."""
_PROBES = 16


class _Steps:
    def __init__(self) -> None:
        self.count = 0
        self.optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        """Those that have taken a step or been restored."""
        self.last = 0
        self.unseen: set[type] = set()
        """The classes of those whose step has been compiled into a full graph, which can leave no marks."""


_steps = _Steps()
wanted = contextvars.ContextVar("wanted", default=True)


@contextlib.contextmanager
def left_to_caller() -> Iterator[None]:
    """Saves in here neither store gradients nor miss them. It is for a framework that keeps them in its own way."""
    token = wanted.set(False)
    try:
        yield
    finally:
        wanted.reset(token)


def gradients_of(module: nn.Module) -> dict[str, torch.Tensor]:
    return {name: each.grad.detach() for name, each in named_parameters(module).items() if each.grad is not None}


def set_gradients(module: nn.Module, gradients: Mapping[str, torch.Tensor]) -> None:
    parameters = named_parameters(module)
    if odd := [n for n, each in gradients.items() if n not in parameters or parameters[n].shape != each.shape]:
        raise MismatchError(f"the checkpoint has accumulated gradients that fit no parameter here: {some(odd)}")
    for name, gradient in gradients.items():
        parameter = parameters[name]
        if gradient.is_sparse:
            parameter.grad = gradient.to(parameter.device, parameter.dtype)
        else:  # in the parameter's layout, as autograd makes them
            parameter.grad = torch.empty_like(parameter, requires_grad=False).copy_(gradient)


def named_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Each once, by its name without wrappers."""
    first: dict[int, tuple[str, nn.Parameter]] = {}
    for name, parameter in name_module(module, "model").parameters():
        first.setdefault(id(parameter), (name, parameter))
    return dict(first.values())


def unused(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor] | None:
    """The parameters whose gradients await a step. None if this torch cannot tell."""
    fresh, written_once, rewritten = [], [], []
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            continue
        if (mark := gradient.__dict__.get(_USED)) is None:
            fresh.append(parameter)
        elif (version := _torch.writes(gradient)) is None:
            return None
        elif version > mark[0] + 1:
            rewritten.append(parameter)
        elif version != mark[0] and not mark[1]:
            written_once.append(parameter)
    # One write since the step is `zero_grad(set_to_none=False)`, unless `.data` hid the zeroing. A few show which.
    written_once.sort(key=torch.Tensor.numel)
    small = written_once[: len(written_once) // 2 + 1]
    if fresh or not all(map(_is_zero, small[:: len(small) // _PROBES + 1] + rewritten)):
        return fresh + written_once + rewritten
    return []


def may_predate_marks(optimizer: Optimizer) -> bool:
    """Whether its gradients may have been used by a step that left no marks."""
    if _steps.count or id(optimizer) in _steps.optimizers:
        return False
    states = getattr(optimizer, "state", {}).values()
    return any(isinstance(state, dict) and state and state.get("step", 1) for state in states)


def steps_unseen(optimizer: Optimizer) -> bool:
    return type(optimizer) in _steps.unseen


def known_optimizers() -> list[Optimizer]:
    return list(_steps.optimizers.values())


def note_restored(optimizer: Optimizer) -> None:
    _steps.optimizers[id(optimizer)] = optimizer


def _is_zero(parameter: torch.Tensor) -> bool:
    local = _torch.local_tensor(parameter.grad).detach()
    return not (_torch.sparse_components(local)[-1] if local.layout is not torch.strided else local).any()


def _after_step(optimizer: Optimizer, *_: object) -> None:
    if torch.compiler.is_dynamo_compiling() and _torch.in_full_graph():
        _note_unseen(type(optimizer))
    else:
        _mark_used(optimizer)


@_torch.run_while_tracing
def _note_unseen(kind: type) -> None:
    _steps.unseen.add(kind)


@_torch.uncompiled
def _mark_used(optimizer: Optimizer) -> None:
    if _steps.last != id(optimizer):
        _pass_over_leftovers(_steps.optimizers.get(_steps.last))
    _steps.count, _steps.last, _steps.optimizers[id(optimizer)] = _steps.count + 1, id(optimizer), optimizer
    shared: list[bool] = []
    for parameter in parameters_of(optimizer):
        if (gradient := parameter.grad) is not None:
            gradient.__dict__[_USED] = _torch.writes(gradient), shared


def _pass_over_leftovers(earlier: Optimizer | None) -> None:
    """The backward pass of a GAN's generator adds to the critic's used gradients. That makes no new ones."""
    gradients = (each.grad for each in parameters_of(earlier)) if earlier else ()
    gradient = next((each for each in gradients if each is not None), None)
    if gradient is not None and (mark := gradient.__dict__.get(_USED)) and mark[0] != _torch.writes(gradient):
        mark[1][:] = [True]


def _marking_skipped(step: Any) -> Any:
    """On an overflow a GradScaler calls no step, and so no hook, but it is done with the gradients all the same."""

    @functools.wraps(step)
    def marking(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        before = _steps.count
        result = step(scaler, optimizer, *args, **kwargs)
        if _steps.count == before:
            _after_step(optimizer)
        return result

    return marking


@functools.cache
def watch_steps() -> None:
    register_optimizer_step_post_hook(_after_step)
    torch.amp.GradScaler.step = _marking_skipped(torch.amp.GradScaler.step)  # type: ignore[method-assign]
