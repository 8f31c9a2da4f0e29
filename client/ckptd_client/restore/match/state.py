"""Matching a whole live state with a snapshot: which item goes where, and how the simpler kinds are restored."""

import functools
from collections import OrderedDict
from collections.abc import Collection, Mapping, MutableMapping
from typing import Any

import msgspec
import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from ckptd.errors import MismatchError, UsageError, name_ranks, printable, some
from ckptd.format.decoder import entries_of
from ckptd.format.meshes import rank_set
from ckptd.format.metadata import parse
from ckptd.format.values import GENERATOR_TAGS, TENSOR_TAGS, Node, tag_of, tensor_nodes
from ckptd.reading.catalog import Catalog, Held, names_in
from ckptd_client.data.loader import Loader
from ckptd_client.restore.filler import Filler
from ckptd_client.restore.match.findings import Match, Options
from ckptd_client.restore.match.flat import follow_saved_form
from ckptd_client.restore.match.module import match_module, name_parameters
from ckptd_client.restore.match.optimizer import match_optimizer
from ckptd_client.restore.match.saved_optimizer import SavedOptimizer
from ckptd_client.runtime import _torch
from ckptd_client.state import rng
from ckptd_client.state.adapters import deepspeed
from ckptd_client.state.engines import Engines
from ckptd_client.state.flat import FlatOptimizer
from ckptd_client.state.items import LiveItem, check_has_state, load_state
from ckptd_client.state.naming import loose_parameters


def match_state(
    catalog: Catalog, state: MutableMapping[str, Any], options: Options, place: tuple[int, int], *, collective: bool
) -> Match:
    """`place` is this rank and the world size."""
    shown = Engines().show(state)
    with shown.in_place() as items:
        modules = {item.name for item in items if item.kind == "module"}
        match = Match(Filler(catalog), shown, options, modules, collective)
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
    follow_saved_form(match, restored)
    # Optimizers before schedulers, whatever the order of the state.
    for item in sorted(restored, key=lambda item: item.kind not in ("module", "optimizer")):
        if item.kind == "scaler":
            _match_scaler(match, item)
        elif item.name not in catalog.items:
            match.problem(f"the snapshot has no item {item.name!r}, only {some(catalog.items)}")
        elif item.kind == "module":
            match_module(match, item, *modules[item.name])
        elif item.kind == "optimizer":
            match_optimizer(match, item)
        elif item.kind == "stateful":
            _match_stateful(match, item, objects, place[1])
        else:
            _match_value(match, item, state, place)
    deepspeed.refuse_partitioned(("a parameter in the state", each) for each in match.filler.targets)
    flagged = [name for name, holders in catalog.parts.index.items.items() if holders.item.lacks_gradients]
    if lacking := [name for name in flagged if name in names]:
        match.note(
            f"the resume may not be exact: {some(lacking)} was saved between the micro-batches of a step, "
            "without the gradients so far"
        )


def plain_value(filler: Filler, name: str, live: Any = None) -> Any:
    """An item as ordinary data: a state_dict, for what was an object."""
    catalog = filler.catalog
    if catalog.items[name].kind == "optimizer":
        return SavedOptimizer(catalog, name).state_dict(filler)
    held = catalog.item(name, own=True)
    if len(held.versions) == 1 or not _is_union(catalog, held):
        return filler.build(held, live)
    lent = live if isinstance(live, Mapping) else {}
    union: Any = OrderedDict((key, filler.build(entry, lent.get(key))) for key, entry in held.entries().items())
    union._metadata = filler.layer_versions(held)
    return union


def match_streams(match: Match, place: tuple[int, int]) -> None:
    """The global RNG streams. They are set last, after anything that might draw from them."""
    catalog, (rank, world_size) = match.filler.catalog, place
    parts = catalog.parts
    has_own = len(parts) == world_size or (rank < len(parts) and rank not in rank_set(parts.index.repeated_rng))
    if (saved := parts.rng(rank if has_own else 0)) == b"null":
        match.note("the resume is not exact: the snapshot has no RNG streams, so they stay as they are")
        return
    if len(catalog.parts) != world_size:
        match.note(
            f"the resume is not exact: the snapshot has the RNG streams of {name_ranks(range(len(catalog.parts)))}, "
            f"and the world size is {world_size} now; ranks without their own get new ones"
        )
        if not has_own:
            match.changes.append(("the RNG", functools.partial(rng.seed_streams, rng.derive_seed(saved, *place))))
            return
    streams = match.filler.decode(parse(saved, object, "the RNG state"))
    rng.check_streams(streams)
    if streams["cuda"] and torch.cuda.is_available():
        torch.cuda.init()
    gpus = rng.rank_gpus(match.filler.devices, alone=world_size == 1)
    if bool(gpus) != bool(streams["cuda"]):
        match.note(f"the resume is not exact: the snapshot was saved with{'out' * bool(gpus)} a GPU's RNG stream")
    match.changes.append(("the RNG", functools.partial(rng.set_streams, streams, gpus)))


def _is_union(catalog: Catalog, held: Held) -> bool:
    """Whether the ranks may hold different names of an item, as pipeline stages do."""
    trees = [names_in(node) for node, _ in held.versions]
    return catalog.items[held.path].kind == "module" or all(
        tree is not None and all(tag_of(node) in TENSOR_TAGS for node in tree.values()) for tree in trees
    )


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


def _match_stateful(match: Match, item: LiveItem, restored: set[int], world_size: int) -> None:
    """`restored` has the `id` of each item that is."""
    catalog, live = match.filler.catalog, item.value
    saved = catalog.items[item.name]
    check_has_state(item)
    if not callable(getattr(live, "load_state_dict", None)):
        raise UsageError(f"cannot restore {item.name}: {type(live).__name__} has no load_state_dict")
    if isinstance(live, DataLoader) and not item.replicated and catalog.snapshot.world_size != world_size:
        # The ranks' states may well be equal, but they count batches of each rank's own share.
        match.problem(
            f"{item.name} is a position in the data of one of {catalog.snapshot.world_size} ranks, and there are "
            f"{world_size} now; exclude it, or use ckptd_client.Loader, which can follow"
        )
        return
    if isinstance(live, LRScheduler):
        was = saved.type.rpartition(".")[2]
        if saved.kind != "value" and was != type(live).__name__ and not saved.type.startswith("accelerate."):
            match.problem(f"{item.name} is a {type(live).__name__} here, but was saved as a {printable(was)}")
            return
        optimizer = _torch.without_accelerate(getattr(live, "optimizer", None))
        if id(optimizer) not in restored:
            match.note(f"{item.name} is restored without its optimizer, which holds the learning rate in force")
    if saved.kind == "optimizer":
        value = plain_value(match.filler, item.name)
    else:
        held = catalog.item(item.name, own=True)
        # Its own state shows where tensors belong. It is asked only then, since asking can start a loader's workers.
        raw = msgspec.json.encode(held.versions[0][0])
        lends = any(tag in raw for tag in (b'"dataclass"', b'"enum"', b'"namedtuple"', b'"derived"', b'"OmegaConf"'))
        lends = lends or any(True for node, _ in held.versions for _ in tensor_nodes(node, ""))
        value = match.filler.build(held, live.state_dict() if lends else None, match.filler.as_object_state)
    if isinstance(live, Loader):
        try:
            live.check_state_dict(value)
        except MismatchError as error:
            match.problem(f"{item.name}: {error}")
    match.changes.append((item.name, functools.partial(load_state, item, value)))


def _match_value(match: Match, item: LiveItem, state: MutableMapping[str, Any], place: tuple[int, int]) -> None:
    filler, held = match.filler, match.filler.catalog.item(item.name, own=True)
    if tag_of(held.versions[0][0]) in GENERATOR_TAGS and not held.replicated and len(filler.catalog.parts) != place[1]:
        value = _generator_elsewhere(match, held, item.value, place)
    elif match.options.exclude and filler.catalog.items[item.name].kind != "optimizer" and (kept := _kept(match, held)):
        value = _all_but(filler, held, item.value, kept)
    else:
        value = plain_value(filler, item.name, item.value)
    if item.replicated:
        match.changes.append((item.name, functools.partial(setattr, state[item.name], "value", value)))
    elif value is not item.value:
        if not isinstance(state, MutableMapping):
            raise UsageError(f"cannot replace {item.name} in a {type(state).__name__}; pass the state as a dict")
        match.changes.append((item.name, functools.partial(state.__setitem__, item.name, value)))


def _kept(match: Match, held: Held) -> set[str]:
    """The entries of a saved dict that are excluded."""
    return {key for node, _ in held.versions for key in names_in(node) or () if match.excludes(f"{held.path}/{key}")}


def _all_but(filler: Filler, held: Held, live: Any, kept: set[str]) -> Any:
    """A saved dict, with the live entries in place of those that are `kept`."""
    lent = entries_of(live)
    ours = {key: lent[key] for key in kept if key in lent}
    if tag_of(held.versions[0][0]) not in ("derived", "OmegaConf"):
        return ours | {
            key: filler.build(each, lent.get(key)) for key, each in held.entries().items() if key not in kept
        }
    versions = [(_replaced(node, kept, ours), ranks) for node, ranks in held.versions]
    filler.given = ours
    return filler.build(held._replace(versions=versions), live)


def _replaced(node: Node, kept: set[str], given: Collection[str]) -> Node:
    if type(node) is not dict:
        return [node[0], _replaced(node[1], kept, given), *node[2:]]
    return {
        key: ["given", key] if key in given else each for key, each in node.items() if key in given or key not in kept
    }


def _generator_elsewhere(match: Match, held: Held, live: Any, place: tuple[int, int]) -> Any:
    """At another world size, a rank keeps its own stream if it saved one that no lower rank has."""
    own = [version for version in held.versions if min(version[1]) == place[0]]
    generator = match.filler.build(held._replace(versions=own or held.versions[:1]), live)
    if not own:
        seed = rng.derive_seed(msgspec.json.encode([held.path, held.versions[0][0]]), *place)
        match.changes.append((held.path, functools.partial(rng.reseed, generator, seed)))
        match.note(f"{held.path} has a new stream on this rank; save it as Replicated(...) if all ranks share one")
    return generator
