"""Choosing the snapshot that a job resumes from, and falling back when it is no good."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

import msgspec

from ckptd.connection.cache import DaemonCache
from ckptd.errors import CkptdError, DamageError, NotFoundError, some
from ckptd.format import keys
from ckptd.format.keys import Ref
from ckptd.ipc import daemon_pb2 as pb
from ckptd.repository import Repository
from ckptd.repository.snapshot import Snapshot
from ckptd_client.job.holds import HeldRepository, offered, snapshot_in
from ckptd_client.job.link import Link
from ckptd_client.job.ranks import Ranks
from ckptd_client.restore.restoration import Restoration, Restored, announce

T = TypeVar("T")

log = logging.getLogger("ckptd")

_RACES = 3
"""How often to start over when retention takes the chosen snapshot away."""


class Search(msgspec.Struct, frozen=True):
    """Which snapshots will do. Its functions are called on rank 0."""

    repository: Repository
    run: str
    hopeless: Callable[[list[str]], CkptdError]
    """The error for when all that would do have been passed over, given the notes that say why."""
    named: Callable[[], Snapshot] | None = None
    """The only one, healthy or not."""
    preferred: Mapping[str, Callable[[], Snapshot]] = {}
    """By id, those to try before the newest. If one is not there, that is a reason to pass it over."""
    wanted: Callable[[Snapshot], bool] = bool
    """Which of the others, going by their commits alone."""
    ahead: Callable[[], Iterable[str]] = tuple
    """The ids to try even before those preferred."""
    holds: bool = False
    """Whether holds will do too. One is given as not `committed`, and is read through `source_of`."""
    selector: str | int | None = None
    """With `named`, what a hold must be to take its place: "latest", a step or an id."""


def resume(link: Link, ranks: Ranks, restoration: Restoration, ref: Ref | None) -> Restored | None:
    def hopeless(notes: list[str]) -> CkptdError:
        return DamageError(
            f"run {link.run!r} has snapshots, but none is whole and healthy: {some(notes, 3)}. "
            f"Name one to restore it all the same, or try: ckptd verify {link.run}"
        )

    def restore(snapshot: Snapshot, notes: list[str]) -> Restored:
        with reading(), source_of(link, snapshot) as source, contextlib.closing(DaemonCache(link.attachment)) as cache:
            restored = restoration.attempt(snapshot, notes, cache, source)
        if link.chosen and link.chosen[1]:
            restored = dataclasses.replace(restored, snapshot=link.chosen[1], metrics=link.chosen[1].metrics)
        announce(restored, "resumed", ranks.rank)
        return restored

    def check_fresh() -> None:
        if link.saves.has_snapshot:
            raise NotFoundError(f"every snapshot of run {link.run!r} has been deleted since this job saved or restored")

    named = (lambda: link.repository.resolve(ref)) if ref else None
    search = Search(link.repository, link.run, hopeless, named, holds=True, selector=ref.selector if ref else None)
    if restored := fall_back(link, ranks, search, restore):
        link.saves.has_snapshot = True
    else:
        ranks.together(check_fresh, "call restore")
    return restored


def fall_back(link: Link, ranks: Ranks, search: Search, use: Callable[[Snapshot, list[str]], T]) -> T | None:
    """Collective: call `use` with the snapshot to resume from, and with the next while it fails within `reading`.

    It is also given a note on each that was passed over. The result is None if the run has none that would do.
    """

    def settle(*, hurry: bool) -> list[str]:
        work = functools.partial(_settle, link, ranks.size if search.holds else 1, hurry=hurry)
        return list(filter(None, ranks.together(work, "call restore", slow=True).distinct))

    expected = settle(hurry=search.holds and not search.named)
    passed: dict[str, str] = {}
    holds = _Holds(link, search)
    races, candidates = 0, _candidates(search, passed)

    def choose() -> tuple[bytes, dict[str, str], bytes, dict[str, str]] | None:
        if ranks.rank:
            return None
        holds.look()  # first: a hold goes only once what replaces it can be seen
        stored = holds.named() if search.named else next(candidates, None)
        if not (offer := holds.rival(stored)) and not stored:
            link.check_store()
        since = snapshot_in(search.run, offer) if offer else stored
        chosen = msgspec.msgpack.encode(stored)  # JSON would lose a late metric that is NaN or infinite
        return chosen, passed, offer.SerializeToString() if offer else b"", holds.since(since)

    while True:
        choice = ranks.together(choose, "call restore", slow=True)[0]
        assert choice
        snapshot, link.chosen = msgspec.msgpack.decode(choice[0], type=Snapshot | None), None
        if choice[2]:
            held = snapshot_in(search.run, offer := pb.Offer.FromString(choice[2]))
            snapshot, link.chosen = held, (offer, snapshot if snapshot and snapshot.id == held.id else None)
        if not all(snapshot and keys.order(snapshot.id) >= keys.order(id) for id in expected):
            expected, candidates = settle(hurry=False), _candidates(search, passed)
            continue
        passed.update(choice[1])
        newer = {id: why for id, why in passed.items() if not choice[2] or keys.order(id) > keys.order(held.id)}
        notes = [f"passed over {search.run}@{id}: {reason}" for id, reason in (choice[3] | newer).items()]
        if snapshot is None and (passed or (notes and link.saves.has_snapshot) or holds.was_read):
            raise search.hopeless(notes)
        if snapshot is None:
            for note in notes if ranks.rank == 0 else ():
                log.warning("ckptd: %s", note)
            return None
        try:
            return use(snapshot, notes)
        except _Unreadable as unreadable:
            error = unreadable.error
        if not snapshot.committed:  # which is no damage to the store
            holds.pass_over(snapshot.id, str(error))
            if search.named and not (link.chosen and link.chosen[1]):
                raise error
            candidates = _candidates(search, passed)  # it may have gone because it has been committed
            continue
        if isinstance(error, DamageError):
            passed[snapshot.id] = str(error)
            if ranks.rank == 0 and search.run == link.run:  # or retention would go on counting on it
                search.repository.record_damage(search.run, snapshot.id)
        else:
            races, candidates = races + 1, _candidates(search, passed)
        if search.named or races > _RACES:
            raise error


@contextlib.contextmanager
def source_of(link: Link, snapshot: Snapshot) -> Iterator[Repository | None]:
    """Within `use`: where to read its snapshot, if that is a hold."""
    if snapshot.committed or not link.chosen:
        yield None
        return
    with contextlib.closing(HeldRepository(link.attachment, link.chosen[0])) as repository:
        yield repository


class _Holds:
    """Those that one search may choose from. Only rank 0 looks."""

    def __init__(self, link: Link, search: Search) -> None:
        self._link, self._search = link, search
        self._offers: dict[str, pb.Offer] = {}
        self._passed: dict[str, str] = {}
        self._looked = not search.holds or search.run != link.run
        self._failed: dict[str, str] = {}

    @property
    def was_read(self) -> bool:
        """One has failed, perhaps in mid-read, after which the live state is no fresh start."""
        return bool(self._failed)

    def look(self) -> None:
        if not self._looked:
            offers, passed = offered(self._link)
            self._passed, self._looked = passed | self._failed, True
            snapshots = (snapshot_in(self._link.run, offer) for id, offer in offers.items() if id not in self._failed)
            selected = (
                s for s in snapshots if not self._search.named or self._search.selector in ("latest", s.id, s.step)
            )
            self._offers = {each.id: offers[each.id] for each in selected if self._search.wanted(each)}

    def named(self) -> Snapshot | None:
        assert self._search.named
        with contextlib.suppress(*[NotFoundError] if self._offers else []):
            return self._search.named()
        return None

    def rival(self, stored: Snapshot | None) -> pb.Offer | None:
        """The newest, unless the store has a newer snapshot. One that is in both is quicker to read from the nodes."""
        newest = max(self._offers, key=keys.order, default=None)
        return self._offers[newest] if newest and not (stored and keys.order(stored.id) > keys.order(newest)) else None

    def pass_over(self, id: str, reason: str) -> None:
        """It may have gone because a newer one has become whole, so the nodes are asked again."""
        self._offers.pop(id, None)
        self._passed[id] = self._failed[id] = reason
        self._looked = len(self._failed) > _RACES

    def since(self, chosen: Snapshot | None) -> dict[str, str]:
        """Why those that are newer were passed over. A count of 0 stands for any hold of its launch."""
        floor, notes = keys.order(chosen.id) if chosen else (0, "", 0), {}
        for id, reason in () if self._search.named else self._passed.items():
            if (order := keys.order(id)) > floor or (not order[2] and order[:2] == floor[:2]):
                notes[id if order[2] else keys.launch_of(id)] = reason
        return notes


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


def _settle(link: Link, world_size: int, *, hurry: bool) -> str:
    """Wait for this client's saves, and for any that the job's last launch had staged before it died.

    In a `hurry`, those do not count that are older than a hold. Its id is returned, and nothing older may be chosen.
    """
    ahead = ""

    def settled() -> bool:
        nonlocal ahead
        news = link.poll()
        ahead = news.hold_ahead if hurry else ""
        return bool(ahead) or not news.settling

    link.connected()
    link.wait_all()
    link.wait_until(settled, "the last launch's saves")
    if world_size > 1:  # other nodes may have to read a hold of this one
        link.attachment.call("Survey", world_size=world_size)
    return ahead


def _candidates(search: Search, passed: dict[str, str]) -> Iterator[Snapshot]:
    """The healthy snapshots that will do, newest first. The others are added to `passed`, with the reason."""

    def ids() -> Iterator[str]:
        yield from search.ahead()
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
