"""Deleting snapshots and debris, in an order that leaves no commit without its objects, whoever else is at work."""

import dataclasses
from collections.abc import Callable

from ckptd.errors import StoreError, UsageError
from ckptd.format import keys, limits
from ckptd.repository.history import History, HistoryReader
from ckptd.repository.inventory import is_complete, loss
from ckptd.repository.lookup import Repository
from ckptd.repository.retention import Policy, chosen, expired, missing_metric
from ckptd.repository.runs import log
from ckptd.repository.snapshot import Snapshot
from ckptd.stores import Store


def remove(repository: Repository, run: str, id: str) -> None:
    """Delete a snapshot, or what there is of one. Files that ckptd did not write stay."""
    if not keys.ID.fullmatch(id):
        raise UsageError(f"{id!r} is not a snapshot id")
    names = repository.store.children(keys.under(keys.check_run(run), id))
    if names and keys.ZARR_JSON not in names:
        _fence(repository, run, id)
    discard(repository, run, id)


def discard(repository: Repository, run: str, id: str) -> None:
    """Delete a snapshot whose commit is not on its way."""
    repository.store.delete([keys.commit_key(run, id)])
    repository.delete_tags(run, lambda _, tagged: tagged == id)
    _remove_uncommitted(repository, run, id)


def clear(store: Store, folder: str) -> None:
    """Delete ckptd's objects in the folder of an uncommitted snapshot, or of one of its parts."""
    own = list(filter(keys.is_snapshot_object, store.walk(folder)))
    store.delete([key for key in own if not keys.is_fence(key)])
    store.delete([key for key in own if keys.is_fence(key)])
    store.drop_empty(folder)


def remove_launches(repository: Repository, run: str) -> None:
    """End the jobs of a run that is to be deleted. Without its marker, a launch can neither commit nor restore."""
    launches = repository.launches(run)
    for imported in (False, True):
        repository.store.delete([keys.launch_key(run, launch, imported=imported) for launch in launches])
    _remove_failures(repository, run, lambda launch: launch in launches)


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
) -> list[Snapshot]:
    """Apply `policy`, and return what it removes. Whoever prunes a run repeatedly keeps a `reader` for it."""
    reader = reader or HistoryReader(repository, run)
    complete: dict[str, bool] = {}

    def snapshots_in(history: History) -> list[Snapshot]:
        return [s if complete.get(s.id, True) else dataclasses.replace(s, damaged=True) for s in history.snapshots]

    def doomed_in(history: History) -> list[Snapshot]:
        return [s for s in expired(snapshots_in(history), policy, lineage) if s.id not in history.damaged]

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
    if warning := missing_metric(history.snapshots, policy, lineage):
        warn(f"run {run!r}: {warning}")
    if dry_run:
        return doomed
    # A commit whose save failed, or is just ending, can be seen before it is durable.
    for id in way_back:
        repository.secure(run, id)
    gone = []
    for snapshot in doomed:
        if _remove_untagged(repository, run, snapshot.id):
            gone.append(snapshot)
            removed(snapshot)
    return gone


def sweep(repository: Repository, run: str, *, dry_run: bool = False) -> list[str]:
    """Delete the debris of saves that can no longer be committed, because a later one has been."""
    history = repository.history(run)
    newest = keys.order(history.snapshots[-1].id) if history.snapshots else (0, "", 0)
    overtaken = {id for id in history.uncommitted if keys.order(id) < newest}.difference(repository.copies(run))
    debris = []
    for id in sorted(overtaken, key=keys.order):
        # Each is looked at again, now that the later commit is known to exist: see `StoredSaves._publish`.
        # A tagged one is in the hands of a prune, which is about to put its commit back.
        if repository.is_committed(run, id) or _is_tagged(repository, run, id):
            continue
        debris.append(id)
        if not dry_run:
            _fence(repository, run, id)
            discard(repository, run, id)
    if not dry_run:
        _remove_failures(repository, run, lambda launch: keys.order(launch)[:2] < newest[:2])
    return debris


def _fence(repository: Repository, run: str, id: str) -> None:
    """Make the writer of a commit that arrives from now on withdraw it. One from before is still whole."""
    try:
        repository.store.publish(keys.fence_key(run, id), b"")
    except StoreError:  # a full disk, which deleting is to cure. The writer notices this as well.
        repository.store.delete([keys.part_key(run, id, 0)])


def _remove_uncommitted(repository: Repository, run: str, id: str) -> None:
    reports = [key for reported, key in repository.reports(run) if reported == id]
    repository.store.delete([*reports, keys.under(run, keys.DAMAGED, id)])
    clear(repository.store, keys.under(run, id))
    if id in repository.copies(run):
        repository.store.delete([keys.under(run, keys.COPIES, id)])


def _remove_untagged(repository: Repository, run: str, id: str) -> bool:
    """A tag may arrive at any moment. Either `tag` finds the commit gone, or the second look here finds the tag."""
    store, key = repository.store, keys.commit_key(run, id)
    if _is_tagged(repository, run, id) or (document := store.read(key, limits.COMMIT_BYTES)) is None:
        return False
    store.delete([key])
    if not _is_tagged(repository, run, id):
        _remove_uncommitted(repository, run, id)
        return True
    store.publish(key, document)
    # A sweep may have come upon it while it had neither commit nor tag.
    if loss(repository, run, id, {}) or store.read(keys.part_key(run, id, 0), 1) is None:
        discard(repository, run, id)
        return True
    return False


def _is_tagged(repository: Repository, run: str, id: str) -> bool:
    return any(tagged == id for _, tagged in repository.tags(run))


def _remove_failures(repository: Repository, run: str, ended: Callable[[str], bool]) -> None:
    store = repository.store
    for launch in filter(ended, filter(keys.LAUNCH.fullmatch, store.children(keys.under(run, keys.FAILURES)))):
        folder = keys.under(run, keys.FAILURES, launch)
        store.delete([key for key in store.walk(folder) if keys.is_failure_record(key)])
        store.drop_empty(folder)
