"""Objects inside an item, such as the optimizer in a dataclass or in a scheduler of the user's.

Each is an item of its own, named after its place, so it is matched and resharded as any other. Its holder refers to it.
"""

import contextlib
import dataclasses
import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ckptd.errors import UnsupportedError, UsageError, printable
from ckptd.format import limits, values
from ckptd_client.runtime import _torch
from ckptd_client.state import rng
from ckptd_client.state.items import LiveItem, PerRank, Reference, in_order, is_stateful, live_item, state_of
from ckptd_client.state.optimizers import groups_of, is_optimizer_state, parameters_of

Path = tuple[str, ...]

_LEAVES = frozenset([type(None), bool, int, float, str, bytes, torch.Tensor, nn.Parameter])
_DEEPEST = 8
_WIDEST = 100
"""Of the containers among an object's attributes that are looked into. A larger one may be a whole data set."""


def with_inner(items: list[LiveItem], *, ask: bool = True) -> list[LiveItem]:
    """The items of a save, and those inside them. Without `ask`, no `state_dict` is called to find any."""
    names: dict[int, str] = {id(item.value): item.name for item in reversed(items) if item.kind != "value"}
    taken, waiting, done = {item.name for item in items}, deque(items), []

    def name_of(found: Any, outer: LiveItem, path: Path) -> str:
        name = ".".join((outer.name, *path)).replace("/", ".")
        inner = live_item(name, found)._replace(within="/".join((outer.name, *path)))
        if id(inner.value) not in names:
            if name in taken or not name.isprintable() or len(name.encode()) > limits.NAME:
                raise UsageError(
                    f"{printable(inner.within):.200} is saved as the item {name!r:.200}, but that name is taken or is "
                    f"not up to {limits.NAME} bytes of text; give it a name of its own in the state"
                )
            taken.add(names.setdefault(id(inner.value), name))
            waiting.append(inner._replace(replicated=outer.replicated))
        return names[id(inner.value)]

    while waiting:
        item, held, shown = waiting.popleft(), dict[Path, Any](), dict[Path, Any]()
        if item.kind == "value" and not item.per_rank:
            held = objects_in(item.value)
        elif ask and (attributes := _wrapped_by(item)):
            with rng.undisturbed():
                item = item._replace(state=state_of(item))
            held, shown = objects_in(item.state), _delegated(item.state, attributes)
        references = {
            id(each): Reference(name_of(each, item, path)) for path, each in held.items() if is_stateful(inside(each))
        }
        for path, state in shown.items():
            own = ("state", "param_groups") if isinstance(attributes[path], Optimizer) else tuple(state)
            references[id(state)] = Reference(name_of(attributes[path], item, path), path, own)
        done.append(item._replace(references=references))
    return in_order(done)


def objects_in(value: Any) -> dict[Path, Any]:
    """Those with a state_dict, and whatever is a `PerRank`, by the path that the value's tree has to them."""
    return {path: each for path, each in _walk(value, (), set()) if _is_object(each)}


def attributes_holding(wrapper: Any) -> dict[Path, Any]:
    """The objects with a state_dict among its attributes."""
    attributes = getattr(wrapper, "__dict__", {}).items()
    found = (each for name, value in attributes for each in _walk(value, (name,), set(), 3, _WIDEST))
    return {path: each for path, each in found if is_stateful(each)}


def inside(value: Any) -> Any:
    return _torch.without_accelerate(value.value if type(value) is PerRank else value)


def _wrapped_by(item: LiveItem) -> dict[Path, Any]:
    if item.kind != "stateful" or item.per_rank or type(item.value).__module__.startswith("deepspeed."):
        return {}  # DeepSpeed's have an adapter
    # One that holds only modules is asked for its state after them, when FSDP2 has put its shards back.
    found = attributes_holding(item.value)
    return {} if all(isinstance(each, nn.Module) for each in found.values()) else found


def _is_object(value: Any) -> bool:
    return type(value) is PerRank or is_stateful(value)


def _walk(
    value: Any, path: Path, seen: set[int], deepest: int = _DEEPEST, widest: float = math.inf
) -> Iterator[tuple[Path, Any]]:
    yield path, value
    if isinstance(value, dict | list | tuple | deque) and len(value) > widest:
        return
    if len(path) < deepest and id(value) not in seen and not _is_object(value):
        seen.add(id(value))
        for key, each in _members(value):
            if type(each) not in _LEAVES and (
                type(each) not in (dict, list, tuple) or len(each) > _WIDEST or _members(each)
            ):
                yield from _walk(each, (*path, key if type(key) is str else _key_text(key)), seen, deepest, widest)
        seen.remove(id(value))


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    """Empty where there are only leaves, which is told much faster than they could be listed."""
    if isinstance(value, dict):
        return () if _LEAVES.issuperset(map(type, dict.values(value))) else dict.items(value)
    if values.is_namedtuple(type(value)):
        return zip(value._fields, value, strict=True)
    if isinstance(value, list | tuple | deque):
        return () if _LEAVES.issuperset(map(type, value)) else enumerate(value)
    if values.is_record(type(value)):
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        return (fields | getattr(value, "__dict__", {})).items()
    return vars(value).items() if type(value) in values.NAMESPACES.values() else ()


def _key_text(key: Any) -> str:
    with contextlib.suppress(UnsupportedError):
        return str(values.Encoder().encode(key, ""))
    return type(key).__name__


def _delegated(state: Any, attributes: dict[Path, Any]) -> dict[Path, Any]:
    """By attribute, the parts of a wrapper's state that are the unchanged state_dicts of its optimizers and of the
    modules that give their parameters names."""
    dicts = [each for _, each in _walk(state, (), set()) if isinstance(each, dict)]
    found, stepped = {}, set[int]()
    for kind, test in ((Optimizer, _is_state_of), (nn.Module, _holds_tensors_of)):
        for path, owner in attributes.items():
            if not isinstance(owner, kind) or (
                kind is nn.Module and stepped.isdisjoint(map(id, inside(owner).parameters()))
            ):
                continue
            if (at := next((at for at, each in enumerate(dicts) if test(each, inside(owner))), None)) is not None:
                found[path] = dicts.pop(at)
                stepped.update(map(id, parameters_of(inside(owner))) if kind is Optimizer else ())
    return found


def _is_state_of(saved: Any, optimizer: Any) -> bool:
    """torch's state_dict shares each parameter's state, and each setting, with the optimizer."""
    if not is_optimizer_state(saved) or _torch.is_zero(optimizer) or not _torch.runs_hooks(optimizer):
        return False
    groups = saved["param_groups"], groups_of(optimizer)
    settings = [
        [{k: len(v) if k == "params" else id(v) for k, v in group.items()} for group in each] for each in groups
    ]
    states = [sorted(map(id, each.values())) for each in (saved["state"], optimizer.state)]
    by_position = all(type(each) is int for group in groups[0] for each in group["params"])
    return by_position and settings[0] == settings[1] and states[0] == states[1]


def _holds_tensors_of(saved: Any, module: Any) -> bool:
    parameters = dict(module.named_parameters(remove_duplicate=False))
    tensors = parameters | dict(module.named_buffers(remove_duplicate=False))
    return parameters.keys() <= saved.keys() <= tensors.keys() and all(
        isinstance(each, torch.Tensor) and _memory(each) == _memory(tensors[key]) for key, each in saved.items()
    )


def _memory(tensor: torch.Tensor) -> object:
    dense = tensor.layout is torch.strided and not nn.parameter.is_lazy(tensor)
    return (_torch.local_tensor(tensor).data_ptr(), tensor.shape, tensor.dtype) if dense else object()
