"""Whether a snapshot's objects are all there, at their sizes. It takes one listing, and reads no shard."""

from collections.abc import Sequence

from ckptd.errors import DamageError, NotFoundError
from ckptd.format import keys
from ckptd.format.metadata import Part, parse_part
from ckptd.repository.lookup import Repository
from ckptd.repository.snapshot import Snapshot
from ckptd.stores import Store

Sizes = dict[str, int]
"""Of objects, by key."""


def objects_of(run: str, id: str, parts: Sequence[Part], documents: Sequence[bytes]) -> Sizes:
    """All that a snapshot holds besides its commit."""
    sizes = {}
    for part, document in zip(parts, documents, strict=True):
        folder = keys.part_folder(run, id, part.rank)
        sizes[keys.part_key(run, id, part.rank)] = len(document)
        for dtype, array in part.arrays.items():
            sizes[keys.array_key(folder, dtype)] = len(array.zarr_json(dtype))
            sizes |= {keys.shard_key(folder, dtype, shard): array.object_bytes(shard) for shard in range(array.shards)}
    return sizes


def loss(repository: Repository, run: str, id: str, expected: Sizes) -> str | None:
    """Why a commit cannot stand on the `expected` objects, if it cannot."""
    stored = repository.store.walk(keys.under(run, id))
    if keys.fence_key(run, id) in stored:
        return f"{repository.where(keys.under(run, id))} is being deleted"
    if key := _first_wrong(repository.store, stored, expected):
        return f"{repository.where(key)} has been {'cut short or changed' if key in stored else 'deleted'}"
    return None


def is_complete(repository: Repository, snapshot: Snapshot) -> bool:
    """Whether a snapshot has all that a restore reads. Its parts are read only if the sizes do not add up."""
    stored = repository.store.walk(keys.under(snapshot.run, snapshot.id))
    if sum(size for key, size in stored.items() if keys.is_part_or_shard(key)) == snapshot.bytes:
        return True
    try:
        ranks = range(len(snapshot.commit.parts))
        documents = repository.each(lambda rank: repository.read_part(snapshot, rank), ranks)
        parts = [parse_part(data, rank, f"rank {rank}'s part of {snapshot}") for rank, data in enumerate(documents)]
        needed = objects_of(snapshot.run, snapshot.id, parts, documents).items()
        return not _first_wrong(repository.store, stored, {key: n for key, n in needed if keys.is_part_or_shard(key)})
    except (DamageError, NotFoundError):
        return False


def _first_wrong(store: Store, stored: Sizes, expected: Sizes) -> str | None:
    """A cached listing may lack a file that another node wrote, or give an earlier size. Reading it settles that."""
    doubtful = ((key, size) for key, size in expected.items() if stored.get(key) != size)
    return next((key for key, size in doubtful if store.read_into(key, size - 1, memoryview(bytearray(2))) != 1), None)
