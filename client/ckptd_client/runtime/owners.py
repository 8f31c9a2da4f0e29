"""Proving by reference counts that nothing else can reach an object, or a tensor's memory."""

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ckptd_client.runtime.trials import sample_tensor, tried


def census(kinds: Sequence[type]) -> int:
    """A number that changes when an instance of these classes is made, since each refers to its class."""
    return sum(sys.getrefcount(kind) + census(kind.__subclasses__()) for kind in kinds)


def _references(container: Any, key: Any) -> tuple[int, int]:
    return sys.getrefcount(container[key]), weakref.getweakrefcount(container[key])


_UNSHARED = _references({0: {}}, 0)[0]


def is_unshared(container: Any, key: Any, ours: int = 0) -> bool:
    """Whether nothing in Python but its container refers to an object, even weakly, besides `ours` known references."""
    return _references(container, key) == (_UNSHARED + ours, 0)


def _owners(tensor: Any) -> tuple[object, ...]:
    """The references that C++ holds to a tensor, and then those of Python and C++ to its storage."""
    storage = {0: tensor.untyped_storage()}
    return tensor._use_count(), _references(storage, 0), torch._C._storage_Use_Count(storage[0]._cdata)


_ALONE: list[object] = []


def _sees_aliases(is_alone: Callable[[torch.Tensor], bool]) -> bool:
    def as_gradient(tensor: torch.Tensor) -> torch.Tensor:
        owner = sample_tensor()
        owner.grad = tensor  # which only C++ refers to
        return owner

    _ALONE.extend(_owners(sample_tensor()))
    aliases = (lambda t: t), (lambda t: t[1:]), torch.Tensor.detach, torch.Tensor.untyped_storage, as_gradient
    for alias in (*aliases, weakref.ref):
        container = {0: sample_tensor()}
        before, _held = is_unshared(container, 0) and is_alone(container[0]), alias(container[0])
        if not before or (is_unshared(container, 0) and is_alone(container[0])):
            return False
    return True


@tried(_sees_aliases, lambda tensor: False)
def is_alone(tensor: Any) -> bool:
    """Whether this Python object is the one way to its memory: it has no view or alias, and C++ does not hold it.

    Of a subclass that consists of other tensors, this says nothing about those.
    """
    if type(tensor) is not torch.Tensor:
        return bool(tensor._use_count() == _ALONE[0])
    if tensor.layout is not torch.strided or _owners(tensor) != tuple(_ALONE):
        return False
    # Memory that torch did not allocate, or shares with other processes, has writers that no count shows.
    storage = tensor.untyped_storage()
    return bool(storage.resizable() and not (tensor.is_cpu and storage.is_shared()))


class Attributes:
    """An object as the container of its attributes."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name)
