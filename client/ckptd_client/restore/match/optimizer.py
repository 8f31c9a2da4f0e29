"""Matching a live optimizer with what was saved. State follows its parameter's name, and no step is ever taken."""

from collections import defaultdict
from typing import Any

import torch
from torch.optim import Optimizer

from ckptd.errors import printable
from ckptd.format.values import attributes_in
from ckptd.reading.catalog import Held, Source
from ckptd_client.restore.match.findings import Match
from ckptd_client.restore.match.flat import BufferState, match_engine
from ckptd_client.restore.match.gradients import match_gradients
from ckptd_client.restore.match.pairing import group_settings, pair_parameters
from ckptd_client.restore.match.parameter_state import GroupState
from ckptd_client.restore.match.saved_optimizer import SavedOptimizer
from ckptd_client.restore.match.state_devices import follow_parameters
from ckptd_client.restore.subclasses import fill_subclass
from ckptd_client.runtime import _torch
from ckptd_client.state import partitions
from ckptd_client.state.adapters import deepspeed
from ckptd_client.state.flat import FlatOptimizer
from ckptd_client.state.items import LiveItem
from ckptd_client.state.optimizers import groups_of, parameters_of, state_holder


def match_optimizer(match: Match, item: LiveItem) -> None:
    optimizer, holder = item.value, state_holder(item.value, item.name)
    saved = SavedOptimizer(match.filler.catalog, item.name)
    kind = saved.type.rpartition(".")[2]
    if saved.type.startswith("torch.optim.") and _torch.is_stock(holder) and kind != type(holder).__name__:
        match.problem(f"{item.name} is {type(holder).__name__} here, but was saved as {printable(kind)}")
        return
    if saved.opaque and _torch.loads_plainly(holder):
        match.problem(f"{item.name} is an optimizer here, but what was saved is not the state_dict of one like it")
        return
    keys = {} if saved.opaque and not saved.type else pair_parameters(match, item, saved)
    if keys is None:
        return
    parameters = {keys[id(each)]: each for each in parameters_of(optimizer) if id(each) in keys}
    for key in saved.params.keys() & parameters.keys():
        _restore_unnamed(match, item, saved, key, parameters[key])
    if saved.opaque:
        _match_opaque(match, item, saved, saved.opaque, parameters)
    else:
        _match_by_parameter(match, item, saved, keys, parameters)
    if isinstance(optimizer, FlatOptimizer):
        match_engine(match, item, saved)
    else:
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
    settings = [group_settings(match, item, index, saved, keys) for index in range(len(optimizer.param_groups))]
    flat = optimizer if isinstance(optimizer, FlatOptimizer) else None
    # By the `id` of each parameter whose state this rank holds whole: the one under which it does.
    held_here = flat.whole if flat else {id(parameter): parameter for parameter in parameters_of(holder)}
    # What has no counterpart in the snapshot stays. For the rest, state that was absent is absent again.
    live, matched = getattr(holder, "state", {}), {id(held_here[each]) for each in keys.keys() & held_here.keys()}
    state = {key: value for key, value in live.items() if isinstance(key, torch.Tensor) and id(key) not in matched}
    for group in optimizer.param_groups:
        states = GroupState(match, saved, holder, group)
        for parameter in group["params"]:
            key = keys.get(id(parameter))
            if key in saved.state and (real := held_here.get(id(parameter))) is not None:
                state[real] = states.of(key, parameter, live.get(real) if live else None)
    buffers = [BufferState(match, saved, keys, holder, *each) for each in flat.divided_buffers()] if flat else []
    cast = keys.keys() & match.cast_from.keys() - match.filler.masters.keys()
    if _torch.is_stock(holder) and any(keys[each] in saved.state for each in cast):
        match.note(f"the state of {item.name} is cast with its parameters, since a step needs one dtype for both")
    state |= _build_beside(match, saved, saved.loose, parameters)
    extra = _build_beside(match, saved, saved.extra, parameters)
    idle = saved.idle
    if idle is None and partitions.knows_ranks(holder) and not (saved.apart and match.filler.catalog.rank is not None):
        idle = set(saved.state)

    def install() -> None:
        for each in (optimizer, holder):
            _follow_replacements(each, match.replaced)
        for buffer in buffers:
            buffer.finish(state)
        for each in state.values() if deepspeed.counts_in_integers(holder) else ():
            each.update({"step": int(each["step"])} if "step" in each else {})
        moved = {match.replaced.get(id(key), key): value for key, value in state.items()} if match.replaced else state
        _install(optimizer, holder, moved, settings, extra)
        partitions.note_handed(holder, None if idle is None else [parameters[key] for key in idle & parameters.keys()])

    match.changes.append((item.name, install))


def _restore_unnamed(match: Match, item: LiveItem, saved: SavedOptimizer, key: str, parameter: torch.Tensor) -> None:
    """A parameter that was saved with the optimizer, unless a live item is about to give it a value."""
    owners = {name.partition("/")[0] for name in match.parameter_keys.get(id(parameter), ())}
    if not key.startswith("#") or not owners:
        node, holders = match.filler.catalog.pick(saved.params[key])
        path = f"{item.name}/params/{key}"
        if not match.excludes(path):
            if not fill_subclass(match.filler, saved.params[key], parameter):
                match.filler.fill(match.filler.source(node[1], holders, parameter), parameter, path)
            match.written.add(path)
            if attributes_in(node):
                match.filler.fill_attributes(saved.params[key], parameter)


def _install(
    optimizer: Optimizer, holder: Optimizer, state: dict[Any, Any], settings: list[dict[str, Any]], extra: Any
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
    undo_casts(holder, state)


def undo_casts(holder: Optimizer, state: dict[Any, Any]) -> None:
    """After its `load_state_dict`, which was given `state`."""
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
