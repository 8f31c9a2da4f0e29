"""Where the elements of tensors lie in the parts' arrays. A save lays them out by this, and a read finds them by it.

An array holds the part's share of each row in turn, and then the pieces that its table lists.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from ckptd.errors import DamageError
from ckptd.format.boxes import Box, Shape
from ckptd.format.dtypes import DTYPES
from ckptd.format.meshes import RankRuns, are_distinct_below, rank_set, ranks_in
from ckptd.format.metadata import Part, Piece, Rule, Table, Tensor, parse
from ckptd.format.shard import digest


class Row:
    """Tensors that a group divides by one rule. A rank's boxes of them lie end to end, and its replicas share that."""

    def __init__(self, rule: Rule, tensors: dict[str, Tensor]) -> None:
        self.mesh, self.shares, self.names = rule.mesh, rule.shares, list(tensors)
        first = tensors[self.names[0]]
        self.dtype, self.group = first.dtype, first.group
        self.indices = {name: index for index, name in enumerate(tensors)}
        self.forms = [(tensor.shape, tensor.flat) for tensor in tensors.values()]
        """All that a rank's boxes of each tensor depend on."""
        self._distinct = list(dict.fromkeys(self.forms))
        self._dimensions = min(1 if flat else len(shape) for shape, flat in self._distinct)
        flats = [(math.prod(shape), flat) for shape, flat in self._distinct if flat]
        self._reach = max((-(-(flat[0] + size) // flat[1]) for size, flat in flats), default=None)
        self.needs = {"flat"} if flats else {"interleave"} if self.mesh.interleave else set()
        self.signature = digest(msgspec.json.encode([rule, self.dtype, self.names, self.forms]))
        """The same in any table that has the same row."""
        self._boxes = functools.lru_cache(1024)(self.mesh.boxes)
        self._holding = functools.lru_cache(1024)(self.mesh.holding)
        self.starts = functools.lru_cache(None)(self._starts_at)
        self._starts_for = functools.lru_cache(None)(self._accumulate)

    def fits(self, ranks: int) -> bool:
        """Whether the rule gives so many ranks each of the elements, once."""
        mesh = self.mesh
        if not mesh.fits(ranks, self._dimensions) or self.shares > len(mesh.replicas):
            return False
        return self._reach is None or (
            len(mesh.splits) == 1 and not mesh.interleave and self._reach <= mesh.axes[mesh.splits[0][0]]
        )

    def boxes(self, name: str, position: int) -> tuple[Box, ...]:
        return self._boxes(*self.forms[self.indices[name]], position)

    def holding(self, name: str, wanted: Box) -> list[int]:
        return self._holding(*self.forms[self.indices[name]], wanted)

    def share(self, position: int) -> tuple[int, int]:
        """Which of the row's elements the rank at a position stores."""
        first = self.mesh.first_replica(position)
        total, replica = self.starts(first)[-1], self.mesh.replicas.index(position - first)
        if not self.shares:
            return 0, total
        return min(total * replica // self.shares, total), min(total * (replica + 1) // self.shares, total)

    def holders(self, name: str, wanted: Box) -> list[int]:
        """The positions whose shares may hold some of a box."""
        index, found = self.indices[name], []
        for first in self.holding(name, wanted):
            starts = self.starts(first)
            start = starts[index]
            for box in self.boxes(name, first):
                if common := box.meet(wanted):
                    begin, end = (start + edge for edge in common.span(box))
                    low, high = (max(edge * self.shares - 1, 0) // starts[-1] for edge in (begin + 1, end))
                    found += [first + offset for offset in self.mesh.replicas[low : high + 1]]
                start += box.size
        return list(dict.fromkeys(found))

    def sole_holder(self, name: str, position: int) -> int | None:
        """The position that stores all of an uncut tensor, if one does. Where all do, it is the one given."""
        starts, index = self.starts(0), self.indices[name]
        if self.mesh.splits or starts[index] == starts[index + 1]:
            return None
        if not self.shares:
            return position
        first = ((starts[index] + 1) * self.shares - 1) // starts[-1]
        return first if starts[index + 1] <= starts[-1] * (first + 1) // self.shares else None

    def _starts_at(self, position: int) -> list[int]:
        """Where each tensor begins in the row of the rank at a position, and where the last ends."""
        return self._starts_for(tuple(self.mesh.size(*form, position) for form in self._distinct))

    def _accumulate(self, sizes: tuple[int, ...]) -> list[int]:
        size_of = dict(zip(self._distinct, sizes, strict=True))
        return [0, *itertools.accumulate(map(size_of.__getitem__, self.forms))]


class Structure:
    """A tensor table, which many parts may have in common."""

    def __init__(self, table: Table) -> None:
        self.table, self.tensors = table, table.tensors
        members: list[dict[str, Tensor]] = [{} for _ in table.rows]
        for name, tensor in self.tensors.items() if members else ():
            if tensor.row is not None:
                members[tensor.row][name] = tensor
        self.rows = [Row(rule, each) for rule, each in zip(table.rows, members, strict=True)]
        self.listed = Counter[str]()
        self.groups = 0
        """Of a table that was parsed: the room that its listed pieces need in each array, and the groups it uses."""

    @classmethod
    def parse(cls, data: msgspec.Raw, where: str) -> "Structure":
        table: Table = parse(data, Table, where)
        claimed, ends = dict.fromkeys(DTYPES, 0), dict.fromkeys(DTYPES, 0)
        rows: dict[int, tuple[str, int]] = {}
        for name, tensor in table.tensors.items():
            sound = (dtype := tensor.dtype) in claimed
            if 0 in tensor.shape:
                sound &= math.prod(filter(None, tensor.shape)) <= 2**53
            for piece in tensor.pieces + tensor.own if sound else ():
                whole = piece.start is None and piece.shape is None
                size = math.prod(tensor.shape if whole else piece.shape or ())
                claimed[dtype] += size
                if piece.offset + size > ends[dtype]:
                    ends[dtype] = piece.offset + size
                sound &= size > 0 and (whole or _lies_within(piece, tensor.shape))
            if tensor.row is not None:
                sound &= rows.setdefault(tensor.row, (dtype, tensor.group)) == (dtype, tensor.group)
                sound &= not tensor.pieces
            if tensor.strides or tensor.base:
                sound &= len(tensor.strides) in (0, len(tensor.shape)) and _is_sound_view(tensor, table)
            if tensor.master:
                sound &= tensor.master in table.tensors and table.tensors[tensor.master].shape == tensor.shape
            if not sound:
                raise DamageError(f"{where} describes an impossible tensor {name!r:.200}")
        if rows.keys() != set(range(len(table.rows))):
            raise DamageError(f"{where} describes an impossible row")
        structure = cls(table)
        structure.listed = Counter(claimed) | Counter(ends)
        structure.groups = 1 + max([tensor.group for tensor in table.tensors.values()], default=-1)
        return structure


class Stored(NamedTuple):
    """A box of a tensor, in row-major order from an element of a part's array on."""

    offset: int
    box: Box


class Share(NamedTuple):
    """A rank's place in a row's mesh, the elements of the row that it stores, and where in its array."""

    position: int
    begin: int
    end: int
    offset: int


class Layout:
    """One part's arrays."""

    def __init__(self, structure: Structure, rank: int, groups: Sequence[RankRuns]) -> None:
        self.structure, self.tensors, self.rank, self.groups = structure, structure.tensors, rank, groups
        self.shares: list[Share] = []
        self.listed_at = dict.fromkeys(DTYPES, 0)
        """Where the listed pieces begin in each array."""
        for row in structure.rows:
            position = ranks_in(groups[row.group]).index(rank)
            begin, end = row.share(position)
            self.shares.append(Share(position, begin, end, self.listed_at[row.dtype]))
            self.listed_at[row.dtype] += end - begin

    @classmethod
    def checked(cls, structure: Structure, part: Part, parts: int, where: str) -> "Layout":
        """Every piece of it lies inside its array, and together they claim no more bytes than are stored."""
        groups = part.groups or structure.table.groups
        if len(groups) < structure.groups or not all(
            are_distinct_below(runs, parts) and part.rank in ranks_in(runs) for runs in groups
        ):
            raise DamageError(f"{where} names ranks that have no part")
        for row in structure.rows:
            if not row.fits(len(ranks_in(groups[row.group]))):
                raise DamageError(f"{where} describes an impossible tensor {row.names[0]!r:.200}")
        layout = cls(structure, part.rank, groups)
        for dtype, length in (Counter(layout.listed_at) + structure.listed).items():
            if dtype not in part.arrays or length * DTYPES[dtype].size > part.arrays[dtype].nbytes:
                raise DamageError(f"{where} describes impossible tensors, which its array of {dtype} cannot hold")
        return layout

    def group(self, name: str) -> frozenset[int]:
        """The ranks whose pieces together make this part's copy of a tensor."""
        return rank_set(self.groups[self.tensors[name].group])

    def group_runs(self, name: str) -> RankRuns | None:
        """The same in the order of their mesh, or None if the part has no such tensor."""
        return self.groups[self.tensors[name].group] if name in self.tensors else None

    def stretch(self, name: str, row: int) -> Share:
        """What the part stores of a tensor in a row, as a range of the elements of its box."""
        position, begin, end, offset = self.shares[row]
        index = self.structure.rows[row].indices[name]
        start, stop = self.structure.rows[row].starts(position)[index : index + 2]
        low, high = max(begin, start), min(end, stop)
        return Share(position, low - start, max(high, low) - start, offset + low - begin)

    def pieces(self, name: str) -> list[Stored]:
        """What the part adds to its group's copy of a tensor."""
        tensor = self.tensors[name]
        if tensor.row is None:
            return self._listed(tensor, tensor.pieces)
        (position, begin, end, offset), found = self.stretch(name, tensor.row), []
        for held in self.structure.rows[tensor.row].boxes(name, position):
            size = held.size
            for box in [held] if begin <= 0 < size <= end else held.cut(max(begin, 0), min(end, size)):
                found.append(Stored(offset, box))
                offset += box.size
            begin, end = begin - size, end - size
        return found

    def own(self, name: str) -> list[Stored]:
        """All that the rank held of a replicated tensor, if it has stored that."""
        tensor = self.tensors[name]
        whole = tensor.row is not None and not self.structure.rows[tensor.row].shares
        return self.pieces(name) if whole else self._listed(tensor, tensor.own)

    def byte_ranges(self, name: str) -> list[tuple[int, int]]:
        """Where a tensor's bytes start and stop in its array."""
        size = DTYPES[self.tensors[name].dtype].size
        return [(offset * size, (offset + box.size) * size) for offset, box in {*self.pieces(name), *self.own(name)}]

    def holders(self, name: str, wanted: Box) -> Sequence[int]:
        """The ranks among whose pieces a box is to be found."""
        tensor, ranks = self.tensors[name], ranks_in(self.groups[self.tensors[name].group])
        if tensor.row is None:
            return ranks
        return [ranks[position] for position in self.structure.rows[tensor.row].holders(name, wanted)]

    def replicas(self, name: str, wanted: Box, *, own: bool = False) -> Sequence[int]:
        """Of the ranks that held some of a box, those that store shares of its row, or those of this `own` replica."""
        tensor, ranks = self.tensors[name], ranks_in(self.groups[self.tensors[name].group])
        if tensor.row is None:
            return ranks
        row = self.structure.rows[tensor.row]
        position = self.shares[tensor.row].position
        offsets = [position - row.mesh.first_replica(position)] if own else row.mesh.replicas[: row.shares or 1]
        return [ranks[first + offset] for first in row.holding(name, wanted) for offset in offsets]

    def _listed(self, tensor: Tensor, pieces: Sequence[Piece]) -> list[Stored]:
        return [Stored(self.listed_at[tensor.dtype] + piece.offset, tensor.box(piece)) for piece in pieces]


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of memory lie from a tensor's first to its last."""
    if not strides or 0 in shape:
        return math.prod(shape)
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))


def _is_sound_view(tensor: Tensor, table: Table) -> bool:
    base = table.tensors.get(tensor.base)
    return not tensor.base or (
        base is not None
        and (base.dtype, base.strides, base.base) == (tensor.dtype, (), "")
        and tensor.base_offset + extent(tensor.shape, tensor.strides) <= math.prod(base.shape)
    )


def _lies_within(piece: Piece, shape: Shape) -> bool:
    return (
        piece.start is not None
        and piece.shape is not None
        and len(piece.start) == len(piece.shape) == len(shape)
        and all(a + n <= m for a, n, m in zip(piece.start, piece.shape, shape, strict=True))
    )
