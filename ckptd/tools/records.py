"""Listing, scoring and tagging a run's snapshots from Python, with no daemon and no launch."""

import logging
from collections.abc import Mapping
from typing import Any

from ckptd.errors import NotFoundError, UsageError
from ckptd.format import keys
from ckptd.format.metadata import store_metrics
from ckptd.repository import Repository
from ckptd.repository.snapshot import Snapshot
from ckptd.stores import Location, open_store

log = logging.getLogger("ckptd")


def snapshots(run: str, *, store: Location = None) -> list[Snapshot]:
    """A run's committed snapshots, with the latest last. A run that does not exist has none."""
    history = Repository(open_store(store)).history(run)
    for id, fault in history.damaged.items():
        log.warning("ckptd: %s@%s is damaged: %s", run, id, fault)
    return history.snapshots


def report(ref: str | Snapshot, metrics: Mapping[str, Any], *, store: Location = None) -> Snapshot:
    """Add metrics to a snapshot, in place of any of the same names. They are durable when this returns it."""
    stored = store_metrics(metrics)
    repository, snapshot = _find(ref, store)
    key = repository.report(snapshot.run, snapshot.id, stored)
    if not (scored := repository.snapshot(snapshot.run, snapshot.id)):
        repository.store.delete([key])
        raise NotFoundError(f"{snapshot} was deleted before its metrics could be added")
    return scored


def tag(ref: str | Snapshot, name: str, *, store: Location = None, force: bool = False) -> Snapshot:
    """Name a snapshot, and keep it from being pruned. With `force`, the tag moves from another snapshot."""
    keys.check_tag(name)
    repository, snapshot = _find(ref, store)
    if not force and (holder := repository.other_holder(snapshot, name)):
        raise UsageError(f"the tag {name!r} is on {snapshot.run}@{holder}; to move it, pass force=True")
    repository.tag(snapshot, name)
    return repository.annotated(snapshot.run, snapshot.commit)


def untag(run: str, name: str, *, store: Location = None) -> None:
    """Remove a tag. Its snapshot stays, until it is pruned."""
    Repository(open_store(store)).untag(run, keys.check_tag(name))


def _find(ref: str | Snapshot, store: Location) -> tuple[Repository, Snapshot]:
    """Not by `reading`, which would load NumPy for each `ckptd report`."""
    repository = Repository(open_store(store))
    return repository, repository.resolve(keys.Ref.parse(ref))
