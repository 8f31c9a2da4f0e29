"""Which box of a tensor this rank holds, and which other ranks hold the same."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ckptd.errors import UnsupportedError, printable
from ckptd.format.boxes import Box
from ckptd_client.runtime import _torch


class Placement(NamedTuple):
    group: tuple[int, ...]
    """The ranks that together hold one copy of the tensor."""
    replicas: tuple[int, ...]
    """Those of them that hold the same box as this one."""
    box: Box | None = None
    """None for the whole tensor."""


def replicated_over(ranks: Sequence[int]) -> Placement | None:
    """None, here and elsewhere, stands for a tensor that is this rank's own."""
    group = tuple(sorted(ranks))
    return Placement(group, group) if len(group) > 1 else None


def ddp_placement(module: Any) -> Placement | None:
    return replicated_over(dist.get_process_group_ranks(module.process_group))


class Placements:
    """Places DTensors, and remembers each layout."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], Placement] = {}

    def of(self, tensor: Any, path: str) -> Placement:
        key = tensor.device_mesh, tensor.placements, tensor.shape
        placement = self._known.get(key) or self._known.setdefault(key, _place(tensor, path))
        local = _torch.local_tensor(tensor)
        assert placement.box
        if placement.box.shape != local.shape and (local.numel() or placement.box.size):
            raise _refusal(path, f"its local shape {tuple(local.shape)} does not follow from its placements")
        return placement


def _place(tensor: Any, path: str) -> Placement:
    """torch's own helper for this misplaces uneven shards of FSDP2 over tensor parallelism."""
    mesh, shape = tensor.device_mesh, list(tensor.shape)
    ranks: torch.Tensor = mesh.mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise _refusal(path, "this rank is not in its device mesh")
    kinds = [_torch.describe_placement(placement) for placement in tensor.placements]
    if any(kind == "unknown" for kind, _, _ in kinds):
        raise _refusal(path, f"its placements are {tensor.placements}")
    start = [0] * len(shape)
    for dim in range(len(shape)):
        axes = [axis for axis, (kind, on, _) in enumerate(kinds) if kind != "Replicate" and on % len(shape) == dim]
        order: list[int] = []
        # A strided shard splits what the mesh axes after it, of `factor` ranks in all, have already split.
        for axis in reversed(axes):
            sizes = [math.prod(ranks.size(other) for other in order[:count]) for count in range(len(order) + 1)]
            if kinds[axis][2] not in sizes:
                raise _refusal(path, f"its placements {tensor.placements} interleave the shards")
            order.insert(sizes.index(kinds[axis][2]), axis)
        for axis in order:
            step = -(-shape[dim] // ranks.size(axis))
            first = min(coordinate[axis] * step, shape[dim])
            start[dim], shape[dim] = start[dim] + first, min(step, shape[dim] - first)
    same = tuple(slice(None) if kind == "Replicate" else at for (kind, _, _), at in zip(kinds, coordinate, strict=True))
    group, replicas = (tuple(sorted(each.flatten().tolist())) for each in (ranks, ranks[same]))
    return Placement(group, replicas, Box(tuple(start), tuple(shape)))


def flat_parameters(path: str) -> UnsupportedError:
    return UnsupportedError(
        f"{printable(path)} belongs to FSDP1, whose flat parameters have no names or shapes. Use FSDP2's fully_shard, "
        "or save what torch.distributed.checkpoint's get_state_dict gives with full_state_dict=True"
    )


def _refusal(path: str, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"{printable(path)} is a DTensor that ckptd cannot place: {reason}. "
        "Redistribute it to Shard or Replicate placements, on the ranks of its mesh"
    )
