"""Where each of a rank's tensors goes. A plan is made once for each structure of the state."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec

from ckptd.errors import UnsupportedError
from ckptd.format import limits
from ckptd.format.dtypes import DTYPES
from ckptd.format.layout import Layout, Structure
from ckptd.format.meshes import RankRuns, as_runs
from ckptd.format.metadata import Health, Piece, Rule, Table, Tensor
from ckptd.format.shard import HEADER, Array
from ckptd.ipc import daemon_pb2 as pb
from ckptd_client.runtime.tensors import DTYPE_NAMES
from ckptd_client.save.walk.leaves import BUFFER, TRAINABLE, Leaf

_LEAST_SHARE = 256 << 10
"""Bytes. A small row is shared out among few replicas, so that a reader need not visit them all for it."""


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
        self._health = health
        self._groups: dict[RankRuns, int] = {as_runs([rank]): 0}
        self._moves: defaultdict[str, list[Move]] = defaultdict(list)
        self._lengths: defaultdict[str, int] = defaultdict(int)
        self._checked: dict[str, tuple[int, int]] = {}
        self.sampled: list[int] = []
        """The leaves that have a fingerprint."""

        order = sorted(range(len(leaves)), key=lambda index: leaves[index].purpose)
        rows = _rows(leaves, order)
        table = Table({}, [_rule([leaves[index] for index in row]) for row in rows])
        for number, row in enumerate(rows):
            table.tensors |= {leaves[index].name: self._tensor(index, number) for index in row}
        self.groups = list(self._groups)
        if len(self.groups) > limits.GROUPS:
            raise UnsupportedError(f"a rank may share tensors with {limits.GROUPS} different sets of ranks at most")
        layout = Layout(Structure(table), rank, self.groups)
        for number, row in enumerate(rows):
            for index in row:
                self._pack(index, *layout.stretch(leaves[index].name, number)[1:3])
            self.sampled += row if len(table.rows[number].mesh.replicas) > 1 else []

        shared_out = {index for index in self.sampled if leaves[index].shape.numel() != 1}
        for index in order:
            leaf = leaves[index]
            if leaf.name not in table.tensors:
                tensor = table.tensors[leaf.name] = self._tensor(index, None)
                tensor.pieces = self._list(index, layout.listed_at[tensor.dtype])
            elif index in shared_out and (leaf.drifts or leaf.name in drifted):
                # Beside its share, so that the snapshot is whole even if other ranks learn of the drift later.
                tensor = table.tensors[leaf.name]
                tensor.own = self._list(index, layout.listed_at[tensor.dtype])
        self.table = msgspec.json.encode(table)
        self.arrays = {
            dtype: Array.holding(n * DTYPES[dtype].size, largest_shard, compress=compress)
            for dtype, n in self._lengths.items()
        }
        shards = [
            (pb.Shard(dtype=dtype, index=index, **_overlap(self._checked.get(dtype, (0, 0)), array, index)), moves)
            for dtype, array in self.arrays.items()
            for index, moves in enumerate(_by_shard(self._moves.pop(dtype), array))
        ]
        # Those that can be deferred come last: a state that outgrows the budget streams the others through first.
        shards.sort(key=lambda shard: leaves[shard[1][-1].leaf].purpose)
        self.shards = [shard for shard, _ in shards]
        self.moves = [moves for _, moves in shards]
        self.sizes = [self.arrays[shard.dtype].slot_bytes(shard.index) for shard in self.shards]

    def _tensor(self, index: int, row: int | None) -> Tensor:
        _, dtype, shape, purpose, device, placement, strides, base, _, master = msgspec.structs.astuple(
            self.leaves[index]
        )
        return Tensor(
            dtype=DTYPE_NAMES[dtype],
            shape=tuple(shape),
            row=row,
            group=0 if row is None else self._groups.setdefault(placement.ranks, len(self._groups)),
            role="buffer" if purpose == BUFFER else "trainable" if purpose == TRAINABLE else None,
            device=device.type,
            strides=strides,
            base=base[0],
            base_offset=base[1],
            health=self._health[index],
            flat=None if row is None else placement.flat,
            master=master,
        )

    def _list(self, index: int, listed_at: int) -> tuple[Piece, ...]:
        """Pack all of a leaf's local elements."""
        leaf = self.leaves[index]
        if not (count := local_size(leaf)):
            return ()
        offset, pieces = self._pack(index, 0, count) - listed_at, []
        for box in leaf.placement.boxes if leaf.placement else ():
            pieces.append(Piece(offset, *box) if box.shape != leaf.shape else Piece(offset))
            offset += box.size
        return tuple(pieces) or (Piece(offset),)

    def _pack(self, index: int, begin: int, end: int) -> int:
        """Put a range of a leaf's local elements at the end of its array, and return where they begin."""
        if begin == end:
            return 0
        dtype, size = DTYPE_NAMES[self.leaves[index].dtype], self.leaves[index].dtype.itemsize
        offset = self._lengths[dtype]
        self._moves[dtype].append(Move(index, begin * size, (end - begin) * size, offset * size))
        self._lengths[dtype] += end - begin
        if self._health[index]:
            self._checked[dtype] = self._checked.get(dtype, (offset * size,))[0], self._lengths[dtype] * size
        return offset


def local_size(leaf: Leaf) -> int:
    boxes = leaf.placement and leaf.placement.boxes
    return sum(box.size for box in boxes) if boxes else leaf.shape.numel()


def _rows(leaves: list[Leaf], order: list[int]) -> list[list[int]]:
    """The leaves that several ranks hold together. Each of those ranks comes to the same rows.

    An item's tensors of one purpose are a row of their own, so that replicas have equal work to do both in the call and
    after it. So are single numbers, such as counts of steps.
    """
    rows: defaultdict[object, list[int]] = defaultdict(list)
    for index in order:
        leaf = leaves[index]
        if leaf.placement and len(leaf.placement.group) > 1:
            kind = leaf.name.partition("/")[0], leaf.purpose, leaf.dtype, leaf.shape.numel() == 1
            rows[kind, leaf.placement.ranks, leaf.placement.mesh].append(index)
    return [sorted(row, key=lambda index: _place_in_row(leaves[index])) for row in rows.values()]


def _place_in_row(leaf: Leaf) -> tuple[list[int], str]:
    """Tensors that are cut at the same places lie together: on another mesh, a reader wants them from the same parts.

    Then by name, so that nothing depends on the order in which a rank happened to create its tensors.
    """
    assert leaf.placement
    return [] if leaf.placement.flat else [leaf.shape[dim] for _, dim in leaf.placement.mesh.splits], leaf.name


def _rule(row: list[Leaf]) -> Rule:
    """Every replica stores the single numbers, or a restore would need a chunk from many parts for a few bytes."""
    assert row[0].placement
    mesh = row[0].placement.mesh
    replicas, nbytes = len(mesh.replicas), sum(leaf.shape.numel() for leaf in row) * row[0].dtype.itemsize
    shares = nbytes * replicas // math.prod(mesh.axes) // _LEAST_SHARE
    return Rule(mesh, 0 if row[0].shape.numel() == 1 else min(max(shares, 1), replicas))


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
