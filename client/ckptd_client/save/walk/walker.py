"""One pass over a state at the moment of a save: its values as trees, and its tensors by name."""

import contextlib
import logging
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import msgspec
import torch
from torch import nn
from torch.optim import Optimizer

from ckptd.errors import UnsupportedError, some
from ckptd.format.metadata import Item
from ckptd.format.values import Encoder, Node
from ckptd_client.runtime import _torch, loans
from ckptd_client.runtime.subclasses import is_flattened
from ckptd_client.runtime.tensors import DTYPE_NAMES, PLAIN
from ckptd_client.save.deferral import SMALLEST, Deferrable, Obstacle, Span
from ckptd_client.save.walk.collector import Collector
from ckptd_client.save.walk.leaves import BUFFER, FROZEN, TRAINABLE, VALUE, Leaf, Section
from ckptd_client.save.walk.optimizer import OptimizerWalk, is_ready_made, raw
from ckptd_client.save.walk.subclasses import encode_parts, first_leaf
from ckptd_client.state import rng
from ckptd_client.state.adapters import deepspeed
from ckptd_client.state.adapters.shown import Shown
from ckptd_client.state.engines import Engines
from ckptd_client.state.items import LiveItem, state_of
from ckptd_client.state.naming import module_state, name_module
from ckptd_client.state.optimizers import state_holder
from ckptd_client.state.placement import Placement, Placements, replicated_over
from ckptd_client.state.wrappers import with_inner

log = logging.getLogger("ckptd")


class Walked(msgspec.Struct):
    leaves: list[Leaf]
    tensors: list[torch.Tensor]
    state_dicts: set[str]
    """The paths of the values that a module's `state_dict` has made."""
    items: dict[str, Item] = {}
    rng: bytes = b"null"
    devices: set[torch.device] = set()
    optimizers: list[Optimizer] = []
    """Those that run step hooks."""
    deferrable: Deferrable = msgspec.field(default_factory=Deferrable)
    stepped: set[int] = set()
    """The leaves of the parameters that only `optimizers` step."""


class _ModuleNames(NamedTuple):
    """What a module's state_dict keys mean. It holds for as long as they stay the same."""

    module: weakref.ref[nn.Module]
    keys: list[str]
    entries: list[tuple[str, str, Placement | None]]
    """Each key's bare name, path, and placement if it is a parameter."""
    attributes: Node
    rescaled: set[str]
    ddp: list[weakref.ref[nn.Module]]


class Walker:
    def __init__(self, ranks: Iterable[int], *, solo: bool, defer: bool) -> None:
        self._everyone = replicated_over(list(ranks))
        self._solo, self._defer = solo, defer
        self._placements = Placements()
        self._modules: dict[str, _ModuleNames] = {}
        self._sections: dict[str, Section] = {}
        self._engines = Engines()
        self._has_warned = False

    def walk(self, state: Mapping[str, Any], then: Callable[[list[LiveItem], Walked], None] | None = None) -> Walked:
        """`then` is called while the items are still shown without their engines."""
        loans.settle()  # another client's
        shown = self._engines.show(state, with_inner)
        with shown.in_place() as items:
            walked, spans = self._walk(items, [*state, *(item.name for item in items if item.within)], shown)
            if then:
                then(items, walked)
            for span in spans if self._defer else ():
                walked.deferrable.add(span, walked.tensors)
        return walked

    def _walk(self, items: list[LiveItem], order: list[str], shown: Shown) -> tuple[Walked, list[Span]]:
        collector = Collector(self._placements, solo=self._solo, sections=self._sections)
        walked = Walked(collector.leaves, collector.tensors, collector.state_dicts)
        optimizers = OptimizerWalk(items, collector, shown.finer_masters(), solo=self._solo, defer=self._defer)
        trees, needs = {}, {}
        with rng.undisturbed() if any(item.may_draw for item in items) else contextlib.nullcontext():
            for item in items:
                collector.purpose, collector.placement = VALUE, self._everyone if item.replicated else None
                collector.references, first = item.references, len(walked.leaves)
                trees[item.name] = raw(self._item(item, collector, optimizers, {} if self._solo else shown.shares))
                needs[item.name], collector.needs = sorted(collector.needs), set()
                if self._defer and is_ready_made(item):
                    large = (each.nbytes for each in walked.tensors[first:] if each.nbytes >= SMALLEST)
                    walked.deferrable.kept[item.name, Obstacle.READY_MADE] = sum(large)
        if deepspeed.in_use():
            pairs = zip(walked.leaves, walked.tensors, strict=True)
            self._engines.deepspeed.refuse_hollow({leaf.name: tensor for leaf, tensor in pairs if leaf.shape == (0,)})
        lacking = optimizers.lacking_gradients()
        self._warn(lacking)
        encoded = {
            item.name: _describe(item, trees[item.name], item.name in lacking, needs[item.name]) for item in items
        }
        walked.items = {name: encoded[name] for name in order if name in encoded}
        walked.optimizers, walked.stepped = optimizers.hooked, optimizers.stepped - optimizers.unhooked
        if any(_torch.averages_now_and_then(item.value) for item in items):
            walked.leaves[:] = [msgspec.structs.replace(leaf, drifts=True) for leaf in walked.leaves]
        walked.devices = {leaf.device for leaf in walked.leaves}
        streams = rng.get_streams(rng.rank_gpus(walked.devices, alone=not self._everyone))
        walked.rng = msgspec.json.encode(Encoder().encode(streams, "the RNG state"))
        return walked, optimizers.spans

    def _item(self, item: LiveItem, collector: Collector, optimizers: OptimizerWalk, shares: Mapping[int, Any]) -> Node:
        first = len(collector.leaves)
        if item.kind == "module":
            tree = self._module(item, collector, shares)
            if wrappers := self._modules[item.name].ddp:
                optimizers.ddp[item.name] = [each() for each in wrappers]
            collector.link_views(len(collector.leaves))  # a module is filled in place, and so keeps its own
            return tree
        if item.kind == "optimizer":
            tree = optimizers.encode(item)
        else:
            tree = collector.encode(item.value if item.kind == "value" else state_of(item), item.name)
        collector.link_views(first)
        return tree

    def _warn(self, lacking: dict[str, str]) -> None:
        if lacking and not self._has_warned:
            self._has_warned = True
            log.warning(
                "ckptd: %s has gradients that may await a step and cannot be saved, since %s. "
                "A resume from between the micro-batches of a step will lack them",
                some(lacking),
                next(iter(lacking.values())),
            )

    def _module(self, item: LiveItem, collector: Collector, shares: Mapping[int, Any]) -> Node:
        known, naming = self._modules.get(item.name), None
        if not known or known.module() is not item.value:
            # Before state_dict, which would hide that a module lies inside FSDP1.
            known, naming = None, name_module(item.value, item.name)
        entries = module_state(item.value)
        if not known or known.keys != list(entries):
            naming = naming or name_module(item.value, item.name)
            if not all(type(key) is str and key.isprintable() for key in entries):
                raise UnsupportedError(f"the state_dict of {item.name} has a key that is not printable text")
            names = [(n, f"{item.name}/{n}", naming.replicated.get(n)) for n in naming.bare_keys(entries, item.name)]
            versions = getattr(entries, "_metadata", {})
            unusual = {naming.layer(key): value for key, value in versions.items() if value != {"version": 1}}
            attributes = collector.encode({"_metadata": unusual} if unusual else None, item.name)
            known = self._modules[item.name] = _ModuleNames(
                weakref.ref(item.value),
                list(entries),
                names,
                attributes,
                naming.rescaled(),
                [*map(weakref.ref, naming.ddp)],
            )
        declared, values = collector.placement, list(entries.values())
        values = [shares.get(id(each), each) for each in values] if shares else values
        tree, places = collector.section(
            item.name, (known, declared), values, lambda: _encode_module(known, values, declared, collector), bare=True
        )
        parameters = {id(values[place]): each for place, each in places.items()}
        if shares:
            parameters = parameters | {
                real: parameters[id(each)] for real, each in shares.items() if id(each) in parameters
            }
        named = collector.parameter_names  # in which the first path stays
        named |= parameters | {each: named[each] for each in parameters.keys() & named.keys()}
        return ["OrderedDict", tree, known.attributes]


def _describe(item: LiveItem, tree: msgspec.Raw, lacks_gradients: bool, needs: list[str]) -> Item:
    kind = type(state_holder(item.value, item.name) if item.kind == "optimizer" else item.value)
    return Item(
        item.kind, tree, f"{kind.__module__}.{kind.__name__}", item.replicated, lacks_gradients, needs, item.within
    )


def _encode_module(
    names: _ModuleNames, values: list[Any], declared: Placement | None, collector: Collector
) -> tuple[msgspec.Raw, dict[int, tuple[str, int]]]:
    """A state_dict's tree, and the first path and the leaf of each parameter, by its place in `values`."""
    tree, parameters = {}, dict[int, tuple[int, tuple[str, int]]]()
    collector.placement = None
    for place, ((name, path, placement), value) in enumerate(zip(names.entries, values, strict=True)):
        if type(value) not in PLAIN and is_flattened(value):
            learned = isinstance(value, nn.Parameter)
            purpose = BUFFER if not learned else TRAINABLE if value.requires_grad else FROZEN
            tree[name] = encode_parts(collector, value, path, purpose, (placement or declared) if learned else None)
            if learned:
                parameters.setdefault(id(value), (place, (path, first_leaf(collector, value, path))))
            continue
        dense = isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested
        if not dense or value.dtype not in DTYPE_NAMES:
            collector.purpose = BUFFER if isinstance(value, torch.Tensor) else VALUE
            tree[name] = collector.encode(value.detach() if isinstance(value, nn.Parameter) else value, path)
            continue
        if isinstance(value, nn.Parameter):
            index = collector.add(value, path, TRAINABLE if value.requires_grad else FROZEN, placement or declared)
            parameters.setdefault(id(value), (place, (path, index)))
        else:
            index = collector.add(value, path, VALUE if name.endswith("_extra_state") else BUFFER, None)
        tree[name] = ["tensor", collector.leaves[index].name]
        if name in names.rescaled:
            collector.leaves[index] = msgspec.structs.replace(collector.leaves[index], drifts=True)
        if type(value) not in PLAIN:  # a state_dict drops the attributes of plain tensors, which frameworks fill
            collector.purpose = BUFFER
            tree[name] = collector.with_attributes(tree[name], value, path)
    return raw(tree), dict(parameters.values())
