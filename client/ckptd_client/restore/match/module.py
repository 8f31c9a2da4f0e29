"""Matching a live module with what was saved, by name."""

import functools
import re
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from ckptd.errors import printable, some
from ckptd.format.meshes import lowest
from ckptd.format.values import SUBCLASS_TAGS, attributes_in, tag_of
from ckptd.reading.catalog import NOBODY, Held, names_in
from ckptd_client.restore.match.findings import Match
from ckptd_client.restore.match.module_loaders import ModuleLoaders
from ckptd_client.restore.placer import ON_META
from ckptd_client.restore.subclasses import fill_subclass
from ckptd_client.runtime import _torch
from ckptd_client.runtime.tensors import DTYPE_NAMES, PLAIN
from ckptd_client.state.attributes import attributes_of
from ckptd_client.state.items import LiveItem
from ckptd_client.state.naming import Naming, innermost, match_ready_made, module_state, name_module

_WRAPPED_LAYER = re.compile(rf"^{_torch.RECOMPUTED}\.?|\.{_torch.RECOMPUTED}(\.{_torch.COMPILED})?")
_DENSE = ("tensor", "parameter")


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
    saved, versions = _saved_entries(match, item.name, names)
    loaders = ModuleLoaders(match, item, naming, live)
    if names and saved and names.keys().isdisjoint(saved) and any(loaders.over(name) is None for name in names):
        match.problem(f"nothing in {item.name} matches: it has {some(names, 3)}, and the snapshot {some(saved, 3)}")
        return
    if names and not saved:
        match.problem(f"nothing in {item.name} matches: it was saved empty, or as a {catalog.items[item.name].kind}")
        return
    everything = names
    if match.options.exclude:
        skipped = {name for name in names | saved if match.excludes(f"{item.name}/{name}")}
        names, saved = ({k: v for k, v in each.items() if k not in skipped} for each in (names, saved))  # type: ignore[assignment]
    unnamed = _leave_to_loaders(loaders, names, saved, versions) if loaders.prefixes else set()
    if left := {name: live[key] for name, key in everything.items() if name not in saved and name not in unnamed}:
        _account_for(match, item.name, left, names, [live[key] for name, key in names.items() if name in saved])
    match.unclaimed[item.name] = [
        f"{item.name}/{name}"
        for name in saved
        if name not in names
        and name not in unnamed
        and (match.collective or catalog.rank is None or saved[name].has(catalog.rank))
    ]
    _fill(loaders, {name: (key, saved[name]) for name, key in names.items() if name in saved})
    _note_unsaved_buffers(match, item.name, naming)
    if loaders.loaded or loaders.needed:
        match.changes.append((item.name, loaders.run))
    for key in (*loaders.loaded, *loaders.absent) if (masters := match.filler.masters) else ():
        if id(weight := live.get(key)) in masters:
            match.changes.append((item.name, functools.partial(_copy, masters[id(weight)], weight)))


def _copy(master: torch.Tensor, weight: Any) -> None:
    master.copy_(weight.detach())


def _leave_to_loaders(
    loaders: ModuleLoaders, names: dict[str, str], saved: dict[str, Held], versions: dict[str, Any] | None
) -> set[str]:
    """Find the loaders that have something to convert. Returns the names on one side only that are left to them."""
    match, live, catalog = loaders.match, loaders.live, loaders.match.filler.catalog
    covered = {id(live[key]) for name, key in names.items() if name in saved and isinstance(live[key], torch.Tensor)}
    missing = [n for n in names if n not in saved and id(live[names[n]]) not in covered and loaders.over(n) is not None]
    modules = {prefix for prefix, _ in loaders.naming.modules}

    def is_ours(name: str) -> bool:
        """Rather than another pipeline stage's."""
        owner = innermost(name, modules) or ""
        near = "." not in name[len(owner) :] or (owner and owner in loaders.prefixes)
        mine = catalog.rank is None or saved[name].has(catalog.rank)
        return mine and bool(near or missing or not match.collective)

    extra = [name for name in saved if name not in names and loaders.over(name) is not None and is_ours(name)]
    missing = missing if extra or match.options.strict else []
    renaming = {prefix for name in missing + extra if (prefix := loaders.over(name)) is not None}
    loaders.busy |= renaming
    loaders.absent = {names[name] for name in missing}
    for name, key in zip(extra, loaders.naming.wrapped_keys(extra), strict=True):
        loaders.loaded[key] = match.filler.build(saved[name])
    match.renamed.update(f"{loaders.item}/{name}" for name in missing + extra)
    for name, key in names.items():
        if name in saved and (prefix := loaders.over(name)) is not None and _is_resized(match, saved[name], live[key]):
            loaders.busy.add(prefix)
            match.resized.add(id(live[key]))
    filled = functools.cache(lambda: {name[: end.end()] for name in saved for end in re.finditer(r"^|\.", name)})
    for key, here in getattr(live, "_metadata", {}).items():
        if (prefix := f"{loaders.naming.layer(key)}.".removeprefix(".")) in loaders.prefixes:
            unknown = {} if prefix in renaming else here
            there = unknown if versions is None else versions.get(prefix[:-1], {"version": 1})
            if there != here and prefix in filled():
                loaders.versions[key] = there
                loaders.busy.add(prefix)
    return {*missing, *extra}


def _is_resized(match: Match, held: Held, live: Any) -> bool:
    node, holders = match.filler.catalog.pick(held)
    if tag_of(node) not in _DENSE or not isinstance(live, torch.Tensor) or not _is_dense(live):
        return False
    return match.filler.catalog.source_in(node[1], lowest(holders)).tensor.shape != live.shape


def _fill(loaders: ModuleLoaders, entries: dict[str, tuple[str, Held]]) -> None:
    """The entries that both sides have."""
    match, live, filler = loaders.match, loaders.live, loaders.match.filler
    own = {id(t) for _, module in loaders.naming.modules for kind in _torch.registered(module) for t in kind.values()}
    registered, cast, dressed = functools.cache(lambda: dict(loaders.naming.tensors())), [], []
    for name, (key, held) in entries.items():
        value, path = live[key], f"{loaders.item}/{name}"
        node, holders = filler.catalog.pick(held)
        is_tensor = isinstance(value, torch.Tensor) and not name.endswith("_extra_state")
        tag = tag_of(node) if is_tensor and id(value) in own else None
        if tag in SUBCLASS_TAGS and innermost(name, loaders.busy) is None:
            fill_subclass(filler, held._replace(path=path), value, match.sharers.get(id(value), NOBODY))
            match.written.add(path)
            continue
        in_place = tag in _DENSE and _is_dense(value)
        if in_place and (len(node) > 3 or type(value) not in PLAIN) and not _torch.is_spread(value):
            dressed.append((name, held, value))
        if in_place and not (loaders.prefixes and _is_for_loader(loaders, name, value)):
            source = filler.source(node[1], holders, value, match.sharers.get(id(value), NOBODY))
            filler.fill(source, value, path)
            match.written.add(path)
            # An optimizer's state has the dtype of the master weights, where there were any.
            if (dtype := DTYPE_NAMES.get(value.dtype)) != (trained := filler.catalog.master(source).tensor.dtype):
                match.cast_from[id(value)] = trained
                cast += [name] if dtype != source.tensor.dtype else []
            continue
        # Whatever the module's hooks made up, or has no memory yet, goes through its load_state_dict.
        lazy = is_tensor and nn.parameter.is_lazy(value)
        lent = _torch.unmarked(value).detach() if is_tensor and not lazy else None if lazy else value
        saved = loaders.loaded[key] = filler.build(held, lent, None, match.sharers.get(id(value), NOBODY))
        match.through_loaders.add(id(value))
        if is_tensor and not lazy and name in registered():
            _check_same_kind(match, path, value, saved, shape=loaders.over(name) is None)
            if in_place and isinstance(value, nn.Parameter) and saved.dtype != value.dtype:
                match.cast_from[id(value)] = DTYPE_NAMES[saved.dtype]
                cast.append(name)
    if cast:
        match.note(f"cast to the dtype that {loaders.item} has here: {some(cast)}")
    if dressed:
        _fill_attributes(match, loaders.item, dressed, live)


def _is_for_loader(loaders: ModuleLoaders, name: str, value: torch.Tensor) -> bool:
    """A loader may clear its own buffers before it copies into them, so they cannot be their own source."""
    own_buffer = not isinstance(value, nn.Parameter) and name[: name.rfind(".") + 1] in loaders.prefixes
    return own_buffer or innermost(name, loaders.busy) is not None


def _fill_attributes(match: Match, item: str, dressed: list[tuple[str, Held, Any]], live: dict[str, Any]) -> None:
    tensors = (each for each in live.values() if isinstance(each, torch.Tensor) and _is_dense(each))
    shown = {each.data_ptr() for each in map(_torch.unmarked, tensors) if type(each) in PLAIN}
    unsaved = []
    for name, held, value in dressed:
        match.filler.fill_attributes(held, value, shown)
        for attribute, old in attributes_of(value).items() if type(value) not in PLAIN else ():
            data = old.data_ptr() not in shown if type(old) in PLAIN else not isinstance(old, bool | str | None)
            if data and attribute not in attributes_in(match.filler.catalog.pick(held)[0]):
                unsaved.append(f"{name}.{attribute}")
    if unsaved:
        match.note(
            f"attributes of the tensors of {item} are not in the snapshot, and stay as they are: {some(unsaved)}"
        )


def _account_for(match: Match, item: str, left: dict[str, Any], wanted: Collection[str], restored: list[Any]) -> None:
    """The live entries that are excluded, or that the snapshot lacks. safetensors, for one, keeps one name of a tie."""
    filled = {id(value) for value in restored if isinstance(value, torch.Tensor)}
    if tied := [name for name, value in left.items() if id(value) in filled]:
        match.note(f"restored only through the tensors that they are tied to in {item}: {some(tied)}")
    left = {name: value for name, value in left.items() if id(value) not in filled}
    # BatchNorm's loader does without its counter, which old checkpoints lack.
    norms = {name for name in wanted if name.endswith("running_mean") and name not in left}
    counters = dict.fromkeys(
        name for name in left if name in wanted and name.replace("num_batches_tracked", "running_mean") in norms
    )
    if counters:
        match.note(f"not in the snapshot, so they stay as they are in {item}: {some(counters, 3)}")
    match.unmatched(
        [f"{item}/{name}" for name in left if name in wanted and name not in counters], "not in the snapshot"
    )
    if meta := [name for name, value in left.items() if isinstance(value, torch.Tensor) and value.is_meta]:
        match.problem(f"{item} has tensors on the meta device that would not be restored: {some(meta)}")


def _is_dense(tensor: torch.Tensor) -> bool:
    lazy = type(tensor) not in PLAIN and nn.parameter.is_lazy(tensor)
    return not lazy and tensor.layout is torch.strided and tensor.dtype in DTYPE_NAMES and not tensor.is_nested


def _saved_entries(match: Match, item: str, names: dict[str, str]) -> tuple[dict[str, Held], dict[str, Any] | None]:
    """With the versions of the layers, where those are known."""
    catalog = match.filler.catalog
    held, kind = catalog.item(item), catalog.items[item].kind
    if kind == "optimizer" or any(names_in(node) is None for node, _ in held.versions):
        return {}, None
    saved = held.entries()
    versions = {key: dict(value) for key, value in match.filler.layer_versions(held).items()}
    versions |= {_WRAPPED_LAYER.sub("", key): value for key, value in versions.items()}
    if kind == "module" or saved.keys() <= names.keys():
        return saved, versions if kind == "module" else versions or None
    renamed = match_ready_made(saved, names)
    if changed := [f"{old} -> {new}" for old, new in renamed.items() if old != new]:
        match.note(f"dropped wrapper names from the ready-made state_dict {item}: {some(changed, 2)}")
    return {renamed[name]: entry for name, entry in saved.items()}, None if changed else versions or None


def _check_same_kind(match: Match, path: str, live: torch.Tensor, saved: Any, *, shape: bool) -> None:
    if live.is_meta:
        match.problem(f"{printable(path)} {ON_META}")
    elif shape and not isinstance(saved, torch.Tensor):
        match.problem(f"{printable(path)} is a tensor here, but was saved as {type(saved).__name__}")
    elif shape and not live.is_nested and (saved.shape, saved.layout) != (live.shape, live.layout):
        here, there = (f"{tuple(each.shape)} ({each.layout})" for each in (live, saved))
        match.problem(f"{printable(path)} has shape {here}, but was saved with {there}")


def _note_unsaved_buffers(match: Match, item: str, naming: Naming) -> None:
    buffers = {
        prefix + name: registered[name]
        for prefix, module in naming.modules
        if (registered := _torch.registered(module)[1])
        for name in sorted(_torch.unsaved_buffers(module))
    }
    if meta := [name for name, buffer in buffers.items() if buffer.is_meta]:
        match.problem(f"{item} has buffers on the meta device that no snapshot covers: {some(meta)}")
    elif buffers:
        match.note(f"the non-persistent buffers of {item} are in no snapshot, and stay as they are: {some(buffers, 3)}")
