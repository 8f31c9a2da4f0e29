"""Which of a rank's earlier saves may lend its unchanged shards to the next. `writers` are the rank's, by count."""

import functools

from ckptd.daemon.saving.writer import PartWriter
from ckptd.repository.commit import StoredSaves
from ckptd.repository.retention import Policy


def offer(writers: dict[int, PartWriter], count: int, policy: Policy, stored: StoredSaves) -> None:
    """One damaged file must not take two neighbouring snapshots that both stay.

    So shards come from two saves back, or from the last save if this one's commit is to delete that.
    """

    def goes(writer: PartWriter) -> bool:
        return bool(writer.part and policy.goes_with_next(writer.part.step))

    writer = writers[count]
    if not (last := writers.get(writer.follows)) or last.failure:
        return
    earlier = writers.get(last.follows)
    if goes(last):
        writer.reusable, source = last.written, stored.id(writer.follows)
    elif earlier and not goes(earlier):  # or the last one may share its files
        writer.reusable, source = earlier.written, stored.id(last.follows)
    else:
        return
    writer.may_reuse = functools.cache(functools.partial(_may_share, stored, source, neighbour=goes(last)))


def forget_old(writers: dict[int, PartWriter], count: int, unknown_from: int, *, held: bool) -> None:
    """Drop those that no save after `count` can draw on, once the rank knows how they ended."""
    follows = writers[count].follows
    needed = {follows, writers[follows].follows if held and follows in writers else 0}
    for old, other in list(writers.items()):
        if old < count - 1 and old not in needed and old < unknown_from and not other.holds_slots:
            del writers[old]


def _may_share(stored: StoredSaves, id: str, *, neighbour: bool) -> bool:
    """A tag would keep a neighbour. And rot leaves a file's stamp as it was, so only a mark can tell of it."""
    if neighbour and any(tagged == id for _, tagged in stored.repository.tags(stored.run)):
        return False
    return id not in stored.repository.found_damaged(stored.run, id)
