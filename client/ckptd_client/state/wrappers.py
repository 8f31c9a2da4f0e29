"""Objects inside an item, such as the optimizer in a dataclass or in a scheduler of the user's.

Each is an item of its own, named after its place, so it is matched and resharded as any other. Its holder refers to it.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ckptd.errors import UsageError, printable
from ckptd.format import limits
from ckptd_client.runtime import _torch
from ckptd_client.runtime.subclasses import flatten, is_flattened
from ckptd_client.state import rng
from ckptd_client.state.containers import Path, find, find_near, has_state
from ckptd_client.state.items import LiveItem, PerRank, Reference, in_order, is_stateful, live_item, state_of
from ckptd_client.state.optimizers import groups_of, is_optimizer_state, parameters_of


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
        item, held, shown = waiting.popleft(), dict[Path, Any](), list[tuple[Path, Any, Path]]()
        if item.kind == "value" and not item.per_rank:
            held = objects_in(item.value)
        elif ask and (attributes := _wrapped_by(item)):
            with rng.undisturbed() if item.may_draw else contextlib.nullcontext():
                item = item._replace(state=state_of(item))
            held, shown = objects_in(item.state), _delegated(item.state, attributes)
        references = {
            ("/".join((item.name, *path)), id(each)): Reference(name_of(each, item, path))
            for path, each in held.items()
            if is_stateful(inside(each))
        }
        for path, state, at in shown:
            own = ("state", "param_groups") if isinstance(attributes[at], Optimizer) else state
            reference = Reference(name_of(attributes[at], item, at), at, frozenset(own))
            references["/".join((item.name, *path)), id(state)] = reference
        done.append(item._replace(references=references))
    return in_order(done)


def objects_in(value: Any) -> dict[Path, Any]:
    """Those with a state_dict, and whatever is a `PerRank`, by the path that the value's tree has to them."""
    found = {path: each for path, each in find(value, _may_be_object) if type(each) is PerRank or is_stateful(each)}
    return {path: each for path, each in found.items() if not any(path[:end] in found for end in range(len(path)))}


def attributes_holding(wrapper: Any) -> dict[Path, Any]:
    """The objects with a state_dict among its attributes."""
    attributes = getattr(wrapper, "__dict__", {}).items()
    return {(name, *path): each for name, value in attributes for path, each in find_near(value, has_state, 2)}


def inside(value: Any) -> Any:
    return _torch.without_accelerate(value.value if type(value) is PerRank else value)


def _wrapped_by(item: LiveItem) -> dict[Path, Any]:
    if item.kind != "stateful" or item.per_rank or type(item.value).__module__.startswith("deepspeed."):
        return {}  # DeepSpeed's have an adapter
    # One that holds only modules is asked for its state after them, when FSDP2 has put its shards back.
    found = attributes_holding(item.value)
    return {} if all(isinstance(each, nn.Module) for each in found.values()) else found


def _may_be_object(kind: type) -> bool:
    """A wrapper may pass `state_dict` on to what it wraps, while a dict would look it up among its keys."""
    return kind is PerRank or has_state(kind) or (hasattr(kind, "__getattr__") and not issubclass(kind, dict))


def _delegated(state: Any, attributes: dict[Path, Any]) -> list[tuple[Path, Any, Path]]:
    """The parts of a wrapper's state that are the unchanged state_dicts of its optimizers and of the modules that give
    their parameters names. Each comes between its own path and that of the attribute."""
    dicts, found, stepped = dict(find_near(state, lambda kind: issubclass(kind, dict))), [], set[int]()

    def claim(at: Path, test: Callable[[Any], bool]) -> bool:
        if (path := next((path for path, each in dicts.items() if test(each)), None)) is not None:
            found.append((path, dicts.pop(path), at))
        return path is not None

    for at, owner in attributes.items():
        if isinstance(owner, Optimizer) and claim(at, functools.partial(_is_state_of, optimizer=inside(owner))):
            stepped.update(map(id, parameters_of(inside(owner))))
    for at, owner in attributes.items() if stepped else ():
        if isinstance(owner, nn.Module) and not stepped.isdisjoint(map(id, owner.parameters())):
            claim(at, _test_for_state_of(owner))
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


def _test_for_state_of(module: nn.Module) -> Callable[[Any], bool]:
    parameters = dict(module.named_parameters(remove_duplicate=False))
    tensors = parameters | dict(module.named_buffers(remove_duplicate=False))
    return lambda saved: (
        parameters.keys() <= saved.keys() <= tensors.keys()
        and all(_memory(each) == _memory(tensors[key]) for key, each in saved.items())
        # A buffer that the wrapper has left out must stay out.
        and (len(saved) == len(tensors) or saved.keys() == module.state_dict().keys())
    )


def _memory(tensor: Any) -> object:
    if is_flattened(tensor):
        return list(map(_memory, flatten(_torch.local_tensor(tensor))[0].values()))
    dense = isinstance(tensor, torch.Tensor) and tensor.layout is torch.strided and not nn.parameter.is_lazy(tensor)
    return (_torch.local_tensor(tensor).data_ptr(), tensor.shape, tensor.dtype) if dense else object()
