"""Choosing the snapshot that a job resumes from, and falling back when it is no good."""

import contextlib
import logging
from collections.abc import Iterator

import msgspec

from ckptd.connection.cache import DaemonCache
from ckptd.errors import DamageError, NotFoundError, some
from ckptd.format.keys import Ref
from ckptd.repository import Repository
from ckptd.snapshot import Snapshot
from ckptd_client.link import Link
from ckptd_client.ranks import Ranks
from ckptd_client.restore import Restoration, Restored, announce

log = logging.getLogger("ckptd")

_RACES = 3
"""How often to start over when retention takes the chosen snapshot away."""


def resume(link: Link, ranks: Ranks, restoration: Restoration, ref: Ref | None) -> Restored | None:
    ranks.together(lambda: settle(link), "call restore", slow=True)
    passed: dict[str, str] = {}
    races = 0

    def choose() -> tuple[bytes, dict[str, str]] | None:
        if ranks.rank:
            return None
        snapshot = link.repository.resolve(ref) if ref else next(_candidates(link.repository, link.run, passed), None)
        if not snapshot:
            link.check_store()
        return msgspec.json.encode(snapshot), passed

    while True:
        choice = ranks.together(choose, "call restore", slow=True)[0]
        assert choice
        snapshot, passed = msgspec.json.decode(choice[0], type=Snapshot | None), choice[1]
        notes = [f"passed over {link.run}@{id}: {reason}" for id, reason in passed.items()]
        if snapshot is None and passed:
            raise DamageError(
                f"run {link.run!r} has snapshots, but none is whole and healthy: {some(notes, 3)}. "
                f"Name one to restore it all the same, or try: ckptd verify {link.run}"
            )
        if snapshot is None:
            return None
        try:
            with contextlib.closing(DaemonCache(link.attachment)) as cache:
                restored = restoration.attempt(snapshot, notes, cache)
        except DamageError as error:
            if ref:
                raise
            passed[snapshot.id] = str(error)
        except NotFoundError:
            races += 1
            if ref or races > _RACES:
                raise
        else:
            announce(restored, "resumed", ranks.rank)
            return restored


def settle(link: Link) -> None:
    """Wait for this client's saves, and for any that the job's last launch had staged before it died."""
    link.connected()
    link.wait_all()
    link.wait_until(lambda: not link.poll().settling, "the last launch's saves")


def _candidates(repository: Repository, run: str, passed: dict[str, str]) -> Iterator[Snapshot]:
    """The run's healthy snapshots, newest first. The others are added to `passed`, with the reason."""
    listed: list[str] = []
    # Retention may delete all that one listing showed, but only after a commit that the next listing shows.
    while listed != (listed := repository.ids(run)):
        for id in reversed(listed):
            try:
                snapshot = None if id in passed else repository.snapshot(run, id)
            except DamageError as error:
                passed[id] = str(error)
                continue
            if snapshot and snapshot.healthy:
                yield snapshot
            elif snapshot:
                passed[id] = snapshot.notes[0]
