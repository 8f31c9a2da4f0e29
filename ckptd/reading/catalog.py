"""What a snapshot holds, and whose copy of each thing a reader gets."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import msgspec

from ckptd.errors import (
    DamageError,
    DisagreementError,
    MismatchError,
    NotFoundError,
    UsageError,
    name_ranks,
    printable,
    some,
)
from ckptd.format import keys
from ckptd.format.boxes import Box, tiles
from ckptd.format.metadata import Item, Part, Piece, Table, Tensor, parse, parse_part, parse_table
from ckptd.format.values import Node, tag_of
from ckptd.repository import Repository
from ckptd.repository.snapshot import Snapshot
from ckptd.stores import Location, open_store
from ckptd.system.memory import Buffers


class Held(NamedTuple):
    """A value as the ranks saved it: each distinct tree with the ranks that hold it, lowest rank first."""

    path: str
    versions: list[tuple[Node, frozenset[int]]]
    replicated: bool = False

    def has(self, rank: int | None) -> bool:
        return any(rank in holders for _, holders in self.versions)

    def entries(self) -> dict[str, "Held"]:
        """The union of the entries of a value that is a dict with string keys."""
        found: dict[str, list[tuple[Node, frozenset[int]]]] = {}
        for node, holders in self.versions:
            mapping = names_in(node)
            if mapping is None:
                raise MismatchError(f"{printable(self.path)} was not saved as a dict of names")
            for key, child in mapping.items():
                found.setdefault(key, []).append((child, holders))
        return {
            key: Held(f"{self.path}/{key}", _distinct(versions) if len(versions) > 1 else versions, self.replicated)
            for key, versions in found.items()
        }


class Source(NamedTuple):
    """One copy of a stored tensor: that of the group which `rank` belongs to."""

    name: str
    tensor: Tensor
    rank: int


class Located(NamedTuple):
    """A stored piece, and the part of it that is wanted."""

    rank: int
    offset: int
    box: Box
    wanted: Box


class Catalog:
    """A snapshot's metadata, seen by one reader.

    A reader with a `rank` gets that rank's own copy of whatever it saved. Without one, or for what only other ranks
    saved, all the holders' copies must be equal. Trees are compared at once. Tensors are listed in `must_match`,
    for `ckptd.reading.reader.check_matches`.
    """

    def __init__(
        self,
        repository: Repository,
        snapshot: Snapshot,
        rank: int | None = None,
        documents: Sequence[bytes] | None = None,
    ) -> None:
        self.repository, self.snapshot, self.rank = repository, snapshot, rank
        if documents is None:
            documents = repository.each(lambda r: repository.read_part(snapshot, r), range(len(snapshot.commit.parts)))
        self.parts: list[Part] = [parse_part(data, r, self._where(r)) for r, data in enumerate(documents)]
        self.items: dict[str, Item] = {}
        for part in self.parts if rank is None else [self.parts[rank], *self.parts]:
            self.items |= {name: item for name, item in part.items.items() if name not in self.items}
        self.must_match: list[tuple[str, list[Source]]] = []
        """Tensors that must be equal, each list with the error to give if they are not."""
        self._borrowed: dict[str, int] = {}
        """By item, the rank whose buffers stand for everyone's."""
        self._overruled: dict[str, int] = {}
        """The same, for values that were declared replicated and were not."""
        self._drifted = frozenset(snapshot.commit.drifted)
        self._drifted_sources: dict[str, Source] = {}
        self._tables: dict[int, Table] = {}
        self.buffers = Buffers(repository.store.read_size)
        """Shared by all readings of the snapshot."""

    @classmethod
    def open(cls, ref: str, store: Location, rank: int | None = None) -> "Catalog":
        """For a reader that is no part of a job."""
        repository, snapshot = find(ref, store)
        if rank is not None and rank not in range(len(snapshot.commit.parts)):
            raise UsageError(f"{snapshot} has no rank {rank!r}; it has {len(snapshot.commit.parts)}")
        return cls(repository, snapshot, rank)

    def table(self, rank: int) -> Table:
        if rank not in self._tables:
            self._tables[rank] = parse_table(self.parts[rank], len(self.parts), self._where(rank))
        return self._tables[rank]

    def item(self, name: str) -> Held:
        holders: dict[bytes, list[int]] = {}
        for part in self.parts:
            if name in part.items:
                holders.setdefault(bytes(part.items[name].value), []).append(part.rank)
        if not holders:
            raise NotFoundError(f"{self.snapshot} has no item {name!r}; it has {some(self.items)}")
        versions = [(parse(raw, object, self._where(ranks[0])), frozenset(ranks)) for raw, ranks in holders.items()]
        return Held(name, versions, self.items[name].replicated)

    def pick(self, held: Held) -> tuple[Node, frozenset[int]]:
        """The tree that this reader gets, and the ranks that hold the same."""
        if len(held.versions) > 1:
            for version in held.versions:
                if self.rank in version[1]:
                    return version
            if len({msgspec.json.encode(node, order="sorted") for node, _ in held.versions}) == 1:
                return held.versions[0][0], frozenset().union(*(ranks for _, ranks in held.versions))
            if not held.replicated:
                raise DisagreementError(self.disagreement(held.path, [min(ranks) for _, ranks in held.versions]))
            self._overruled[held.path] = min(held.versions[0][1])
        return held.versions[0]

    def source(self, name: str, holders: frozenset[int], sharers: Collection[int] = ()) -> Source:
        """The copy of a tensor that this reader gets. `sharers` are the ranks that will hold one copy together."""
        own = self.rank in holders
        source = self.source_in(name, self.rank if own and self.rank is not None else min(holders))
        if name in self._drifted:
            self._drifted_sources[name] = source
        if len(holders) == 1 or (own and not sharers):
            return source
        rivals = (holders.intersection(sharers) if own else holders).difference(self.group(source))
        if rivals and source.tensor.role == "buffer":
            self._borrowed[name.partition("/")[0]] = min(holders)
            return self.source_in(name, min(holders))
        copies = [source]
        while rivals:
            copies.append(self.source_in(name, min(rivals)))
            rivals = rivals.difference(self.group(copies[-1]))
        if len(copies) > 1:
            self.must_match.append((self.disagreement(name, [copy.rank for copy in copies]), copies))
        return source

    def source_in(self, name: str, rank: int) -> Source:
        tensor = self.table(rank).tensors.get(name)
        if tensor is None:
            raise DamageError(f"{self._where(rank)} refers to a tensor {name!r:.200} that it does not list")
        return Source(name, tensor, rank)

    def group(self, source: Source) -> tuple[int, ...]:
        return self.table(source.rank).groups[source.tensor.group]

    def is_one_piece(self, source: Source, box: Box | None = None) -> bool:
        """Whether the reader gets the only piece in its source's table, and that is the box or the whole tensor."""
        tensor, pieces = source.tensor, source.tensor.pieces
        alone = len(pieces) == 1 and not tensor.own
        return alone and (tensor.box(pieces[0]) == box if box else pieces[0].shape is None)

    def locate(self, source: Source, box: Box) -> list[Located]:
        """The stored pieces that together hold a box of a tensor."""
        name, tensor, rank = source
        if self.is_one_piece(source, box):
            return [Located(rank, tensor.pieces[0].offset, box, box)]
        for candidates in self._piece_sets(source):
            found = [
                Located(holder, piece.offset, tensor.box(piece), wanted)
                for holder, pieces in candidates
                for piece in pieces
                if (wanted := tensor.box(piece).meet(box)) is not None
            ]
            if tiles([located.wanted for located in found], box):
                return found
        raise DamageError(f"the pieces of {printable(name)} in {self.snapshot} do not make it whole")

    def disagreement(self, path: str, ranks: Collection[int]) -> str:
        return (
            f"{name_ranks(ranks)} saved different values of {printable(path)}, so there is no one value to use here. "
            f"Resume on the layout that saved it ({len(self.parts)} ranks), leave it out with "
            f"exclude=[{path.partition('/')[0]!r}], or put it in Replicated(...) if it is meant to be the same on all"
        )

    def notes(self) -> list[str]:
        """Where the reader has been given something else than its own copy of what it asked for."""
        notes = [
            f"the ranks each saved their own buffers of {printable(item)}, and all get those of rank {rank}"
            for item, rank in self._borrowed.items()
        ]
        notes += [
            f"{printable(path)} was saved as Replicated but differs between ranks, and all get that of rank {rank}"
            for path, rank in self._overruled.items()
        ]
        mixed = dict.fromkeys(name for name, source in self._drifted_sources.items() if self._is_mixed(source))
        if mixed:
            notes.append(
                f"the resume is not exact: replicas of {some(mixed)} had drifted apart, and this snapshot has one "
                "copy for all of them, of which each rank wrote a share"
            )
        if self.rank is None and (apart := [name for name in self._drifted_sources if name not in mixed]):
            notes.append(f"the replicas each saved their own {some(apart)}, and all get the first replica's")
        return notes

    def _is_mixed(self, source: Source) -> bool:
        """Whether some holder of a drifted tensor saved only its share, not yet knowing of the drift."""
        replicas: dict[str, list[Tensor]] = {}
        for table in map(self.table, self.group(source)):
            if source.name in table.sampled and source.name in table.tensors:
                replicas.setdefault(table.sampled[source.name], []).append(table.tensors[source.name])
        return any(any(t.pieces for t in same) and not all(t.own for t in same) for same in replicas.values())

    def _piece_sets(self, source: Source) -> Iterator[list[tuple[int, Sequence[Piece]]]]:
        """Where to look, nearest first: the other parts' tables are parsed only if they are needed."""
        name, tensor, rank = source
        if tensor.own:
            yield [(rank, tensor.own)]
        if name in self._drifted:  # the first replica of each shard, so that all readers get one coherent copy
            first = [holder for holder in self.group(source) if self.table(holder).sampled.get(name) == str(holder)]
            copies = [self.source_in(name, holder) for holder in first]
            yield [(copy.rank, copy.tensor.own) for copy in copies if _alike(copy.tensor, tensor)]
        yield [(rank, tensor.pieces)]
        shared = [(holder, self.table(holder).tensors.get(name)) for holder in self.group(source)]
        yield [(holder, other.pieces) for holder, other in shared if other and other.pieces and _alike(other, tensor)]

    def _where(self, rank: int) -> str:
        return self.repository.where(keys.part_key(self.snapshot.run, self.snapshot.id, rank))


def find(ref: str, store: Location) -> tuple[Repository, Snapshot]:
    repository = Repository(open_store(store))
    return repository, repository.resolve(keys.Ref.parse(ref))


def names_in(node: Node) -> dict[str, Node] | None:
    """The entries of a tree that is a dict or an OrderedDict with string keys."""
    inner = node[1] if tag_of(node) == "OrderedDict" and len(node) > 1 else node
    return inner if type(inner) is dict else None


def _alike(one: Tensor, other: Tensor) -> bool:
    return (one.dtype, one.shape) == (other.dtype, other.shape)


def _distinct(versions: list[tuple[Node, frozenset[int]]]) -> list[tuple[Node, frozenset[int]]]:
    # By their JSON, because 1, 1.0 and True are equal in Python.
    merged: dict[bytes, tuple[Node, set[int]]] = {}
    for node, holders in versions:
        merged.setdefault(msgspec.json.encode(node), (node, set()))[1].update(holders)
    return [(node, frozenset(holders)) for node, holders in merged.values()]
