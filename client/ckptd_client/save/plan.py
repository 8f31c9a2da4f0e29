"""Where each of a rank's tensors goes. A plan is made once for each structure of the state."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec

from ckptd.format.boxes import Box
from ckptd.format.dtypes import DTYPES
from ckptd.format.metadata import Health, Piece, Table, Tensor
from ckptd.format.shard import HEADER, Array
from ckptd.ipc import daemon_pb2 as pb
from ckptd_client.runtime.tensors import DTYPE_NAMES
from ckptd_client.save.walk.collector import BUFFER, TRAINABLE, Leaf

_DIVISIBLE_BYTES = 256 << 10
"""A replicated tensor below this size is not shared out by rows."""


class Move(NamedTuple):
    """Bytes of a leaf's local elements, in row-major order, and their offset in a slot."""

    leaf: int
    source: int
    nbytes: int
    target: int


class Plan:
    def __init__(
        self,
        leaves: list[Leaf],
        health: Sequence[Health],
        rank: int,
        largest_shard: int,
        drifted: Collection[str],
        *,
        compress: bool,
    ) -> None:
        self.leaves, self.largest_shard, self.drifted = leaves, largest_shard, drifted
        self.sampled = [i for i, leaf in enumerate(leaves) if leaf.placement and len(leaf.placement.replicas) > 1]
        """The leaves that have a fingerprint."""
        shares = _share_out(leaves, self.sampled, rank)
        groups: dict[tuple[int, ...], int] = {(rank,): 0}
        tensors: dict[str, Tensor] = {}
        runs: defaultdict[str, list[Move]] = defaultdict(list)
        lengths: defaultdict[str, int] = defaultdict(int)
        checked: dict[str, tuple[int, int]] = {}

        def pack(index: int, begin: int, end: int) -> tuple[Piece, ...]:
            leaf = leaves[index]
            dtype, size = DTYPE_NAMES[leaf.dtype], leaf.dtype.itemsize
            if begin == end:
                return ()
            offset, pieces = lengths[dtype], []
            runs[dtype].append(Move(index, begin * size, (end - begin) * size, offset * size))
            lengths[dtype] += end - begin
            if health[index]:
                checked[dtype] = checked.get(dtype, (offset * size,))[0], lengths[dtype] * size
            if end - begin == math.prod(leaf.shape):
                return (Piece(offset),)
            for box in _local_box(leaf).cut(begin, end):
                pieces.append(Piece(offset, *box))
                offset += box.size
            return tuple(pieces)

        for index in sorted(range(len(leaves)), key=lambda index: leaves[index].purpose):
            name, dtype, shape, purpose, device, placement, strides, base, drifts = msgspec.structs.astuple(
                leaves[index]
            )
            everything = 0, local_size(leaves[index])
            tensors[name] = Tensor(
                dtype=DTYPE_NAMES[dtype],
                shape=tuple(shape),
                pieces=pack(index, *shares.get(index, everything)),
                group=groups.setdefault(placement.group, len(groups)) if placement else 0,
                role="buffer" if purpose == BUFFER else "trainable" if purpose == TRAINABLE else None,
                device=device.type,
                # Beside its share, so that the snapshot is whole even if other ranks learn of the drift later.
                own=pack(index, *everything) if (drifts or name in drifted) and index in shares else (),
                strides=strides,
                base=base[0],
                base_offset=base[1],
                health=health[index],
            )
        labels = {leaves[i].name: str(leaves[i].placement.replicas[0]) for i in self.sampled}  # type: ignore[union-attr]
        self.table = msgspec.json.encode(Table.of(groups, tensors, labels))
        self.arrays = {
            dtype: Array.holding(n * DTYPES[dtype].size, largest_shard, compress=compress)
            for dtype, n in lengths.items()
        }
        shards = [
            (pb.Shard(dtype=dtype, index=index, **_overlap(checked.get(dtype, (0, 0)), array, index)), moves)
            for dtype, array in self.arrays.items()
            for index, moves in enumerate(_by_shard(runs[dtype], array))
        ]
        # Those that can be deferred come last: a state that outgrows the budget streams the others through first.
        shards.sort(key=lambda shard: leaves[shard[1][-1].leaf].purpose)
        self.shards = [shard for shard, _ in shards]
        self.moves = [moves for _, moves in shards]
        self.sizes = [self.arrays[shard.dtype].slot_bytes(shard.index) for shard in self.shards]


def _local_box(leaf: Leaf) -> Box:
    return (leaf.placement and leaf.placement.box) or Box.whole(tuple(leaf.shape))


def local_size(leaf: Leaf) -> int:
    return leaf.placement.box.size if leaf.placement and leaf.placement.box else leaf.shape.numel()


def _share_out(leaves: list[Leaf], replicated: list[int], rank: int) -> dict[int, tuple[int, int]]:
    """This rank's range of the local elements of each replicated leaf. Every holder works out the same cuts.

    Each item's tensors of one purpose are cut as a row of their own, so that all ranks have equal work to do both in
    the call and after it.
    """
    rows: defaultdict[tuple[str, int, tuple[int, ...]], list[int]] = defaultdict(list)
    for index in replicated:
        leaf = leaves[index]
        assert leaf.placement
        rows[leaf.name.partition("/")[0], leaf.purpose, leaf.placement.replicas].append(index)
    shares = {}
    for (_, _, replicas), indices in rows.items():
        # By name, so that nothing depends on the order in which a rank happened to create its tensors.
        indices.sort(key=lambda index: leaves[index].name)
        sizes = [local_size(leaves[index]) * leaves[index].dtype.itemsize for index in indices]
        cuts = [sum(sizes) * (replicas.index(rank) + edge) // len(replicas) for edge in (0, 1)]
        position = 0
        for index, nbytes in zip(indices, sizes, strict=True):
            box = _local_box(leaves[index])
            count = next((n for n in box.shape if n > 1), 1) if nbytes >= _DIVISIBLE_BYTES else 1
            begin, end = (min(max(-(-(cut - position) * count // max(nbytes, 1)), 0), count) for cut in cuts)
            shares[index] = begin * box.size // count, end * box.size // count
            position += nbytes
    return shares


def _by_shard(runs: list[Move], array: Array) -> list[list[Move]]:
    """Cut moves into an array at the edges of its shards, and make their targets offsets in the slots."""
    shards: list[list[Move]] = [[] for _ in range(array.shards)]
    step = array.shard_bytes
    for leaf, source, nbytes, target in runs:
        while nbytes:
            shard, within = divmod(target, step)
            count = min(nbytes, step - within)
            shards[shard].append(Move(leaf, source, count, HEADER + within))
            source, nbytes, target = source + count, nbytes - count, target + count
    return shards


def _overlap(checked: tuple[int, int], array: Array, shard: int) -> dict[str, int]:
    start, stop = (min(max(edge - shard * array.shard_bytes, 0), array.shard_bytes) for edge in checked)
    return {"checked_start": start, "checked_stop": stop}
