"""Matching a whole live state with a snapshot: which item goes where."""

import functools
from collections.abc import MutableMapping
from typing import Any

import torch

from ckptd.errors import name_ranks, some
from ckptd.format.meshes import rank_set
from ckptd.format.metadata import parse
from ckptd.reading.catalog import Catalog
from ckptd_client.restore.filler import Filler
from ckptd_client.restore.match.findings import Match, Options
from ckptd_client.restore.match.flat import follow_saved_form
from ckptd_client.restore.match.module import match_module, name_parameters
from ckptd_client.restore.match.optimizer import match_optimizer
from ckptd_client.restore.match.values import is_merged, match_merged, match_stateful, match_value
from ckptd_client.restore.match.wrappers import held_once, with_inner
from ckptd_client.state import rng
from ckptd_client.state.adapters import deepspeed
from ckptd_client.state.engines import Engines
from ckptd_client.state.flat import FlatOptimizer
from ckptd_client.state.items import LiveItem
from ckptd_client.state.naming import loose_parameters


def match_state(
    catalog: Catalog, state: MutableMapping[str, Any], options: Options, place: tuple[int, int], *, collective: bool
) -> Match:
    """`place` is this rank and the world size."""
    shown = Engines().show(state, functools.partial(with_inner, catalog))
    with shown.in_place() as items:
        modules = {item.name for item in items if item.kind == "module"}
        places = {item.name: item.within for item in items if item.within}
        match = Match(Filler(catalog), shown, options, modules, collective, places)
        _match_items(match, items, state, place)
    return match


def _match_items(match: Match, items: list[LiveItem], state: MutableMapping[str, Any], place: tuple[int, int]) -> None:
    catalog = match.filler.catalog
    modules = {item.name: name_parameters(match, item) for item in items if item.kind == "module"}
    for item in items:
        for path, parameter in loose_parameters(item.value, item.name) if item.kind == "value" else ():
            match.parameter_keys.setdefault(id(parameter), []).append(path)
    restored = [item for item in items if not match.excludes(item.name)]
    names, objects = {item.name for item in restored}, {id(item.value) for item in restored}
    objects |= {
        id(each) for item in restored if isinstance(item.value, FlatOptimizer) for each in item.value.stands_for
    }
    once = held_once(items)
    follow_saved_form(match, restored)
    # Optimizers before schedulers, whatever the order of the state.
    for item in sorted(restored, key=lambda item: item.kind not in ("module", "optimizer")):
        if item.kind == "scaler":
            _match_scaler(match, item)
        elif item.name not in catalog.items:
            match.problem(f"the snapshot has no item {item.name!r}, only {some(catalog.items)}")
        elif item.per_rank and is_merged(catalog, place):
            match_merged(match, item, place)
        elif item.kind == "module":
            match_module(match, item, *modules[item.name])
        elif item.kind == "optimizer":
            match_optimizer(match, item)
        elif item.kind == "stateful":
            match_stateful(match, item, objects, once, place[1])
        else:
            match_value(match, item, state, place)
    deepspeed.refuse_partitioned(("a parameter in the state", each) for each in match.filler.targets)
    flagged = [name for name, holders in catalog.parts.index.items.items() if holders.item.lacks_gradients]
    if lacking := [name for name in flagged if name in names]:
        match.note(
            f"the resume may not be exact: {some(lacking)} was saved between the micro-batches of a step, "
            "without the gradients so far"
        )


def match_streams(match: Match, place: tuple[int, int]) -> None:
    """The global RNG streams. They are set last, after anything that might draw from them."""
    catalog, (rank, world_size) = match.filler.catalog, place
    parts = catalog.parts
    has_own = len(parts) == world_size or (rank < len(parts) and rank not in rank_set(parts.index.repeated_rng))
    if (saved := parts.rng(rank if has_own else 0)) == b"null":
        match.note("the resume is not exact: the snapshot has no RNG streams, so they stay as they are")
        return
    tree = parse(saved, dict[str, Any], "the RNG state")
    imported = tree.get("ranks", ["list"])[1:]  # an import is one part, however many ranks had saved
    if rank < len(imported):
        tree, has_own = imported[rank], True
    if (count := len(imported) or len(parts)) != world_size:
        match.note(
            f"the resume is not exact: the snapshot has the RNG streams of {name_ranks(range(count))}, "
            f"and the world size is {world_size} now; ranks without their own get new ones"
        )
        if not has_own:
            match.changes.append(("the RNG", functools.partial(rng.seed_streams, rng.derive_seed(saved, *place))))
            return
    streams = match.filler.decode(tree)
    rng.check_streams(streams)
    if streams["cuda"] and torch.cuda.is_available():
        torch.cuda.init()
    gpus = rng.rank_gpus(match.filler.devices, alone=world_size == 1)
    if bool(gpus) != bool(streams["cuda"]):
        match.note(f"the resume is not exact: the snapshot was saved with{'out' * bool(gpus)} a GPU's RNG stream")
    match.changes.append(("the RNG", functools.partial(rng.set_streams, streams, gpus)))


def _match_scaler(match: Match, item: LiveItem) -> None:
    catalog = match.filler.catalog
    saved = match.filler.build(catalog.item(item.name, own=True)) if item.name in catalog.items else {}
    if not isinstance(saved, dict) or (saved and not {"scale", "_growth_tracker"} <= saved.keys()):
        match.problem(f"{item.name} is a GradScaler here, but what was saved is not a GradScaler's state")
    elif saved and item.value.is_enabled():
        match.changes.append((item.name, functools.partial(item.value.load_state_dict, saved)))
    elif saved:
        match.note(f"{item.name} was enabled when it was saved and is disabled here, so its scale is dropped")
    elif item.name not in catalog.items:
        match.note(f"{item.name} is not in the snapshot, so it stays as it is")
    elif item.value.is_enabled():
        match.note(f"{item.name} was disabled when it was saved, so it keeps its initial scale")
