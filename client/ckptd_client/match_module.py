"""Matching a live module with what was saved, by name."""

from collections import OrderedDict
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from ckptd.catalog import Held, names_in
from ckptd.errors import printable, some
from ckptd.format.values import tag_of
from ckptd_client import _torch
from ckptd_client.items import LiveItem
from ckptd_client.matching import Match
from ckptd_client.naming import Naming, match_ready_made, name_module
from ckptd_client.tensors import DTYPE_NAMES
from ckptd_client.walk import module_state

_COMPRESSED = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


def name_parameters(match: Match, item: LiveItem) -> tuple[Naming, dict[str, Any]]:
    naming = name_module(item.value, item.name)
    live = module_state(item.value)
    # Only now: FSDP2 puts its sharded parameters back in a state_dict hook.
    for name, parameter in naming.parameters():
        match.parameter_keys.setdefault(id(parameter), []).append(f"{item.name}/{name}")
        if name in naming.replicated:
            match.sharers[id(parameter)] = naming.replicated[name].group
    # The names that a module's hooks give to its parameters are the ones that were saved.
    for key, value in live.items():
        if (known := match.parameter_keys.get(id(value))) and (path := f"{item.name}/{naming.bare(key)}") not in known:
            known.append(path)
    return naming, live


def match_module(match: Match, item: LiveItem, naming: Naming, live: dict[str, Any]) -> None:
    catalog, names = match.filler.catalog, dict(zip(naming.bare_keys(live, item.name), live, strict=True))
    saved = _saved_entries(match, item.name, names)
    if names and saved and names.keys().isdisjoint(saved):
        match.problem(f"nothing in {item.name} matches: it has {some(names, 3)}, and the snapshot {some(saved, 3)}")
        return
    if names and not saved:
        match.problem(f"nothing in {item.name} matches: it was saved empty, or as a {catalog.items[item.name].kind}")
        return
    everything = names
    if match.options.exclude:
        skipped = {name for name in names | saved if match.excludes(f"{item.name}/{name}")}
        names, saved = ({k: v for k, v in each.items() if k not in skipped} for each in (names, saved))  # type: ignore[assignment]
    if left := {name: live[key] for name, key in everything.items() if name not in saved}:
        _account_for(match, item.name, left, names, [live[key] for name, key in names.items() if name in saved])
    match.unclaimed[item.name] = [
        f"{item.name}/{name}"
        for name in saved
        if name not in names and (match.collective or catalog.rank is None or saved[name].has(catalog.rank))
    ]

    own = {id(each) for _, module in naming.modules for kind in _torch.registered(module) for each in kind.values()}
    custom = [module for _, module in naming.modules if not _torch.loads_by_copying(module)]
    resizable = {id(b) for each in filter(_torch.resizes_on_load, custom) for b in each.buffers(recurse=False)}
    own -= resizable
    loaded, cast = {}, []
    for name, key in names.items():
        if name not in saved:
            continue
        value, path = live[key], f"{item.name}/{name}"
        node, holders = catalog.pick(saved[name])
        is_tensor = isinstance(value, torch.Tensor) and not name.endswith("_extra_state")
        if is_tensor and id(value) in own and tag_of(node) in ("tensor", "parameter") and _is_dense(value):
            source = match.filler.source(node[1], holders, value, match.sharers.get(id(value), ()))
            match.filler.fill(source, value, path)
            match.written.add(path)
            if DTYPE_NAMES.get(value.dtype) != source.tensor.dtype:
                match.cast_from[id(value)] = source.tensor.dtype
                cast.append(name)
            continue
        # Whatever the module's hooks made up, or has no memory yet, goes through its load_state_dict.
        lazy = is_tensor and nn.parameter.is_lazy(value)
        loaded[key] = match.filler.build(
            saved[name], value.detach() if is_tensor and not lazy else None if lazy else value
        )
        if is_tensor and not lazy and id(value) not in resizable:
            _check_same_kind(match, path, value, loaded[key])
    if cast:
        match.note(f"cast to the dtype that {item.name} has here: {some(cast)}")
    _note_unsaved_buffers(match, item.name, naming)
    plain = type(item.value).load_state_dict is nn.Module.load_state_dict
    if loaded or not plain or custom:
        match.changes.append((item.name, lambda: _load(item.value, live, loaded)))


def _account_for(match: Match, item: str, left: dict[str, Any], wanted: Collection[str], restored: list[Any]) -> None:
    """The live entries that are excluded, or that the snapshot lacks. safetensors, for one, keeps one name of a tie."""
    filled = {id(value) for value in restored if isinstance(value, torch.Tensor)}
    if tied := [name for name, value in left.items() if id(value) in filled]:
        match.note(f"restored only through the tensors that they are tied to in {item}: {some(tied)}")
    left = {name: value for name, value in left.items() if id(value) not in filled}
    match.unmatched([f"{item}/{name}" for name in left if name in wanted], "not in the snapshot")
    if meta := [name for name, value in left.items() if isinstance(value, torch.Tensor) and value.is_meta]:
        match.problem(f"{item} has tensors on the meta device that would not be restored: {some(meta)}")


def _is_dense(tensor: torch.Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and tensor.layout is torch.strided


def _saved_entries(match: Match, item: str, names: dict[str, str]) -> dict[str, Held]:
    catalog = match.filler.catalog
    held, kind = catalog.item(item), catalog.items[item].kind
    if kind == "optimizer" or any(names_in(node) is None for node, _ in held.versions):
        return {}
    saved = held.entries()
    if kind == "module" or saved.keys() <= names.keys():
        return saved
    renamed = match_ready_made(saved, names)
    if changed := [f"{old} -> {new}" for old, new in renamed.items() if old != new]:
        match.note(f"dropped wrapper names from the ready-made state_dict {item}: {some(changed, 2)}")
    return {renamed[name]: entry for name, entry in saved.items()}


def _check_same_kind(match: Match, path: str, live: torch.Tensor, saved: Any) -> None:
    if not isinstance(saved, torch.Tensor):
        match.problem(f"{printable(path)} is a tensor here, but was saved as {type(saved).__name__}")
    elif (saved.shape, saved.layout) != (live.shape, live.layout):
        here, there = (f"{tuple(each.shape)} ({each.layout})" for each in (live, saved))
        match.problem(f"{printable(path)} has shape {here}, but was saved with {there}")
    elif live.is_meta:
        match.problem(f"{printable(path)} is on the meta device: call to_empty(device=...) before restoring")


def _note_unsaved_buffers(match: Match, item: str, naming: Naming) -> None:
    buffers = {
        prefix + name: _torch.registered(module)[1][name]
        for prefix, module in naming.modules
        for name in sorted(_torch.unsaved_buffers(module))
    }
    if meta := [name for name, buffer in buffers.items() if buffer.is_meta]:
        match.problem(f"{item} has buffers on the meta device that no snapshot covers: {some(meta)}")
    elif buffers:
        match.note(f"the non-persistent buffers of {item} are in no snapshot, and stay as they are: {some(buffers, 3)}")


def _load(module: nn.Module, live: dict[str, Any], loaded: dict[str, Any]) -> None:
    """Run the module's own loading. Tensors that were filled in place are given as themselves, which copies nothing."""
    for key, saved in loaded.items():
        if isinstance(live[key], torch.Tensor) and live[key].layout in _COMPRESSED:
            with torch.no_grad():  # `copy_` needs the same number of elements in these
                live[key].resize_as_sparse_(saved.to(live[key].device))
    state: Any = OrderedDict(live | loaded)
    state._metadata = getattr(live, "_metadata", None)
    module.load_state_dict(state)
