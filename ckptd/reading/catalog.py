"""What a snapshot holds, and whose copy of each thing a reader gets."""

import functools
from collections.abc import Collection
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
from ckptd.format.meshes import lowest, rank_set
from ckptd.format.metadata import Item, Tensor, parse
from ckptd.format.shared import reference_in
from ckptd.format.values import Node, tag_of
from ckptd.reading.pieces import Pieces
from ckptd.repository import Repository
from ckptd.repository.parts import Parts
from ckptd.repository.snapshot import Snapshot
from ckptd.stores import Location, open_store
from ckptd.system.memory import Buffers

NOBODY = frozenset[int]()


class Held(NamedTuple):
    """A value as the ranks saved it: each distinct tree with the ranks that hold it, lowest rank first."""

    path: str
    versions: list[tuple[Node, frozenset[int]]]
    replicated: bool = False

    @property
    def ranks(self) -> frozenset[int]:
        return _union(*(ranks for _, ranks in self.versions))

    def has(self, rank: int | None) -> bool:
        return any(rank in holders for _, holders in self.versions)

    def entries(self) -> dict[str, "Held"]:
        """The union of the entries of a value that is a dict with string keys."""
        path, replicated, found = f"{self.path}/", self.replicated, dict[str, Held]()
        for node, holders in self.versions:
            mapping = names_in(node)
            if mapping is None:
                raise MismatchError(f"{printable(self.path)} was not saved as a dict of names")
            for key, child in mapping.items():
                if key in found:
                    found[key].versions.append((child, holders))
                else:
                    found[key] = Held(path + key, [(child, holders)], replicated)
        for _, versions, _ in found.values() if len(self.versions) > 1 else ():
            if len(versions) > 1:
                versions[:] = _distinct(versions)
        return found


class Source(msgspec.Struct, frozen=True, gc=False):
    """One copy of a stored tensor: that of the group which `rank` belongs to."""

    name: str
    tensor: Tensor
    rank: int


class Catalog(Pieces):
    """A snapshot's metadata, seen by one reader.

    A reader with a `rank` gets that rank's own copy of whatever it saved. Without one, or for what only other ranks
    saved, all the holders' copies must be equal. Trees are compared at once. Tensors are listed in `must_match`,
    for `ckptd.reading.reader.check_matches`.
    """

    def __init__(
        self, repository: Repository, snapshot: Snapshot, rank: int | None = None, parts: Parts | None = None
    ) -> None:
        self.repository, self.snapshot, self.rank = repository, snapshot, rank
        super().__init__(parts or Parts(repository, snapshot))
        self.items: dict[str, Item] = {} if rank is None else dict(self.parts[rank].items)
        """For what they are. Their values come from `item`."""
        self.items |= {name: each.item for name, each in self.parts.index.items.items() if name not in self.items}
        self.must_match: list[tuple[str, list[Source]]] = []
        """Tensors that must be equal, each list with the error to give if they are not."""
        self._borrowed: dict[str, int] = {}
        """By item, the rank whose buffers stand for everyone's."""
        self._overruled: dict[str, int] = {}
        """The same, for values that were declared replicated and were not."""
        self._drifted_read: dict[str, None] = {}
        self.buffers = Buffers(repository.store.read_size)
        """Shared by all readings of the snapshot."""

    @classmethod
    def open(cls, ref: str, store: Location, rank: int | None = None) -> "Catalog":
        """For a reader that is no part of a job."""
        repository, snapshot = find(ref, store)
        if rank is not None and rank not in range(snapshot.commit.part_count):
            raise UsageError(f"{snapshot} has no rank {rank!r}; it has {snapshot.commit.part_count}")
        return cls(repository, snapshot, rank)

    @property
    def outer_items(self) -> list[str]:
        """The state's own entries, without the objects that lay inside them."""
        return [name for name, item in self.items.items() if not item.within]

    def item(self, name: str, *, own: bool = False) -> Held:
        """With `own`, a reader that saved the item itself is spared the other ranks' versions."""
        if not (holders := self.parts.index.items.get(name)):
            raise NotFoundError(f"{self.snapshot} has no item {name!r}; it has {some(self.items)}")
        mine = self.rank if self.rank in rank_set(holders.ranks) else None
        sets = [holders.version_of(mine)] if own and mine is not None else holders.versions()
        self.parts.load(ranks := [mine if mine is not None and mine in each else lowest(each) for each in sets])
        parts, documents = [self.parts[rank] for rank in ranks], self.parts.documents
        if lacking := [part.rank for part in parts if name not in part.items]:
            raise DamageError(f"{documents.where(lacking[0])} lacks an item {name!r:.200} that the index gives it")
        shared = [each for part in parts if (each := reference_in(part.items[name].value))]
        if len(set(shared)) < len(shared):  # or one document could be parsed once for every rank
            raise DamageError(f"the index of {self.snapshot} gives equal values of {name!r:.200} as different ones")
        documents.read_shared(shared)
        trees = [parse(documents.field(p, p.items[name].value), object, documents.where(p.rank)) for p in parts]
        return Held(name, list(zip(trees, sets, strict=True)), self.items[name].replicated)

    def pick(self, held: Held) -> tuple[Node, frozenset[int]]:
        """The tree that this reader gets, and the ranks that hold the same."""
        if len(held.versions) > 1:
            for version in held.versions:
                if self.rank in version[1]:
                    return version
            if len({msgspec.json.encode(_without_shards(node), order="sorted") for node, _ in held.versions}) == 1:
                return held.versions[0][0], held.ranks
            if not held.replicated:
                raise DisagreementError(self.disagreement(held.path, [min(ranks) for _, ranks in held.versions]))
            self._overruled[held.path] = min(held.versions[0][1])
        return held.versions[0]

    def source(self, name: str, holders: frozenset[int], sharers: frozenset[int] = NOBODY) -> Source:
        """The copy of a tensor that this reader gets. `sharers` are the ranks that will hold one copy together."""
        own = self.rank in holders
        source = self.source_in(name, self.rank if own and self.rank is not None else lowest(holders))
        if name in self._drifted:
            self._drifted_read[name] = None
        if len(holders) == 1 or (own and not sharers):
            return source
        if not (rivals := _outside(self.group(source), holders, sharers if own else holders)):
            return source
        if source.tensor.role == "buffer":
            self._borrowed[name.partition("/")[0]] = lowest(holders)
            return self.source_in(name, lowest(holders))
        self.parts.load(rivals)
        copies, covered = [source], set[int]()
        for rank in (rank for rank in rivals if rank not in covered):
            copies.append(self.source_in(name, rank))
            covered |= self.group(copies[-1])
        self.must_match.append((self.disagreement(name, [copy.rank for copy in copies]), copies))
        return source

    def source_in(self, name: str, rank: int) -> Source:
        tensor = self.layout(rank).tensors.get(name)
        if tensor is None:
            where = self.parts.documents.where(rank)
            raise DamageError(f"{where} refers to a tensor {name!r:.200} that it does not list")
        return Source(name, tensor, rank)

    def master(self, source: Source) -> Source:
        """The master weights of which a tensor is the rounded copy, or else itself."""
        return self.source_in(source.tensor.master, source.rank) if source.tensor.master else source

    def group(self, source: Source) -> frozenset[int]:
        return self.layout(source.rank).group(source.name)

    def is_apart(self, source: Source) -> bool:
        """Whether its replicas had drifted, and this one has a copy of its own."""
        return source.name in self._drifted and bool(self.layout(source.rank).own(source.name))

    def disagreement(self, path: str, ranks: Collection[int]) -> str:
        return (
            f"{name_ranks(ranks)} saved different values of {printable(path)}, so there is no one value to use here. "
            f"Resume on the layout that saved it ({len(self.parts)} ranks), leave it out with "
            f"exclude=[{path.partition('/')[0]!r}], put it in Replicated(...) if it is meant to be the same on all, or "
            "restore it into PerRank(value, merge='mean') to say how the ranks' values become one"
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
        mixed = dict.fromkeys(name for name in self.parts.index.mixed if name in self._drifted_read)
        if mixed:
            notes.append(
                f"the resume is not exact: replicas of {some(mixed)} had drifted apart, and this snapshot has one "
                "copy for all of them, of which each rank wrote a share"
            )
        if self.rank is None and (apart := [name for name in self._drifted_read if name not in mixed]):
            notes.append(f"the replicas each saved their own {some(apart)}, and all get the first replica's")
        return notes


def find(ref: str, store: Location) -> tuple[Repository, Snapshot]:
    repository = Repository(open_store(store))
    return repository, repository.resolve(keys.Ref.parse(ref))


def names_in(node: Node) -> dict[str, Node] | None:
    """The entries of a tree that is a dict with string keys, or an OrderedDict, subclass or configuration of one."""
    while tag_of(node) in ("OrderedDict", "derived", "OmegaConf") and len(node) > 1:
        node = node[1]
    return node if type(node) is dict else None


def _without_shards(node: Node) -> Node:
    """Ranks whose shards of a tensor differ in their form still agree on that tensor."""
    if type(node) is dict:
        return {key: _without_shards(each) for key, each in node.items()}
    if type(node) is not list:
        return node
    return node[2:] if tag_of(node) == "shards" else list(map(_without_shards, node))


def _distinct(versions: list[tuple[Node, frozenset[int]]]) -> list[tuple[Node, frozenset[int]]]:
    # By their JSON, because 1, 1.0 and True are equal in Python.
    merged: dict[bytes, tuple[Node, list[frozenset[int]]]] = {}
    for node, holders in versions:
        merged.setdefault(msgspec.json.encode(node), (node, []))[1].append(holders)
    return [(node, _union(*holders)) for node, holders in merged.values()]


# Thousands of tensors ask these about the same few sets, each of which may have thousands of ranks.


@functools.lru_cache(64)
def _union(*sets: frozenset[int]) -> frozenset[int]:
    return sets[0] if len(sets) == 1 else NOBODY.union(*sets)


@functools.lru_cache(64)
def _outside(group: frozenset[int], holders: frozenset[int], among: frozenset[int]) -> list[int]:
    return sorted((holders & among) - group)
