"""Whether a snapshot's objects are all there, at their sizes. It takes one listing, and reads no shard."""

from collections.abc import Iterable, Mapping

from ckptd.errors import DamageError, NotFoundError
from ckptd.format import keys
from ckptd.format.metadata import Part
from ckptd.repository.lookup import Repository
from ckptd.repository.parts import Parts
from ckptd.repository.snapshot import Snapshot
from ckptd.stores import Store

Sizes = dict[str, int]
"""Of objects, by key."""


def objects_of(run: str, id: str, parts: Iterable[Part], documents: Mapping[str, bytes]) -> Sizes:
    """All that a snapshot holds besides its commit. `documents` are the parts' and the index, by key."""
    sizes = {key: len(document) for key, document in documents.items()}
    for part in parts:
        folder = keys.part_folder(run, id, part.rank)
        sizes |= {keys.shared_key(run, id, name): size for name, size in part.shared.items()}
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
    if sum(size for key, size in stored.items() if keys.is_counted(key)) == snapshot.bytes:
        return True
    try:
        parts = Parts(repository, snapshot)
        needed = objects_of(snapshot.run, snapshot.id, list(parts), parts.documents.found).items()
        return not _first_wrong(repository.store, stored, {key: n for key, n in needed if keys.is_counted(key)})
    except (DamageError, NotFoundError):
        return False


def _first_wrong(store: Store, stored: Sizes, expected: Sizes) -> str | None:
    """A cached listing may lack a file that another node wrote, or give an earlier size. Reading it settles that."""
    doubtful = ((key, size) for key, size in expected.items() if stored.get(key) != size)
    return next((key for key, size in doubtful if store.read_into(key, size - 1, memoryview(bytearray(2))) != 1), None)
