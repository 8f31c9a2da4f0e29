"""What the parts of a snapshot have in common is stored once, under its digest, and an index says who has what."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec
from msgspec import Raw, Struct

from ckptd.errors import DamageError
from ckptd.format import limits
from ckptd.format.meshes import RankRuns, are_rising_below, as_runs, count_in, rank_set
from ckptd.format.metadata import Item, Part, seal, unseal
from ckptd.format.shard import Digest, digest

_INLINE_BYTES = 2048
_REFERENCE = b'["shared","'


class Holders(Struct, omit_defaults=True):
    """The ranks that saved an item."""

    item: Item
    """As the first of them describes it, without its value."""
    ranks: RankRuns
    same: list[RankRuns] = []
    """Each set of several that saved one value. Any other rank's value is its own."""

    def versions(self) -> list[frozenset[int]]:
        """The holders of each distinct value, lowest rank first."""
        same = list(map(rank_set, self.same))
        if self.same == [self.ranks]:
            return same
        return sorted([*same, *(frozenset([rank]) for rank in rank_set(self.ranks).difference(*same))], key=min)

    def version_of(self, rank: int) -> frozenset[int]:
        among = (runs for runs in self.same if any(rank in range(a, b + 1, step) for a, b, step in runs))
        return rank_set(next(among, ((rank, rank, 1),)))


class Index(Struct, omit_defaults=True):
    """All that a reader must know of the parts that it does not read."""

    parts: list[Digest]
    items: dict[str, Holders]
    repeated_rng: RankRuns = ()
    """The ranks whose RNG streams a lower rank has too."""
    mixed: list[str] = []
    """The drifted tensors of which some replica, not yet knowing of the drift, stored only its share."""

    @classmethod
    def of(cls, parts: Sequence[Part], digests: list[str], mixed: list[str]) -> "Index":
        held: dict[str, list[Part]] = defaultdict(list)
        for part in parts:
            for name in part.items:
                held[name].append(part)
        items = {}
        for name, holders in held.items():
            lacks = any(part.items[name].lacks_gradients for part in holders)
            item = msgspec.structs.replace(holders[0].items[name], value=Raw(b"null"), lacks_gradients=lacks)
            same = _repeats([(part.rank, part.items[name].value) for part in holders])
            items[name] = Holders(item, as_runs(part.rank for part in holders), list(map(as_runs, same)))
        repeated = [rank for ranks in _repeats([(part.rank, part.rng) for part in parts]) for rank in ranks[1:]]
        return cls(digests, items, as_runs(sorted(repeated)), mixed)

    @classmethod
    def parse(cls, document: bytes, parts: int, where: str) -> "Index":
        index = unseal(document, cls, where, group=True)
        sets = [index.repeated_rng, *(runs for each in index.items.values() for runs in (each.ranks, *each.same))]
        if (
            len(index.parts) != parts
            or not all(are_rising_below(runs, parts) for runs in sets)
            or not all(each.ranks and all(each.same) for each in index.items.values())
            or any(sum(map(count_in, each.same)) > count_in(each.ranks) for each in index.items.values())
        ):
            raise DamageError(f"{where} names ranks that have no part")
        return index


def set_aside(part: Part) -> tuple[Part, dict[str, bytes]]:
    """A part with references in place of its large fields, and by digest the documents that they refer to."""
    documents = {}

    def refer(field: Raw) -> Raw:
        if len(field) <= _INLINE_BYTES:
            return field
        document = seal(field, group=True)
        documents[name := digest(document)] = document
        return Raw(_REFERENCE + name.encode() + b'"]')

    fields = {name: refer(getattr(part, name)) for name in ("table", "rng", "fingerprints")}
    items = {name: msgspec.structs.replace(item, value=refer(item.value)) for name, item in part.items.items()}
    sizes = {name: len(document) for name, document in documents.items()}
    return msgspec.structs.replace(part, **fields, items=items, shared=sizes), documents


def reference_in(field: Raw) -> str | None:
    """The digest of the document that holds a part's field, unless the part does."""
    start = bytes(memoryview(field)[: len(_REFERENCE) + 32])
    return start.removeprefix(_REFERENCE).decode(errors="replace") if start.startswith(_REFERENCE) else None


def check_references(part: Part, where: str) -> None:
    sizes = [part.shared.get(name) for field in _fields(part) if (name := reference_in(field)) is not None]
    if None in sizes or sum(filter(None, sizes)) > limits.DOCUMENT_BYTES:
        raise DamageError(f"{where} refers to documents that it does not list, or to impossibly large ones")


def _fields(part: Part) -> Iterator[Raw]:
    yield from (part.table, part.rng, part.fingerprints)
    yield from (item.value for item in part.items.values())


def _repeats(fields: list[tuple[int, Raw]]) -> list[list[int]]:
    """The sets of several ranks whose fields are equal."""
    ranks = defaultdict(list)
    for rank, field in fields if len(fields) > 1 else ():
        ranks[digest(memoryview(field))].append(rank)
    return [each for each in ranks.values() if len(each) > 1]
