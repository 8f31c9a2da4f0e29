"""Which box of a tensor this rank holds, and which other ranks hold the same."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ckptd.errors import UnsupportedError, printable
from ckptd.format.boxes import Box
from ckptd.format.meshes import Mesh, RankRuns, as_runs, rank_set
from ckptd_client.runtime import _torch


class Placement(NamedTuple):
    ranks: RankRuns
    """Those that together hold one copy of the tensor, in the order of their mesh."""
    mesh: Mesh
    box: Box | None = None
    """This rank's, for a DTensor."""

    @property
    def group(self) -> frozenset[int]:
        return rank_set(self.ranks)

    @property
    def is_sharded(self) -> bool:
        return len(self.mesh.replicas) < len(self.group)

    def everywhere(self) -> "Placement":
        """That of a plain tensor which all the same ranks have."""
        return Placement(self.ranks, Mesh((len(self.group),)))


def replicated_over(ranks: Sequence[int]) -> Placement | None:
    """None, here and elsewhere, stands for a tensor that is this rank's own."""
    return Placement(_runs_of(tuple(sorted(ranks))), Mesh((len(ranks),))) if len(ranks) > 1 else None


_runs_of = functools.lru_cache(16)(as_runs)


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
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    ranks: torch.Tensor = mesh.mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise _refusal(path, "this rank is not in its device mesh")
    kinds = [_torch.describe_placement(placement) for placement in tensor.placements]
    if any(kind == "unknown" for kind, _, _ in kinds):
        raise _refusal(path, f"its placements are {tensor.placements}")
    splits = []
    for dim in range(len(shape)):
        axes = [axis for axis, (kind, on, _) in enumerate(kinds) if kind != "Replicate" and on % len(shape) == dim]
        order: list[int] = []
        # A strided shard splits what the mesh axes after it, of `factor` ranks in all, have already split.
        for axis in reversed(axes):
            sizes = [math.prod(ranks.size(other) for other in order[:count]) for count in range(len(order) + 1)]
            if kinds[axis][2] not in sizes:
                raise _refusal(path, f"its placements {tensor.placements} interleave the shards")
            order.insert(sizes.index(kinds[axis][2]), axis)
        splits += [(axis, dim) for axis in order]
    rule, position = Mesh(tuple(ranks.shape), tuple(splits)), 0
    for length, index in zip(rule.axes, coordinate, strict=True):
        position = position * length + index
    return Placement(_runs_of(tuple(ranks.flatten().tolist())), rule, rule.box(shape, position))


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
