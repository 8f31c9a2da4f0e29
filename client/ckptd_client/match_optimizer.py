"""Matching a live optimizer with what was saved. State follows its parameter's name, and no step is ever taken."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ckptd.catalog import Source
from ckptd.errors import printable, some
from ckptd_client import _torch
from ckptd_client.filler import Filler
from ckptd_client.items import LiveItem
from ckptd_client.matching import Match
from ckptd_client.optimizers import EXECUTION_FLAGS, parameters_of, state_holder
from ckptd_client.saved_optimizer import SavedOptimizer
from ckptd_client.state_devices import counts_on_device, follow_parameters, stays_on_host

_CPU = torch.device("cpu")


def match_optimizer(match: Match, item: LiveItem) -> None:
    optimizer, holder = item.value, state_holder(item.value, item.name)
    saved = SavedOptimizer(match.filler.catalog, item.name)
    kind = saved.type.rpartition(".")[2]
    if saved.type.startswith("torch.optim.") and _torch.is_stock(holder) and kind != type(holder).__name__:
        match.problem(f"{item.name} is {type(holder).__name__} here, but was saved as {printable(kind)}")
        return
    keys = _pair(match, item, saved)
    if keys is None:
        return
    settings = [_settings(match, item, index, saved, keys) for index in range(len(optimizer.param_groups))]
    held_here = {id(parameter) for parameter in parameters_of(holder)}
    # What has no counterpart in the snapshot stays. For the rest, state that was absent is absent again.
    state = {key: value for key, value in holder.state.items() if isinstance(key, torch.Tensor) and id(key) not in keys}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            key = keys.get(id(parameter))
            if key in saved.params:
                _restore_unnamed(match, item, saved, key, parameter)
            if key in saved.state and id(parameter) in held_here:
                state[parameter] = _parameter_state(match, item, saved, key, parameter, group, holder)
    if _torch.is_stock(holder) and any(key in saved.state for key in map(keys.get, match.cast_from)):
        match.note(f"the state of {item.name} is cast with its parameters, since a step needs one dtype for both")
    state |= match.filler.build(saved.loose)
    extra = match.filler.build(saved.extra)
    match.changes.append((item.name, lambda: _install(optimizer, holder, state, settings, extra)))
    match.changes.append((item.name, lambda: follow_parameters(holder)))


def _pair(match: Match, item: LiveItem, saved: SavedOptimizer) -> dict[int, str] | None:
    """The saved key of each live parameter, by `id`. None if they cannot be told."""
    parameters = list({id(parameter): parameter for parameter in parameters_of(item.value)}.values())
    free, keys, left = dict.fromkeys(saved.keys), {}, []
    for parameter in parameters:
        key = next((name for name in match.parameter_keys.get(id(parameter), ()) if name in free), None)
        if key is None:
            left.append(parameter)
        else:
            keys[id(parameter)] = key
            del free[key]
    # A parameter has only a position if the module that holds it was missing from either state.
    nameless = [k for k in free if k in saved.own and (k.startswith("#") or k.partition("/")[0] not in match.modules)]
    # One that is new in a module has a name that was not saved, unless the optimizer was saved with no names at all.
    modules = {name for name, each in match.filler.catalog.items.items() if each.kind == "module" and saved.type}
    unplaced = [
        parameter
        for parameter in left
        if not any(name.partition("/")[0] in modules for name in match.parameter_keys.get(id(parameter), ()))
    ]
    if nameless and unplaced:
        if len(nameless) != len(unplaced):
            match.problem(
                f"{item.name} has {len(unplaced)} parameters that can be matched only by position, but "
                f"{len(nameless)} such were saved; put the modules that hold them in the state, or exclude it"
            )
            return None
        keys |= {id(parameter): key for parameter, key in zip(unplaced, nameless, strict=True)}
        free = dict.fromkeys(free.keys() - set(nameless))
        match.note(f"{len(nameless)} of the parameters of {item.name} have no name, and were matched by position")
    if parameters and not keys:
        match.problem(f"nothing in {item.name} matches: its state was saved for {some(saved.keys, 3) or 'nothing'}")
        return None

    def excluded(names: list[str]) -> bool:
        return bool(match.options.exclude) and match.excludes(*(f"{item.name}/state/{name}" for name in names), *names)

    missing = []
    for position, parameter in enumerate(parameters):
        names = match.parameter_keys.get(id(parameter)) or [keys.get(id(parameter), f"#{position}")]
        if excluded(names):
            keys.pop(id(parameter), None)
        elif id(parameter) not in keys:
            missing.append(f"{item.name}/state/{names[0]}")
    match.unmatched(missing, "not in the snapshot")
    unused = [key for key in free if match.collective or key in saved.own]
    match.unclaimed[item.name] = [f"{item.name}/state/{key}" for key in unused if not excluded([key])]
    return keys


def _settings(match: Match, item: LiveItem, index: int, saved: SavedOptimizer, keys: dict[int, str]) -> dict[str, Any]:
    """The saved settings for one live group: those that its parameters had."""
    group, path = item.value.param_groups[index], f"{item.name}/param_groups/{index}"
    if match.excludes(path):
        return {}
    mine = {keys[id(parameter)] for parameter in group["params"] if id(parameter) in keys}
    sources = [each for each in saved.groups if not mine.isdisjoint(each.keys)]
    sources = sources if group["params"] else saved.groups[index : index + 1]
    if not sources:
        return {}
    kept = ("params", "param_names", *EXECUTION_FLAGS)
    found = [match.filler.build(each.settings, group, match.filler.as_object_state) for each in sources]
    settings, *others = [{key: value for key, value in each.items() if key not in kept} for each in found]
    if any(_plain(other) != _plain(settings) for other in others):
        match.unmatched([path], "saved as several groups with different settings, so it keeps its own")
        return {}
    absent = item.value.defaults.keys() - settings.keys() - set(kept)
    foreign = {key for key in settings.keys() - group.keys() if key in ("betas", "momentum", "alpha", "rho", "etas")}
    if absent and foreign:
        match.problem(f"{path} was saved by another kind of optimizer: it has {some(foreign)} and no {some(absent)}")
    # A scheduler moves these all the time, and what the user chose is in initial_lr.
    scheduled = ("lr", "momentum", "betas") if "max_momentum" in settings else ("lr",) * ("initial_lr" in settings)
    here, there = _plain(group, kept), _plain(settings)
    changed = [
        f"{k} {here[k]} -> {there[k]}" for k in there if here.get(k, there[k]) != there[k] and k not in scheduled
    ]
    if changed:
        match.note(f"{path} has its saved settings again: {some(changed)}")
    return settings


def _plain(settings: dict[str, Any], without: tuple[str, ...] = ()) -> dict[str, str]:
    """Settings for comparison. Saved tensors have not been read yet, so they count as equal."""
    return {
        key: "a tensor" if "tensor(" in (text := repr(value)) else text
        for key, value in settings.items()
        if key not in without
    }


def _restore_unnamed(match: Match, item: LiveItem, saved: SavedOptimizer, key: str, parameter: torch.Tensor) -> None:
    """A parameter that was saved with the optimizer, unless a live item is about to give it a value."""
    owners = {name.partition("/")[0] for name in match.parameter_keys.get(id(parameter), ())}
    if not key.startswith("#") or not owners:
        node, holders = match.filler.catalog.pick(saved.params[key])
        path = f"{item.name}/params/{key}"
        if not match.excludes(path):
            match.filler.fill(match.filler.source(node[1], holders, parameter), parameter, path)
            match.written.add(path)


def _parameter_state(
    match: Match,
    item: LiveItem,
    saved: SavedOptimizer,
    key: str,
    parameter: torch.Tensor,
    group: dict[str, Any],
    holder: Optimizer,
) -> Any:
    filler, held, live = match.filler, saved.state[key], holder.state.get(parameter)
    sharers = filler.sharers_of(parameter, key) or match.sharers.get(id(parameter), ())
    node, _ = filler.catalog.pick(held)
    counter = node["step"][1:2] if type(node) is dict and type(node.get("step")) is list else []
    shape = None if nn.parameter.is_lazy(parameter) else tuple(parameter.shape)
    stock = _torch.is_stock(holder)
    per_element = stock and not isinstance(holder, torch.optim.LBFGS)
    cast_from = match.cast_from.get(id(parameter)) if stock else None
    # A custom optimizer may keep plain tensors for its own shard, as 8-bit ones do.
    same_shard = not stock and filler.has_same_shard(key, parameter)

    def place(source: Source, old: Any) -> torch.Tensor:
        stored = source.tensor.shape
        if [source.name] == counter and not stored:
            device = parameter.device if counts_on_device(holder, group, source.tensor.device, old) else _CPU
            # Fused steps count only in float32.
            return _reuse_or_new(filler, source, old, device, dtype=torch.float32 if group.get("fused") else None)
        if not stored and source.tensor.device == "cpu" and stays_on_host(holder, group, source.name):
            return _reuse_or_new(filler, source, old, _CPU)
        if same_shard and len(filler.catalog.group(source)) < len(sharers):
            return _reuse_or_new(filler, source, old, parameter.device)
        dtype = parameter.dtype if source.tensor.dtype == cast_from and (stored or not shape) else None
        if stored == shape:
            return _reuse_or_new(filler, source, old, parameter.device, parameter, dtype)
        fits = shape is None or not stored or all(a in (b, 1) for a, b in zip(stored, shape, strict=False))
        if per_element and not (fits and (shape is None or len(stored) in (0, len(shape)))):
            match.problem(f"{printable(source.name)} was saved with shape {stored}, but its parameter has {shape}")
        if not (stored and _torch.is_dtensor(parameter)):
            return _reuse_or_new(filler, source, old, parameter.device, dtype=dtype)
        pattern = _torch.replicated_beside(parameter, stored)
        return _reuse_or_new(filler, source, old if _torch.is_dtensor(old) else None, parameter.device, pattern, dtype)

    return filler.build(held, live, place, () if same_shard else sharers)


def _reuse_or_new(
    filler: Filler, source: Source, old: Any, device: torch.device, like: Any = None, dtype: torch.dtype | None = None
) -> torch.Tensor:
    if (
        isinstance(old, torch.Tensor)
        and old.device == device
        and dtype in (None, old.dtype)
        and filler.reuse(source, old)
    ):
        return old
    return filler.new(source, device, like, dtype)


def _install(
    optimizer: Optimizer,
    holder: Optimizer,
    state: dict[Any, Any],
    settings: list[dict[str, Any]],
    extra: dict[str, Any],
) -> None:
    for each in {id(optimizer): optimizer, id(holder): holder}.values():
        for group, saved in zip(each.param_groups, settings, strict=True):
            group.update(saved)
    if _torch.loads_plainly(holder):
        # What load_state_dict ends with, less its casts to the parameters' dtypes and its matching by position.
        holder.__setstate__({"state": defaultdict(dict, state), "param_groups": holder.param_groups})
        return
    index = {id(parameter): position for position, parameter in enumerate(parameters_of(holder))}
    groups = [group | {"params": [index[id(p)] for p in group["params"]]} for group in holder.param_groups]
    by_index = {index[id(key)] if isinstance(key, torch.Tensor) else key: value for key, value in state.items()}
    holder.load_state_dict({"state": by_index, "param_groups": groups, **extra})
    for key, saved in state.items():
        loaded: Any = holder.state.get(key)
        for name, value in saved.items() if type(saved) is dict and type(loaded) is dict else ():
            if name in loaded and _was_garbled(value, loaded[name], key):
                loaded[name] = value


def _was_garbled(saved: Any, loaded: Any, parameter: Any) -> bool:
    """Whether torch's own loader has cast a value to its parameter's dtype, or taken a string for a list."""
    if isinstance(saved, torch.Tensor) and isinstance(loaded, torch.Tensor):
        return saved.shape == loaded.shape and saved.dtype != loaded.dtype == getattr(parameter, "dtype", None)
    if isinstance(saved, list | tuple) and isinstance(loaded, list | tuple):
        return any(_was_garbled(a, b, parameter) for a, b in zip(saved, loaded, strict=False))
    if isinstance(saved, dict) and isinstance(loaded, dict):
        return any(_was_garbled(value, loaded.get(key), parameter) for key, value in saved.items())
    return isinstance(saved, str) and saved != loaded
