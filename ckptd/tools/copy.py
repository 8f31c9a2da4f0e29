"""Copying snapshots between stores and runs.

A copy is the same snapshot in another place: it keeps its lineage, time, tags and late metrics, and its id where that
gives it a definite place in the target's history. The commit is written last, so an interrupted copy is no snapshot,
and the next attempt keeps those of its shards that check out.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import msgspec

from ckptd.errors import CkptdError, DamageError, NotFoundError, StoreError, UsageError, some
from ckptd.format import keys, limits
from ckptd.format.metadata import seal, store_metrics, unseal
from ckptd.repository import Repository, removal
from ckptd.repository.inventory import Sizes, loss, objects_of
from ckptd.repository.parts import Parts
from ckptd.repository.snapshot import Snapshot
from ckptd.system.memory import Buffers
from ckptd.system.threads import run_each
from ckptd.tools.verify import Shard, array_documents, check_shard, damage_in, shards_of

_MEMORY = 1 << 30
"""For shards in flight."""

_Written = dict[tuple[object, ...], tuple[str, str]]
"""The key and stamp of shards, by what they hold."""


@dataclass
class Copied:
    source: Snapshot
    id: str
    """In the target run."""
    existed: bool = False
    written_bytes: int = 0
    notes: list[str] = field(default_factory=list)
    error: DamageError | NotFoundError | None = None
    """The source is damaged, or was deleted meanwhile."""


class RunCopy:
    """Copies snapshots of one run, oldest first, into `run` of the `target`."""

    def __init__(
        self, source: Repository, snapshots: Sequence[Snapshot], target: Repository, run: str, *, force: bool = False
    ) -> None:
        """This only plans. `force` allows a copy that ends whatever job may be training in the target run."""
        self._source, self._target, self._run, self._force = source, target, keys.check_run(run), force
        if (source.store.url, snapshots[0].run) == (target.store.url, run):
            raise UsageError(f"the copy would be {run!r} itself; name another run, or another store with --to")
        present = target.ids(run)
        launches = _place_launches(source, snapshots, [*target.launches(run), *map(keys.launch_of, present)])
        self.plan = [
            Copied(snapshot, keys.snapshot_id(launches[keys.launch_of(snapshot.id)], keys.order(snapshot.id)[2]))
            for snapshot in snapshots
        ]
        again = [copied for copied in self.plan if copied.id in present]
        for copied, existed in zip(again, target.each(self._exists, again), strict=True):
            copied.existed = existed
        if new := [copied.id for copied in self.plan if not copied.existed]:
            self._spare_jobs(new[-1])

    def run(self, *, recheck: bool = False, progress: Callable[[int], object] = int) -> Iterator[Copied]:
        """Copies that exist are mended where an object is missing or of the wrong size, or with `recheck`, wrong."""
        self._target.store.prepare()
        written: list[_Written] = [{}, {}]
        for copied in self.plan:
            # Neighbouring snapshots never share a file, as in a save.
            reusable, written = written[0], [written[1], {}]
            try:
                self._copy(copied, reusable, written[1], recheck, progress)
            except (DamageError, NotFoundError) as error:
                copied.error = error
                if not copied.existed:
                    removal.remove(self._target, self._run, copied.id)
            yield copied

    def _exists(self, copied: Copied) -> bool:
        try:
            commit = self._target.commit(self._run, copied.id)
        except DamageError:
            return True  # and is mended
        if commit and commit.parts != copied.source.commit.parts:
            raise CkptdError(
                f"{self._target.where(keys.under(self._run, copied.id))} is another snapshot of the same id"
            )
        return commit is not None

    def _spare_jobs(self, id: str) -> None:
        """A job stops at its next save once a later launch has committed, and a store cannot tell if one is alive."""
        target, run = self._target, self._run
        earlier = [launch for launch in target.job_launches(run) if keys.order(launch)[:2] < keys.order(id)[:2]]
        if self._force or not earlier:
            return
        later = (other for other in target.ids(run) if keys.order(other)[:2] > keys.order(earlier[-1])[:2])
        if not any(target.is_committed(run, other) for other in later):
            raise CkptdError(
                f"the copy would take over run {run!r} in {target.store.url}, and a job that is still training there "
                f"(launch {earlier[-1]}) would fail at its next save; choose another run, or if none is, add --force"
            )

    def _copy(
        self, copied: Copied, reusable: _Written, written: _Written, recheck: bool, progress: Callable[[int], object]
    ) -> None:
        snapshot, run, id, store = copied.source, self._run, copied.id, self._target.store
        parts = Parts(self._source, snapshot)
        parts.documents.read_shared([name for part in parts for name in part.shared])
        for rank in range(len(parts)):
            parts.layout(rank)
        shards = [shard for part in parts for shard in shards_of(part)]
        marker = keys.under(run, keys.COPIES, id)
        if not copied.existed:
            store.publish(marker, b"")  # or a job in the run would sweep the folder away as debris
        sizes, damaged = store.walk(keys.under(run, id)), id in self._target.found_damaged(run)
        trusted = copied.existed and not (recheck or damaged)
        store.delete(list(filter(keys.is_fence, sizes)))  # of a deletion that was interrupted
        largest = max((shard.size for shard in shards), default=0) + 1
        buffers, counts = Buffers(largest), list[int]()

        def copy_shard(shard: Shard) -> None:
            key, array = shard.key(run, id), shard.array
            content = array.header(shard.number), *(array.digests[chunk] for chunk in array.chunks_of(shard.number))
            with buffers.borrow() as buffer:
                if sizes.get(key) != shard.size or (not trusted and check_shard(store, key, shard, buffer)):
                    stamp = store.reuse(*reusable[content], key) if content in reusable else None
                    if not stamp:
                        stamp = store.write(key, self._read(parts, shard, buffer))
                        counts.append(shard.size)
                    written[content] = key, stamp
            progress(shard.size)

        def put(documents: dict[str, bytes], write: Callable[[str, bytes], object]) -> None:
            def put_one(key: str) -> None:
                data = documents[key]
                if sizes.get(key) != len(data) or (not trusted and store.read(key, len(data)) != data):
                    write(key, data)
                    counts.append(len(data))

            run_each(put_one, documents, store.writers)

        threads = min(max(self._source.store.readers, store.writers), max(_MEMORY // largest, 1))
        run_each(copy_shard, shards, threads)
        arrays = {key: data for part in parts for key, data in array_documents(part, run, id).items()}
        here, there = keys.under(snapshot.run, snapshot.id), keys.under(run, id)
        documents = {there + key.removeprefix(here): data for key, data in parts.documents.found.items()}
        put(arrays, store.write)
        put(documents, store.publish)
        copied.written_bytes = sum(counts)
        self._commit(copied, objects_of(run, id, parts, documents))
        if damaged:
            self._target.record_damage(run, id, mended=True)
        if not copied.existed:
            store.delete([marker])
        progress(snapshot.bytes - sum(shard.size for shard in shards))

    def _read(self, parts: Parts, shard: Shard, buffer: memoryview) -> memoryview:
        snapshot = parts.snapshot
        key = shard.key(snapshot.run, snapshot.id)
        if flaw := check_shard(self._source.store, key, shard, buffer):
            tensors = damage_in(parts, shard, flaw).tensors
            raise self._source.damage(snapshot, key, flaw.fault + f", which affects {some(tensors)}" * bool(tensors))
        return buffer[: shard.size]

    def _commit(self, copied: Copied, expected: Sizes) -> None:
        target, run, id, source = self._target, self._run, copied.id, copied.source
        interfered = StoreError(
            f"something deleted from {target.where(keys.under(run, id))} during the copy; run it again"
        )
        if loss(target, run, id, expected):
            raise interfered
        key, document = keys.commit_key(run, id), self._renamed(source, id)
        if not copied.existed:
            self._spare_jobs(id)
            if (launch := keys.launch_of(id)) not in target.launches(run):
                # By its marker, a job that the copy takes over from learns of it, and does not save on unseen.
                target.mark_import(run, launch)
                target.store.publish(keys.launch_key(run, launch), b"")
        if source.reported and not copied.existed:  # first, since retention goes by them
            target.report(run, id, store_metrics(source.reported))
        if target.store.read(key, len(document) + 1) != document:
            target.store.publish(key, document)
            if loss(target, run, id, expected):  # as in `StoredSaves._publish`
                target.store.delete([key])
                raise interfered
        if source.tags or (source.reported and copied.existed):
            self._annotate(copied, target.resolve(keys.Ref(run, id)))

    def _renamed(self, source: Snapshot, id: str) -> bytes:
        """A commit with another id, and otherwise as it is stored: a later release may have added fields."""
        key = keys.commit_key(source.run, source.id)
        if (stored := self._source.store.read(key, limits.COMMIT_BYTES)) is None:
            raise self._source.damage(source, key, "is missing")
        return seal(
            unseal(stored, dict[str, msgspec.Raw], self._source.where(key), group=True) | {"id": id}, group=True
        )

    def _annotate(self, copied: Copied, copy: Snapshot) -> None:
        late = store_metrics(copied.source.reported)
        if not late.items() <= store_metrics(copy.reported).items():
            self._target.report(copy.run, copy.id, late)
        taken = dict(self._target.tags(copy.run))
        for tag in set(copied.source.tags).difference(copy.tags):
            if tag in taken:  # moving it would leave that snapshot to retention
                copied.notes.append(
                    f"the tag {tag!r} stays on {copy.run}@{taken[tag]}; to move it, use ckptd tag --force in that store"
                )
            else:
                self._target.tag(copy, tag)


def _place_launches(source: Repository, snapshots: Sequence[Snapshot], present: list[str]) -> dict[str, str]:
    """What each launch of `snapshots` is called in a run that has the `present` ones.

    Only the number can change. It stays if the two runs share a history in which it is free. Otherwise the launch
    goes after all the others, where a job that started now would go.
    """
    run = snapshots[0].run
    known = {*source.launches(run), *map(keys.launch_of, source.ids(run))}
    known |= {s.lineage for s in snapshots} | {keys.launch_of(s.commit.parent or "") for s in snapshots}
    related = not known.isdisjoint(present)
    by_suffix = {keys.order(launch)[1]: launch for launch in sorted(present, key=keys.order)}
    numbers = {keys.order(launch)[0] for launch in present}
    placed, previous = {}, 0
    for launch in dict.fromkeys(keys.launch_of(snapshot.id) for snapshot in snapshots):
        number, suffix, _ = keys.order(launch)
        if not related or number in numbers or number < previous:
            number = max(number, max(numbers, default=0) + 1)
        placed[launch] = by_suffix.get(suffix) or keys.launch_id(number, suffix)
        if not keys.LAUNCH.fullmatch(placed[launch]):
            raise StoreError("the target run has used up its launch numbers; choose another name")
        numbers.add(previous := keys.order(placed[launch])[0])
    return placed
