"""Matching plain values, and objects that are known only by their state_dicts."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, MutableMapping
from typing import Any

import msgspec
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from ckptd.errors import MismatchError, UsageError, printable
from ckptd.format.decoder import entries_of
from ckptd.format.meshes import rank_set
from ckptd.format.values import GENERATOR_TAGS, SUBCLASS_TAGS, TENSOR_TAGS, Node, tag_of, tensor_nodes
from ckptd.reading.catalog import Catalog, Held, names_in
from ckptd_client.data.loader import Loader
from ckptd_client.restore.filler import Filler
from ckptd_client.restore.match.findings import Match
from ckptd_client.restore.match.merging import merged
from ckptd_client.restore.match.saved_optimizer import SavedOptimizer
from ckptd_client.restore.match.wrappers import REFERENCES, Delegated, referred, refers, split
from ckptd_client.runtime import _torch
from ckptd_client.state import rng
from ckptd_client.state.containers import Path
from ckptd_client.state.items import LiveItem, check_has_state, is_stateful, load_state
from ckptd_client.state.wrappers import inside


def plain_value(filler: Filler, name: str, live: Any = None) -> Any:
    """An item as ordinary data: a state_dict, for what was an object."""
    catalog = filler.catalog
    if catalog.items[name].kind == "optimizer":
        return SavedOptimizer(catalog, name).state_dict(filler)
    held = catalog.item(name, own=True)
    return _build(filler, _settled(filler, held, {})[0] if refers(catalog, name) else held, live)


def is_merged(catalog: Catalog, place: tuple[int, int]) -> bool:
    return catalog.snapshot.world_size != place[1]


def match_merged(match: Match, item: LiveItem, place: tuple[int, int]) -> None:
    """A `PerRank` on another world size."""

    def build(filler: Filler) -> Any:
        return plain_value(filler, item.name, item.value if item.kind == "value" else item.value.state_dict())

    ranks = rank_set(match.filler.catalog.parts.index.items[item.name].ranks)
    _merge(match, item, ranks, build, place)


def _merge(
    match: Match, item: LiveItem, ranks: Collection[int], build: Callable[[Filler], Any], place: tuple[int, int]
) -> None:
    catalog, merge = match.filler.catalog, item.entry.merge
    how = "stays as it is here" if merge == "reset" else f"is merged by {getattr(merge, '__name__', merge)}"
    match.note(f"{printable(item.name)} was saved on {catalog.snapshot.world_size} ranks, and {how}")
    if merge != "reset":
        value = merged(catalog, ranks, build, merge, item.name, place)
        change = _replace if item.kind == "value" else load_state
        match.changes.append((item.name, functools.partial(change, item, value)))


def _replace(item: LiveItem, value: Any) -> None:
    item.entry.value = value


def _settled(
    filler: Filler, held: Held, objects: Mapping[Path, Any], delegated: Delegated | None = None
) -> tuple[Held, dict[Path, Held]]:
    """A value in which the live `objects` stay in their places, and what was saved at each. Where it refers to an item
    and there is no live object, it gets that item's state_dict."""
    held, parts = split(held, objects)
    for path, part in sorted(parts.items(), key=lambda each: -len(each[0])):  # one may lie in another
        if tag_of(node := part.versions[0][0]) == "state_dict":
            added = filler.build(part._replace(versions=[(each[1], ranks) for each, ranks in part.versions]))
            if delegated and path in objects:
                filler.given[part.path] = delegated.state_of(objects[path], added)
            else:
                state = _referred_value(filler, referred(node))
                filler.given[part.path] = state | added if added else state
        else:
            filler.given[part.path] = objects[path] if path in objects else _referred_value(filler, referred(node))
    return held, parts


def _referred_value(filler: Filler, name: str) -> Any:
    if (key := f"/{name}") not in filler.given:
        filler.given[key] = None  # for an object that it holds and that refers back to it
        filler.given[key] = plain_value(filler, name)
    return filler.given[key]


def _build(filler: Filler, held: Held, live: Any) -> Any:
    if len(held.versions) == 1 or not _is_union(filler.catalog, held):
        return filler.build(held, live)
    lent = live if isinstance(live, Mapping) else {}
    union: Any = OrderedDict((key, filler.build(entry, lent.get(key))) for key, entry in held.entries().items())
    union._metadata = filler.layer_versions(held)
    return union


def match_stateful(match: Match, item: LiveItem, restored: set[int], once: set[int], world_size: int) -> None:
    """`restored` has the `id` of each item that is, and `once` of each that only one wrapper holds."""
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
    delegated = Delegated(once)
    if saved.kind == "optimizer":
        value = plain_value(match.filler, item.name)
    else:
        held = catalog.item(item.name, own=True)
        # Its own state shows where tensors belong. It is asked only then, since asking can start a loader's workers.
        raw = msgspec.json.encode(held.versions[0][0])
        lends = any(tag in raw for tag in (b'"dataclass"', b'"enum"', b'"namedtuple"', b'"derived"', b'"OmegaConf"'))
        lends = lends or any(True for node, _ in held.versions for _ in tensor_nodes(node, ""))
        held = _settled(match.filler, held, item.objects, delegated)[0] if refers(catalog, item.name) else held
        value = match.filler.build(held, live.state_dict() if lends else None, match.filler.as_object_state)
    if isinstance(live, Loader):
        try:
            live.check_state_dict(value)
        except MismatchError as error:
            match.problem(f"{item.name}: {error}")
    match.changes.append((item.name, functools.partial(delegated.load, functools.partial(load_state, item, value))))


def match_value(match: Match, item: LiveItem, state: MutableMapping[str, Any], place: tuple[int, int]) -> None:
    filler, held = match.filler, match.filler.catalog.item(item.name, own=True)
    is_optimizer = filler.catalog.items[item.name].kind == "optimizer"
    if not is_optimizer and (item.objects or refers(filler.catalog, item.name)):
        held = _match_objects(match, item, held, place)
    if is_optimizer:
        value = plain_value(filler, item.name)
    elif (
        tag_of(held.versions[0][0]) in GENERATOR_TAGS and not held.replicated and len(filler.catalog.parts) != place[1]
    ):
        value = _generator_elsewhere(match, held, item.value, place)
    elif match.options.exclude and (kept := _kept(match, held, item)):
        value = _all_but(filler, held, item.value, kept)
    else:
        value = _build(filler, held, item.value)
    if item.replicated or item.per_rank:
        match.changes.append((item.name, functools.partial(_replace, item, value)))
    elif value is not item.value:
        if not isinstance(state, MutableMapping):
            raise UsageError(f"cannot replace {item.name} in a {type(state).__name__}; pass the state as a dict")
        match.changes.append((item.name, functools.partial(state.__setitem__, item.name, value)))


def _match_objects(match: Match, item: LiveItem, held: Held, place: tuple[int, int]) -> Held:
    """The objects inside a value are items of their own, but a `PerRank` of plain data is restored from here."""
    filler = match.filler
    held, parts = _settled(filler, held, item.objects)
    for path, each in item.objects.items():
        name, part = "/".join((item.name, *path)), parts.get(path)
        is_plain = not is_stateful(inside(each))
        if part is None or is_plain == (tag_of(part.versions[0][0]) in REFERENCES):
            if path[0] not in _kept(match, held, item):
                saved = "nothing" if part is None else "an object" if is_plain else "plain data"
                match.problem(f"{printable(name)} is a {type(each).__name__} here, but {saved} was saved in its place")
        elif is_plain and not match.excludes(name):
            _match_per_rank(match, LiveItem(name, "value", each.value, False, each), part, place)
    return held


def _match_per_rank(match: Match, item: LiveItem, held: Held, place: tuple[int, int]) -> None:
    if is_merged(match.filler.catalog, place):
        _merge(match, item, held.ranks, lambda filler: filler.build(held, item.value), place)
    else:
        value = match.filler.build(held, item.value)
        match.changes.append((item.name, functools.partial(_replace, item, value)))


def _kept(match: Match, held: Held, item: LiveItem) -> set[str]:
    """The entries of a saved dict that are excluded, and of those that only the live one has, its objects."""
    saved = [names for node, _ in held.versions if (names := names_in(node)) is not None]
    keys = set().union(*saved, (path[0] for path in item.objects)) if saved else ()
    return {key for key in keys if match.excludes(f"{held.path}/{key}")}


def _all_but(filler: Filler, held: Held, live: Any, kept: set[str]) -> Any:
    """A saved dict, with the live entries in place of those that are `kept`."""
    lent = entries_of(live)
    ours = {key: lent[key] for key in kept if key in lent}
    if tag_of(held.versions[0][0]) not in ("derived", "OmegaConf"):
        return ours | {
            key: filler.build(each, lent.get(key)) for key, each in held.entries().items() if key not in kept
        }
    versions = [
        (_replaced(node, kept, {key: f"{held.path}/{key}" for key in ours}), ranks) for node, ranks in held.versions
    ]
    filler.given |= {f"{held.path}/{key}": each for key, each in ours.items()}
    return filler.build(held._replace(versions=versions), live)


def _replaced(node: Node, kept: set[str], given: dict[str, str]) -> Node:
    if type(node) is not dict:
        return [node[0], _replaced(node[1], kept, given), *node[2:]]
    entries = {key: each for key, each in node.items() if key in given or key not in kept}
    return entries | {key: ["given", name] for key, name in given.items()}


def _generator_elsewhere(match: Match, held: Held, live: Any, place: tuple[int, int]) -> Any:
    """At another world size, a rank keeps its own stream if it saved one that no lower rank has."""
    own = [version for version in held.versions if min(version[1]) == place[0]]
    generator = match.filler.build(held._replace(versions=own or held.versions[:1]), live)
    if not own:
        seed = rng.derive_seed(msgspec.json.encode([held.path, held.versions[0][0]]), *place)
        match.changes.append((held.path, functools.partial(rng.reseed, generator, seed)))
        match.note(f"{held.path} has a new stream on this rank; save it as Replicated(...) if all ranks share one")
    return generator


def _is_union(catalog: Catalog, held: Held) -> bool:
    """Whether the ranks may hold different names of an item, as pipeline stages do."""
    trees = [names_in(node) for node, _ in held.versions]
    return catalog.items[held.path].kind == "module" or all(
        tree is not None and all(tag_of(node) in TENSOR_TAGS + SUBCLASS_TAGS for node in tree.values())
        for tree in trees
    )
