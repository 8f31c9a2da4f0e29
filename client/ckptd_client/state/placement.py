"""Which boxes of a tensor this rank holds, and which other ranks hold the same."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ckptd.errors import UnsupportedError, printable
from ckptd.format import limits
from ckptd.format.boxes import Box, Shape
from ckptd.format.meshes import Flat, Mesh, RankRuns, as_runs, rank_set
from ckptd_client.runtime import _torch
from ckptd_client.runtime.slices import Slice


class Placement(NamedTuple):
    ranks: RankRuns
    """Those that together hold one copy of the tensor, in the order of their mesh."""
    mesh: Mesh
    boxes: tuple[Box, ...] = ()
    """This rank's, of a DTensor or a slice. It has at least one, which may be empty."""
    flat: Flat | None = None

    @property
    def group(self) -> frozenset[int]:
        return rank_set(self.ranks)

    @property
    def is_sharded(self) -> bool:
        return len(self.mesh.replicas) < len(self.group)

    def everywhere(self) -> "Placement":
        """That of a plain tensor which all the same ranks have."""
        return Placement(self.ranks, Mesh((len(self.group),)))

    def parts(self, local: torch.Tensor) -> list[tuple[Box, torch.Tensor]]:
        """The boxes that are not empty, each with its view of this rank's elements."""
        boxes = [box for box in self.boxes if box.size]
        if len(boxes) == 1:
            return [(boxes[0], local if local.shape == boxes[0].shape else local.view(boxes[0].shape))]
        if self.flat or not boxes:
            runs = local.split([box.size for box in boxes]) if boxes else ()
            return [(box, run.view(box.shape)) for box, run in zip(boxes, runs, strict=True)]
        views = [local]
        for dim, lengths in enumerate(_grid(boxes)):
            views = [each for view in views for each in view.split(lengths, dim)]
        return list(zip(boxes, views, strict=True))

    def packed(self, local: torch.Tensor) -> torch.Tensor:
        """A tensor whose row-major elements are the boxes, end to end. It is a copy only if they lie side by side."""
        if self.flat or not any(lengths[1:] for lengths in _grid(self.boxes)[1:]):
            return local
        return torch.cat([part.reshape(-1) for _, part in self.parts(local.detach())] or [local.detach().flatten()])


class Grid(NamedTuple):
    """The ranks of an engine that cuts up flat buffers, and this rank's position among them."""

    ranks: RankRuns
    mesh: Mesh
    position: int

    @classmethod
    def of(cls, shards: Sequence[int] = (), replicas: Sequence[int] = ()) -> "Grid":
        """From this rank's own groups. A commit checks that the other ranks have come to the same."""
        rank = dist.get_rank()
        rows, columns = list(replicas) or [rank], list(shards) or [rank]
        ranks = tuple(first + each - rank for first in rows for each in columns)
        return cls(_runs_of(ranks), Mesh((len(rows), len(columns)), ((1, 0),) if shards else ()), ranks.index(rank))

    @functools.lru_cache(1 << 16)  # noqa: B019 (a grid is a few numbers)
    def place(self, shape: Shape, flat: Flat) -> tuple[Placement, int, int]:
        """A tensor's placement, and where this rank's elements of it start and stop in its part of the buffer."""
        if not self.mesh.splits:
            return Placement(self.ranks, self.mesh, (Box.whole(shape),)), flat[0], flat[0] + math.prod(shape)
        begin, end = self.mesh.elements(shape, flat, self.position)
        start = (flat[0] + begin) % flat[1] if begin < end else 0
        boxes = self.mesh.boxes(shape, flat, self.position)
        return Placement(self.ranks, self.mesh, boxes, flat), start, start + end - begin


def replicated_over(ranks: Sequence[int]) -> Placement | None:
    """None, here and elsewhere, stands for a tensor that is this rank's own."""
    return Placement(_runs_of(tuple(sorted(ranks))), Mesh((len(ranks),))) if len(ranks) > 1 else None


_runs_of = functools.lru_cache(16)(as_runs)


def ddp_placement(module: Any) -> Placement | None:
    return replicated_over(dist.get_process_group_ranks(module.process_group))


class Placements:
    """Places spread tensors, and remembers each layout."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], Placement] = {}

    def of(self, tensor: Any, path: str) -> Placement:
        if type(tensor) is Slice:
            return tensor.placement
        key = tensor.device_mesh, tensor.placements, tensor.shape
        placement = self._known.get(key) or self._known.setdefault(key, _place(tensor, path))
        local, boxes = _torch.local_tensor(tensor), placement.boxes
        shape = tuple(map(sum, _grid(boxes))) if boxes[1:] else boxes[0].shape
        if shape != local.shape and (local.numel() or math.prod(shape)):
            raise _refusal(path, f"its local shape {tuple(local.shape)} does not follow from its placements")
        return placement


def _grid(boxes: Sequence[Box]) -> list[list[int]]:
    """For each dimension, the lengths of the stretches that a DTensor's boxes have there."""
    dims = range(len(boxes[0].shape))
    return [[length for _, length in dict.fromkeys((box.start[d], box.shape[d]) for box in boxes)] for d in dims]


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
    splits, stretches = [], dict.fromkeys(range(len(kinds)), 1)
    for dim in range(len(shape)):
        axes = [axis for axis, (kind, on, _) in enumerate(kinds) if kind != "Replicate" and on % len(shape) == dim]
        order: list[int] = []
        # A strided shard splits what the mesh axes after it, of `factor` ranks in all, have already split.
        # With any other factor, it interleaves.
        for axis in reversed(axes):
            sizes = [math.prod(ranks.size(other) for other in order[:count]) for count in range(len(order) + 1)]
            if kinds[axis][2] not in sizes:
                stretches[axis] = kinds[axis][2]
            order.insert(0 if stretches[axis] > 1 else sizes.index(kinds[axis][2]), axis)
        if any(stretches[axis] > 1 for axis in axes[1:]) and not _torch.counts_strided_shards(
            tensor, dim, math.prod(map(ranks.size, axes))
        ):
            raise _refusal(
                path, f"torch {torch.__version__} uses {tensor.placements} for two layouts, and 2.13 does not"
            )
        splits += [(axis, dim) for axis in order]
    if (count := math.prod(stretches.values())) > limits.BOXES:
        raise _refusal(path, f"its placements {tensor.placements} interleave over {limits.BOXES} stretches")
    interleave = tuple(stretches[axis] for axis, _ in splits) if count > 1 else ()
    rule, position = Mesh(tuple(ranks.shape), tuple(splits), interleave), 0
    for length, index in zip(rule.axes, coordinate, strict=True):
        position = position * length + index
    return Placement(_runs_of(tuple(ranks.flatten().tolist())), rule, rule.boxes(shape, None, position))


def flat_parameters(path: str) -> UnsupportedError:
    return UnsupportedError(
        f"{printable(path)} belongs to FSDP1, and only its wrapper knows the names and shapes of the flat parameters. "
        "Put the FullyShardedDataParallel object itself in the state, or a module that holds it"
    )


def _refusal(path: str, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"{printable(path)} is a DTensor that ckptd cannot place: {reason}. "
        "Redistribute it to Shard or Replicate placements, on the ranks of its mesh"
    )
