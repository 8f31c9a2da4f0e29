"""Whether the NaN that a save's parts hold make it unhealthy."""

import contextlib
from collections.abc import Iterator, Sequence

from ckptd.errors import DamageError, NotFoundError
from ckptd.format import keys
from ckptd.format.metadata import Commit, Part
from ckptd.repository.lookup import Repository
from ckptd.repository.parts import Parts
from ckptd.repository.snapshot import Snapshot

NAMED = 100
"""How many tensors an unhealthy snapshot names."""
TOLERATED = 1000
"""How many may have always held NaN."""


def judge(
    repository: Repository, run: str, id: str, parent: str | None, parts: Sequence[Part], held: Parts | None = None
) -> tuple[list[str], list[str]]:
    """The tensors whose NaN make a snapshot unhealthy, and the watched ones that have never been seen without.

    `held` is the launch's last snapshot, if that was a hold.
    """
    vital = dict.fromkeys(name for part in parts for name in part.nan)
    watched = {name: part.rank for part in reversed(parts) for name in part.watched_nan}
    turned = set(watched)
    if 0 < len(watched) <= TOLERATED:
        follows = held and held.snapshot.commit.parent == parent and keys.order(held.snapshot.id) < keys.order(id)
        turned = _were_clean(repository, run, id, parent, watched, held if follows else None)
    return [*vital, *sorted(turned - vital.keys())][:NAMED], sorted(watched.keys() - turned)


def _were_clean(
    repository: Repository, run: str, id: str, parent: str | None, ranks: dict[str, int], held: Parts | None
) -> set[str]:
    """Those of the names, each with a rank that holds it, that the snapshot before had watched and not tolerated."""
    clean: set[str] = set()
    with contextlib.suppress(DamageError, NotFoundError):
        if before := held.snapshot.commit if held else _previous(repository, run, id, parent):
            doubtful = ranks.keys() - set(before.tolerated_nan)
            parts = held or Parts(repository, Snapshot(run, before))
            for rank in {ranks[name] % len(parts) for name in doubtful}:
                tensors = parts.layout(rank).tensors
                clean |= {name for name in doubtful & tensors.keys() if tensors[name].health}
    return clean


def _previous(repository: Repository, run: str, id: str, parent: str | None) -> Commit | None:
    """The launch's last commit, unless it has restored another snapshot since."""
    launch, count = keys.launch_of(id), keys.order(id)[2]

    def earlier() -> Iterator[str]:
        if count > 1:
            yield keys.snapshot_id(launch, count - 1)  # which it nearly always is, and then nothing is listed
            yield from (other for other in repository.ids(run, prefix=launch)[::-1] if keys.order(other)[2] < count)

    for other in earlier():
        if commit := repository.commit(run, other):
            if commit.parent == parent:
                return commit
            break
    return repository.commit(run, parent) if parent else None
