"""A state as the walk and the match see it: bare modules, whose parameters have their names and full shapes."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ckptd_client.runtime import _torch
from ckptd_client.runtime.slices import Slice
from ckptd_client.runtime.tensors import PLAIN
from ckptd_client.state.attributes import attributes_of
from ckptd_client.state.flat import Member
from ckptd_client.state.items import LiveItem
from ckptd_client.state.naming import modules_in
from ckptd_client.state.placement import Placement

_PARAMETERS = "_parameters"


class Shown:
    """Stand-ins take their places in the real modules for a while, so that the modules' own hooks work as ever."""

    def __init__(self, items: list[LiveItem]) -> None:
        self.items = items
        self.mastered: dict[int, tuple[Member, torch.Tensor]] = {}
        """By a parameter's `id`, where the weights lie from which its engine overwrites it at each step."""
        self.shares: dict[int, Slice] = {}
        """By its `id`, what this rank saves of a parameter that all have whole, and gather anew at each step."""
        self.after_restore: list[Callable[[], object]] = []
        self._swaps: dict[tuple[int, str], tuple[dict[str, Any], Any]] = {}

    @functools.cached_property
    def masters(self) -> dict[int, Slice]:
        return {key: member.within(buffer) for key, (member, buffer) in self.mastered.items()}

    def finer_masters(self) -> dict[int, Slice]:
        """Those that are more than their parameters. A save needs no others."""
        found = self.mastered.items()
        return {key: each.within(buffer) for key, (each, buffer) in found if each.parameter.dtype != buffer.dtype}

    def swap(self, owner: dict[str, Any], key: str, value: Any) -> None:
        self._swaps[id(owner), key] = owner, value

    def parameters(self, module: nn.Module) -> dict[str, Any]:
        """The parameters that a module is shown with, to change."""
        if (key := (id(vars(module)), _PARAMETERS)) not in self._swaps:
            self.swap(vars(module), _PARAMETERS, dict(_torch.registered(module)[0].items()))
        return self._swaps[key][1]  # type: ignore[no-any-return]

    def unwrap(self, root: nn.Module, kinds: tuple[type, ...]) -> tuple[nn.Module, list[Any]]:
        """Leave out the wrappers of these kinds, which have a `module`. Returns the root without them, and them."""
        modules = modules_in(root)
        found = [each for each in modules if isinstance(each, kinds)]
        for module in modules if any(each is not root for each in found) else ():
            for name, child in (children := _torch.children(module)).items():
                if isinstance(child, kinds):
                    self.swap(children, name, _inside(child, kinds))
        return _inside(root, kinds), found

    @contextlib.contextmanager
    def in_place(self) -> Iterator[list[LiveItem]]:
        before = [(owner, key, owner[key]) for (_, key), (owner, _) in self._swaps.items()]
        try:
            for (_, key), (owner, value) in self._swaps.items():
                owner[key] = value
            yield self.items
        finally:
            for owner, key, value in before:
                owner[key] = value


def stand_in(local: torch.Tensor, shape: tuple[int, ...], placement: Placement, real: torch.Tensor) -> Slice:
    """For a parameter. A quantized layer's state_dict looks for the attributes of its weight."""
    shown = Slice(local, shape, placement, real.requires_grad).as_parameter()
    if type(real) not in PLAIN:
        vars(shown).update(attributes_of(real) | vars(shown))
    return shown


def _inside(module: Any, kinds: tuple[type, ...]) -> nn.Module:
    return _inside(module.module, kinds) if isinstance(module, kinds) else module  # type: ignore[attr-defined]
