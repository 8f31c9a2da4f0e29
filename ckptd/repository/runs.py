"""The objects of a store's runs, a kind at a time: commits, parts, launches, tags and leases, late metrics, damage."""

import logging
import re
import secrets
import time
from collections.abc import Callable
from typing import NamedTuple

from ckptd.errors import DamageError, NotFoundError, StoreError, printable
from ckptd.format import keys, limits
from ckptd.format.leases import Lease
from ckptd.format.metadata import Commit, Metrics, seal, unseal
from ckptd.repository.leasing import Sightings
from ckptd.repository.snapshot import Snapshot
from ckptd.stores import Store

log = logging.getLogger("ckptd")


class Claims(NamedTuple):
    """What keeps snapshots from retention, from one listing."""

    tags: list[tuple[str, str]]
    leases: list[Lease]
    lapsed: list[Lease]


class Runs:
    def __init__(self, store: Store) -> None:
        self.store, self.each = store, store.each
        self._sightings = Sightings()

    def where(self, key: str) -> str:
        return printable(f"{self.store.url}/{key}")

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

    def ids(self, run: str, *, prefix: str = "", after: str = "") -> list[str]:
        """The run's snapshot folders, oldest first, committed or not. The options are those of `some_children`."""
        names = self.store.some_children(keys.check_run(run), prefix=prefix, after=after)
        return sorted(filter(keys.ID.fullmatch, names), key=keys.order)

    def later_ids(self, run: str, launch: str, launches: list[str]) -> list[str]:
        """The folders of the launches after `launch`, given the run's `launches`."""
        # Names sort as their numbers do while those have as many digits. The dot sorts behind the launch's own.
        after = f"{launch}." if all(len(other) <= len(launch) for other in launches) else ""
        return [id for id in self.ids(run, after=after) if keys.order(id)[:2] > keys.order(launch)[:2]]

    def copies(self, run: str) -> list[str]:
        """The ids that `ckptd cp` has begun to write, and has not committed."""
        return self._names(run, keys.COPIES)

    def shortlists(self, run: str, reaching: str = "") -> list[str]:
        """The keys of the hints that spare a launch the reading of a long history, or of those `reaching` an id."""
        matches = filter(None, map(keys.SHORTLIST.fullmatch, self._names(run, keys.SHORTLISTS)))
        wanted = (match for match in matches if not reaching or keys.order(match["through"]) >= keys.order(reaching))
        return [keys.under(run, keys.SHORTLISTS, match[0]) for match in wanted]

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

    def damage(self, snapshot: Snapshot, key: str, fault: str) -> DamageError | NotFoundError:
        """The error for a bad object, which is not damage if the snapshot has been deleted meanwhile."""
        if self.is_committed(snapshot.run, snapshot.id):
            return DamageError(f"{self.where(key)} {fault}")
        return NotFoundError(f"{snapshot} was deleted while it was being read; tag a snapshot to keep it")

    def _names(self, run: str, folder: str, prefix: str = "") -> list[str]:
        return self.store.some_children(keys.under(run, folder), prefix=prefix)

    def _not_found(self, run: str, wanted: str) -> NotFoundError:
        if self.ids(run):
            return NotFoundError(f"run {run!r} has no {wanted}; try: ckptd ls {run}")
        return NotFoundError(f"{self.store.url} has no snapshot of a run {run!r}; try: ckptd ls")

    # Launches

    def launches(self, run: str) -> list[str]:
        return sorted(filter(keys.LAUNCH.fullmatch, self._names(run, keys.LAUNCHES)), key=keys.order)

    def job_launches(self, run: str) -> list[str]:
        """The launches that a job is or was behind."""
        names = set(self._names(run, keys.LAUNCHES))
        jobs = (name for name in names if keys.LAUNCH.fullmatch(name) and name + keys.IMPORTED not in names)
        return sorted(jobs, key=keys.order)

    def mark_import(self, run: str, launch: str) -> None:
        """Record that a launch came by `ckptd import` or `ckptd cp`."""
        self.store.publish(keys.launch_key(run, launch, imported=True), b"")

    def begin_launch(self, run: str) -> str:
        # Snapshots count too, since one may have been copied in without its launch's marker.
        highest = max((keys.order(name)[0] for name in self.ids(run) + self.launches(run)), default=0)
        launch = keys.launch_id(highest + 1, secrets.token_hex(4))
        if not keys.LAUNCH.fullmatch(launch):
            raise StoreError(f"run {run!r} has used up its launch numbers; choose another name")
        self.store.publish(keys.launch_key(run, launch), b"")
        return launch

    def await_launch(self, run: str, launch: str, patience: float) -> bool:
        """Whether this store is the one that holds a launch's marker."""
        deadline = time.monotonic() + patience
        while self.store.read(keys.launch_key(run, launch), 1) is None:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.2)
        return True

    # Holds

    def holding_launches(self, run: str) -> list[str]:
        """Those whose daemons have left cards."""
        return sorted(filter(keys.LAUNCH.fullmatch, self._names(run, keys.HOLDS)), key=keys.order)

    def cards(self, run: str, launch: str) -> list[re.Match[str]]:
        return list(filter(None, map(keys.CARD.fullmatch, self._names(run, f"{keys.HOLDS}/{launch}"))))

    def ends(self, run: str, launch: str) -> list[int]:
        """The counts of the holds that some node wants committed."""
        matches = map(keys.END.fullmatch, self._names(run, f"{keys.HOLDS}/{launch}", "end-"))
        return [int(match["count"]) for match in matches if match]

    # Tags and late metrics

    def tags(self, run: str) -> list[tuple[str, str]]:
        """Each tag with its snapshot's id. Both are in the object's name, so a tag cannot be damaged."""
        return self.claims(run).tags

    def claims(self, run: str) -> Claims:
        began, names = time.monotonic(), self._names(run, keys.TAGS)
        pairs = (name.partition("@")[::2] for name in names)
        found = [(tag, id) for tag, id in pairs if keys.is_name(tag) and keys.ID.fullmatch(id)]
        found.sort(key=lambda pair: (keys.order(pair[1]), pair[0]))
        leases = list(filter(None, map(Lease.parse, names)))
        live = self._sightings.live(run, leases, began)
        return Claims(found, live, [lease for lease in leases if lease not in live])

    def tag(self, snapshot: Snapshot, tag: str) -> None:
        """Put a tag on a snapshot, and take it off any other."""
        run, key = snapshot.run, keys.tag_key(snapshot.run, keys.check_tag(tag), snapshot.id)
        self.store.publish(key, b"")
        if not self.is_committed(run, snapshot.id):
            self.store.delete([key])
            raise NotFoundError(f"{snapshot} was deleted before it could be tagged")
        self.delete_tags(run, lambda name, id: name == tag and id != snapshot.id)

    def other_holder(self, snapshot: Snapshot, tag: str) -> str | None:
        """The id of the snapshot that `tag` would take a tag from."""
        return next((id for name, id in self.tags(snapshot.run) if name == tag and id != snapshot.id), None)

    def untag(self, run: str, tag: str) -> None:
        if not self.delete_tags(keys.check_run(run), lambda name, _: name == tag):
            raise self._not_found(run, f"tag {tag!r}")

    def delete_tags(self, run: str, chosen: Callable[[str, str], bool]) -> bool:
        """Delete those that are `chosen` by tag and id. True if there were any."""
        self.store.delete(found := [keys.tag_key(run, *pair) for pair in self.tags(run) if chosen(*pair)])
        return bool(found)

    def report(self, run: str, id: str, metrics: Metrics) -> str:
        """Returns the report's key."""
        number = sum(reported == id for reported, _ in self.reports(run, id))
        self.store.publish(key := keys.report_key(run, id, number, secrets.token_hex(4)), seal(metrics))
        return key

    def reports(self, run: str, prefix: str = "") -> list[tuple[str, str]]:
        """The id and key of each late report, in the order they were made, for the ids that begin with `prefix`."""
        matches = filter(None, map(keys.REPORT.fullmatch, self._names(run, keys.METRICS, prefix)))
        ordered = sorted(matches, key=lambda match: (int(match["number"]), match[0]))
        return [(match["id"], keys.under(run, keys.METRICS, match[0])) for match in ordered]

    # Damage

    def found_damaged(self, run: str, prefix: str = "") -> set[str]:
        """The ids of the snapshots in which a reader has met damage."""
        return set(self._names(run, keys.DAMAGED, prefix))

    def record_damage(self, run: str, id: str, *, mended: bool = False) -> None:
        """Keep retention from counting on a snapshot, or let it again. A store that refuses this is no error."""
        key = keys.under(run, keys.DAMAGED, id)
        try:
            if not mended:
                self.store.publish(key, b"")
            if mended or not self.is_committed(run, id):
                self.store.delete([key])
        except (DamageError, StoreError) as error:
            log.warning("could not record that %s@%s is %s: %s", run, id, "whole" if mended else "damaged", error)
