"""Matching the objects inside an item with the items that its saved tree refers to."""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection
from typing import Any

from torch.optim import Optimizer

from ckptd.format.values import RECORD_TAGS, SEQUENCES, Node, tag_of
from ckptd.reading.catalog import Catalog, Held
from ckptd_client.restore.match.optimizer import undo_casts
from ckptd_client.state.containers import Path
from ckptd_client.state.items import LiveItem, in_order, live_item
from ckptd_client.state.wrappers import attributes_holding, inside, objects_in

REFERENCES = ("item", "state_dict")


def with_inner(catalog: Catalog, items: list[LiveItem]) -> list[LiveItem]:
    """The items of a restore, and the objects inside them under the names by which they were saved."""
    known, done, waiting = {id(item.value) for item in items}, [], deque(items)
    while waiting:
        item = waiting.popleft()
        objects = objects_in(item.value) if item.kind == "value" and not item.per_rank else {}
        if item.kind in ("value", "stateful") and not item.per_rank and refers(catalog, item.name):
            found = {path: held.versions[0][0] for path, held in split(catalog.item(item.name, own=True))[1].items()}
            if item.kind == "stateful":
                objects = _wrapped(item.value, found)
            for path in [path for path in found if path in objects and id(inside(objects[path])) not in known]:
                inner = live_item(referred(found[path]), objects[path])
                if inner.kind != "value":
                    known.add(id(inner.value))
                    waiting.append(inner._replace(within="/".join((item.within or item.name, *path))))
        done.append(item._replace(objects=objects))
    return in_order(done)


def refers(catalog: Catalog, name: str) -> bool:
    return name in catalog.items and "item" in catalog.items[name].needs


def referred(reference: Node) -> str:
    return str(reference[1 if reference[0] == "item" else 2])


def split(held: Held, paths: Collection[Path] = ()) -> tuple[Held, dict[Path, Held]]:
    """A value with `given` nodes in place of its references and of what is at `paths`, and what they stand for."""
    found: dict[Path, Held] = {}

    def without(node: Node, path: Path, ranks: frozenset[int]) -> Node:
        tag = tag_of(node)
        if tag == "state_dict":  # what the wrapper has added to it may be another
            node = [tag, within(node[1], path, ranks), *node[2:]]
        if tag in REFERENCES or path in paths:
            part = found.setdefault(path, Held("/".join((held.path, *path)), [], held.replicated))
            part.versions.append((node, ranks))
            return ["given", part.path]
        return within(node, path, ranks)

    def within(node: Node, path: Path, ranks: frozenset[int]) -> Node:
        tag = tag_of(node)
        if type(node) is dict:
            return {key: without(each, (*path, key), ranks) for key, each in node.items()}
        if tag == "pairs":
            return [
                without(each, (*path, str(node[i - 1])), ranks) if i and not i % 2 else each
                for i, each in enumerate(node)
            ]
        if tag in SEQUENCES:
            return [tag, *(without(each, (*path, str(i)), ranks) for i, each in enumerate(node[1:]))]
        return [tag, within(node[1], path, ranks), *node[2:]] if tag in (*RECORD_TAGS, "deque") else node

    return held._replace(versions=[(without(node, (), ranks), ranks) for node, ranks in held.versions]), found


def held_once(items: list[LiveItem]) -> set[int]:
    """The `id` of each object to which one item is the only way."""
    holders = Counter(id(inside(each)) for item in items for each in item.objects.values())
    return {id(item.value) for item in items if item.within and holders[id(item.value)] == 1}


class Delegated:
    """The state_dicts that a wrapper hands on to its modules and optimizers, which have been restored by then.

    An optimizer that is its `own` is first put back as it was, since the wrapper decides what of it to load.
    """

    def __init__(self, own: Collection[int]) -> None:
        self._own = own
        self._waiting: list[tuple[dict[str, Any], Any]] = []
        self._earlier: list[tuple[Optimizer, list[dict[Any, Any]]]] = []

    def state_of(self, owner: Any, added: dict[str, Any]) -> dict[str, Any]:
        """It has only the entries that the wrapper `added`, until `load`."""
        if isinstance(owner, Optimizer) and id(inside(owner)) in self._own:
            self._earlier.append((owner, list(map(dict, _mappings(owner)))))
        self._waiting.append((dict(added) if isinstance(owner, Optimizer) else OrderedDict(added), owner))
        return self._waiting[-1][0]

    def load(self, load: Callable[[], object]) -> None:
        restored = []
        for state, owner in self._waiting:
            state.update(whole := owner.state_dict())
            if isinstance(owner, Optimizer):
                restored.append((owner, {key: dict(each) for key, each in owner.state.items() if type(each) is dict}))
            else:
                vars(state).update(getattr(whole, "__dict__", {}))
        for optimizer, copies in self._earlier:
            for live, earlier in zip(_mappings(optimizer), copies, strict=True):
                live.clear()
                live.update(earlier)
        load()
        for optimizer, before in restored:
            undo_casts(optimizer, before)


def _mappings(optimizer: Optimizer) -> list[dict[Any, Any]]:
    return [optimizer.state, *optimizer.param_groups]


def _wrapped(wrapper: Any, references: dict[Path, Node]) -> dict[Path, Any]:
    held = objects_in(wrapper.state_dict()) if any(node[0] == "item" for node in references.values()) else {}
    attributes = attributes_holding(wrapper)
    where = {path: tuple(node[3][1:]) for path, node in references.items() if node[0] == "state_dict"}
    found = {path: each for path, each in held.items() if path in references}
    return found | {path: attributes[at] for path, at in where.items() if at in attributes}
