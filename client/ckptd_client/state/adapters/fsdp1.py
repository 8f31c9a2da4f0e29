"""FSDP1: its flat parameters as slices of the original ones, and the tensors of its sharded state_dicts."""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ckptd.errors import UnsupportedError, printable
from ckptd.format.boxes import Box
from ckptd.format.meshes import Mesh, as_runs
from ckptd_client.runtime import fsdp1
from ckptd_client.runtime.owners import census
from ckptd_client.runtime.slices import Slice
from ckptd_client.runtime.tensors import PLAIN
from ckptd_client.state.adapters.shown import Shown, stand_in
from ckptd_client.state.flat import Buffer, FlatOptimizer, Member
from ckptd_client.state.optimizers import groups_of, parameters_of
from ckptd_client.state.placement import Grid, Placement


class Adapter:
    def __init__(self) -> None:
        self._without: dict[str, weakref.ref[nn.Module]] = {}
        """By item, the modules that had no wrapper in them. Most programs that import FSDP have none."""
        self._census = 0

    def show(self, shown: Shown) -> None:
        buffers: dict[int, Buffer] = {}
        units: dict[int, None] = {}
        if (count := census(kinds := fsdp1.wrappers())) != self._census:
            self._without, self._census = {}, count
        for index, item in enumerate(shown.items) if kinds else ():
            if item.kind == "module" and not (item.name in self._without and self._without[item.name]() is item.value):
                bare, wrappers = shown.unwrap(item.value, kinds)
                if "viewed" in vars(bare):  # an Adapter has the model's children, but not the wrapper around them all
                    wrappers = shown.unwrap(vars(bare).get("wrapper", bare), kinds)[1]
                shown.items[index] = item._replace(value=bare)
                if not wrappers:
                    self._without[item.name] = weakref.ref(bare)
                for wrapper in wrappers:
                    if id(wrapper) not in units and (unit := fsdp1.Unit.of(wrapper)):
                        units[id(wrapper)] = None
                        buffers |= _show_unit(shown, unit, wrapper.module, item.name)
            elif buffers and item.kind == "optimizer" and any(id(p) in buffers for p in parameters_of(item.value)):
                stepped = [group["params"] for group in groups_of(item.value)]
                shown.items[index] = item._replace(value=FlatOptimizer(item.value, stepped, buffers))


def _show_unit(shown: Shown, unit: fsdp1.Unit, wrapped: nn.Module, item: str) -> dict[int, Buffer]:
    if obstacle := unit.obstacle():
        raise UnsupportedError(f"{item} has FSDP1 with {obstacle}, which ckptd cannot place; use FSDP2's fully_shard")
    grid, members, buffers = Grid.of(unit.shards, unit.replicas), [], {}
    own = shown.parameters(wrapped)
    for name in [name for name, parameter in own.items() if parameter is unit.parameter]:
        del own[name]
    for places, shape, offset, original in unit.originals():
        placement, start, stop = grid.place(shape, (offset, len(unit.shard) or 1))
        local = unit.shard[start:stop]
        parameter = stand_in(local, shape, placement, unit.shard if original is None else original)
        members.append(Member(parameter, placement, start, stop))
        for module, name in places:
            shown.parameters(module)[name] = parameter
            if name in vars(module):  # a view of a gathered copy, which may have been freed
                shown.swap(vars(module), name, parameter)
        if original is None:
            parameter.requires_grad_(unit.parameter.requires_grad)
        else:
            elements = local if unit.shards else local.view(shape)
            buffers[id(original)] = Buffer(original, elements, [Member(parameter, placement, 0, stop - start)])
    shown.after_restore.append(unit.drop_gathered)
    return buffers or {id(unit.parameter): Buffer(unit.parameter, unit.shard, members)}


def as_slice(tensor: Any, path: str) -> Any:
    """For a `ShardedTensor`. Anything else is returned as it is."""
    if type(tensor) in PLAIN or not isinstance(tensor, fsdp1.sharded_tensors()):
        return tensor
    sharded: Any = tensor
    ranks, shape = dist.get_process_group_ranks(fsdp1.process_group(sharded)), tuple(sharded.size())
    mesh, shards = Mesh((len(ranks),), ((0, 0),)), [each for each in sharded.local_shards() if each.tensor.numel()]
    boxes = mesh.boxes(shape, None, ranks.index(dist.get_rank()))
    held = [Box(tuple(each.metadata.shard_offsets), tuple(each.tensor.shape)) for each in shards]
    if held != [box for box in boxes if box.size]:
        raise UnsupportedError(
            f"{printable(path)} is a ShardedTensor that is not cut along its first dimension, as FSDP1 cuts them; "
            "use a DTensor"
        )
    local = shards[0].tensor.detach() if shards else torch.empty(0, dtype=sharded.dtype, device="cpu")
    return Slice(local, shape, Placement(as_runs(ranks), mesh, boxes))
