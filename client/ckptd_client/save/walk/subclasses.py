"""A tensor subclass as its inner tensors and its context. Nothing is dequantized."""

from typing import TYPE_CHECKING, Any

import msgspec
import torch
import torch.distributed as dist
from torch import nn

from ckptd.format.meshes import ranks_in
from ckptd.format.values import Node
from ckptd_client.runtime import _torch
from ckptd_client.runtime.subclasses import flatten, is_flattened, name_of
from ckptd_client.state.composites import is_composite
from ckptd_client.state.contexts import ContextEncoder
from ckptd_client.state.placement import Placement, replicated_over

if TYPE_CHECKING:
    from ckptd_client.save.walk.collector import Collector


def encode_parts(
    collector: "Collector", tensor: Any, path: str, purpose: int, placement: Placement | None, depth: int = 0
) -> Node:
    """Of a DTensor, each rank stores its own shard as it is, since only the subclass knows how those fit together."""
    collector.needs.add("subclass")
    marks = {"parameter": isinstance(tensor, nn.Parameter), "requires_grad": tensor.requires_grad and tensor.is_leaf}
    marks = {name: True for name, mark in marks.items() if mark}
    before = collector.purpose, collector.placement
    try:
        collector.purpose, collector.placement = purpose, placement
        if not _torch.is_dtensor(tensor):
            return _subclass(collector, tensor, path, depth, marks)
        spread, local = collector.place(tensor, path), _torch.local_tensor(tensor)
        collector.placement = _replicas(spread)
        if is_flattened(local):
            shard = _subclass(collector, local, f"{path}/shard", depth, {})
        else:
            shard = collector.encode(local.detach(), f"{path}/shard", depth + 1)
        layout = {"shape": tuple(tensor.shape), "mesh": spread.mesh, "ranks": spread.ranks}
        return ["shards", shard, path, msgspec.to_builtins(layout) | marks]
    finally:
        collector.purpose, collector.placement = before


def first_leaf(collector: "Collector", tensor: Any, path: str) -> int:
    """The leaf that stands for a parameter which has been encoded: that of its first dense inner tensor."""
    while is_flattened(tensor):
        inner = flatten(_torch.local_tensor(tensor))[0].values()
        tensor = next((each for each in inner if not is_composite(each)), torch.empty(0))
    return collector.add(tensor, path, collector.purpose, None)


def _subclass(collector: "Collector", tensor: Any, path: str, depth: int, marks: dict[str, bool]) -> Node:
    try:
        inner, context = flatten(tensor)
    except NotImplementedError as error:
        collector.refuse(tensor, path, f"its __tensor_flatten__ raised {error!r}")
    nodes = {name: collector.encode(each, f"{path}/{name}", depth + 1) for name, each in inner.items()}
    facts = {
        "shape": list(tensor.shape),
        "strides": list(tensor.stride()),
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "device": tensor.device.type,
    }
    tree = (encoder := ContextEncoder(tensor.device)).encode(context, f"{path}/context", depth + 1)
    collector.needs |= encoder.needs
    return ["subclass", nodes, name_of(type(tensor)), facts | marks, tree]


def _replicas(spread: Placement) -> Placement | None:
    ranks = ranks_in(spread.ranks)
    first = spread.mesh.first_replica(ranks.index(dist.get_rank()))
    return replicated_over([ranks[first + offset] for offset in spread.mesh.replicas])
