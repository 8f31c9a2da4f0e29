"""Fitting holds into the budget. They always leave room for a commit to stream through."""

import threading
import time
from collections.abc import Callable, Collection, Sequence

from ckptd.daemon.holds.holding import Hold, Holding
from ckptd.daemon.holds.room import Room, Shard, name_of
from ckptd.daemon.memory.budget import SMALLEST
from ckptd.daemon.memory.pool import Slot
from ckptd.daemon.resources import Resources
from ckptd.errors import SaveError
from ckptd.format.shard import HEADER, SHARD
from ckptd.system.units import format_size

_LOOK = 0.02
"""Seconds between looks for room."""


class Budget:
    """The methods are called with the lock held, except `keep`."""

    def __init__(self, resources: Resources, room: Room, holdings: Callable[[], Collection[Holding]]) -> None:
        self._resources, self._pool, self._room, self._holdings = resources, resources.pool, room, holdings
        self._pause = threading.Condition(resources.lock)

    def claim(self, holding: Holding, sizes: dict[int, int], parts: int) -> None:
        """Raise unless the node can have two holds of its parts: one that is whole, and the next.

        `sizes` are of some parts, by rank, and `parts` is how many the node is likely to keep in all.
        """
        sizes = holding.sizes | sizes
        others = sum(2 * sum(h.sizes.values()) for h in self._holdings() if h is not holding and _claims(h, holding))
        known = 2 * sum(sizes.values())
        likely = known * max(parts, len(sizes)) // len(sizes)
        if self._room.scratch:
            holding.spills |= others + likely > self._pool.keepable
        elif others + known > self._pool.keepable:
            raise self._shortage(others + likely)
        holding.sizes = sizes

    def keep(self, holding: Holding, hold: Hold, slot: Slot, digests: Sequence[str], chunk_bytes: int) -> None:
        """Make what a slot has a shard of a hold."""
        name, shard = name_of(digests), Shard(digests, chunk_bytes)
        seen, moved = -1, 0.0
        with self._pause:
            while True:
                if holding.holds.get(hold.count) is not hold:
                    raise SaveError(hold.failure or "it was dropped")
                if holding.reuse(hold, name):
                    return
                if not holding.spills and (self._fits(slot) or (self.evict() and self._fits(slot))):
                    shard.slot = slot
                    holding.add_shard(hold, name, shard)
                    return
                if self._room.scratch:
                    break
                if seen != (seen := sum(each.progress for each in self._holdings() if each.ending)):
                    moved, holding.progress = time.monotonic(), holding.progress + (not holding.ending)
                if not self._will_free(holding, hold) or time.monotonic() > moved + holding.terms.timeout:
                    raise self._shortage(max(2 * sum(holding.sizes.values()), self._pool.kept + slot.size))
                self._pause.wait(_LOOK)
        shard.file = self._room.spill(f"{holding.run}/{holding.launch}", slot.view[HEADER : HEADER + shard.nbytes])
        with self._pause:
            holding.add_shard(hold, name, shard)

    def evict(self) -> bool:
        """Drop the holds that only a restart might have a use for. True if there were any."""
        spent = [each for each in self._holdings() if each.spent is not None and each.holds]
        for holding in spent:
            holding.drop(list(holding.holds.values()))
        return bool(spent)

    def _fits(self, slot: Slot) -> bool:
        return self._pool.kept + slot.size <= self._pool.keepable

    def _will_free(self, holding: Holding, hold: Hold) -> bool:
        """An ended launch's hold is being committed, or the news that lets an older one go is on its way."""
        ended = (each for each in self._holdings() if each.ending and each is not holding)
        return any(each.newest and each.newest.count > each.committed for each in ended) or any(
            other.count < hold.count and not (other.record or other.failure) for other in holding.holds.values()
        )

    def _shortage(self, needed: int) -> SaveError:
        # With room for commits, and for slots that a larger budget makes larger.
        budget = max(min(needed * 3 // 2, needed * 9 // 8 + 3 * SHARD), SMALLEST)
        short = f"more than its {format_size(self._pool.budget)}" if budget > self._pool.budget else "that much free"
        return SaveError(
            f"to hold this state, the daemon needs a budget of {format_size(budget)}, and so {short}. "
            "Set --budget or CKPTD_BUDGET, or give it a local disk with --scratch or CKPTD_SCRATCH"
        )


def _claims(holding: Holding, newcomer: Holding) -> bool:
    """The holds of the newcomer's own run are about to give way to it."""
    return holding.run != newcomer.run and not (holding.ending or holding.spills or holding.fenced)
