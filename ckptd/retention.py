"""Which snapshots may go. A pure function of a run's history, shared by the daemon and `ckptd prune`."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ckptd.errors import UsageError
from ckptd.format import limits
from ckptd.snapshot import Snapshot


@dataclass(frozen=True)
class Policy:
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


def recorded_best(history: Sequence[Snapshot]) -> str | None:
    """What 'best' means in a run: the newest setting that a launch gave."""
    return next((snapshot.commit.best for snapshot in reversed(history) if snapshot.commit.best), None)


def ranked(history: Sequence[Snapshot], best: str) -> list[Snapshot]:
    """The healthy snapshots that have the metric, best first. Of equals, the newer wins."""
    metric, _, direction = best.rpartition(":")
    scored = [s for s in reversed(history) if s.healthy and not math.isnan(s.metrics.get(metric, math.nan))]
    return sorted(scored, key=lambda snapshot: snapshot.metrics[metric], reverse=direction == "max")


def chosen(history: Sequence[Snapshot], policy: Policy, lineage: str | None = None) -> list[Snapshot]:
    """The snapshots that stay for being the last, the newest healthy or the best: in one lineage, or in each.

    If one of them were lost, another would stay in its place.
    """
    recorded = recorded_best(history)
    best = policy.best or recorded
    if policy.keep_best and not best:
        raise UsageError("keep_best needs to know what is best: set best, like 'loss:min' or 'acc:max'")
    lines: dict[str, list[Snapshot]] = {}
    for snapshot in history:
        if lineage in (None, snapshot.lineage):
            lines.setdefault(snapshot.lineage, []).append(snapshot)
    kept: list[Snapshot] = []
    for line in lines.values():
        kept += line[-(policy.keep_last or 1) :]
        kept += [snapshot for snapshot in line if snapshot.healthy][-1:]
        kept += ranked(line, best)[: policy.keep_best or 1] if best else []
        kept += ranked(line, recorded)[:1] if recorded and recorded != best else []
    return kept


def expired(history: Sequence[Snapshot], policy: Policy, lineage: str | None = None) -> list[Snapshot]:
    """The snapshots of `history`, oldest first, that `policy` lets go of: in one lineage, or in each by itself."""
    if not policy.deletes:
        return []
    spared = {snapshot.id for snapshot in chosen(history, policy, lineage)}
    spared |= {s.id for s in history if s.tags or (policy.keep_every and s.step % policy.keep_every == 0)}
    return [snapshot for snapshot in history if lineage in (None, snapshot.lineage) and snapshot.id not in spared]
