"""What makes training wait for a deferred copy: a stand-in for `optimizer.state`, and a hook before the step."""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from ckptd_client.runtime import _torch, loans

_in_full_graphs: set[type] = set()
"""The classes of the optimizers whose step or state has been compiled with `fullgraph=True`, which cannot wait."""


def is_in_full_graph(optimizer: Optimizer) -> bool:
    return type(optimizer) in _in_full_graphs


class StepHooks:
    """They hold up a step, however it gets at what it writes to."""

    def __init__(self, finish_copy: Callable[[], None], *, before_closure: bool) -> None:
        """A step's closure is the forward and backward pass, which the copy should overlap if it may."""
        self._finish_copy, self._before_closure = finish_copy, before_closure
        self._process = os.getpid()
        self._handles: weakref.WeakKeyDictionary[Optimizer, Any] = weakref.WeakKeyDictionary()
        _hooks.add(self)

    def add(self, optimizer: Optimizer) -> None:
        if optimizer not in self._handles:
            self._handles[optimizer] = optimizer.register_step_pre_hook(self._before_step)

    def remove(self) -> None:
        for handle in self._handles.values():
            handle.remove()

    def __reduce__(self) -> tuple[Any, ...]:
        """An optimizer may take its hooks along into a copy or a pickle, which has nothing to wait for."""
        return functools.partial(StepHooks, before_closure=True), (tuple,)

    @_torch.uncompiled  # or a compiled step would trace the copy
    def wait(self) -> None:
        if os.getpid() == self._process:  # a forked child has its own memory, and no thread to wait for
            self._finish_copy()
        loans.settle()

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_dynamo_compiling() and _torch.in_full_graph():
            return _wait_for_the_last_time(type(optimizer))
        if self._before_closure or not callable(closure := kwargs.get("closure")):
            return self.wait()

        def then_wait(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            self.wait()
            return loss

        return args, kwargs | {"closure": then_wait}


_hooks = weakref.WeakSet[StepHooks]()


@_torch.run_while_tracing
def _wait_for_the_last_time(kind: type) -> None:
    _in_full_graphs.add(kind)
    for hooks in list(_hooks):
        hooks.wait()


def pass_gates(optimizer: Optimizer) -> None:
    """Wait for an earlier save's copy. The gate may be another optimizer's, whose state this one has been given."""
    while type(gate := vars(optimizer).get("state")) is Gate:
        state = gate.unwrap()
        if vars(optimizer)["state"] is gate:
            vars(optimizer)["state"] = state


class Gate:
    """Passes for `optimizer.state`. Any use of it waits for the copy, and puts the real mapping back."""

    def __init__(self, optimizer: Optimizer, finish_copy: Callable[[], None]) -> None:
        self._attributes, self._state = vars(optimizer), optimizer.state
        self._finish_copy, self._process, self._kind = finish_copy, os.getpid(), type(optimizer)
        self._attributes["state"] = self

    def lift(self) -> None:
        """The copy is over. With no call here, no other thread can assign a state between the test and the store."""
        if "state" in self._attributes and self._attributes["state"] is self:
            self._attributes["state"] = self._state

    @_torch.uncompiled  # or a compiled step would trace the copy
    def unwrap(self) -> Any:
        if os.getpid() == self._process:  # a forked child has its own memory, and no thread to wait for
            self._finish_copy()
        loans.settle()
        self.lift()
        if type(later := self._attributes.get("state")) is Gate:  # a signal handler has saved meanwhile
            later.unwrap()
        return self._state

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if _torch.in_full_graph() and self._attributes.get("state") is self:
            # The compiler is asking what it has met, and could neither trace a gate nor break the graph at it.
            _in_full_graphs.add(self._kind)
            self.unwrap()
            _torch.trace_again()
        return type(self._state)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unwrap(), name)


def _forward(name: str) -> Callable[..., Any]:
    return lambda gate, *args, **kwargs: getattr(gate.unwrap(), name)(*args, **kwargs)


# Python looks special methods up on the class, so they never reach __getattr__.
for _name in "getitem setitem delitem contains iter reversed len eq or ror repr reduce_ex".split():  # noqa: SIM905
    setattr(Gate, f"__{_name}__", _forward(f"__{_name}__"))
