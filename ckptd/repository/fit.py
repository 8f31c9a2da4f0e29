"""Whether the parts of a save fit together, and which replicas have drifted apart.

The rule of a row covers each of its tensors exactly once. So it is enough that all the ranks of a group have the same
rows, and the work follows the ranks and the distinct tables, not their product.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from ckptd.errors import SaveError, name_ranks, printable
from ckptd.format.layout import Layout, Row, Structure
from ckptd.format.meshes import Runs, rank_set
from ckptd.format.metadata import Part, parse
from ckptd.format.shared import reference_in
from ckptd.repository.parts import Documents


@dataclass
class _Replicas:
    """The ranks that hold the same boxes of a row's tensors."""

    row: Row
    position: int
    fingerprints: set[bytes] = field(default_factory=set)
    structures: set[Structure] = field(default_factory=set)


def check_rows(layouts: Sequence[Layout]) -> None:
    members: dict[tuple[str, Runs], list[int]] = defaultdict(list)
    rows: dict[str, Row] = {}
    for layout in layouts:
        for row in layout.structure.rows:
            members[row.signature, layout.groups[row.group]].append(layout.rank)
            rows[row.signature] = row
    for (signature, group), ranks in members.items():
        if len(ranks) < len(rank_set(group)):
            other = min(rank_set(group).difference(ranks))
            raise SaveError(_misfit(rows[signature], layouts[ranks[0]], layouts[other]))


def find_drift(parts: Sequence[Part], layouts: Sequence[Layout], documents: Documents) -> tuple[list[str], list[str]]:
    """The replicated tensors that differ or are kept apart, and those of them that some replica has not kept."""
    documents.read_shared(reference_in(part.fingerprints) for part in parts)
    decoded: dict[bytes, bytes] = {}
    found: dict[tuple[str, Runs, int], _Replicas] = {}
    for part, layout in zip(parts, layouts, strict=True):
        if (stored := bytes(part.fingerprints)) not in decoded:
            decoded[stored] = parse(documents.field(part, part.fingerprints), bytes, documents.where(part.rank))
        start = 0
        for row, share in zip(layout.structure.rows, layout.shares, strict=True):
            if len(row.mesh.replicas) > 1:
                first = row.mesh.first_replica(share.position)
                replicas = found.setdefault((row.signature, layout.groups[row.group], first), _Replicas(row, first))
                replicas.fingerprints.add(decoded[stored][start : (start := start + 8 * len(row.names))])
                replicas.structures.add(layout.structure)
    structures = {layout.structure for layout in layouts}
    drifted = {name for each in structures for name, tensor in each.tensors.items() if tensor.own}
    for each in found.values():
        for at, name in enumerate(each.row.names) if len(each.fingerprints) > 1 else ():
            if len({prints[8 * at : 8 * at + 8] for prints in each.fingerprints}) > 1:
                drifted.add(name)
    mixed = {name for each in found.values() for name in drifted & each.row.indices.keys() if _is_mixed(each, name)}
    return sorted(drifted), sorted(mixed)


def _is_mixed(replicas: _Replicas, name: str) -> bool:
    row, tensors = replicas.row, [structure.tensors[name] for structure in replicas.structures]
    kept = not row.shares or all(tensor.own for tensor in tensors)
    return not kept and row.mesh.box(tensors[0].shape, replicas.position).size > 0


def _misfit(row: Row, one: Layout, other: Layout) -> str:
    """`one` has the row, and `other` is in its group and has not."""
    group = one.group(row.names[0])
    ours, theirs = ({n: t for n, t in each.tensors.items() if each.group(n) == group} for each in (one, other))
    alone = sorted(ours.keys() ^ theirs.keys())
    unlike = [n for n in ours if n in theirs and (ours[n].dtype, ours[n].shape) != (theirs[n].dtype, theirs[n].shape)]
    if unlike:
        return f"{name_ranks(group)} share {printable(unlike[0])}, but disagree on its shape or dtype"
    return (
        f"{name_ranks(group)} share {printable((alone or row.names)[0])}, but their pieces do not make it whole: "
        f"{name_ranks([one.rank, other.rank])} {'do not both have it' if alone else 'divide it differently'}. "
        "Save an item whose structure differs between ranks as a ready-made state_dict"
    )
