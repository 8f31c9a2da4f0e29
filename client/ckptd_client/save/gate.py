"""Copying optimizer state after `save` has returned, without letting anything change it first.

A tensor is deferred only if reference counts show that `optimizer.state` is the one way to reach it. While the copy
runs, a `Gate` stands in for that mapping, and makes its first user wait.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from ckptd_client.runtime import _torch, owners
from ckptd_client.state.optimizers import is_replayable

_SMALLEST = 256 << 10
"""Bytes below which copying a tensor costs less than checking it."""


def sole_owned(optimizer: Optimizer) -> set[int]:
    """The ids of the state tensors that nothing else refers to, through any view, alias or container."""
    len(optimizer.state)  # waits for an earlier save's copy, if its gate still stands
    if (
        not (_torch.is_stock(optimizer) and _torch.saves_plainly(optimizer))
        or is_replayable(optimizer)
        or any(group.get("differentiable") for group in optimizer.param_groups)
        or not owners.is_unshared(vars(optimizer), "state")
    ):
        return set()
    owned, state = set[int](), optimizer.state
    for parameter in state:
        if not isinstance(parameter, torch.Tensor) or parameter.numel() * parameter.element_size() < _SMALLEST:
            continue
        if owners.is_unshared(state, parameter) and type(entry := state[parameter]) is dict:
            owned.update(id(_torch.local_tensor(entry[key])) for key in entry if owners.is_alone(entry, key))
    return owned


class Gate:
    """Passes for `optimizer.state`. Any use of it waits for the copy, and puts the real mapping back."""

    def __init__(self, optimizer: Optimizer, finish_copy: Callable[[], None]) -> None:
        self._attributes, self._state = vars(optimizer), optimizer.state
        self._finish_copy, self._process = finish_copy, os.getpid()
        self._attributes["state"] = self

    def lift(self) -> None:
        """The copy is over."""
        if self._attributes.get("state") is self:
            self._attributes["state"] = self._state

    @_torch.uncompiled  # or a compiled step would trace the copy
    def unwrap(self) -> Any:
        if os.getpid() == self._process:  # a forked child has its own memory, and no thread to wait for
            self._finish_copy()
        self.lift()
        if type(later := self._attributes.get("state")) is Gate:  # a signal handler has saved meanwhile
            later.unwrap()
        return self._state

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._state)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unwrap(), name)


def _forward(name: str) -> Callable[..., Any]:
    return lambda gate, *args, **kwargs: getattr(gate.unwrap(), name)(*args, **kwargs)


# Python looks special methods up on the class, so they never reach __getattr__.
for _name in "getitem setitem delitem contains iter reversed len eq or ror repr reduce_ex".split():  # noqa: SIM905
    setattr(Gate, f"__{_name}__", _forward(f"__{_name}__"))
