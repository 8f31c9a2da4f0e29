"""Trying a private part of torch before it is relied on. Where it fails, a slower way is taken."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

F = TypeVar("F", bound=Callable[..., Any])

FALLBACKS: dict[tuple[str, str], Callable[..., Any]] = {}
"""By module and name, what stands in for each function that this torch might not support."""


def tried(works: Callable[[Any], object], otherwise: Callable[..., Any]) -> Callable[[F], F]:
    """Keeps a function only if it passes a trial on this torch."""

    def choose(function: F) -> F:
        FALLBACKS[function.__module__, function.__name__] = otherwise
        with contextlib.suppress(Exception), torch.inference_mode(False):
            if works(function):
                return function
        return otherwise  # type: ignore[return-value]

    return choose


def sample_tensor(size: int = 2) -> torch.Tensor:
    return torch.zeros(size, device="cpu")


def sample_module() -> nn.Module:
    module = nn.Module()
    module.child, module.weight = nn.Module(), nn.Parameter(sample_tensor())
    module.register_buffer("saved", sample_tensor())
    module.register_buffer("unsaved", sample_tensor(), persistent=False)
    return module
