"""Whether the parts of a save fit together, and which replicas have drifted apart.

The rule of a row covers each of its tensors exactly once. So it is enough that all the ranks of a group have the same
rows, and the work follows the ranks and the distinct tables, not their product. A row that some lack, as when an
optimizer keeps no state for an empty shard, is looked at tensor by tensor.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import msgspec

from ckptd.errors import SaveError, name_ranks, printable
from ckptd.format.boxes import Box, tiles
from ckptd.format.layout import Layout, Row, Structure
from ckptd.format.meshes import RankRuns, count_in, ranks_in
from ckptd.format.metadata import Part, parse
from ckptd.format.shared import reference_in
from ckptd.repository.parts import Documents

_Rows = set[tuple[str, RankRuns]]
"""By signature and group."""


class _Replicas(msgspec.Struct):
    """The ranks that hold the same boxes of some tensors of a row."""

    row: Row
    names: Collection[str]
    position: int
    fingerprints: set[bytes] = set()
    structures: set[Structure] = set()


def check_rows(layouts: Sequence[Layout]) -> _Rows:
    """Raise unless every tensor is whole. Returns the rows that some of their group lack."""
    members: dict[tuple[str, RankRuns], list[Row]] = defaultdict(list)
    for layout in layouts:
        for row in layout.structure.rows:
            members[row.signature, layout.groups[row.group]].append(row)
    uneven = {key: rows[0] for key, rows in members.items() if len(rows) < count_in(key[1])}
    for name, group in sorted({(name, group) for (_, group), row in uneven.items() for name in row.names}):
        _check_whole(name, group, layouts)
    return set(uneven)


def needs(parts: Sequence[Part], structures: Iterable[Structure]) -> list[str]:
    """The additions to the format that the parts' items and tables use."""
    of_items = {each for part in parts for item in part.items.values() for each in item.needs}
    return sorted(of_items.union(*(row.needs for structure in structures for row in structure.rows)))


def find_drift(
    parts: Sequence[Part], layouts: Sequence[Layout], uneven: _Rows, documents: Documents
) -> tuple[list[str], list[str]]:
    """The replicated tensors that differ or are kept apart, and those of them that some replica has not kept."""
    documents.read_shared(reference_in(part.fingerprints) for part in parts)
    decoded: dict[bytes, bytes] = {}
    found: dict[tuple[object, ...], _Replicas] = {}
    for part, layout in zip(parts, layouts, strict=True):
        if (stored := bytes(part.fingerprints)) not in decoded:
            decoded[stored] = parse(documents.field(part, part.fingerprints), bytes, documents.where(part.rank))
        start = 0
        for row, share in zip(layout.structure.rows, layout.shares, strict=True):
            group, first = layout.groups[row.group], row.mesh.first_replica(share.position)
            lots: dict[object, Collection[str]] = {(row.signature, first): row.indices}
            if (row.signature, group) in uneven:
                lots = {(name, row.boxes(name, first)): [name] for name in row.names}
            for key, names in lots.items() if len(row.mesh.replicas) > 1 else ():
                replicas = found.setdefault((key, group), _Replicas(row, names, first))
                replicas.fingerprints.add(decoded[stored][start : (start := start + 8 * len(names))])
                replicas.structures.add(layout.structure)
    structures = {layout.structure for layout in layouts}
    drifted = {name for each in structures for name, tensor in each.tensors.items() if tensor.own}
    for each in found.values():
        for at, name in enumerate(each.names) if len(each.fingerprints) > 1 else ():
            if len({prints[8 * at : 8 * at + 8] for prints in each.fingerprints}) > 1:
                drifted.add(name)
    suspects = ((each, name) for each in found.values() if drifted for name in drifted.intersection(each.names))
    mixed = {name for each, name in suspects if _is_mixed(each, name)}
    return sorted(drifted), sorted(mixed)


def _is_mixed(replicas: _Replicas, name: str) -> bool:
    row, tensors = replicas.row, [structure.tensors[name] for structure in replicas.structures]
    kept = not row.shares or all(tensor.own for tensor in tensors)
    return not kept and row.boxes(name, replicas.position)[0].size > 0


def _check_whole(name: str, group: RankRuns, layouts: Sequence[Layout]) -> None:
    ranks = sorted(ranks_in(group))
    holders = [layouts[rank] for rank in ranks if layouts[rank].group_runs(name) == group]
    if len({(each.tensors[name].dtype, each.tensors[name].shape) for each in holders}) > 1:
        raise SaveError(f"{name_ranks(ranks)} share {printable(name)}, but disagree on its shape or dtype")
    shape, boxes = holders[0].tensors[name].shape, {box for each in holders for _, box in each.pieces(name)}
    if not tiles(list(boxes), Box.whole(shape)):
        lacking = set(ranks).difference(each.rank for each in holders)
        raise SaveError(
            f"{name_ranks(ranks)} share {printable(name)}, but their pieces ({sum(box.size for box in boxes)} of "
            f"{math.prod(shape)} elements) do not make it whole"
            f"{f', as none came from {name_ranks(lacking)}' if lacking else ''}. "
            "Save an item whose structure differs between ranks as a ready-made state_dict"
        )
