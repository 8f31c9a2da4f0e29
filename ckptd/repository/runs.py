"""The runs and snapshots of a store. The CLI, the daemon and the client all manage them through this."""

import logging
import re
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from ckptd.errors import DamageError, NotFoundError, StoreError, printable, some
from ckptd.format import keys, limits
from ckptd.format.keys import Ref
from ckptd.format.metadata import Commit, Metrics, seal, unseal
from ckptd.format.shard import digest
from ckptd.repository import removal
from ckptd.repository.history import History, HistoryReader
from ckptd.repository.retention import Policy, ranked, recorded_best
from ckptd.repository.snapshot import Snapshot
from ckptd.stores import Store

T = TypeVar("T")
U = TypeVar("U")

log = logging.getLogger("ckptd")

_REPORT = re.compile(rf"(?P<id>{keys.ID.pattern})\.(?P<number>[0-9]{{1,9}})-[0-9a-f]{{8}}\.json")


class Repository:
    def __init__(self, store: Store) -> None:
        self.store = store

    def where(self, key: str) -> str:
        return printable(f"{self.store.url}/{key}")

    def each(self, read: Callable[[T], U], inputs: Sequence[T]) -> list[U]:
        return self.store.each(read, inputs)

    # Reading

    def runs(self) -> list[str]:
        def ids_in(name: str) -> list[str]:
            try:
                return self.ids(name)
            except StoreError:
                if name != "lost+found":  # at the top of a file system, only root may list it
                    raise
                return []

        names = sorted(filter(keys.is_name, self.store.children("")))
        return [run for run, ids in zip(names, self.each(ids_in, names), strict=True) if ids]

    def ids(self, run: str) -> list[str]:
        """The run's snapshot folders, oldest first, committed or not."""
        return sorted(filter(keys.ID.fullmatch, self.store.children(keys.check_run(run))), key=keys.order)

    def copies(self, run: str) -> list[str]:
        """The ids that `ckptd cp` has begun to write, and has not committed."""
        return self.store.children(f"{run}/.copies")

    def is_committed(self, run: str, id: str) -> bool:
        return self.store.read(keys.commit_key(run, id), 1) is not None

    def secure(self, run: str, id: str) -> None:
        """Make durable a commit that has been seen, unless it has been deleted since."""
        try:
            self.store.secure(keys.commit_key(run, id))
        except StoreError:
            if self.is_committed(run, id):
                raise

    def commit(self, run: str, id: str) -> Commit | None:
        key = keys.commit_key(run, id)
        data = self.store.read(key, limits.COMMIT_BYTES)
        if data is None:
            return None
        commit = unseal(data, Commit, self.where(key), group=True)
        if commit.id != id:
            raise DamageError(f"{self.where(key)} belongs to snapshot {commit.id}")
        return commit

    def snapshot(self, run: str, id: str) -> Snapshot | None:
        if not (commit := self.commit(run, id)):
            return None
        history = HistoryReader(self, run).of(commit)
        for fault in history.damaged.values():
            log.warning("%s@%s lacks some of its late metrics: %s", run, id, fault)
        return history.snapshots[0]

    def history(self, run: str) -> History:
        return HistoryReader(self, run).read()

    def resolve(self, ref: Ref) -> Snapshot:
        run, selector = ref
        if isinstance(selector, int) or selector == "best":
            return self._search(run, selector)
        if selector == "latest":
            candidates = self.ids(run)
        elif keys.ID.fullmatch(selector):
            candidates = [selector]
        else:
            candidates = [id for tag, id in self.tags(run) if tag == selector]
        for id in reversed(candidates):
            if snapshot := self.snapshot(run, id):
                return snapshot
        raise self._not_found(run, "snapshot" if selector == "latest" else f"tag or id {selector!r}")

    def read_part(self, snapshot: Snapshot, rank: int) -> bytes:
        """A part's metadata, exactly as it was committed."""
        key = keys.part_key(snapshot.run, snapshot.id, rank)
        data = self.store.read(key, 2 * limits.METADATA_BYTES)
        if data is None or digest(data) != snapshot.commit.parts[rank]:
            raise self.damage(snapshot, key, "is missing" if data is None else "does not match its digest")
        return data

    def damage(self, snapshot: Snapshot, key: str, fault: str) -> DamageError | NotFoundError:
        """The error for a bad object, which is not damage if the snapshot has been deleted meanwhile."""
        if self.is_committed(snapshot.run, snapshot.id):
            return DamageError(f"{self.where(key)} {fault}")
        return NotFoundError(f"{snapshot} was deleted while it was being read; tag a snapshot to keep it")

    def _search(self, run: str, selector: str | int) -> Snapshot:
        history = self.history(run)
        if isinstance(selector, int):
            found = [snapshot for snapshot in reversed(history.snapshots) if snapshot.step == selector]
            wanted = f"step {selector}" + "".join(f" (latest is {s.step})" for s in history.snapshots[-1:])
        elif best := recorded_best(history.snapshots):
            found, wanted = ranked(history.snapshots, best), f"healthy snapshot with a value for {best!r}"
        else:
            found, wanted = [], "best snapshot, since no Client was given best='METRIC:min' or 'METRIC:max'"
        if history.damaged and not found:
            raise DamageError(f"run {run!r} has no readable {wanted}: {some(history.damaged.values(), 2)}")
        if not found:
            raise self._not_found(run, wanted)
        for fault in history.damaged.values():
            log.warning("%s@%s was chosen without regard to a damaged snapshot: %s", run, selector, fault)
        return found[0]

    def _not_found(self, run: str, wanted: str) -> NotFoundError:
        if self.ids(run):
            return NotFoundError(f"run {run!r} has no {wanted}; try: ckptd ls {run}")
        return NotFoundError(f"{self.store.url} has no snapshot of a run {run!r}; try: ckptd ls")

    # Launches

    def launches(self, run: str) -> list[str]:
        return sorted(filter(keys.LAUNCH.fullmatch, self.store.children(f"{run}/.launches")), key=keys.order)

    def job_launches(self, run: str) -> list[str]:
        """The launches that a job is or was behind."""
        names = set(self.store.children(f"{run}/.launches"))
        return sorted((n for n in names if keys.LAUNCH.fullmatch(n) and f"{n}.import" not in names), key=keys.order)

    def mark_import(self, run: str, launch: str) -> None:
        """Record that a launch came by `ckptd import` or `ckptd cp`."""
        self.store.publish(f"{run}/.launches/{launch}.import", b"")

    def begin_launch(self, run: str) -> str:
        # Snapshots count too, since one may have been copied in without its launch's marker.
        highest = max((keys.order(name)[0] for name in self.ids(run) + self.launches(run)), default=0)
        launch = keys.launch_id(highest + 1, secrets.token_hex(4))
        if not keys.LAUNCH.fullmatch(launch):
            raise StoreError(f"run {run!r} has used up its launch numbers; choose another name")
        self.store.publish(f"{run}/.launches/{launch}", b"")
        return launch

    def await_launch(self, run: str, launch: str, patience: float) -> bool:
        """Whether this store is the one that holds a launch's marker."""
        deadline = time.monotonic() + patience
        while self.store.read(f"{run}/.launches/{launch}", 1) is None:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.2)
        return True

    # Tags and late metrics

    def tags(self, run: str) -> list[tuple[str, str]]:
        """Each tag with its snapshot's id. Both are in the object's name, so a tag cannot be damaged."""
        pairs = (name.partition("@")[::2] for name in self.store.children(f"{run}/.tags"))
        found = [(tag, id) for tag, id in pairs if keys.is_name(tag) and keys.ID.fullmatch(id)]
        return sorted(found, key=lambda pair: (keys.order(pair[1]), pair[0]))

    def tag(self, snapshot: Snapshot, tag: str) -> None:
        """Put a tag on a snapshot, and take it off any other."""
        run, key = snapshot.run, keys.tag_key(snapshot.run, keys.check_tag(tag), snapshot.id)
        self.store.publish(key, b"")
        if not self.is_committed(run, snapshot.id):
            self.store.delete([key])
            raise NotFoundError(f"{snapshot} was deleted before it could be tagged")
        self._delete_tags(run, [(name, id) for name, id in self.tags(run) if name == tag and id != snapshot.id])

    def untag(self, run: str, tag: str) -> None:
        found = [pair for pair in self.tags(keys.check_run(run)) if pair[0] == tag]
        if not found:
            raise self._not_found(run, f"tag {tag!r}")
        self._delete_tags(run, found)

    def report(self, run: str, id: str, metrics: Metrics) -> None:
        number = sum(reported == id for reported, _ in self.reports(run))
        self.store.publish(f"{run}/.metrics/{id}.{number}-{secrets.token_hex(4)}.json", seal(metrics))

    def _delete_tags(self, run: str, tags: Iterable[tuple[str, str]]) -> None:
        self.store.delete([keys.tag_key(run, tag, id) for tag, id in tags])

    def reports(self, run: str) -> list[tuple[str, str]]:
        """The id and key of each late report, in the order they were made."""
        matches = filter(None, map(_REPORT.fullmatch, self.store.children(f"{run}/.metrics")))
        return [(m["id"], f"{run}/.metrics/{m[0]}") for m in sorted(matches, key=lambda m: (int(m["number"]), m[0]))]

    # Damage

    def found_damaged(self, run: str) -> set[str]:
        """The ids of the snapshots in which a reader has met damage."""
        return set(self.store.children(f"{run}/.damaged"))

    def record_damage(self, run: str, id: str, *, mended: bool = False) -> None:
        """Keep retention from counting on a snapshot, or let it again. A store that refuses this is no error."""
        key = keys.damage_key(run, id)
        try:
            if not mended:
                self.store.publish(key, b"")
            if mended or not self.is_committed(run, id):
                self.store.delete([key])
        except (DamageError, StoreError) as error:
            log.warning("could not record that %s@%s is %s: %s", run, id, "whole" if mended else "damaged", error)

    # Deleting

    def remove(self, run: str, id: str) -> None:
        """Delete a snapshot, or what there is of one. Files that ckptd did not write stay."""
        removal.remove(self, run, id)

    def clear(self, folder: str) -> None:
        """Delete ckptd's objects in the folder of an uncommitted snapshot, or of one of its parts."""
        own = list(filter(keys.is_snapshot_object, self.store.walk(folder)))
        self.store.delete([key for key in own if not keys.is_fence(key)])
        self.store.delete([key for key in own if keys.is_fence(key)])
        self.store.drop_empty(folder)

    def prune(
        self,
        run: str,
        policy: Policy,
        lineage: str | None = None,
        *,
        dry_run: bool = False,
        reader: HistoryReader | None = None,
        warn: Callable[[str], object] = log.warning,
        removed: Callable[[Snapshot], object] = lambda _: None,
    ) -> list[Snapshot]:
        """Apply `policy`, and return what it removes. Whoever prunes a run repeatedly keeps a `reader` for it."""
        return removal.prune(self, run, policy, lineage, dry_run, reader or HistoryReader(self, run), warn, removed)

    def sweep(self, run: str, *, dry_run: bool = False) -> list[str]:
        """Delete the debris of saves that can no longer be committed, because a later one has been."""
        return removal.sweep(self, run, dry_run)
