"""One pass over a state at the moment of a save: its values as trees, and its tensors by name."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import torch
from torch import nn
from torch.optim import Optimizer

from ckptd.errors import UnsupportedError
from ckptd.format.metadata import Item
from ckptd.format.values import Encoder, Node
from ckptd_client import _torch, gate, rng
from ckptd_client.collector import BUFFER, FROZEN, OPTIMIZER, TRAINABLE, VALUE, Collector, Leaf, Section
from ckptd_client.items import LiveItem, live_items
from ckptd_client.naming import loose_parameters, name_module
from ckptd_client.optimizers import parameters_of, read_optimizer, state_holder
from ckptd_client.placement import Placement, Placements, flat_parameters, replicated_over


@dataclass
class Walked:
    leaves: list[Leaf]
    tensors: list[torch.Tensor]
    items: dict[str, Item] = field(default_factory=dict)
    rng: bytes = b"null"
    devices: set[torch.device] = field(default_factory=set)
    optimizers: list[Optimizer] = field(default_factory=list)
    deferrable: set[int] = field(default_factory=set)
    """The leaves that only a gate on one of `gated` leads to."""
    gated: list[Optimizer] = field(default_factory=list)
    stepped: set[int] = field(default_factory=set)
    """The leaves of the optimizers' parameters."""


class _ModuleNames(NamedTuple):
    """What a module's state_dict keys mean. It holds for as long as they stay the same."""

    module: weakref.ref[nn.Module]
    keys: list[str]
    entries: list[tuple[str, str, Placement | None]]
    """Each key's bare name, path, and placement if it is a parameter."""
    attributes: Node


class Walker:
    def __init__(self, ranks: Iterable[int], *, solo: bool, defer: bool) -> None:
        self._everyone = replicated_over(list(ranks))
        self._solo, self._defer = solo, defer
        self._placements = Placements()
        self._modules: dict[str, _ModuleNames] = {}
        self._sections: dict[str, Section] = {}

    def walk(self, state: Mapping[str, Any]) -> Walked:
        items = live_items(state)
        collector = Collector(self._placements, solo=self._solo, sections=self._sections)
        walked = Walked(collector.leaves, collector.tensors)
        foreign = any(
            item.kind == "stateful" and not type(item.value).__module__.startswith("torch.") for item in items
        )
        encoded = {}
        with rng.undisturbed() if foreign else contextlib.nullcontext():
            for item in items:
                collector.purpose, collector.placement = VALUE, self._everyone if item.replicated else None
                tree = _raw(self._item(item, items, collector, walked))
                kind = type(state_holder(item.value, item.name) if item.kind == "optimizer" else item.value)
                encoded[item.name] = Item(item.kind, tree, f"{kind.__module__}.{kind.__name__}", item.replicated)
        walked.items = {name: encoded[name] for name in state}
        walked.devices = {leaf.device for leaf in walked.leaves}
        streams = rng.get_streams(rng.rank_gpus(walked.devices, alone=not self._everyone))
        walked.rng = msgspec.json.encode(Encoder().encode(streams, "the RNG state"))
        return walked

    def _item(self, item: LiveItem, items: list[LiveItem], collector: Collector, walked: Walked) -> Node:
        if item.kind == "module":
            return self._module(item, collector)
        if item.kind == "optimizer":
            return self._optimizer(item, items, collector, walked)
        return collector.encode(item.value if item.kind == "value" else item.value.state_dict(), item.name)

    def _module(self, item: LiveItem, collector: Collector) -> Node:
        known, naming = self._modules.get(item.name), None
        if not known or known.module() is not item.value:
            # Before state_dict, which under FSDP1 would start a collective.
            known, naming = None, name_module(item.value, item.name)
        entries = module_state(item.value)
        if not known or known.keys != list(entries):
            naming = naming or name_module(item.value, item.name)
            if not all(type(key) is str and key.isprintable() for key in entries):
                raise UnsupportedError(f"the state_dict of {item.name} has a key that is not printable text")
            names = [(n, f"{item.name}/{n}", naming.replicated.get(n)) for n in naming.bare_keys(entries, item.name)]
            versions = getattr(entries, "_metadata", {})
            unusual = {naming.bare(f"{key}.")[:-1]: value for key, value in versions.items() if value != {"version": 1}}
            attributes = collector.encode({"_metadata": unusual} if unusual else None, item.name)
            known = self._modules[item.name] = _ModuleNames(weakref.ref(item.value), list(entries), names, attributes)
        declared, values = collector.placement, list(entries.values())
        tree, parameters = collector.section(
            item.name, (known, declared), values, lambda: _encode_module(known, values, declared, collector)
        )
        collector.parameter_names = parameters | collector.parameter_names
        return ["OrderedDict", tree, known.attributes]

    def _optimizer(self, item: LiveItem, items: list[LiveItem], collector: Collector, walked: Walked) -> Node:
        optimizer, declared = item.value, collector.placement
        holder = state_holder(optimizer, item.name)
        if self._solo and holder is not optimizer and self._everyone:
            collector.refuse(optimizer, item.name, "it is sharded, and with solo=True only rank 0 saves")
        # Before this walk takes references of its own.
        alone = gate.sole_owned(holder) if self._defer else set()
        owned, settings, loose, extra = read_optimizer(optimizer, item.name)
        keys, unnamed = self._parameter_keys(item, items, collector)
        first, leaves = len(collector.leaves), collector.leaves
        states = {key: owned[parameter] for parameter, (key, _) in keys.items() if parameter in owned}
        shared = {key: (leaves[i].placement or declared) if holder is optimizer else None for key, i in keys.values()}
        encode = functools.partial(_encode_states, item.name, states, shared, collector)
        if set(map(type, states.values())) == {dict}:
            values = list(itertools.chain.from_iterable(map(dict.values, states.values())))
            state = collector.section(
                item.name, (shared, list(states), list(map(list, states.values()))), values, encode
            )
        else:
            state = encode()
        deferrable = {i for i in range(first, len(leaves)) if id(collector.tensors[i]) in alone} if alone else set()
        walked.stepped.update(index for _, index in keys.values())
        walked.optimizers.append(optimizer)
        walked.deferrable |= deferrable
        walked.gated += [holder] if deferrable else []
        collector.purpose, collector.placement = VALUE, None
        groups = [
            {
                "settings": collector.encode(each, f"{item.name}/param_groups/{index}"),
                "params": ["list", *(keys[id(parameter)][0] for parameter in group["params"])],
            }
            for index, (each, group) in enumerate(zip(settings, optimizer.param_groups, strict=True))
        ]
        return {
            "state": state,
            "param_groups": ["list", *groups],
            "params": unnamed,
            "loose": collector.encode(loose, f"{item.name}/state"),
            "extra": collector.encode(extra, item.name),
            "partitioned": holder is not optimizer,
        }

    def _parameter_keys(
        self, item: LiveItem, items: list[LiveItem], collector: Collector
    ) -> tuple[dict[int, tuple[str, int]], dict[str, Node]]:
        """Each parameter's key and leaf, by `id`, and the values of those that are in no module's state_dict.

        Those are saved with the optimizer, since nothing else may keep what they have learned. Where no item gives
        them a name, they are numbered in order.
        """
        keys: dict[int, tuple[str, int]] = {}
        unnamed: dict[str, Node] = {}
        others: dict[int, str] | None = None
        for parameter in parameters_of(item.value):
            if id(parameter) in keys:
                continue
            if named := collector.parameter_names.get(id(parameter)):
                keys[id(parameter)] = named
                continue
            if others is None:
                others = {id(each): path for path, each in reversed(list(_all_parameters(items)))}
            key = others.get(id(parameter), f"#{len(unnamed)}")
            if _torch.is_flat_parameter(parameter):
                raise flat_parameters(f"{item.name}/params/{key}")
            purpose = TRAINABLE if parameter.requires_grad else FROZEN
            index = collector.add(parameter, f"{item.name}/params/{key}", purpose, collector.placement)
            keys[id(parameter)], unnamed[key] = (key, index), ["tensor", collector.leaves[index].name]
        return keys, unnamed


def _encode_module(
    names: _ModuleNames, values: list[Any], declared: Placement | None, collector: Collector
) -> tuple[msgspec.Raw, dict[int, tuple[str, int]]]:
    """A state_dict's tree, and the first path and the leaf of each parameter, by `id`."""
    tree, parameters = {}, dict[int, tuple[str, int]]()
    collector.placement = None
    for (name, path, placement), value in zip(names.entries, values, strict=True):
        if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
            collector.purpose = BUFFER if isinstance(value, torch.Tensor) else VALUE
            tree[name] = collector.encode(value.detach() if isinstance(value, nn.Parameter) else value, path)
            continue
        if isinstance(value, nn.Parameter):
            index = collector.add(value, path, TRAINABLE if value.requires_grad else FROZEN, placement or declared)
            parameters.setdefault(id(value), (path, index))
        else:
            index = collector.add(value, path, VALUE if name.endswith("_extra_state") else BUFFER, None)
        tree[name] = ["tensor", collector.leaves[index].name]
    return _raw(tree), parameters


def _encode_states(
    item: str, states: dict[str, Any], shared: dict[str, Placement | None], collector: Collector
) -> msgspec.Raw:
    """The state of each of an optimizer's parameters, which is placed as that parameter is."""
    tree: dict[str, Node] = {}
    collector.purpose = OPTIMIZER
    for key, state in states.items():
        path, like = f"{item}/state/{key}", shared[key]
        if not like or not like.box or type(state) is not dict or not all(type(name) is str for name in state):
            collector.placement = None if like and like.box else like
            tree[key] = collector.encode(state, path)
            continue
        # Beside a DTensor, a plain counter is the same on the whole mesh, but any other plain tensor is a rank's own.
        tree[key], everywhere = {}, Placement(like.group, like.group)
        for name, value in state.items():
            collector.placement = everywhere if getattr(value, "ndim", None) == 0 else None
            tree[key][name] = collector.encode(value, f"{path}/{name}")
    return _raw(tree)


def _raw(tree: Node) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(tree))


def _all_parameters(items: list[LiveItem]) -> Iterator[tuple[str, torch.Tensor]]:
    """With those that a module shows in its state_dict in some other form, or not at all."""
    for item in items:
        if item.kind == "module":
            yield from ((f"{item.name}/{name}", each) for name, each in name_module(item.value, item.name).parameters())
        elif item.kind == "value":
            yield from loose_parameters(item.value, item.name)


def module_state(module: nn.Module) -> dict[str, Any]:
    """A module's state_dict, with the parameters themselves in it where it allows that."""
    try:
        return module.state_dict(keep_vars=True)
    except TypeError:  # an override that takes no arguments
        return module.state_dict()
