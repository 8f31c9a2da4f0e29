"""Choosing the snapshot that a job resumes from, and falling back when it is no good."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec

from ckptd.connection.cache import DaemonCache
from ckptd.errors import CkptdError, DamageError, NotFoundError, some
from ckptd.format.keys import Ref
from ckptd.repository import Repository
from ckptd.repository.snapshot import Snapshot
from ckptd_client.job.link import Link
from ckptd_client.job.ranks import Ranks
from ckptd_client.restore.restoration import Restoration, Restored, announce

T = TypeVar("T")

log = logging.getLogger("ckptd")

_RACES = 3
"""How often to start over when retention takes the chosen snapshot away."""


@dataclass(frozen=True)
class Search:
    """Which snapshots will do. Its functions are called on rank 0."""

    repository: Repository
    run: str
    hopeless: Callable[[list[str]], CkptdError]
    """The error for when all that would do have been passed over, given the notes that say why."""
    named: Callable[[], Snapshot] | None = None
    """The only one, healthy or not."""
    preferred: Mapping[str, Callable[[], Snapshot]] = field(default_factory=dict)
    """By id, those to try before the newest. If one is not there, that is a reason to pass it over."""
    wanted: Callable[[Snapshot], bool] = bool
    """Which of the others, going by their commits alone."""


def resume(link: Link, ranks: Ranks, restoration: Restoration, ref: Ref | None) -> Restored | None:
    def hopeless(notes: list[str]) -> CkptdError:
        return DamageError(
            f"run {link.run!r} has snapshots, but none is whole and healthy: {some(notes, 3)}. "
            f"Name one to restore it all the same, or try: ckptd verify {link.run}"
        )

    def restore(snapshot: Snapshot, notes: list[str]) -> Restored:
        with reading(), contextlib.closing(DaemonCache(link.attachment)) as cache:
            restored = restoration.attempt(snapshot, notes, cache)
        announce(restored, "resumed", ranks.rank)
        return restored

    def check_fresh() -> None:
        if link.saves.has_snapshot:
            raise NotFoundError(f"every snapshot of run {link.run!r} has been deleted since this job saved or restored")

    named = (lambda: link.repository.resolve(ref)) if ref else None
    if restored := fall_back(link, ranks, Search(link.repository, link.run, hopeless, named), restore):
        link.saves.has_snapshot = True
    else:
        ranks.together(check_fresh, "call restore")
    return restored


def fall_back(link: Link, ranks: Ranks, search: Search, use: Callable[[Snapshot, list[str]], T]) -> T | None:
    """Collective: call `use` with the snapshot to resume from, and with the next while it fails within `reading`.

    It is also given a note on each that was passed over. The result is None if the run has none that would do.
    """
    ranks.together(lambda: _settle(link), "call restore", slow=True)
    passed: dict[str, str] = {}
    races, candidates = 0, _candidates(search, passed)

    def choose() -> tuple[bytes, dict[str, str]] | None:
        if ranks.rank:
            return None
        snapshot = search.named() if search.named else next(candidates, None)
        if not snapshot:
            link.check_store()
        return msgspec.json.encode(snapshot), passed

    while True:
        choice = ranks.together(choose, "call restore", slow=True)[0]
        assert choice
        snapshot = msgspec.json.decode(choice[0], type=Snapshot | None)
        passed.update(choice[1])
        notes = [f"passed over {search.run}@{id}: {reason}" for id, reason in passed.items()]
        if snapshot is None and passed:
            raise search.hopeless(notes)
        if snapshot is None:
            return None
        try:
            return use(snapshot, notes)
        except _Unreadable as unreadable:
            error = unreadable.error
        if isinstance(error, DamageError):
            passed[snapshot.id] = str(error)
            if ranks.rank == 0 and search.run == link.run:  # or retention would go on counting on it
                search.repository.record_damage(search.run, snapshot.id)
        else:
            races, candidates = races + 1, _candidates(search, passed)
        if search.named or races > _RACES:
            raise error


class _Unreadable(Exception):
    def __init__(self, error: CkptdError) -> None:
        self.error = error


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Marks the reads of the snapshot in hand. A framework trains within `use`, and may meet other damage later."""
    try:
        yield
    except (DamageError, NotFoundError) as error:
        raise _Unreadable(error) from error


def _settle(link: Link) -> None:
    """Wait for this client's saves, and for any that the job's last launch had staged before it died."""
    link.connected()
    link.wait_all()
    link.wait_until(lambda: not link.poll().settling, "the last launch's saves")


def _candidates(search: Search, passed: dict[str, str]) -> Iterator[Snapshot]:
    """The healthy snapshots that will do, newest first. The others are added to `passed`, with the reason."""

    def ids() -> Iterator[str]:
        yield from search.preferred
        listed: list[str] = []
        # Retention may delete all that one listing showed, but only after a commit that the next listing shows.
        while listed != (listed := search.repository.ids(search.run)):
            yield from reversed(listed)

    for id in (id for id in ids() if id not in passed):
        try:
            preferred = search.preferred.get(id)
            if not (snapshot := preferred() if preferred else _look_up(search, id)):
                continue
        except (DamageError, NotFoundError) as error:
            if preferred or isinstance(error, DamageError):
                passed[id] = str(error)
            continue
        if snapshot.healthy:
            yield snapshot
        else:
            passed[id] = snapshot.notes[0]


def _look_up(search: Search, id: str) -> Snapshot | None:
    """Tags and late metrics take listings, which are not made for a snapshot that will be passed over."""
    if not (commit := search.repository.commit(search.run, id)) or not search.wanted(
        bare := Snapshot(search.run, commit)
    ):
        return None
    return search.repository.annotated(search.run, commit) if bare.healthy else bare
