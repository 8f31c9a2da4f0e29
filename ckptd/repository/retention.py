"""Which snapshots may go. A pure function of a run's history, shared by the daemon and `ckptd prune`."""

import math
import re
from collections.abc import Sequence

import msgspec

from ckptd.errors import UsageError, some
from ckptd.format import limits
from ckptd.repository.snapshot import Snapshot


class Policy(msgspec.Struct, frozen=True):
    keep_last: int | None = None
    keep_best: int | None = None
    keep_every: int | None = None
    best: str | None = None

    def __post_init__(self) -> None:
        for name in ("keep_last", "keep_best", "keep_every"):
            count = getattr(self, name)
            if count is not None and (type(count) is not int or not 0 < count <= 2**53):
                raise UsageError(f"{name} must be a whole number above 0, not {count!r}")
        if self.best is not None and not (
            isinstance(self.best, str)
            and self.best.isprintable()
            and re.fullmatch(rf".{{1,{limits.NAME}}}:(min|max)", self.best)
        ):
            raise UsageError(f"best must be a metric and a direction, like 'loss:min' or 'acc:max', not {self.best!r}")

    @property
    def deletes(self) -> bool:
        return bool(self.keep_last or self.keep_best or self.keep_every)

    def goes_with_next(self, step: int) -> bool:
        """Whether this policy has no use for a snapshot of `step` once a healthy one follows it."""
        lasts = self.keep_every and step % self.keep_every == 0
        return self.deletes and self.keep_last in (None, 1) and not (self.best or lasts)


def recorded_best(history: Sequence[Snapshot]) -> str | None:
    """What 'best' means in a run: the newest setting that a launch gave."""
    return next((snapshot.commit.best for snapshot in reversed(history) if snapshot.commit.best), None)


def ranked(history: Sequence[Snapshot], best: str) -> list[Snapshot]:
    """The healthy snapshots that have the metric, best first. Of equals, the newer wins."""
    metric, _, direction = best.rpartition(":")
    return _rankings(history, direction, metric).get(metric, [])


def chosen(history: Sequence[Snapshot], policy: Policy, lineage: str | None = None) -> list[Snapshot]:
    """The snapshots that stay for being the last, the newest healthy or the best: in one lineage, or in each.

    If one of them were lost, another would stay in its place. A damaged one takes nobody's place, but stays for as
    long as it would have, since it may be mended.
    """
    recorded = recorded_best(history)
    best = policy.best or recorded
    if policy.keep_best and not best:
        raise UsageError("keep_best needs to know what is best: set best, like 'loss:min' or 'acc:max'")
    kept: list[Snapshot] = []
    for whole in _lines(history, lineage):
        sound = [snapshot for snapshot in whole if not snapshot.damaged]
        for line in [whole] if len(sound) == len(whole) else [whole, sound]:
            kept += line[-(policy.keep_last or 1) :]
            kept += [snapshot for snapshot in line if snapshot.healthy][-1:]
            kept += _best(line, best, policy.keep_best or 1) if best else []
            kept += _best(line, recorded, 1) if recorded and recorded != best else []
    return kept


def missing_metric(history: Sequence[Snapshot], policy: Policy, lineage: str | None = None) -> str | None:
    """A warning, if retention has to do without the metric that says what is best."""
    best = policy.best or recorded_best(history)
    for line in _lines(history, lineage) if policy.deletes else ():
        # The score of the last snapshot may be yet to come.
        if best and len(line) > (policy.keep_last or 1) and not _has(line, metric := best.rpartition(":")[0]):
            lacks = f"best is {best!r}, but no snapshot has a metric {metric!r}"
            if names := sorted({name for snapshot in line for name in snapshot.metrics}):
                return f"{lacks}. Until one has, the best by each of these is kept: {some(map(repr, names))}"
            return f"{lacks} or any other, so none is kept as the best. Give it to save or to report"
    return None


def expired(history: Sequence[Snapshot], policy: Policy, lineage: str | None = None) -> list[Snapshot]:
    """The snapshots of `history`, oldest first, that `policy` lets go of: in one lineage, or in each by itself."""
    if not policy.deletes:
        return []
    spared = {snapshot.id for snapshot in chosen(history, policy, lineage)}
    spared |= {s.id for s in history if s.tags or (policy.keep_every and s.step % policy.keep_every == 0)}
    return [snapshot for snapshot in history if lineage in (None, snapshot.lineage) and snapshot.id not in spared]


def _lines(history: Sequence[Snapshot], lineage: str | None) -> list[list[Snapshot]]:
    lines: dict[str, list[Snapshot]] = {}
    for snapshot in history:
        if lineage in (None, snapshot.lineage):
            lines.setdefault(snapshot.lineage, []).append(snapshot)
    return list(lines.values())


def _has(line: Sequence[Snapshot], metric: str) -> bool:
    return any(metric in snapshot.metrics for snapshot in reversed(line))


def _best(line: Sequence[Snapshot], best: str, count: int) -> list[Snapshot]:
    """A metric that no snapshot has may be a slip for any that they do have."""
    metric, _, direction = best.rpartition(":")
    rankings = _rankings(line, direction, metric if _has(line, metric) else None)
    return [snapshot for ranking in rankings.values() for snapshot in ranking[:count]]


def _rankings(history: Sequence[Snapshot], direction: str, only: str | None) -> dict[str, list[Snapshot]]:
    scores: dict[str, list[tuple[float, Snapshot]]] = {}
    for snapshot in reversed(history):
        for name, value in snapshot.metrics.items() if snapshot.healthy else ():
            if only in (None, name) and not math.isnan(value):
                scores.setdefault(name, []).append((value, snapshot))
    return {
        name: [snapshot for _, snapshot in sorted(scored, key=lambda pair: pair[0], reverse=direction == "max")]
        for name, scored in scores.items()
    }
