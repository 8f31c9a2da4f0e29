"""How parts become a snapshot, through the store alone: no collective and no conditional write."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import TypeVar

import msgspec

from ckptd.errors import DamageError, SaveError, StoreError, name_ranks
from ckptd.format import keys, limits
from ckptd.format.layout import Structure
from ckptd.format.metadata import Commit, Failure, Indexed, Metrics, Part, parse_part, seal, unseal
from ckptd.format.shard import digest
from ckptd.format.shared import Index, reference_in
from ckptd.repository import fit, health
from ckptd.repository.inventory import Sizes, loss, objects_of
from ckptd.repository.lookup import Repository
from ckptd.repository.parts import Documents, Fetch, Parts

T = TypeVar("T")

_RETRY_PAUSES = (0.05, 0.2)
"""Seconds. A store has retried for itself whatever it takes for a passing fault."""


class Header(msgspec.Struct, kw_only=True):
    """What rank 0 says about a save."""

    epoch: int | None = None
    metrics: Metrics = {}
    lineage: str
    parent: str | None = None
    best: str | None = None
    world_size: int


class StoredSaves:
    """One launch's view of its saves in the store."""

    def __init__(self, repository: Repository, run: str, launch: str) -> None:
        self.repository, self.store, self.run, self.launch = repository, repository.store, run, launch
        self._structures: dict[str, Structure] = {}
        """The tables of the last commit, which are not read again while they stay the same."""
        self._last_count = self._unbroken_since = -1
        self._highest: int | None = None
        """The count of the launch's last commit."""
        self.attempted = -1
        """The last save whose commit was sent to the store. If that failed, the commit may still arrive."""
        self.before: Parts | None = None
        """The launch's last snapshot, if that is a hold."""
        self.before_unhealthy: Callable[[int], None] = lambda _: None
        """Called with the count of a save that holds NaN, just before it is committed."""
        self._held: list[range] = []
        """The counts of the holds since the last commit."""

    def id(self, count: int) -> str:
        return keys.snapshot_id(self.launch, count)

    def part(self, count: int, rank: int) -> bytes | None:
        """A part's metadata, which appears only once the whole part is durable."""
        return self.store.read(keys.part_key(self.run, self.id(count), rank), limits.DOCUMENT_BYTES)

    def has_part(self, count: int, rank: int) -> bool:
        return keys.ZARR_JSON in self.store.children(keys.part_folder(self.run, self.id(count), rank))

    def collect(self, count: int, ranks: Sequence[int]) -> dict[int, bytes]:
        """The parts of the first few `ranks` that have one.

        It looks further ahead the more it finds, so that polling costs requests in proportion to the ranks.
        """
        found: dict[int, bytes] = {}
        while window := ranks[len(found) : 2 * len(found) + 1]:
            parts = self.repository.each(lambda rank: self.part(count, rank), window)
            found |= {rank: data for rank, data in zip(window, parts, strict=True) if data}
            if not all(parts):
                break
        return found

    def record_failure(self, count: int, rank: int, reason: str, *, onward: bool = False) -> None:
        """Tell the other nodes not to wait for a save."""
        self.store.publish(keys.failure_key(self.run, self.launch, count, rank, onward=onward), seal(Failure(reason)))

    def failure(self, count: int) -> str | None:
        folder = keys.under(self.run, keys.FAILURES, self.launch)
        for match in filter(None, map(keys.FAILURE.fullmatch, sorted(self.store.children(folder)))):
            first, key = int(match["count"]), f"{folder}/{match[0]}"
            if (first == count or (match["scope"] == "from" and first < count)) and (
                data := self.store.read(key, limits.COMMIT_BYTES)
            ):
                return unseal(data, Failure, self.repository.where(key)).reason
        return None

    def count_objects(self, count: int) -> int:
        """A sign of life from the other nodes."""
        return len(self.store.walk(keys.under(self.run, self.id(count))))

    def without_part(self, count: int, ranks: Sequence[int]) -> list[int]:
        """From one listing, since every node may ask this about all the others."""
        stored = self.store.walk(keys.under(self.run, self.id(count)))
        return [rank for rank in ranks if keys.part_key(self.run, self.id(count), rank) not in stored]

    def find(self, count: int) -> Commit | None:
        """A commit that another process has published, once it is safe to tell a trainer of it.

        Its writer may not have got to making it durable, or to its second look, and may never.
        """
        if commit := self.repository.commit(self.run, self.id(count)):
            _insist(lambda: self.repository.secure(self.run, self.id(count)))
            _insist(lambda: check_not_superseded(self.repository, self.run, self.launch))
        return commit

    def superseded(self, count: int, step: int) -> Commit | None:
        """For a save whose parts have been deleted: a stand-in for its commit, if it had one that retention took.

        None if it is too early to say. It raises if the save was passed over.
        """
        repository, run = self.repository, self.run
        # A count that has outgrown its leading zeros may sort behind a later one.
        own = repository.ids(run, prefix=self.launch, after=self.id(count) if count < 10**5 else "")
        for id in own + repository.later_ids(run, self.launch, repository.launches(run)):
            if keys.order(id) > keys.order(self.id(count)) and (later := repository.commit(run, id)):
                if keys.launch_of(id) != self.launch or later.unbroken_since > count:
                    raise SaveError(
                        self.failure(count) or f"it was passed over, and {self.run}@{id} has been committed"
                    )
                return msgspec.structs.replace(later, id=self.id(count), step=step, epoch=None, metrics={}, nan=[])
        return None

    def note_hold(self, count: int) -> None:
        """A hold between two commits does not break their series."""
        first = self._held.pop().start if self._held and self._held[-1].stop == count else count
        self._held = [*self._held[-16:], range(first, count + 1)]

    def commit(self, count: int, header: Header, documents: Sequence[bytes], held: Commit | None = None) -> Commit:
        """Check that the ranks' parts make one whole snapshot, and commit it.

        `held` is what its hold's record says. Two nodes that commit a hold then write the same bytes.
        """
        commit, index, parts = self.assemble(count, header, documents, held=held)
        if commit.nan:
            self.before_unhealthy(count)
        stored = {keys.part_key(self.run, commit.id, rank): document for rank, document in enumerate(documents)}
        for key in self.index_of(commit, index):
            self.store.publish(key, stored.setdefault(key, index))
        self._publish(count, seal(commit, group=True), objects_of(self.run, commit.id, parts, stored))
        self._last_count, self._unbroken_since = count, commit.unbroken_since
        if (before := self.before) and keys.order(before.snapshot.id)[2] < count:
            self.before = None
        return commit

    def index_of(self, commit: Commit, index: bytes) -> dict[str, bytes]:
        """By key. An only part has none."""
        listed = commit.parts
        return {keys.shared_key(self.run, commit.id, listed.index): index} if isinstance(listed, Indexed) else {}

    def assemble(
        self,
        count: int,
        header: Header,
        documents: Sequence[bytes],
        fetch: Fetch | None = None,
        held: Commit | None = None,
    ) -> tuple[Commit, bytes, list[Part]]:
        """Check the parts, and make their commit and index. `fetch` gives shared documents in the store's place."""
        id = self.id(count)
        parts = [parse_part(data, rank, f"rank {rank}'s part") for rank, data in enumerate(documents)]
        steps = defaultdict(list)
        for part in parts:
            steps[part.step].append(part.rank)
        if len(steps) > 1:
            saved = "; ".join(f"{name_ranks(ranks)} saved step {step}" for step, ranks in list(steps.items())[:8])
            raise SaveError(f"the ranks disagree: {saved}. Every rank must call save at the same steps")
        between = range(self._last_count + 1, count)
        unbroken = count == between.start or any(between.start in each and count - 1 in each for each in self._held)
        if held:
            nan, tolerated = held.nan, held.tolerated_nan
        else:
            nan, tolerated = health.judge(self.repository, self.run, id, header.parent, parts, self.before)
        stored = {keys.part_key(self.run, id, rank): document for rank, document in enumerate(documents)}
        digests, drifted, index = list(map(digest, documents)), list[str](), b""
        listed: list[str] | Indexed = digests
        if len(parts) > 1:
            drifted, mixed = self._check_fit(id, parts, fetch)
            index = seal(Index.of(parts, digests, mixed), group=True)
            listed = Indexed(len(parts), digest(index))
            stored[keys.shared_key(self.run, id, listed.index)] = index
        objects = objects_of(self.run, id, parts, stored)
        commit = Commit(
            id=id,
            step=parts[0].step,
            created=held.created if held else datetime.now(UTC),
            parts=listed,
            bytes=sum(size for key, size in objects.items() if keys.is_counted(key)),
            nan=nan,
            tolerated_nan=tolerated,
            drifted=drifted,
            unbroken_since=self._unbroken_since if unbroken else count,
            needs=fit.needs(parts, self._structures.values()),
            **msgspec.structs.asdict(header),
        )
        return commit, index, parts

    def _publish(self, count: int, document: bytes, objects: Sizes) -> None:
        """Write a commit, unless a later one has been written or some of its `objects` have gone.

        A later launch sweeps away whatever is uncommitted before its own commit. The second look makes this safe:
        either it finds that commit and the save fails, or the sweep will find this one and leave it alone. Whoever
        deletes an uncommitted snapshot puts up a fence, and then deletes the commit. Either that takes this one, or
        the second look finds the fence, or the objects gone.

        Once the commit can be seen, another node may have told its ranks. So no failure withdraws a whole snapshot.
        """
        if len(document) > limits.COMMIT_BYTES:
            raise SaveError(f"the commit takes {len(document)} bytes, and the limit is {limits.COMMIT_BYTES}")
        repository, run, id = self.repository, self.run, self.id(count)
        key = keys.commit_key(run, id)
        lost = loss(repository, run, id, objects)
        check_not_superseded(repository, run, self.launch)
        self._check_in_order(count)
        if not lost:
            self.attempted, self._highest = count, count
            try:
                self.store.publish(key, document)
            except StoreError:
                if not repository.is_committed(run, id):
                    raise
                # Written anew, since an fsync that follows a failed one may succeed without writing anything.
                _insist(lambda: self.store.publish(key, document))
            if lost := _insist(lambda: loss(repository, run, id, objects)):
                _insist(lambda: self.store.delete([key]))
            _insist(lambda: check_not_superseded(repository, run, self.launch))
        if lost:
            raise SaveError(f"{lost}, so the save is not whole")

    def _check_in_order(self, count: int) -> None:
        """Any sweep may take a save that a later one has overtaken, which an earlier daemon may have committed."""
        if self._highest is None:
            own = self.repository.ids(self.run, prefix=self.launch)
            committed = (keys.order(id)[2] for id in reversed(own) if self.repository.is_committed(self.run, id))
            self._highest = next(committed, 0)
        if count < self._highest:
            raise SaveError(overtaken_by(self.run, self.id(self._highest)))

    def _check_fit(self, id: str, parts: list[Part], fetch: Fetch | None) -> tuple[list[str], list[str]]:
        def fault(key: str, what: str) -> SaveError:
            return SaveError(f"{self.repository.where(key)} {what}, so the save is not whole")

        documents = Documents(self.repository, self.run, id, fault, fetch)
        tables = {documents.table_name(part): part.table for part in parts}
        documents.structures = {name: self._structures[name] for name in tables.keys() & self._structures.keys()}
        self._structures = documents.structures
        documents.read_shared(reference_in(table) for name, table in tables.items() if name not in self._structures)
        layouts = [documents.layout(part, len(parts)) for part in parts]
        return fit.find_drift(parts, layouts, fit.check_rows(layouts), documents)


def overtaken_by(run: str, id: str) -> str:
    return f"it was overtaken by a later save of this job, {run}@{id}"


def _insist(work: Callable[[], T]) -> T:
    for pause in _RETRY_PAUSES:
        with contextlib.suppress(StoreError):
            return work()
        time.sleep(pause)
    return work()


def check_not_superseded(repository: Repository, run: str, launch: str) -> None:
    launches = repository.launches(run)
    if launch not in launches:
        raise DamageError(f"{repository.where(run)} has been deleted, replaced or unmounted since this job opened it")
    if launches[-1] == launch:
        return
    for id in reversed(repository.later_ids(run, launch, launches)):
        if repository.is_committed(run, id):
            raise SaveError(
                f"a later launch has committed {run}@{id}, so this job is a duplicate or has been replaced. "
                "Stop it, or give it a run name of its own"
            )
