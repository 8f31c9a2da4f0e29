"""Where the elements of one copy of a tensor are stored. Other ranks' parts are read only if they hold some."""

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ckptd.errors import DamageError, printable
from ckptd.format.boxes import Box, tiles
from ckptd.format.layout import Layout, Stored
from ckptd.format.meshes import ranks_in
from ckptd.repository.parts import Parts

if TYPE_CHECKING:
    from ckptd.reading.catalog import Source


class Located(NamedTuple):
    """A stored piece, and the part of it that is wanted."""

    rank: int
    offset: int
    box: Box
    wanted: Box


class Pieces:
    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self.layout = functools.cache(parts.layout)  # asked twice for each tensor
        self._drifted = frozenset(parts.snapshot.commit.drifted)

    def whole_piece(self, source: "Source", box: Box | None = None) -> tuple[int, int] | None:
        """The rank and offset of a piece that is all of the tensor, or of a box, where that is quickly told.

        Most have one, unless the layout has changed.
        """
        name, tensor, rank = source.name, source.tensor, source.rank
        layout = self.layout(rank)
        if tensor.own or name in self._drifted:
            return None
        if tensor.row is None:
            whole = not box and len(tensor.pieces) == 1 and tensor.pieces[0].shape is None
            return (rank, layout.listed_at[tensor.dtype] + tensor.pieces[0].offset) if whole else None
        if box:
            own, begin, end, offset = layout.stretch(name, tensor.row)
            whole = 0 < end - begin == box.size and layout.structure.rows[tensor.row].boxes(name, own) == (box,)
            return (rank, offset) if whole else None
        group = layout.groups[tensor.group]
        position = layout.structure.rows[tensor.row].sole_holder(name, layout.shares[tensor.row].position)
        if position is None or not self.parts.have([holder := ranks_in(group)[position]]):
            return None
        # Its table may differ in other things, as rank 0's does with a model to publish.
        other, signature = self.layout(holder), layout.structure.rows[tensor.row].signature
        theirs = other.tensors.get(name)
        if not theirs or theirs.row is None or other.groups[theirs.group] != group:
            return None
        alike = other.structure.rows[theirs.row].signature == signature
        return (holder, other.stretch(name, theirs.row).offset) if alike else None

    def locate(self, source: "Source", box: Box) -> list[Located]:
        """The stored pieces that together hold a box of a tensor."""
        for candidates in self._piece_sets(source, box):
            found = [
                Located(holder, offset, piece, wanted)
                for holder, pieces in candidates
                for offset, piece in pieces
                if (wanted := box if piece == box else piece.meet(box)) is not None
            ]
            if tiles([located.wanted for located in found], box):
                return found
        raise DamageError(f"the pieces of {printable(source.name)} in {self.parts.snapshot} do not make it whole")

    def _piece_sets(self, source: "Source", box: Box) -> Iterator[list[tuple[int, list[Stored]]]]:
        """Where to look, nearest first: other parts are read only if they are needed."""
        name, rank = source.name, source.rank
        layout = self.layout(rank)
        if name in self._drifted:
            yield [(rank, layout.own(name))]
            # The same replica of each shard, so that the copy is coherent whichever boxes are asked for.
            others = self._alike(source, layout.replicas(name, box, own=True))
            yield [(each.rank, each.own(name)) for each in _same_replica(layout, others, name)]
        yield [(rank, layout.pieces(name))]
        if not self.parts.have(holders := layout.holders(name, box)):
            self.parts.load(layout.replicas(name, box))  # at once, since the rest of the row will want the others
        yield [(each.rank, each.pieces(name)) for each in self._alike(source, holders)]
        # The rule may mislead where the ranks differ in their rows. Replicas may each have stored the same box.
        everyone = self._alike(source, sorted(layout.group(name), reverse=True))
        yield list({piece.box: (each.rank, [piece]) for each in everyone for piece in each.pieces(name)}.values())

    def _alike(self, source: "Source", ranks: Sequence[int]) -> list[Layout]:
        """Those of the ranks that hold the same copy of a tensor."""
        self.parts.load(ranks)
        name, tensor, group = source.name, source.tensor, self.layout(source.rank).group_runs(source.name)
        found = [(each, each.tensors[name]) for each in map(self.layout, ranks) if each.group_runs(name) == group]
        return [each for each, other in found if (other.dtype, other.shape) == (tensor.dtype, tensor.shape)]


def _same_replica(layout: Layout, others: list[Layout], name: str) -> list[Layout]:
    """Version 1 has no rule to say so beforehand. Its ranks are given in order, and replicas have one label."""
    if layout.tensors[name].row is not None:
        return others
    labelled: dict[str | None, list[Layout]] = {}
    for each in others:
        labelled.setdefault(each.structure.table.sampled.get(name), []).append(each)
    index = labelled[layout.structure.table.sampled.get(name)].index(layout)
    return [replicas[index] for replicas in labelled.values() if index < len(replicas)]
