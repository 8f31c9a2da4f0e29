"""A plan's moves and fingerprints as jobs: those of the save call, and those that follow it."""

from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from ckptd.system.memory import SMALL_MOVE
from ckptd_client.save.plan import Move, Plan, local_size

_JOB_BYTES = 16 << 20

NO_SHARD = -1


class Job(NamedTuple):
    shard: int
    """`NO_SHARD` for the fingerprints of whole leaves."""
    moves: Sequence[Move]
    nbytes: int
    heavy: bool
    """Worth a thread. Small tensors are copied with the GIL held, so more threads would only take turns."""

    @classmethod
    def of(cls, shard: int, moves: Sequence[Move]) -> "Job":
        nbytes = sum(move.nbytes for move in moves)
        return cls(shard, moves, nbytes, nbytes >= max(_JOB_BYTES // 2, len(moves) * SMALL_MOVE))


class Schedule:
    """It holds for as long as the plan does and the same leaves are deferred."""

    def __init__(self, plan: Plan, deferred: Set[int]) -> None:
        self.plan, self.deferred = plan, deferred

        def jobs(shard: int, moves: Sequence[Move], late: bool) -> list[Job]:
            moves = [move for move in moves if (move.leaf in deferred) == late]
            on_host = sum(move.nbytes for move in moves if plan.leaves[move.leaf].device.type == "cpu")
            # In the call a GPU's copies have nothing to let by, and each job would put an event between them.
            whole = moves and not late and shard != NO_SHARD and on_host < _JOB_BYTES // 2
            return [Job.of(shard, moves)] if whole else list(_jobs(shard, moves))

        self.now, self.later = ([jobs(*each, late) for each in enumerate(plan.moves)] for late in (False, True))
        """The jobs of each shard."""
        self.later_bytes = [sum(job.nbytes for job in each) for each in self.later]
        wholes = [Move(i, 0, local_size(plan.leaves[i]) * plan.leaves[i].dtype.itemsize, 0) for i in plan.sampled]
        self.fingerprints_now, self.fingerprints_later = (jobs(NO_SHARD, wholes, late) for late in (False, True))


def _jobs(shard: int, moves: Sequence[Move]) -> Iterator[Job]:
    """A shard's moves, in lots that threads can share evenly."""
    lot: list[Move] = []
    room = _JOB_BYTES
    for move in moves:
        while move.nbytes > room + _JOB_BYTES // 2 and shard != NO_SHARD:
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
