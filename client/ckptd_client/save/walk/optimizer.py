"""The optimizers' part of a walk: their state by parameter name, and the gradients that await their next step."""

import contextlib
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import msgspec
import torch
from torch.optim import Optimizer

from ckptd.errors import UnsupportedError
from ckptd.format.values import Node
from ckptd_client.runtime import _torch, fsdp, fsdp1
from ckptd_client.runtime.subclasses import is_flattened
from ckptd_client.runtime.tensors import PLAIN
from ckptd_client.save import deferral
from ckptd_client.save.walk.collector import Collector
from ckptd_client.save.walk.leaves import FROZEN, GRADIENT, OPTIMIZER, TRAINABLE, VALUE
from ckptd_client.save.walk.subclasses import encode_parts, first_leaf
from ckptd_client.state import gradients, partitions
from ckptd_client.state.adapters import torchao
from ckptd_client.state.flat import FlatOptimizer
from ckptd_client.state.items import LiveItem
from ckptd_client.state.naming import loose_parameters, name_module
from ckptd_client.state.optimizers import Contents, groups_of, parameters_of, read_optimizer, state_holder
from ckptd_client.state.placement import Placement, flat_parameters

Keys = dict[int, tuple[str, int]]
"""Each parameter's key and leaf, by `id`."""

_READY_MADE = "its optimizer is not in the state as a live object"


class OptimizerWalk:
    def __init__(
        self,
        items: list[LiveItem],
        collector: Collector,
        masters: Mapping[int, torch.Tensor],
        *,
        solo: bool,
        defer: bool,
    ) -> None:
        self._masters = masters
        self._items, self._collector, self._solo, self._defer = items, collector, solo, defer
        self._optimizers = [item.value for item in items if item.kind == "optimizer"]
        self.ddp: dict[str, list[Any]] = {}
        """The DDP wrappers in each module that has any."""
        self.spans: list[deferral.Span] = []
        self.hooked = [each for each in map(_hook_holder, self._optimizers) if _torch.runs_hooks(each)]
        self.stepped: set[int] = set()
        self.unhooked: set[int] = set()
        """The leaves of the parameters of those in `hooked`, and of the others."""
        self._held: set[int] = set()
        self._lacking: dict[str, str] = {}
        if gradients.wanted.get():
            gradients.watch_steps()

    def encode(self, item: LiveItem) -> Node:
        collector, optimizer, declared = self._collector, item.value, self._collector.placement
        holder = state_holder(optimizer, item.name)
        flat = optimizer if isinstance(optimizer, FlatOptimizer) else None
        verdicts = deferral.survey(holder, ours=0) if self._defer and flat and flat.divided and flat.buffers else None
        contents = read_optimizer(optimizer, item.name)
        keys, unnamed = self._parameter_keys(item)
        first, leaves = len(collector.leaves), collector.leaves
        owners = {key.partition("/")[0] for key, _ in keys.values()} if self.ddp else ()
        modules = {name for name in owners if name in self.ddp}
        apart = holder is optimizer and bool(modules) and not declared and self._is_apart(item, contents, keys, modules)
        if self._solo and (flat.is_sharded if flat else holder is not optimizer):
            collector.refuse(optimizer, item.name, "it is sharded, and with solo=True only rank 0 saves")
        alike = flat.divided if flat else holder is optimizer
        shared = {key: (leaves[i].placement or declared) if alike else None for key, i in keys.values()}
        if apart:
            shared = {key: like if like and like.boxes else None for key, like in shared.items()}
        tree = {} if contents.opaque else {"state": self._states(item, contents, keys, shared)}
        state = range(first, len(leaves))
        hooked = _torch.runs_hooks(_hook_holder(optimizer))
        (self.stepped if hooked else self.unhooked).update([index for _, index in keys.values()])
        collector.purpose, collector.placement = VALUE, None
        tree |= self._engine(item.name, flat, keys) if flat else {}
        self._held.update(keys)
        groups = [
            {
                "settings": collector.encode(each, f"{item.name}/param_groups/{index}"),
                "params": ["list", *[keys[each][0] for each in map(id, group["params"])]],
            }
            for index, (each, group) in enumerate(zip(contents.settings, groups_of(optimizer), strict=True))
        ]
        first = len(leaves)
        tree |= {
            "param_groups": ["list", *groups],
            "params": unnamed,
            "loose": collector.encode(contents.loose, f"{item.name}/state"),
            "extra": {} if contents.opaque else collector.encode(contents.extra, item.name),
            "partitioned": holder is not optimizer,
        }
        if contents.opaque:
            collector.purpose, collector.placement = OPTIMIZER, declared
            tree["opaque"] = collector.encode(contents.extra, item.name)
            state = range(first, len(leaves))
        self.spans.append(deferral.Span(item.name, holder, state, verdicts))
        if like := self._sharded_like(first, keys):
            tree["like"] = like
        if apart:
            tree["idle"] = ["list", *sorted(keys[each][0] for each in partitions.idle(holder) if each in keys)]
        if flat or not gradients.wanted.get():
            return tree
        return tree | self._gradients(item, keys, modules)

    def lacking_gradients(self) -> dict[str, str]:
        """The items whose gradients await a step and have not been stored, each with the reason."""
        if not gradients.wanted.get():
            return {}
        collector, ours = (
            self._collector,
            {id(each) for one in self._optimizers for each in (one, state_holder(one, ""))},
        )
        others = (parameters_of(each) for each in gradients.known_optimizers() if id(each) not in ours)
        parameters = [each for each in itertools.chain.from_iterable(others) if id(each) not in self._held]
        if not self._optimizers and not parameters and any(map(is_ready_made, self._items)):  # before any step
            parameters = [each for item in self._items if item.kind == "module" for each in item.value.parameters()]
        if waiting := gradients.unused(parameters):
            addresses = {_torch.local_tensor(each).data_ptr() for each in waiting} - {0}
            for leaf, tensor in zip(collector.leaves, collector.tensors, strict=True):
                if tensor.data_ptr() in addresses:
                    self._lacking.setdefault(leaf.name.partition("/")[0], _READY_MADE)
        return self._lacking

    def _engine(self, item: str, flat: FlatOptimizer, keys: Keys) -> dict[str, Node]:
        """The master weights that are more than their working copies, and the counters."""
        collector, masters = self._collector, {}
        for parameter, (key, index) in keys.items():
            master, leaf = self._masters.get(parameter, flat.masters.get(parameter)), collector.leaves[index]
            if master is not None and master.dtype != leaf.dtype:
                name = collector.leaves[collector.add(master, f"{item}/masters/{key}", OPTIMIZER, None)].name
                collector.leaves[index], masters[key] = msgspec.structs.replace(leaf, master=name), ["tensor", name]
        progress = flat.progress
        if gradients.wanted.get() and (
            progress.is_accumulating() if progress else gradients.unused(parameters_of(flat.inner))
        ):
            self._lacking[item] = "its engine holds them"
        counters = collector.encode(progress.counters() if progress else {}, f"{item}/counters")
        tree = {"divided": flat.divided, "masters": masters, "counters": counters}
        return tree if flat.divided else tree | {"layout": flat.layout}

    def _states(self, item: LiveItem, contents: Contents, keys: Keys, shared: dict[str, Placement | None]) -> Node:
        states = {key: contents.owned[parameter] for parameter, (key, _) in keys.items() if parameter in contents.owned}
        by_shard = torchao.quantizes_state(item.value)
        encode = functools.partial(_encode_states, item.name, states, shared, self._collector, by_shard)
        if by_shard or set(map(type, states.values())) != {dict}:
            return encode()
        values = list(itertools.chain.from_iterable(map(dict.values, states.values())))
        structure = shared, list(states), list(map(list, states.values()))
        return self._collector.section(item.name, structure, values, encode, bare=False)

    def _is_apart(self, item: LiveItem, contents: Contents, keys: Keys, modules: Collection[str]) -> bool:
        """Whether the ranks of DDP may hold different state, so that each must save its own."""
        optimizer, knows_ranks = item.value, partitions.knows_ranks(item.value)
        wrappers = [each for name in modules for each in self.ddp[name]]
        skips = not knows_ranks and any(each.find_unused_parameters or each.static_graph for each in wrappers)
        gaps = not contents.opaque and partitions.has_gaps(optimizer, contents.owned, keys if skips else ())
        if (
            self._solo
            and not _torch.is_stock(optimizer)
            and (gaps or 0 < len(partitions.idle(optimizer)) < len(contents.owned))
        ):
            self._collector.refuse(
                optimizer, item.name, "each rank holds a part of its state, and with solo=True only rank 0 saves"
            )
        return knows_ranks or gaps or partitions.was_handed_state(optimizer) or not self._orphaned.isdisjoint(modules)

    @functools.cached_property
    def _orphaned(self) -> set[str]:
        """The modules with replicated parameters that learn, but in none of this rank's optimizers."""
        names, leaves = self._collector.parameter_names, self._collector.leaves
        rest = names.keys() - map(id, itertools.chain.from_iterable(map(parameters_of, self._optimizers)))
        found = (names[each] for each in rest)
        return {path.partition("/")[0] for path, i in found if leaves[i].purpose == TRAINABLE and leaves[i].placement}

    @functools.cached_property
    def _other_names(self) -> dict[int, str]:
        return {id(each): path for path, each in reversed(list(_all_parameters(self._items)))}

    @functools.cached_property
    def _sharded(self) -> dict[int, fsdp.Sharded] | None:
        return fsdp.sharded_parameters()

    def _sharded_like(self, first: int, keys: Keys) -> dict[str, str]:
        """For each DTensor from the leaf `first` on, a parameter by which a fresh optimizer can lay it out."""
        leaves = self._collector.leaves
        if not (sharded := [leaf for leaf in leaves[first:] if leaf.placement and leaf.placement.boxes]):
            return {}
        # Whole on every rank, it needs only the mesh.
        alike = {(leaves[i].shape, leaves[i].placement): key for key, i in keys.values()}
        meshes = {placement.group: key for (_, placement), key in alike.items() if placement and placement.boxes}
        like = {}
        for leaf in sharded:
            assert leaf.placement
            whole = not leaf.placement.is_sharded
            key = alike.get((leaf.shape, leaf.placement)) or (whole and meshes.get(leaf.placement.group))
            if not key:
                raise UnsupportedError(
                    f"cannot save {leaf.name}: it is sharded unlike any parameter of its optimizer, so a restore could "
                    "not lay it out; keep it in the state of a parameter, or in an item of its own"
                )
            like[leaf.name] = key
        return like

    def _gradients(self, item: LiveItem, keys: Keys, modules: Collection[str]) -> dict[str, Node]:
        collector, parameters = self._collector, parameters_of(item.value)
        waiting, unreduced = gradients.unused(parameters), {}
        synced = bool(modules) and all(map(_torch.has_synced_gradients, (w for m in modules for w in self.ddp[m])))
        reason = "this torch does not show which have been used" if waiting is None else None
        if (sharded := self._sharded) is None and any(map(_torch.is_dtensor, parameters)):
            reason = "this torch's FSDP2 keeps them out of sight"
        for parameter in keys.keys() & sharded.keys() if sharded else ():
            assert sharded
            gradient = sharded[parameter].unreduced_gradient()
            if sharded[parameter].is_half_reduced() or _torch.is_dtensor(gradient):
                reason = "FSDP2 has reduced them in part"
            elif gradient is not None:
                unreduced[keys[parameter][0]] = gradient
        if waiting and gradients.may_predate_marks(item.value):
            reason = "a step before Client was imported may have used them"
        if waiting and gradients.steps_unseen(item.value):
            reason = "a step that is compiled with fullgraph=True may have used them"
        if waiting and modules and not synced and (self._solo or not self._orphaned.isdisjoint(modules)):
            reason = "other ranks have their own, which DDP has not averaged yet"
        found: dict[str, Any] = {keys[id(each)][0]: each.grad for each in waiting or ()}
        if not all(map(collector.can_place, found.values())):
            reason = "they are partial sums over the ranks"
        if reason:
            self._lacking[item.name] = reason
        if reason or not (found or unreduced):
            return {}
        collector.purpose, collector.placement = GRADIENT, None
        return {"synced": synced} | {
            name: {key: collector.encode(held[key].detach(), f"{item.name}/{name}/{key}") for key in sorted(held)}
            for name, held in (("gradients", found), ("unreduced", unreduced))
        }

    def _parameter_keys(self, item: LiveItem) -> tuple[Keys, dict[str, Node]]:
        """With the values of the parameters that are in no module's state_dict.

        Those are saved with the optimizer, since nothing else may keep what they have learned. Where no item gives
        them a name, they are numbered in order.
        """
        collector, keys, unnamed = self._collector, Keys(), dict[str, Node]()
        ids = list(map(id, parameters := parameters_of(item.value)))
        with contextlib.suppress(KeyError):  # most optimizers, by the shortest way
            return dict(zip(ids, map(collector.parameter_names.__getitem__, ids), strict=True)), unnamed
        for parameter in parameters:
            if id(parameter) in keys:
                continue
            if named := collector.parameter_names.get(id(parameter)):
                keys[id(parameter)] = named
                continue
            key = self._other_names.get(id(parameter), f"#{len(unnamed)}")
            path = f"{item.name}/params/{key}"
            if fsdp1.is_flat(parameter):
                raise flat_parameters(path)
            purpose = TRAINABLE if parameter.requires_grad else FROZEN
            if is_flattened(parameter):
                unnamed[key] = encode_parts(collector, parameter, path, purpose, collector.placement)
                keys[id(parameter)] = key, first_leaf(collector, parameter, path)
                continue
            index = collector.add(parameter, path, purpose, collector.placement)
            keys[id(parameter)], unnamed[key] = (key, index), ["tensor", collector.leaves[index].name]
            if type(parameter) not in PLAIN:
                unnamed[key] = collector.with_attributes(unnamed[key], parameter, path)
        return keys, unnamed


def raw(tree: Node) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(tree))


def _hook_holder(optimizer: Optimizer) -> Optimizer:
    """An engine may step an optimizer of its own making without a call of `step`."""
    return optimizer.inner if isinstance(optimizer, FlatOptimizer) and _torch.is_stock(optimizer.inner) else optimizer


def _encode_states(
    item: str, states: dict[str, Any], shared: dict[str, Placement | None], collector: Collector, by_shard: bool
) -> msgspec.Raw:
    """The state of each of an optimizer's parameters, which is placed as that parameter is. With `by_shard`, other
    ranks may hold a subclass where this one has a plain shard."""
    tree: dict[str, Node] = {}
    collector.purpose = OPTIMIZER
    for key, state in states.items():
        path, like = f"{item}/state/{key}", shared[key]
        if not like or not like.boxes or type(state) is not dict or not all(type(name) is str for name in state):
            collector.placement = None if like and like.boxes else like
            tree[key] = collector.encode(state, path)
            continue
        # Beside a DTensor, a plain counter is the same on the whole mesh, but any other plain tensor is a rank's own.
        tree[key], everywhere = {}, like.everywhere()
        for name, value in state.items():
            collector.placement = everywhere if getattr(value, "ndim", None) == 0 else None
            if by_shard and _torch.is_dtensor(value):
                tree[key][name] = encode_parts(collector, value, f"{path}/{name}", OPTIMIZER, None)
            else:
                tree[key][name] = collector.encode(value, f"{path}/{name}")
    return raw(tree)


def _all_parameters(items: list[LiveItem]) -> Iterator[tuple[str, torch.Tensor]]:
    """With those that a module shows in its state_dict in some other form, or not at all."""
    for item in items:
        if item.kind == "module":
            yield from ((f"{item.name}/{name}", each) for name, each in name_module(item.value, item.name).parameters())
        elif item.kind == "value":
            yield from loose_parameters(item.value, item.name)


def is_ready_made(item: LiveItem) -> bool:
    return isinstance(item.value, dict) and "param_groups" in item.value
