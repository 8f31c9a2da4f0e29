"""The entries of a state, and what kind of thing each is. Saving and restoring both start here."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ckptd.errors import UsageError
from ckptd.format import limits
from ckptd.format.metadata import Kind
from ckptd_client import _torch


@dataclass
class Replicated:
    """Declares that every rank holds the same item, so that it is stored once.

    A restore fills the object inside in place, or replaces `value` if that is plain data.
    """

    value: Any


class LiveItem(NamedTuple):
    name: str
    kind: Kind
    value: Any
    replicated: bool


_ORDER = ("module", "value", "scaler", "stateful", "optimizer")


def live_items(state: Mapping[str, Any]) -> list[LiveItem]:
    """Modules first and optimizers last, since an optimizer's parameters take their names from the other items."""
    if not isinstance(state, Mapping):
        raise UsageError(f"the state must be a dict, like {{'model': model}}, not {type(state).__name__}")
    items = []
    for name, entry in state.items():
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name.encode()) <= limits.NAME) or "/" in name:
            raise UsageError(f"{name!r:.200} is not an item name: use up to {limits.NAME} bytes of text, without '/'")
        value = _torch.without_accelerate(entry.value if isinstance(entry, Replicated) else entry)
        items.append(LiveItem(name, _kind_of(value), value, isinstance(entry, Replicated)))
    return sorted(items, key=lambda item: _ORDER.index(item.kind))


def _kind_of(value: Any) -> Kind:
    if isinstance(value, torch.nn.Module):
        return "module"
    if isinstance(value, torch.optim.Optimizer):
        return "optimizer"
    if isinstance(value, torch.amp.GradScaler):
        return "scaler"
    return "stateful" if is_stateful(value) else "value"


def is_stateful(value: Any) -> bool:
    return not isinstance(value, type) and callable(getattr(value, "state_dict", None))
