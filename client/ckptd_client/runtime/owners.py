"""Proving by reference counts that nothing else can reach an object, or a tensor's memory."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ckptd_client.runtime._torch import is_dtensor
from ckptd_client.runtime.trials import sample_tensor, tried


def _references(container: Any, key: Any) -> tuple[int, int]:
    return sys.getrefcount(container[key]), weakref.getweakrefcount(container[key])


_UNSHARED = _references({0: {}}, 0)


def is_unshared(container: Any, key: Any) -> bool:
    """Whether nothing but its container refers to an object, even weakly."""
    return _references(container, key) == _UNSHARED


def _owners(container: Any, key: Any) -> tuple[object, ...]:
    """The references that Python and C++ hold to a tensor, and then those to its storage."""
    references, tensor = _references(container, key), container[key]
    storage = {0: tensor.untyped_storage()}
    in_cpp = torch._C._storage_Use_Count(storage[0]._cdata)
    return references, tensor._use_count(), _references(storage, 0), in_cpp


_ALONE: list[object] = []


def _sees_aliases(is_alone: Callable[[Any, Any], bool]) -> bool:
    def as_gradient(tensor: torch.Tensor) -> torch.Tensor:
        owner = sample_tensor()
        owner.grad = tensor  # which only C++ refers to
        return owner

    _ALONE.extend(_owners({0: sample_tensor()}, 0))
    aliases = (lambda t: t), (lambda t: t[1:]), torch.Tensor.detach, torch.Tensor.untyped_storage, as_gradient
    for alias in (*aliases, weakref.ref):
        container = {0: sample_tensor()}
        before, _held = is_alone(container, 0), alias(container[0])
        if not before or is_alone(container, 0):
            return False
    return True


@tried(_sees_aliases, lambda container, key: False)
def is_alone(container: Any, key: Any) -> bool:
    """Whether its container is the one way to a tensor's memory, through any view, alias or weak reference."""
    if is_dtensor(container[key]):
        if (_references(container, key), container[key]._use_count()) != tuple(_ALONE[:2]):
            return False
        return hasattr(container[key], "_local_tensor") and is_alone(_Attributes(container[key]), "_local_tensor")
    if type(container[key]) is not torch.Tensor or container[key].layout is not torch.strided:
        return False
    if _owners(container, key) != tuple(_ALONE):
        return False
    # Memory that torch did not allocate, or shares with other processes, has writers that no count shows.
    storage = container[key].untyped_storage()
    return bool(storage.resizable() and not (container[key].is_cpu and storage.is_shared()))


class _Attributes:
    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name)
