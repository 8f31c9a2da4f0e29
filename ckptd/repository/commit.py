"""How parts become a snapshot, through the store alone: no collective and no conditional write."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TypeVar

import msgspec

from ckptd.errors import DamageError, SaveError, StoreError, name_ranks, printable
from ckptd.format import keys, limits
from ckptd.format.boxes import Box, tiles
from ckptd.format.metadata import Commit, Failure, Metrics, Part, Table, parse_part, parse_table, seal, unseal
from ckptd.format.shard import digest
from ckptd.repository import health
from ckptd.repository.inventory import Sizes, loss, objects_of
from ckptd.repository.lookup import Repository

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


@dataclass
class _Checked:
    """What is known of a set of tensor tables. It holds for as long as the state keeps its structure."""

    digests: list[str]
    replicas: list[tuple[str, list[tuple[int, int]]]]
    """For each replicated box: the tensor's name, and each holder's rank with the index of its fingerprint."""
    kept_apart: set[str]


class StoredSaves:
    """One launch's view of its saves in the store."""

    def __init__(self, repository: Repository, run: str, launch: str) -> None:
        self.repository, self.store, self.run, self.launch = repository, repository.store, run, launch
        self._checked: _Checked | None = None
        self._last_count = self._unbroken_since = -1
        self._highest: int | None = None
        """The count of the launch's last commit."""
        self.attempted = -1
        """The last save whose commit was sent to the store. If that failed, the commit may still arrive."""

    def id(self, count: int) -> str:
        return keys.snapshot_id(self.launch, count)

    def part(self, count: int, rank: int) -> bytes | None:
        """A part's metadata, which appears only once the whole part is durable."""
        return self.store.read(keys.part_key(self.run, self.id(count), rank), 2 * limits.METADATA_BYTES)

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
            _insist(lambda: _check_not_superseded(self.repository, self.run, self.launch))
        return commit

    def superseded(self, count: int, step: int) -> Commit | None:
        """For a save whose parts have been deleted: a stand-in for its commit, if it had one that retention took.

        None if it is too early to say. It raises if the save was passed over.
        """
        for id in self.repository.ids(self.run):
            if keys.order(id) > keys.order(self.id(count)) and (later := self.repository.commit(self.run, id)):
                if keys.launch_of(id) != self.launch or later.unbroken_since > count:
                    raise SaveError(
                        self.failure(count) or f"it was passed over, and {self.run}@{id} has been committed"
                    )
                return msgspec.structs.replace(later, id=self.id(count), step=step, epoch=None, metrics={}, nan=[])
        return None

    def commit(self, count: int, header: Header, documents: Sequence[bytes]) -> Commit:
        """Check that the ranks' parts make one whole snapshot, and commit it."""
        id = self.id(count)
        parts = [parse_part(data, rank, f"rank {rank}'s part") for rank, data in enumerate(documents)]
        steps = defaultdict(list)
        for part in parts:
            steps[part.step].append(part.rank)
        if len(steps) > 1:
            saved = "; ".join(f"{name_ranks(ranks)} saved step {step}" for step, ranks in list(steps.items())[:8])
            raise SaveError(f"the ranks disagree: {saved}. Every rank must call save at the same steps")
        unbroken_since = self._unbroken_since if count == self._last_count + 1 else count
        nan, tolerated = health.judge(self.repository, self.run, id, header.parent, parts)
        commit = Commit(
            id=id,
            step=parts[0].step,
            created=datetime.now(UTC),
            parts=[digest(data) for data in documents],
            bytes=sum(part.stored_bytes for part in parts) + sum(map(len, documents)),
            nan=nan,
            tolerated_nan=tolerated,
            drifted=self._drifted(parts) if len(parts) > 1 else [],
            unbroken_since=unbroken_since,
            **msgspec.structs.asdict(header),
        )
        self._publish(count, seal(commit, group=True), objects_of(self.run, id, parts, documents))
        self._last_count, self._unbroken_since = count, unbroken_since
        return commit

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
        _check_not_superseded(repository, run, self.launch)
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
            _insist(lambda: _check_not_superseded(repository, run, self.launch))
        if lost:
            raise SaveError(f"{lost}, so the save is not whole")

    def _check_in_order(self, count: int) -> None:
        """Any sweep may take a save that a later one has overtaken, which an earlier daemon may have committed."""
        if self._highest is None:
            own = [id for id in self.repository.ids(self.run) if keys.launch_of(id) == self.launch]
            committed = (keys.order(id)[2] for id in reversed(own) if self.repository.is_committed(self.run, id))
            self._highest = next(committed, 0)
        if count < self._highest:
            raise SaveError(overtaken_by(self.run, self.id(self._highest)))

    def _drifted(self, parts: list[Part]) -> list[str]:
        digests = [digest(memoryview(part.table)) for part in parts]
        if not self._checked or self._checked.digests != digests:
            tables = [parse_table(part, len(parts), f"rank {part.rank}'s part") for part in parts]
            _check_coverage(tables)
            holders = defaultdict(list)
            for rank, table in enumerate(tables):
                for index, (name, label) in enumerate(table.sampled.items()):
                    holders[name, label].append((rank, index))
            apart = {name for table in tables for name, tensor in table.tensors.items() if tensor.own}
            self._checked = _Checked(digests, [(name, held) for (name, _), held in holders.items()], apart)
        drifted = {
            name
            for name, held in self._checked.replicas
            if len({parts[rank].fingerprints[8 * index : 8 * index + 8] for rank, index in held}) > 1
        }
        return sorted(drifted | self._checked.kept_apart)


def overtaken_by(run: str, id: str) -> str:
    return f"it was overtaken by a later save of this job, {run}@{id}"


def _check_coverage(tables: list[Table]) -> None:
    """Each group's pieces of a tensor must hold all of it exactly once."""
    for group in {group for table in tables for group in table.groups if len(group) > 1}:
        held = defaultdict(list)
        for table in (tables[rank] for rank in group):
            index = table.groups.index(group) if group in table.groups else None
            for name, tensor in table.tensors.items():
                if tensor.group == index:
                    held[name].append(tensor)
        for name, tensors in held.items():
            shape, boxes = tensors[0].shape, [tensor.box(piece) for tensor in tensors for piece in tensor.pieces]
            if len({(tensor.dtype, tensor.shape) for tensor in tensors}) > 1:
                raise SaveError(f"{name_ranks(group)} share {printable(name)}, but disagree on its shape or dtype")
            if not tiles(boxes, Box.whole(shape)):
                raise SaveError(
                    f"{name_ranks(group)} share {printable(name)}, but their pieces "
                    f"({sum(box.size for box in boxes)} of {math.prod(shape)} elements) do not make it whole. "
                    "Save an item whose structure differs between ranks as a ready-made state_dict"
                )


def _insist(work: Callable[[], T]) -> T:
    for pause in _RETRY_PAUSES:
        with contextlib.suppress(StoreError):
            return work()
        time.sleep(pause)
    return work()


def _check_not_superseded(repository: Repository, run: str, launch: str) -> None:
    launches = repository.launches(run)
    if launch not in launches:
        raise DamageError(f"{repository.where(run)} has been deleted, replaced or unmounted since this job opened it")
    if launches[-1] == launch:
        return
    for id in reversed(repository.ids(run)):
        if keys.order(id)[:2] > keys.order(launch)[:2] and repository.is_committed(run, id):
            raise SaveError(
                f"a later launch has committed {run}@{id}, so this job is a duplicate or has been replaced. "
                "Stop it, or give it a run name of its own"
            )
