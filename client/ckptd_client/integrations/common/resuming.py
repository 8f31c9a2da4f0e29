"""From a framework's checkpoint, or the lack of one, to the snapshot that it resumes from."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, TypeVar

import msgspec

from ckptd.errors import CkptdError, DamageError, NotFoundError, printable, some
from ckptd.format import keys
from ckptd.reading.catalog import Catalog
from ckptd.repository import Repository
from ckptd.repository.snapshot import Snapshot
from ckptd.stores import open_store
from ckptd_client.integrations.common import holding
from ckptd_client.integrations.common.checkpoints import Checkpoints
from ckptd_client.integrations.common.pointers import Pointer
from ckptd_client.restore.choose import Search, fall_back, reading, source_of
from ckptd_client.restore.filler import Filler
from ckptd_client.restore.match.findings import Options
from ckptd_client.restore.restoration import Restoration, announce, blaming_malformed

T = TypeVar("T")

log = logging.getLogger("ckptd")

ACCUMULATED = "accumulated"
"""The item that only a checkpoint from within a step has."""


@dataclasses.dataclass
class Chosen:
    """The snapshot that `resume` has in hand. It may be a hold, or another run's. All reading of it is collective."""

    checkpoints: Checkpoints
    repository: Repository
    snapshot: Snapshot
    pointer: Pointer | None

    @property
    def is_own(self) -> bool:
        return self.snapshot.run == self.checkpoints.run

    @functools.cached_property
    def items(self) -> list[str]:
        if self.pointer and self.pointer.id == self.snapshot.id:
            return self.pointer.items
        return self._look_up(lambda catalog: list(catalog.items), list[str])

    def text(self, item: str) -> str:
        """An item that is a string."""

        def read(catalog: Catalog) -> str:
            with blaming_malformed(catalog):
                return str(Filler(catalog, cpu_only=True).build(catalog.item(item)))

        return self._look_up(read, str)

    def names(self, item: str) -> list[str]:
        """The keys of an item that is a module or a dict."""
        return self._look_up(lambda catalog: list(catalog.item(item).entries()), list[str])

    def restore(self, state: MutableMapping[str, Any], *, rng: bool, strict: bool = True) -> None:
        """Fill `state`, and say nothing of the snapshot's other items."""
        opened, options = self.checkpoints.opened, Options.of([n for n in self.items if n not in state], strict, rng)
        with reading():
            if self.is_own:
                opened.restore(state, self.snapshot.id, options)
            else:
                ranks = opened.ranks
                restoration = Restoration(self.repository, ranks, (ranks.rank, ranks.size), state, options)
                announce(restoration.attempt(self.snapshot, []), "loaded", ranks.rank)

    def _look_up(self, read: Callable[[Catalog], T], kind: Any) -> T:
        def work() -> T:
            with source_of(self.checkpoints.opened.link, self.snapshot) as held:
                return read(Catalog(held or self.repository, self.snapshot))

        with reading():
            return self.checkpoints.from_rank_0(work, kind)


def resume(
    checkpoints: Checkpoints,
    path: str,
    pointer: Pointer | None,
    use: Callable[[Chosen], T],
    *,
    named: bool,
    wanted: Callable[[Snapshot], bool] | None = None,
    holds: bool = True,
) -> T | None:
    """Collective: call `use` with the snapshot to resume from, and with others while it meets damage.

    That is the pointer's snapshot, and only that if the checkpoint was `named`. Without a pointer it is the run's
    newest, and the result is None if it has none. `wanted` knows the job's own among those that no pointer vouches for.
    Without `holds`, the job's do not count.
    """
    # This run is in the daemon's store, even if that has moved since the pointer was written.
    is_own = not pointer or pointer.run == checkpoints.run
    repository = Repository(open_store(pointer.store)) if pointer and not is_own else checkpoints.repository

    def hopeless(notes: list[str]) -> CkptdError:
        delete = f"delete {printable(path)} and " if path else ""
        return NotFoundError(
            f"nothing is left to resume from: {some(notes, 3)}. To start afresh, {delete}choose another run name"
        )

    def announced(snapshot: Snapshot, notes: list[str]) -> T:
        for note in notes if checkpoints.rank == 0 else ():
            log.warning("ckptd: %s", note)
        return use(Chosen(checkpoints, repository, snapshot, pointer))

    search = Search(repository, checkpoints.run, hopeless, wanted=wanted or bool)
    if pointer:
        own = functools.partial(pointer.snapshot, repository, path)
        like = functools.partial(_stands_in, repository, pointer, wanted if is_own else None)
        search = Search(repository, pointer.run, hopeless, own if named else None, {pointer.id: own}, like)
    if holds and is_own and checkpoints.job is not None and not search.named:
        search = _with_holds(search, pointer, checkpoints.job)
    return fall_back(checkpoints.opened.link, checkpoints.opened.ranks, search, announced)


def _stands_in(
    repository: Repository, pointer: Pointer, is_the_jobs: Callable[[Snapshot], bool] | None, snapshot: Snapshot
) -> bool:
    """Its launch may have gone on to save others. What a later launch saved may be a fork, with files of its own."""
    is_later = keys.order(snapshot.id)[:2] > keys.order(pointer.id)[:2]
    return (
        snapshot.lineage == pointer.lineage
        and (not is_later or bool(is_the_jobs and is_the_jobs(snapshot)))
        and Catalog(repository, snapshot).items.keys() >= set(pointer.items) - {ACCUMULATED}
    )


def _with_holds(search: Search, pointer: Pointer | None, job: str) -> Search:
    repository, run = search.repository, search.run

    def is_ours(snapshot: Snapshot) -> bool:
        return holding.is_hold_of(job, snapshot) and not (pointer and snapshot.lineage != pointer.lineage)

    def committed_since() -> Iterator[str]:
        for id in reversed(repository.ids(run)):
            if not pointer or keys.order(id) <= keys.order(pointer.id):
                return
            with contextlib.suppress(DamageError):
                if (commit := repository.commit(run, id)) and is_ours(Snapshot(run, commit)):
                    yield id

    def wanted(snapshot: Snapshot) -> bool:
        return is_ours(snapshot) or (snapshot.committed and search.wanted(snapshot))

    return msgspec.structs.replace(search, wanted=wanted, ahead=committed_since, holds=True)
