"""Deleting snapshots and debris, in an order that leaves no commit without its objects, whoever else is at work."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence

import msgspec

from ckptd.errors import StoreError, UsageError
from ckptd.format import keys, limits
from ckptd.format.metadata import seal, unseal
from ckptd.repository.history import History, HistoryReader
from ckptd.repository.inventory import is_complete, loss
from ckptd.repository.lookup import Repository
from ckptd.repository.retention import Policy, chosen, expired, missing_metric
from ckptd.repository.runs import log
from ckptd.repository.shortlist import ShortReader
from ckptd.repository.snapshot import Snapshot
from ckptd.stores import Store

_BATCH = 32
"""How many small snapshots are deleted together, each step for all of them before the next."""


class _Deferred(msgspec.Struct):
    policy: Policy
    lineage: str | None


def remove(repository: Repository, run: str, *ids: str) -> None:
    """Delete snapshots, or what there is of them. Files that ckptd did not write stay."""
    for id in ids:
        if not keys.ID.fullmatch(id):
            raise UsageError(f"{id!r} is not a snapshot id")
    _drop_shortlists(repository, keys.check_run(run), min(ids, key=keys.order, default=""))
    for start in range(0, len(ids), _BATCH):
        batch = ids[start : start + _BATCH]
        listings = repository.each(lambda id: repository.store.children(keys.under(run, id)), batch)
        for id, names in zip(batch, listings, strict=True):
            if names and keys.ZARR_JSON not in names:
                _fence(repository, run, id)
        discard(repository, run, *batch)


def discard(repository: Repository, run: str, *ids: str) -> None:
    """Delete snapshots whose commits are not on their way."""
    repository.store.delete([keys.commit_key(run, id) for id in ids])
    repository.delete_tags(run, lambda _, tagged: tagged in ids)
    _remove_uncommitted(repository, run, ids)


def clear(store: Store, *folders: str) -> None:
    """Delete ckptd's objects in the folders of uncommitted snapshots, or of their parts."""
    own = [key for stored in store.each(store.walk, folders) for key in stored if keys.is_snapshot_object(key)]
    store.delete([key for key in own if not keys.is_fence(key)])
    store.delete([key for key in own if keys.is_fence(key)])
    for folder in folders:
        store.drop_empty(folder)


def remove_launches(repository: Repository, run: str) -> None:
    """End the jobs of a run that is to be deleted. Without its marker, a launch can neither commit nor restore."""
    launches = repository.launches(run)
    for imported in (False, True):
        repository.store.delete([keys.launch_key(run, launch, imported=imported) for launch in launches])
    _remove_launch_records(repository, run, lambda launch: launch in launches)
    _, live, lapsed = repository.claims(run)
    leases, policies = (each.key(run) for each in live + lapsed), (keys.policy_key(run, each) for each in launches)
    repository.store.delete([*repository.shortlists(run), *leases, *policies])


def prune(
    repository: Repository,
    run: str,
    policy: Policy,
    lineage: str | None = None,
    *,
    dry_run: bool = False,
    reader: HistoryReader | None = None,
    warn: Callable[[str], object] = log.warning,
    removed: Callable[[Snapshot], object] = lambda _: None,
    spared: Callable[[list[Snapshot]], object] = lambda _: None,
    since: str | None = None,
) -> list[Snapshot]:
    """Apply `policy`, and return what it removes. Whoever prunes a run repeatedly keeps a `reader` for it.

    If the run has leases, `spared` is told at the end of those that only a lease has kept, which may be none. Those
    older than `since` are left alone.
    """
    reader = reader or HistoryReader(repository, run)
    complete: dict[str, bool] = {}

    def snapshots_in(history: History) -> list[Snapshot]:
        return [s if complete.get(s.id, True) else dataclasses.replace(s, damaged=True) for s in history.snapshots]

    def unwanted_in(history: History) -> list[Snapshot]:
        found = (s for s in expired(snapshots_in(history), policy, lineage) if s.id not in history.damaged)
        return [s for s in found if not since or keys.order(s.id) >= keys.order(since)]

    def doomed_in(history: History) -> list[Snapshot]:
        return [s for s in unwanted_in(history) if not history.is_leased(s.id)]

    def relied_on(history: History) -> list[Snapshot]:
        if not (doomed := doomed_in(history)):
            return []
        sets_best = [snapshot for snapshot in history.snapshots if snapshot.commit.best][-1:]
        return doomed + chosen(snapshots_in(history), policy, lineage) + sets_best

    while True:
        history = reader.read(relied_on)
        doomed = doomed_in(history)
        kept = chosen(snapshots_in(history), Policy(best=policy.best), lineage) if doomed else []
        way_back = {snapshot.id: snapshot for snapshot in kept if not snapshot.damaged}
        complete |= {id: is_complete(repository, each) for id, each in way_back.items() if id not in complete}
        if not (lost := [id for id in way_back if not complete[id]]):
            break
        for id in () if dry_run else lost:
            repository.record_damage(run, id)
    # A follower may be working on the first score.
    if not history.leases and (warning := missing_metric(history.snapshots, policy, lineage)):
        warn(f"run {run!r}: {warning}")
    leased = [s for s in unwanted_in(history) if history.is_leased(s.id)] if history.leases else []
    if dry_run:
        if leased:
            spared(leased)
        return doomed
    # A commit whose save failed, or is just ending, can be seen before it is durable.
    for id in way_back:
        repository.secure(run, id)
    if doomed and not isinstance(reader, ShortReader):
        _drop_shortlists(repository, run, min((snapshot.id for snapshot in doomed), key=keys.order))
    gone = []
    for batch in _batches(doomed):
        taken, just_leased = _remove_unclaimed(repository, run, [snapshot.id for snapshot in batch])
        leased += [snapshot for snapshot in batch if snapshot.id in just_leased]
        for snapshot in batch:
            if snapshot.id in taken:
                gone.append(snapshot)
                removed(snapshot)
    if history.lapsed:
        with contextlib.suppress(StoreError):  # they may be another user's, and keep nothing
            repository.store.delete([lease.key(run) for lease in history.lapsed])
    if leased or history.leases:
        spared(leased)
    return gone


def defer_policy(repository: Repository, run: str, launch: str, policy: Policy, lineage: str | None) -> None:
    """Leave a launch's policy for its followers, which apply it to what their leases have spared."""
    repository.store.publish(keys.policy_key(run, launch), seal(_Deferred(policy, lineage)))


def deferred_policy(repository: Repository, run: str) -> tuple[Policy, str | None] | None:
    """Only that of the last launch, which may want to keep what an earlier one did not."""
    for launch in repository.launches(run)[-1:]:
        if data := repository.store.read(key := keys.policy_key(run, launch), limits.COMMIT_BYTES):
            found = unseal(data, _Deferred, repository.where(key))
            return found.policy, found.lineage
    return None


def sweep(repository: Repository, run: str, *, dry_run: bool = False, reader: HistoryReader | None = None) -> list[str]:
    """Delete the debris of saves that can no longer be committed, because a later one has been.

    A `reader` must be new: one that remembers a commit would not notice that it has gone.
    """
    history = (reader or HistoryReader(repository, run)).read()
    newest = keys.order(history.snapshots[-1].id) if history.snapshots else (0, "", 0)
    overtaken = {id for id in history.uncommitted if keys.order(id) < newest}.difference(repository.copies(run))
    debris = []
    for id in sorted(overtaken, key=keys.order):
        # Each is looked at again, now that the later commit is known to exist: see `StoredSaves._publish`.
        # A tagged one is in the hands of a prune, which is about to put its commit back.
        if repository.is_committed(run, id) or id in _tagged(repository, run):
            continue
        debris.append(id)
        if not dry_run:
            _fence(repository, run, id)
            discard(repository, run, id)
    if not dry_run:
        _remove_launch_records(repository, run, lambda launch: keys.order(launch)[:2] < newest[:2])
    return debris


def _fence(repository: Repository, run: str, id: str) -> None:
    """Make the writer of a commit that arrives from now on withdraw it. One from before is still whole."""
    try:
        repository.store.publish(keys.fence_key(run, id), b"")
    except StoreError:  # a full disk, which deleting is to cure. The writer notices this as well.
        repository.store.delete([keys.part_key(run, id, 0)])


def _drop_shortlists(repository: Repository, run: str, oldest: str) -> None:
    """Or a sweep would overlook what an interrupted deletion has left of a settled snapshot."""
    repository.store.delete(repository.shortlists(run, oldest))


def _batches(snapshots: list[Snapshot]) -> Iterator[list[Snapshot]]:
    """Large ones go alone, which bounds the memory for their keys, and the time between signs of progress."""
    batch, weight = list[Snapshot](), 0
    for snapshot in snapshots:
        batch.append(snapshot)
        weight += 1 + snapshot.world_size // 2 + (snapshot.bytes >> 26)
        if weight >= _BATCH or snapshot is snapshots[-1]:
            yield batch
            batch, weight = [], 0


def _remove_uncommitted(repository: Repository, run: str, ids: Sequence[str]) -> None:
    prefix = os.path.commonprefix(list(ids))  # noqa: RUF071 (they are names, not paths)
    reports = [key for id, key in repository.reports(run, prefix) if id in ids]
    repository.store.delete([*reports, *(keys.under(run, keys.DAMAGED, id) for id in ids)])
    clear(repository.store, *(keys.under(run, id) for id in ids))
    repository.store.delete([keys.under(run, keys.COPIES, id) for id in repository.copies(run) if id in ids])


def _remove_unclaimed(repository: Repository, run: str, ids: list[str]) -> tuple[list[str], set[str]]:
    """Returns those that have gone, and those that have been leased meanwhile.

    A tag may arrive at any moment. Either `tag` finds the commit gone, or the second look here finds the tag.
    """
    store = repository.store
    read = repository.each(lambda id: store.read(keys.commit_key(run, id), limits.COMMIT_BYTES), ids)
    claims = repository.claims(run)
    leased = {id for id in ids if any(lease.covers(id) for lease in claims.leases)}
    claimed = leased | {id for _, id in claims.tags}
    documents = {id: data for id, data in zip(ids, read, strict=True) if data is not None and id not in claimed}
    try:
        store.delete([keys.commit_key(run, id) for id in documents])
    finally:  # a deletion that fails may have taken some of them
        kept = _put_back_tagged(repository, run, documents)
    if gone := [id for id in documents if id not in kept]:
        _remove_uncommitted(repository, run, gone)
    return gone, leased


def _put_back_tagged(repository: Repository, run: str, commits: dict[str, bytes]) -> set[str]:
    """Publish anew those of the deleted `commits` that have a tag by now, and return the ids that are whole."""
    store, raced = repository.store, _tagged(repository, run) & commits.keys()
    for id in raced:
        store.publish(keys.commit_key(run, id), commits[id])
    # A sweep may have come upon one while it had neither commit nor tag.
    lost = {id for id in raced if loss(repository, run, id, {}) or store.read(keys.part_key(run, id, 0), 1) is None}
    if lost:
        discard(repository, run, *lost)
    return raced - lost


def _tagged(repository: Repository, run: str) -> set[str]:
    return {id for _, id in repository.tags(run)}


def _remove_launch_records(repository: Repository, run: str, ended: Callable[[str], bool]) -> None:
    store = repository.store
    for kind in keys.FAILURES, keys.HOLDS:
        for launch in filter(ended, filter(keys.LAUNCH.fullmatch, store.children(keys.under(run, kind)))):
            folder = keys.under(run, kind, launch)
            store.delete([key for key in store.walk(folder) if keys.is_launch_record(key)])
            store.drop_empty(folder)
