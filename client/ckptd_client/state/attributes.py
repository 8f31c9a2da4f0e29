"""The Python attributes of a tensor, such as the scale beside a quantized weight's codes."""

import logging
import sys
import types
from typing import Any

import torch
from torch.optim import Optimizer

from ckptd.format.values import is_record
from ckptd_client.runtime import _torch

_LIBRARIES = (sys.stdlib_module_names - {"abc", "typing"}) | {"numpy", "torch"}


def attributes_of(owner: object) -> dict[str, Any]:
    """Its data: neither the marks that frameworks leave on tensors, nor references to other parts of the program."""
    found = state_of_object(owner)
    return {name: value for name, value in found.items() if not (_torch.is_mark(name) or _is_wiring(value))}


def state_of_object(owner: object) -> dict[str, Any]:
    """All its attributes, with those in slots."""
    state: Any = object.__getstate__(owner) or {}
    return (state[0] or {}) | state[1] if type(state) is tuple else state  # type: ignore[no-any-return]


def is_object(value: object) -> bool:
    """Whether this is of a program's own class, and consists of its attributes alone."""
    kind = type(value)
    builds_on_library = any(base.__module__.partition(".")[0] in _LIBRARIES for base in kind.__mro__[:-1])
    has_attributes = hasattr(value, "__dict__") or hasattr(kind, "__slots__")
    return has_attributes and not builds_on_library and not is_record(kind)


def _is_wiring(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return False
    if isinstance(value, list | tuple | set | dict):
        return bool(value) and all(map(callable, value.values() if isinstance(value, dict) else value))
    return (
        callable(value)
        or isinstance(value, types.ModuleType | Optimizer | logging.Logger)
        or type(value).__module__.startswith("torch.distributed")
    )
