"""A snapshot's metadata below its commit. Each document is read when it is first needed, and checked by its digest."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec import Raw

from ckptd.errors import DamageError, UnsupportedError, some
from ckptd.format import keys, limits
from ckptd.format.layout import Layout, Structure
from ckptd.format.meshes import lowest, rank_set
from ckptd.format.metadata import ADDITIONS, Indexed, Part, Tensor, parse_part, unseal
from ckptd.format.shard import digest
from ckptd.format.shared import Index, check_references, reference_in
from ckptd.repository.runs import Runs
from ckptd.repository.snapshot import Snapshot

Read = Callable[[Sequence[str]], Sequence[bytes | None]]
Fetch = Callable[[Sequence[str], Read], Sequence[bytes | None]]
"""Gives the objects at some keys, from wherever it has them, or else by the `Read` that it is handed."""


class Documents:
    """Those in the folder of a snapshot, committed or not. `fault` makes the error for a bad one."""

    def __init__(
        self, repository: Runs, run: str, id: str, fault: Callable[[str, str], Exception], fetch: Fetch | None = None
    ) -> None:
        self._repository, self._run, self._id, self._fault, self._fetch = repository, run, id, fault, fetch
        self.found: dict[str, bytes] = {}
        """By key."""
        self.structures: dict[str, Structure] = {}
        """By digest."""

    def read(self, digests: dict[str, str], *, alone: bool = False) -> None:
        """Add some to `found`, given the digest for each key. With `alone`, no other reader wants them."""

        def checked(key: str, data: bytes | None) -> bytes:
            if data is None or digest(data) != digests[key]:
                raise self._fault(key, "is missing" if data is None else "does not match its digest")
            return data

        def from_store(wanted: Sequence[str]) -> list[bytes]:
            store = self._repository.store
            return store.each(lambda key: checked(key, store.read(key, limits.DOCUMENT_BYTES)), wanted)

        wanted = [key for key in digests if key not in self.found]
        if wanted and self._fetch and not alone:
            fetched = zip(wanted, self._fetch(wanted, from_store), strict=True)
            self.found |= {key: checked(key, data) for key, data in fetched}
        elif wanted:
            self.found |= zip(wanted, from_store(wanted), strict=True)

    def read_shared(self, names: Iterable[str | None], *, alone: bool = False) -> None:
        self.read({keys.shared_key(self._run, self._id, name): name for name in names if name}, alone=alone)

    def field(self, part: Part, field: Raw) -> Raw:
        """One of a part's fields, wherever it is stored."""
        if not (name := reference_in(field)):
            return field
        self.read_shared([name])
        key = keys.shared_key(self._run, self._id, name)
        if len(self.found[key]) != part.shared[name]:
            raise DamageError(f"{self.where(part.rank)} is wrong about the size of {self._repository.where(key)}")
        return unseal(self.found[key], Raw, self._repository.where(key), group=True)

    def layout(self, part: Part, parts: int) -> Layout:
        where, name = self.where(part.rank), self.table_name(part)
        if name not in self.structures:
            self.structures[name] = Structure.parse(self.field(part, part.table), where)
        return Layout.checked(self.structures[name], part, parts, where)

    def table_name(self, part: Part) -> str:
        return digest(memoryview(part.table))

    def where(self, rank: int) -> str:
        return self._repository.where(keys.part_key(self._run, self._id, rank))


class Parts:
    """The parts of a snapshot, by rank."""

    def __init__(self, repository: Runs, snapshot: Snapshot, fetch: Fetch | None = None) -> None:
        if unknown := [each for each in snapshot.commit.needs if each not in ADDITIONS]:
            raise UnsupportedError(f"{snapshot} uses {some(unknown)}, new to this ckptd; upgrade ckptd")
        self.repository, self.snapshot = repository, snapshot
        fault = functools.partial(repository.damage, snapshot)
        self.documents = Documents(repository, snapshot.run, snapshot.id, fault, fetch)
        self._parts: dict[int, Part] = {}
        self._layouts: dict[int, Layout] = {}

    def __len__(self) -> int:
        return self.snapshot.commit.part_count

    def __getitem__(self, rank: int) -> Part:
        if rank not in self._parts:
            self.load([rank])
        return self._parts[rank]

    def __iter__(self) -> Iterator[Part]:
        self.load(range(len(self)))
        return map(self._parts.__getitem__, range(len(self)))

    @functools.cached_property
    def index(self) -> Index:
        """A snapshot of one part needs none stored, and version 1 has none."""
        snapshot, listed = self.snapshot, self.snapshot.commit.parts
        if isinstance(listed, Indexed):
            self.documents.read_shared([listed.index])
            key = keys.shared_key(snapshot.run, snapshot.id, listed.index)
            return Index.parse(self.documents.found[key], listed.count, self.repository.where(key))
        return Index.of(list(self), listed, list(filter(self._is_mixed_in_version_1, snapshot.commit.drifted)))

    @property
    def digests(self) -> list[str]:
        listed = self.snapshot.commit.parts
        return self.index.parts if isinstance(listed, Indexed) else listed

    def have(self, ranks: Iterable[int]) -> bool:
        return all(map(self._parts.__contains__, ranks))

    def load(self, ranks: Iterable[int]) -> None:
        """Read several at once."""
        run, id = self.snapshot.run, self.snapshot.id
        wanted = {keys.part_key(run, id, rank): rank for rank in ranks if rank not in self._parts}
        self.documents.read({key: self.digests[rank] for key, rank in wanted.items()})
        for key, rank in wanted.items():
            part = parse_part(self.documents.found[key], rank, where := self.documents.where(rank))
            check_references(part, where)
            self._parts[rank] = part

    def read_ahead(self, ranks: Sequence[int]) -> None:
        """Read some parts, and those of their shared documents that no lower rank is known to have too."""
        self.load(ranks)
        fields, streams = list[Raw](), list[Raw]()
        for part in (self[rank] for rank in ranks if self[rank].shared):
            holders = ((self.index.items.get(name), item) for name, item in part.items.items())
            first = [item.value for each, item in holders if each and lowest(each.version_of(part.rank)) == part.rank]
            fields += [*first, part.table] if first else []
            if part.rank not in rank_set(self.index.repeated_rng):
                # New ranks derive their streams from rank 0's. Any other's are for itself, unless some have the same.
                (streams if part.rank and not self.index.repeated_rng else fields).append(part.rng)
        self.documents.read_shared(map(reference_in, fields))
        self.documents.read_shared(map(reference_in, streams), alone=True)

    def layout(self, rank: int) -> Layout:
        if rank not in self._layouts:
            self._layouts[rank] = self.documents.layout(self[rank], len(self))
        return self._layouts[rank]

    def rng(self, rank: int) -> bytes:
        return bytes(self.documents.field(self[rank], self[rank].rng))

    def _is_mixed_in_version_1(self, name: str) -> bool:
        replicas: dict[str, list[Tensor]] = {}
        for table in (self.layout(rank).structure.table for rank in range(len(self))):
            if name in table.sampled and name in table.tensors:
                replicas.setdefault(table.sampled[name], []).append(table.tensors[name])
        return any(any(t.pieces for t in same) and not all(t.own for t in same) for same in replicas.values())
