"""A framework's checkpoints: each is a pointer to a snapshot, and the framework says which go."""

import contextlib
import dataclasses
import functools
import logging
import numbers
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, TypeVar

import msgspec

from ckptd.errors import CkptdError, DamageError, NotFoundError, UsageError, printable, some
from ckptd.format import keys, limits
from ckptd.format.metadata import store_metrics
from ckptd.reading.catalog import Catalog
from ckptd.repository import Repository
from ckptd.repository.retention import Policy
from ckptd.repository.snapshot import Snapshot
from ckptd.stores import Location, open_store
from ckptd_client.integrations.common import holding
from ckptd_client.integrations.common.deleter import Deleter
from ckptd_client.integrations.common.pointers import Checkpoint, Pointer
from ckptd_client.job.pending import PendingSave
from ckptd_client.open_run import OpenRun
from ckptd_client.restore.choose import Search, fall_back, reading, source_of
from ckptd_client.restore.filler import Filler
from ckptd_client.restore.match.findings import Options
from ckptd_client.restore.restoration import Restoration, announce, blaming_malformed
from ckptd_client.state.gradients import left_to_caller
from ckptd_client.state.items import processors_in

T = TypeVar("T")

log = logging.getLogger("ckptd")

ACCUMULATED = "accumulated"
"""The item that only a checkpoint from within a step has."""


class Checkpoints:
    """Every rank opens it. Only rank 0 touches the framework's files."""

    def __init__(
        self,
        run: str,
        store: Location,
        address: str | None,
        timeout: float,
        *,
        solo: bool,
        policy: Policy | None = None,
    ) -> None:
        self.opened = OpenRun(run, store, address, timeout, policy or Policy(), solo=solo)
        self.run, self.repository, self.rank = run, self.opened.link.repository, self.opened.ranks.rank
        self.deleter = Deleter(self.repository, run, lambda: self.lineage)
        self._newest: PendingSave | None = None
        self.job: str | None = None
        """Where jobs share a run, what tells this one from the others. Once it is set, `resume` takes its holds."""
        self._has_swept = False

    @property
    def lineage(self) -> str:
        return self.opened.header.lineage

    # Saving and deleting

    def save(
        self,
        checkpoint: Checkpoint,
        state: Mapping[str, Any],
        *,
        step: int,
        epoch: int | None,
        metrics: Mapping[str, Any],
        gradients: bool = False,
    ) -> None:
        """Save `state`, and make `checkpoint` point to it. What was there stays until the snapshot has committed.

        Unused `gradients` are stored only if asked for, since the frameworks mostly keep them in their own way.
        """
        with contextlib.nullcontext() if gradients else left_to_caller():
            self._commit(checkpoint, state, step, epoch, dict(_numbers(metrics)))

    def _commit(
        self, checkpoint: Checkpoint, state: Mapping[str, Any], step: int, epoch: int | None, metrics: Any
    ) -> None:
        if self.rank:
            self.opened.save(state, step, epoch, metrics)
            return
        self.deleter.keep(checkpoint)
        old = self._own_pointer(checkpoint)
        replaces = [id for id in [old.id, *old.replaces] if id not in self.deleter.deleted] if old else []
        processors = processors_in(state)
        items = [name for name in state if name not in processors]
        pointer = self._pointer(self.opened.link.next_id(step), step, self.lineage, items, replaces)
        # Anything but a pointer of this lineage is something that a resume could not fall back on.
        may_precede = bool(old) or checkpoint.is_link() or not checkpoint.exists()

        def take_over() -> None:
            if checkpoint.is_folder():
                checkpoint.delete()
            checkpoint.write(pointer)

        if may_precede:
            checkpoint.write(pointer)
        try:
            self._newest = self.opened.save(state, step, epoch, metrics)
        except BaseException:
            # The failure may be that of an earlier save, and then this one has been made all the same.
            if self._has_committed(pointer):
                if not may_precede:
                    take_over()
            elif old:
                checkpoint.write(old)
            elif may_precede:
                checkpoint.delete()
            raise
        if not may_precede:
            self._newest.wait()
            take_over()
        if replaces:
            self.deleter.remove(None, replaces, self._newest)
        if self.job is not None and not self._has_swept and "optimizer" in state:
            self._sweep_holds()

    def hold(
        self,
        state: Mapping[str, Any],
        *,
        step: int,
        epoch: int | None,
        metrics: Mapping[str, Any],
        gradients: bool = False,
    ) -> None:
        """Like `save`, but the snapshot stays with the daemons, and no file stands for it."""
        with contextlib.nullcontext() if gradients else left_to_caller():
            self.opened.save(state, step, epoch, dict(_numbers(metrics)), commit=False)

    def report(self, metrics: Mapping[str, Any]) -> None:
        """Add metrics to the newest save."""
        if self._newest:
            self.opened.report(self._newest, dict(_numbers(metrics)))

    def _sweep_holds(self) -> None:
        """The end of each earlier launch has committed its last hold, which no framework would ever delete."""
        self._has_swept, snapshots = True, self.repository.history(self.run).snapshots
        if ids := [each.id for each in snapshots if holding.is_hold_of(self.job, each)]:
            self.deleter.remove(None, ids, self._newest)

    def _has_committed(self, pointer: Pointer) -> bool:
        with contextlib.suppress(CkptdError):
            self.opened.link.wait_all()
            return self.repository.is_committed(pointer.run, pointer.id)
        return False

    def remove(self, checkpoint: Checkpoint) -> None:
        """Delete a checkpoint and its snapshot, once the newest save has committed."""
        if not self.deleter.is_going(checkpoint):
            pointer = self._own_pointer(checkpoint)
            self.deleter.remove(checkpoint, [pointer.id, *pointer.replaces] if pointer else [], self._newest)

    def adopt(self, checkpoint: Checkpoint, snapshot: Snapshot) -> None:
        """Make a checkpoint for a snapshot that has lost its own."""
        with contextlib.suppress(DamageError):
            items = Catalog(self.repository, snapshot).items
            checkpoint.write(self._pointer(snapshot.id, snapshot.step, snapshot.lineage, items, []))

    def wait(self) -> None:
        """Wait for every commit and every deletion."""
        self.opened.wait()
        self.deleter.wait()

    def close(self, error: BaseException | None) -> None:
        """`error` is what ended the training, which a failed save must not hide."""
        with contextlib.closing(self.deleter):
            self.opened.close(error)

    # Reading

    def from_rank_0(self, work: Callable[[], T], kind: Any) -> T:
        """Collective: the result of `work`, which is of type `kind`, or its error."""
        ranks = self.opened.ranks
        data = ranks.together(lambda: b"" if ranks.rank else msgspec.json.encode(work()), "resume", slow=True)[0]
        result: T = msgspec.json.decode(data, type=kind)
        return result

    def await_commit(self, pointer: Pointer) -> None:
        """If this launch is still saving the pointer's snapshot, wait for that. Not collective."""
        link = self.opened.link
        if self.rank == 0:
            self.opened.wait()
        elif keys.launch_of(pointer.id) == link.launch:
            deadline = time.monotonic() + link.timeout
            while not self.repository.is_committed(pointer.run, pointer.id) and time.monotonic() < deadline:
                time.sleep(0.05)

    def resume(
        self,
        path: str,
        pointer: Pointer | None,
        use: Callable[[Snapshot], T],
        *,
        named: bool,
        wanted: Callable[[Snapshot], bool] = bool,
        holds: bool = True,
    ) -> T | None:
        """Collective: call `use` with the snapshot to resume from, and with others while it meets damage.

        That is the pointer's snapshot, and only that if the checkpoint was `named`. Without a pointer it is the
        run's newest that is `wanted`, and the result is None if it has none. Without `holds`, the `job`'s do not count.
        """
        repository = self._repository_of(pointer)

        def hopeless(notes: list[str]) -> CkptdError:
            delete = f"delete {printable(path)} and " if path else ""
            return NotFoundError(
                f"nothing is left to resume from: {some(notes, 3)}. To start afresh, {delete}choose another run name"
            )

        def announced(snapshot: Snapshot, notes: list[str]) -> T:
            for note in notes if self.rank == 0 else ():
                log.warning("ckptd: %s", note)
            return use(snapshot)

        search = Search(repository, self.run, hopeless, wanted=wanted)
        if pointer:
            own = functools.partial(pointer.snapshot, repository, path)
            like = functools.partial(_stands_in, repository, pointer)
            search = Search(repository, pointer.run, hopeless, own if named else None, {pointer.id: own}, like)
        if holds and self.job is not None and not search.named and search.run == self.run:
            search = self._with_holds(search, pointer)
        return fall_back(self.opened.link, self.opened.ranks, search, announced)

    def _with_holds(self, search: Search, pointer: Pointer | None) -> Search:
        def is_ours(snapshot: Snapshot) -> bool:
            return holding.is_hold_of(self.job, snapshot) and not (pointer and snapshot.lineage != pointer.lineage)

        def committed_since() -> Iterator[str]:
            for id in reversed(self.repository.ids(self.run)):
                if not pointer or keys.order(id) <= keys.order(pointer.id):
                    return
                with contextlib.suppress(DamageError):
                    if (commit := self.repository.commit(self.run, id)) and is_ours(Snapshot(self.run, commit)):
                        yield id

        def wanted(snapshot: Snapshot) -> bool:
            return is_ours(snapshot) or (snapshot.committed and search.wanted(snapshot))

        return dataclasses.replace(search, wanted=wanted, ahead=committed_since, holds=True)

    def restore(
        self,
        state: MutableMapping[str, Any],
        snapshot: Snapshot,
        pointer: Pointer | None,
        rng: bool,
        strict: bool = True,
    ) -> None:
        """Collective: fill `state` from a snapshot, which may be another run's, and say nothing of its other items."""
        others = [name for name in self.items(snapshot, pointer) if name not in state]
        ranks, options = self.opened.ranks, Options.of(others, strict, rng)
        with reading():
            if pointer and pointer.run != self.run:
                restoration = Restoration(self._repository_of(pointer), ranks, (ranks.rank, ranks.size), state, options)
                announce(restoration.attempt(snapshot, []), "loaded", ranks.rank)
            else:
                self.opened.restore(state, snapshot.id, options)

    def items(self, snapshot: Snapshot, pointer: Pointer | None) -> list[str]:
        """Collective."""
        if pointer and pointer.id == snapshot.id:
            return pointer.items
        return self._look_up(snapshot, pointer, lambda catalog: list(catalog.items), list[str])

    def text(self, snapshot: Snapshot, pointer: Pointer | None, item: str) -> str:
        """Collective: an item that is a string."""

        def read(catalog: Catalog) -> str:
            if item not in catalog.items:
                raise NotFoundError(f"{snapshot} has no item {item}; it has {some(catalog.items)}")
            with blaming_malformed(catalog):
                return str(Filler(catalog, cpu_only=True).build(catalog.item(item)))

        return self._look_up(snapshot, pointer, read, str)

    def names(self, snapshot: Snapshot, pointer: Pointer | None, item: str) -> list[str]:
        """Collective: the keys of an item that is a module or a dict."""
        return self._look_up(snapshot, pointer, lambda catalog: list(catalog.item(item).entries()), list[str])

    def _look_up(self, snapshot: Snapshot, pointer: Pointer | None, read: Callable[[Catalog], T], kind: Any) -> T:
        """Collective, within `resume`, whose snapshot may be a hold."""

        def work() -> T:
            with source_of(self.opened.link, snapshot) as held:
                return read(Catalog(held or self._repository_of(pointer), snapshot))

        with reading():
            return self.from_rank_0(work, kind)

    def entry(self, snapshot: Snapshot, item: str, key: str) -> Any:
        """One entry of an item that is a dict, without reading the others. None if there is no such thing."""
        catalog = Catalog(self.repository, snapshot)
        if item not in catalog.items or not (held := catalog.item(item).entries().get(key)):
            return None
        filler = Filler(catalog, cpu_only=True)
        with blaming_malformed(catalog):
            value = filler.build(held)
        filler.read()
        return value

    def _repository_of(self, pointer: Pointer | None) -> Repository:
        """This run is in the daemon's store, even if that has moved since the pointer was written."""
        foreign = pointer and pointer.run != self.run
        return Repository(open_store(pointer.store)) if pointer and foreign else self.repository

    def _pointer(self, id: str, step: int, lineage: str, items: Iterable[str], replaces: list[str]) -> Pointer:
        store, run = self.repository.store.url, self.run
        return Pointer(store=store, run=run, id=id, step=step, lineage=lineage, items=list(items), replaces=replaces)

    def _own_pointer(self, checkpoint: Checkpoint) -> Pointer | None:
        """The checkpoint's pointer, if its snapshot is this launch's to delete. A link owns nothing."""
        with contextlib.suppress(DamageError):
            pointer = None if checkpoint.is_link() else checkpoint.read()
            if pointer and (pointer.run, pointer.lineage) == (self.run, self.lineage):
                return pointer
        return None


def check_hold_every(every: int | None) -> int | None:
    if every is not None and (type(every) is not int or every < 1):
        raise UsageError(f"hold_every must be a whole number of steps above 0, not {every!r:.100}")
    return every


def _stands_in(repository: Repository, pointer: Pointer, snapshot: Snapshot) -> bool:
    """Its launch may have gone on to save others. What a later launch saved may be a fork, with files of its own."""
    return (
        snapshot.lineage == pointer.lineage
        and keys.order(snapshot.id)[:2] <= keys.order(pointer.id)[:2]
        and Catalog(repository, snapshot).items.keys() >= set(pointer.items) - {ACCUMULATED}
    )


def _numbers(metrics: Mapping[str, Any]) -> Iterator[tuple[str, numbers.Real]]:
    """Frameworks log all sorts of things. Those that a snapshot cannot have as metrics are no reason to lose it."""
    for name, value in list(metrics.items())[: limits.METRICS]:
        with contextlib.suppress(UsageError):
            store_metrics({name: value})
            yield name, value
