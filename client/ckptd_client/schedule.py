"""A plan's moves as jobs: those of the save call, and those that follow it."""

from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from ckptd_client.plan import Move, Plan

_JOB_BYTES = 16 << 20


class Job(NamedTuple):
    shard: int
    moves: Sequence[Move]
    heavy: bool
    """Worth a thread. Small tensors are copied with the GIL held, so more threads would only take turns."""

    @classmethod
    def of(cls, shard: int, moves: Sequence[Move]) -> "Job":
        return cls(shard, moves, sum(move.nbytes for move in moves) >= max(_JOB_BYTES // 2, len(moves) << 17))


class Schedule:
    """It holds for as long as the plan does and the same leaves are deferred."""

    def __init__(self, plan: Plan, deferred: Set[int]) -> None:
        self.plan, self.deferred = plan, deferred
        self.now, self.later = (
            [
                list(_jobs(shard, [move for move in moves if (move.leaf in deferred) == late]))
                for shard, moves in enumerate(plan.moves)
            ]
            for late in (False, True)
        )
        """The jobs of each shard."""


def _jobs(shard: int, moves: Sequence[Move]) -> Iterator[Job]:
    """A shard's moves, in lots that threads can share evenly."""
    lot: list[Move] = []
    room = _JOB_BYTES
    for move in moves:
        while move.nbytes > room + _JOB_BYTES // 2:
            leaf, source, nbytes, target = move
            yield Job.of(shard, [*lot, Move(leaf, source, room, target)])
            lot, room, move = [], _JOB_BYTES, Move(leaf, source + room, nbytes - room, target + room)
        lot.append(move)
        room -= move.nbytes
        if room <= 0:
            yield Job.of(shard, lot)
            lot, room = [], _JOB_BYTES
    if lot:
        yield Job.of(shard, lot)
