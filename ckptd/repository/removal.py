"""Deleting snapshots and debris, in an order that leaves no commit without its objects, whoever else is at work."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

from ckptd.errors import StoreError, UsageError
from ckptd.format import keys, limits
from ckptd.repository.history import History, HistoryReader
from ckptd.repository.inventory import is_complete, loss
from ckptd.repository.retention import Policy, chosen, expired, missing_metric
from ckptd.repository.snapshot import Snapshot

if TYPE_CHECKING:
    from ckptd.repository.runs import Repository


def remove(repository: "Repository", run: str, id: str) -> None:
    if not keys.ID.fullmatch(id):
        raise UsageError(f"{id!r} is not a snapshot id")
    names = repository.store.children(f"{keys.check_run(run)}/{id}")
    if names and "zarr.json" not in names:
        _fence(repository, run, id)
    discard(repository, run, id)


def discard(repository: "Repository", run: str, id: str) -> None:
    """Delete a snapshot whose commit is not on its way."""
    repository.store.delete([keys.commit_key(run, id)])
    repository.store.delete([keys.tag_key(run, *pair) for pair in repository.tags(run) if pair[1] == id])
    _remove_uncommitted(repository, run, id)


def remove_launches(repository: "Repository", run: str) -> None:
    """End the jobs of a run that is to be deleted. Without its marker, a launch can neither commit nor restore."""
    launches = repository.launches(run)
    markers = [f"{run}/.launches/{launch}" for launch in launches]
    repository.store.delete(markers)
    repository.store.delete([f"{marker}.import" for marker in markers])
    _remove_failures(repository, run, lambda launch: launch in launches)


def prune(
    repository: "Repository",
    run: str,
    policy: Policy,
    lineage: str | None,
    dry_run: bool,
    reader: HistoryReader,
    warn: Callable[[str], object],
    removed: Callable[[Snapshot], object],
) -> list[Snapshot]:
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


def sweep(repository: "Repository", run: str, dry_run: bool) -> list[str]:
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


def _fence(repository: "Repository", run: str, id: str) -> None:
    """Make the writer of a commit that arrives from now on withdraw it. One from before is still whole."""
    try:
        repository.store.publish(keys.fence_key(run, id), b"")
    except StoreError:  # a full disk, which deleting is to cure. The writer notices this as well.
        repository.store.delete([keys.part_key(run, id, 0)])


def _remove_uncommitted(repository: "Repository", run: str, id: str) -> None:
    reports = [key for reported, key in repository.reports(run) if reported == id]
    repository.store.delete([*reports, keys.damage_key(run, id)])
    repository.clear(f"{run}/{id}")
    if id in repository.copies(run):
        repository.store.delete([f"{run}/.copies/{id}"])


def _remove_untagged(repository: "Repository", run: str, id: str) -> bool:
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


def _is_tagged(repository: "Repository", run: str, id: str) -> bool:
    return any(tagged == id for _, tagged in repository.tags(run))


def _remove_failures(repository: "Repository", run: str, ended: Callable[[str], bool]) -> None:
    store = repository.store
    for launch in filter(ended, filter(keys.LAUNCH.fullmatch, store.children(f"{run}/.failures"))):
        folder = f"{run}/.failures/{launch}"
        store.delete([key for key in store.walk(folder) if keys.is_failure_record(key)])
        store.drop_empty(folder)
