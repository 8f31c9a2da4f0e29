"""A snapshot, as users see it."""

from dataclasses import dataclass, field
from datetime import datetime

from ckptd.errors import some
from ckptd.format.metadata import Commit, load_metrics


@dataclass(frozen=True)
class Snapshot:
    """`str(snapshot)` is its ref."""

    run: str
    commit: Commit = field(repr=False)
    tags: tuple[str, ...] = ()
    reported: dict[str, float] = field(default_factory=dict)
    """The metrics that arrived after the save."""
    damaged: bool = False
    """A restore or a check has found damage in it, so retention does not count on it."""
    committed: bool = True
    """False for a hold, which is with the daemons and not in the store."""

    @property
    def id(self) -> str:
        return self.commit.id

    @property
    def step(self) -> int:
        return self.commit.step

    @property
    def epoch(self) -> int | None:
        return self.commit.epoch

    @property
    def metrics(self) -> dict[str, float]:
        return load_metrics(self.commit.metrics) | self.reported

    @property
    def bytes(self) -> int:
        return self.commit.bytes

    @property
    def created(self) -> datetime:
        return self.commit.created

    @property
    def world_size(self) -> int:
        return self.commit.world_size

    @property
    def lineage(self) -> str:
        return self.commit.lineage

    @property
    def healthy(self) -> bool:
        """False if the weights or the optimizer state hold a NaN."""
        return not self.commit.nan

    @property
    def notes(self) -> list[str]:
        notes = []
        if self.commit.nan:
            notes.append(f"unhealthy: NaN in {some(self.commit.nan)}")
        if self.commit.drifted:
            notes.append(
                f"replicas drifted apart in {some(self.commit.drifted)}: "
                "saves that begin after this has been found keep each rank's own copy"
            )
        return notes

    def __str__(self) -> str:
        return f"{self.run}@{self.id}"

    def __repr__(self) -> str:
        return f"Snapshot({self}, step={self.step}, epoch={self.epoch}{'' if self.committed else ', held'})"
