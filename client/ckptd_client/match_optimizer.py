"""Matching a live optimizer with what was saved. State follows its parameter's name, and no step is ever taken."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ckptd.catalog import Held, Source
from ckptd.errors import printable, some
from ckptd.format.values import attributes_in
from ckptd_client import _torch, engines, partitions
from ckptd_client.filler import Filler
from ckptd_client.items import LiveItem
from ckptd_client.match_gradients import match_gradients
from ckptd_client.matching import Match
from ckptd_client.optimizers import EXECUTION_FLAGS, groups_of, parameters_of, state_holder
from ckptd_client.saved_optimizer import SavedOptimizer
from ckptd_client.state_devices import counts_on_device, follow_parameters, stays_on_host

_CPU = torch.device("cpu")


def match_optimizer(match: Match, item: LiveItem) -> None:
    optimizer, holder = item.value, state_holder(item.value, item.name)
    engines.refuse_optimizer(optimizer, item.name)
    saved = SavedOptimizer(match.filler.catalog, item.name)
    kind = saved.type.rpartition(".")[2]
    if saved.type.startswith("torch.optim.") and _torch.is_stock(holder) and kind != type(holder).__name__:
        match.problem(f"{item.name} is {type(holder).__name__} here, but was saved as {printable(kind)}")
        return
    if saved.opaque and _torch.loads_plainly(holder):
        match.problem(f"{item.name} is an optimizer here, but what was saved is not the state_dict of one like it")
        return
    keys = {} if saved.opaque and not saved.type else _pair(match, item, saved)
    if keys is None:
        return
    parameters = {keys[id(each)]: each for each in parameters_of(optimizer) if id(each) in keys}
    for key in saved.params.keys() & parameters.keys():
        _restore_unnamed(match, item, saved, key, parameters[key])
    if saved.opaque:
        _match_opaque(match, item, saved, saved.opaque, parameters)
    else:
        _match_by_parameter(match, item, saved, keys, parameters)
    match.changes.append((item.name, lambda: follow_parameters(holder)))
    match_gradients(match, item, saved, parameters)


def _match_opaque(match: Match, item: LiveItem, saved: SavedOptimizer, whole: Held, parameters: dict[str, Any]) -> None:
    """Only its own loader knows which state is whose, and that goes by position."""
    mine = [key for key in saved.keys if key in saved.own]
    if saved.type and (list(parameters) != mine or len(mine) != len(set(map(id, parameters_of(item.value))))):
        match.problem(
            f"{item.name} has a state_dict layout of its own, which is restored whole, so it needs the same parameters "
            "in the same order as when it was saved; otherwise exclude it"
        )
        return
    holder, state = state_holder(item.value, item.name), _build_beside(match, saved, whole, parameters)
    match.changes.append((item.name, lambda: _follow_replacements(item.value, match.replaced)))
    match.changes.append((item.name, lambda: holder.load_state_dict(state)))


def _build_beside(match: Match, saved: SavedOptimizer, held: Held, parameters: dict[str, Any]) -> Any:
    """A value whose tensors belong to no known parameter. Those that were sharded like one are so again."""
    filler = match.filler

    def place(source: Source, old: Any) -> torch.Tensor:
        like = parameters.get(filler.catalog.pick(saved.like[source.name])[0]) if source.name in saved.like else None
        if like is None or not _torch.is_dtensor(like):
            return filler.as_value(source, old)
        shape = source.tensor.shape
        return filler.new(source, like.device, like if like.shape == shape else _torch.replicated_beside(like, shape))

    filler.parameters = parameters
    value = filler.build(held, None, place)
    filler.parameters = {}
    return value


def _follow_replacements(optimizer: Optimizer, replaced: dict[int, Any]) -> None:
    """Where a module's loader has made a new parameter, the optimizer must step that one."""
    for group in groups_of(optimizer) if replaced else ():
        group["params"][:] = [replaced.get(id(each), each) for each in group["params"]]


def _match_by_parameter(
    match: Match, item: LiveItem, saved: SavedOptimizer, keys: dict[int, str], parameters: dict[str, Any]
) -> None:
    optimizer, holder = item.value, state_holder(item.value, item.name)
    settings = [_settings(match, item, index, saved, keys) for index in range(len(optimizer.param_groups))]
    held_here = {id(parameter) for parameter in parameters_of(holder)}
    # What has no counterpart in the snapshot stays. For the rest, state that was absent is absent again.
    live = getattr(holder, "state", {})
    state = {key: value for key, value in live.items() if isinstance(key, torch.Tensor) and id(key) not in keys}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            key = keys.get(id(parameter))
            if key in saved.state and id(parameter) in held_here:
                state[parameter] = _parameter_state(match, item, saved, key, parameter, group, holder)
    if _torch.is_stock(holder) and any(key in saved.state for key in map(keys.get, match.cast_from)):
        match.note(f"the state of {item.name} is cast with its parameters, since a step needs one dtype for both")
    state |= _build_beside(match, saved, saved.loose, parameters)
    extra = _build_beside(match, saved, saved.extra, parameters)
    idle = saved.idle
    if (
        idle is None
        and partitions.knows_ranks(type(holder))
        and not (saved.apart and match.filler.catalog.rank is not None)
    ):
        idle = set(saved.state)

    def install() -> None:
        for each in (optimizer, holder):
            _follow_replacements(each, match.replaced)
        moved = {match.replaced.get(id(key), key): value for key, value in state.items()} if match.replaced else state
        _install(optimizer, holder, moved, settings, extra)
        partitions.note_handed(holder, None if idle is None else [parameters[key] for key in idle & parameters.keys()])

    match.changes.append((item.name, install))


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
    # What a module's own loader renames keeps its place among the parameters, as in `load_state_dict`.
    old = [key for key in free if key in match.renamed and key in saved.own]
    new = [each for each in left if not match.renamed.isdisjoint(match.parameter_keys.get(id(each), ()))]
    if old and len(old) == len(new):
        keys |= {id(parameter): key for parameter, key in zip(new, old, strict=True)}
        free, left = {key: None for key in free if key not in old}, [each for each in left if id(each) not in keys]
        match.note(f"{len(old)} of the parameters of {item.name} were renamed by a loader, and matched by position")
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
    absent = getattr(item.value, "defaults", {}).keys() - settings.keys() - set(kept)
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
            if attributes_in(node):
                match.filler.fill_attributes(saved.params[key], parameter)


def _parameter_state(
    match: Match,
    item: LiveItem,
    saved: SavedOptimizer,
    key: str,
    parameter: torch.Tensor,
    group: dict[str, Any],
    holder: Optimizer,
) -> Any:
    filler, held, live = match.filler, saved.state[key], getattr(holder, "state", {}).get(parameter)
    sharers = filler.sharers_of(parameter, key) or match.sharers.get(id(parameter), ())
    node, _ = filler.catalog.pick(held)
    counter = node["step"][1:2] if type(node) is dict and type(node.get("step")) is list else []
    shape = None if nn.parameter.is_lazy(parameter) or id(parameter) in match.resized else tuple(parameter.shape)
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
            # A stock step needs its state laid out as the parameter is now. A custom one may have its own ideas.
            follows = stock or _torch.is_dtensor(parameter) or _was_like_parameter(filler, source, key)
            return _reuse_or_new(filler, source, old, parameter.device, parameter if follows else None, dtype)
        fits = shape is None or not stored or all(a in (b, 1) for a, b in zip(stored, shape, strict=False))
        if per_element and not (fits and (shape is None or len(stored) in (0, len(shape)))):
            match.problem(f"{printable(source.name)} was saved with shape {stored}, but its parameter has {shape}")
        if not (stored and _torch.is_dtensor(parameter)):
            return _reuse_or_new(filler, source, old, parameter.device, dtype=dtype)
        pattern = _torch.replicated_beside(parameter, stored)
        return _reuse_or_new(filler, source, old if _torch.is_dtensor(old) else None, parameter.device, pattern, dtype)

    apart = saved.apart and held.has(filler.catalog.rank) and not _torch.is_dtensor(parameter)
    return filler.build(held, live, place, () if same_shard or apart else sharers)


def _was_like_parameter(filler: Filler, source: Source, key: str) -> bool:
    parameter = filler.catalog.table(source.rank).tensors.get(key)
    return not source.tensor.base and source.tensor.strides == (parameter.strides if parameter else ())


def _reuse_or_new(
    filler: Filler, source: Source, old: Any, device: torch.device, like: Any = None, dtype: torch.dtype | None = None
) -> torch.Tensor:
    if (
        isinstance(old, torch.Tensor)
        and old.device == device
        and dtype in (None, old.dtype)
        and filler.reuse(source, old, None if like is None else () if like.is_contiguous() else like.stride())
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
        loaded: Any = getattr(holder, "state", {}).get(key)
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
