"""Committing the newest hold of a launch that has ended.

A node that sees the end says so in the store. Each then writes its own parts, and its partner's if that cannot. Either
of the two nodes that have rank 0's part commits. Since a node that seems gone may be at work, every object appears
whole, and with the same bytes from both.
"""

import contextlib
import copy
import time
from collections.abc import Callable

import msgspec

from ckptd.daemon.holds.holding import Hold, Holding, Inventory, decode
from ckptd.daemon.holds.nodes import Nodes
from ckptd.daemon.saving.writer import shard_object
from ckptd.daemon.tidying import Tidier
from ckptd.errors import CkptdError, DamageError, NotFoundError, SaveError, name_ranks
from ckptd.format import keys, limits
from ckptd.format.metadata import Commit, seal
from ckptd.format.shard import HEADER
from ckptd.repository.commit import Header, StoredSaves, check_not_superseded
from ckptd.system.memory import address_of, aligned_buffer, move
from ckptd.system.threads import run_each

_WRITERS = 4
"""Each has a copy of a shard outside the budget, and another if it is compressed."""
_ANSWER = 5.0
"""Seconds after which a node counts as gone. A mistake costs only a second write."""
_ASK_EVERY, _COUNT_EVERY = 1.0, 15.0


def heed_ends(holding: Holding) -> None:
    ends = holding.resources.repository.ends(holding.run, holding.launch)
    with holding.changed:
        holding.wanted = max([holding.wanted, *(count for count in ends if count in holding.holds)])


class Lost(SaveError):
    """No node that answers has some part of the hold, so this one can do no more for it."""


class Ending:
    """One attempt to commit one hold."""

    def __init__(self, holding: Holding, nodes: Nodes, count: int, neighbours: Callable[[int], set[int]]) -> None:
        self._neighbours = neighbours
        self._holding, self._nodes, self._count, self._id = holding, nodes, count, holding.id(count)
        self._repository, self._run, self._parts = holding.resources.repository, holding.run, holding.terms.parts
        self._stored = StoredSaves(self._repository, self._run, holding.launch)
        self._done: set[int] = set()
        self._hold = hold = holding.holds.get(count) or Hold(count)
        self._alone = len(hold.own) == self._parts
        self.leads = False

    def commit(self) -> Commit | None:
        """None if a newer hold has taken its place."""
        holding, hold, store = self._holding, self._hold, self._repository.store
        if commit := self._committed_elsewhere():
            return commit
        check_not_superseded(self._repository, self._run, holding.launch)
        if not hold.parts and not (self._parts > 1 and self._nodes.of(holding.launch)):
            raise Lost("the daemon that held it was lost")
        if not self._alone:
            store.publish(keys.end_key(self._run, holding.launch, self._count), b"")
            self._nodes.announce(holding.launch, sorted(hold.own))  # a daemon that has been restarted has no card yet
        for rank in sorted(hold.own):
            self._write(rank, or_leave=not self._alone)
        documents: dict[int, bytes] = {}
        seen, moved = -1, time.monotonic()
        asked, counted = moved - _ASK_EVERY, moved
        while holding.wanted == self._count and (holding.newest or hold).count <= self._count:
            if (now := time.monotonic()) >= asked + _ASK_EVERY and not self._alone:
                asked = now
                heed_ends(holding)  # another node may know of a newer hold than this one does
                self._stand_in()
                check_not_superseded(self._repository, self._run, holding.launch)
            if (0 in hold.own or self.leads) and hold.record:
                documents |= self._stored.collect(self._count, [r for r in range(self._parts) if r not in documents])
                if len(documents) == self._parts:
                    return self._publish([documents[rank] for rank in range(self._parts)])
            if not self._alone and (commit := self._committed_elsewhere()):
                return commit
            if now > counted + min(_COUNT_EVERY, holding.terms.timeout / 4):
                counted = now
                if seen != (seen := self._stored.count_objects(self._count)):
                    moved, holding.progress = time.monotonic(), holding.progress + 1
                elif commit := self._at_a_standstill(now - moved):
                    return commit
            time.sleep(min(max((now - moved) / 10, self._parts * 0.002), 1))
        return None

    def tidy(self, commit: Commit) -> None:
        """What follows any commit."""
        repository, run, record = self._repository, self._run, self._hold.record
        if self._hold.reported and commit.id == self._id:
            repository.report(run, commit.id, self._hold.reported)
        if self.leads and record:
            tidier = Tidier(repository, run, self._holding.launch)
            while tidier.prune(record.policy, commit.lineage):
                pass
            tidier.sweep(record.policy, commit.lineage)

    def _at_a_standstill(self, seconds: float) -> Commit | None:
        """Raise if there is no use in waiting on. A node lets go of a hold once it is committed, so look for that."""
        lacking, timeout = self._stored.without_part(self._count, range(self._parts)), self._holding.terms.timeout
        what = f"wrote the part of {name_ranks(lacking)}" if lacking else "made the commit"
        awaited = min(lacking, default=0)
        if not self._hold.has(awaited) and awaited not in self._still_held(self._neighbours(awaited)):
            if commit := self._committed_elsewhere():
                return commit
            raise Lost(f"no node {what}, and none that answers has that of rank {awaited}")
        if seconds > timeout:
            raise SaveError(f"nothing happened for {timeout:g} s: no node {what}")
        return None

    def _publish(self, documents: list[bytes]) -> Commit:
        assert self._hold.record
        held, self.leads = self._hold.record.commit, True
        header = Header(**{name: getattr(held, name) for name in Header.__struct_fields__})
        return self._stored.commit(self._count, header, documents, held)

    def _committed_elsewhere(self) -> Commit | None:
        """This hold, or else a later snapshot that this node has not heard of."""
        own = self._repository.ids(self._run, prefix=self._holding.launch)
        counts = (count for id in own if (count := keys.order(id)[2]) >= self._count)
        return next(filter(None, map(self._stored.find, counts)), None)

    def _stand_in(self) -> None:
        """Write the partner's parts if it cannot. Once they are in the store, the hold has no need of this node."""
        holding, hold = self._holding, self._hold
        self._done |= {r for r in hold.parts.keys() - self._done if self._stored.has_part(self._count, r)}
        copies = hold.parts.keys() - hold.own
        if awaited := {rank for rank in copies if rank not in self._done or not (rank or self.leads)}:
            for rank in awaited - self._still_held(awaited):
                self.leads |= rank == 0
                if rank not in self._done:
                    self._write(rank, or_leave=True)
        with holding.changed:
            if self._done >= hold.parts.keys() and not holding.open:
                holding.spent = holding.spent or time.monotonic()

    def _still_held(self, ranks: set[int]) -> set[int]:
        launch, held = self._holding.launch, set[int]()
        for node in self._nodes.of(launch):
            if not ranks.isdisjoint(node.ranks) and launch in self._nodes.own:
                with contextlib.suppress(CkptdError):
                    peer = self._nodes.peer(launch, node, min(_ANSWER, self._holding.terms.timeout / 4))
                    theirs = decode(peer.get(f"inventory/{self._id}", limits.DOCUMENT_BYTES), Inventory)
                    held.update(theirs.ranks.get(self._count, ()))
        return held

    def _write(self, rank: int, *, or_leave: bool) -> None:
        """With `or_leave`, a part that has rotted here is left to the node with its other copy."""
        try:
            if not self._stored.has_part(self._count, rank):
                self._write_part(rank)
        except (DamageError, NotFoundError):
            if not or_leave:
                raise
        else:
            self._done.add(rank)

    def _write_part(self, rank: int) -> None:
        holding, hold, store = self._holding, self._hold, self._repository.store
        part, folder = copy.copy(hold.parts[rank]), keys.part_folder(self._run, self._id, rank)
        part.arrays = {
            dtype: msgspec.structs.replace(array, lengths=[0] * array.chunks if hold.bundle.compress else None)
            for dtype, array in part.arrays.items()
        }

        def write(shard: tuple[str, int]) -> None:
            give_way(holding)
            array, key = part.arrays[shard[0]], keys.shard_key(folder, *shard)
            whole = aligned_buffer(array.slot_bytes(shard[1]))
            with holding.changed:
                lent = holding.lend(self._count, key, 0, len(whole) - HEADER)
            with lent as data:  # without the GIL, since a restart may be calling
                move(address_of(whole) + HEADER, address_of(data), len(data))
            store.publish(key, stored := shard_object(*shard, array, whole))
            with holding.changed:
                holding.resources.totals.written_bytes += len(stored)
                holding.progress += 1

        run_each(write, [(dtype, i) for dtype, array in part.arrays.items() for i in range(array.shards)], _WRITERS)
        for dtype, array in part.arrays.items():
            store.publish(keys.array_key(folder, dtype), array.zarr_json(dtype))
        for name in part.shared:
            if store.read(key := keys.shared_key(self._run, self._id, name), 1) is None:
                store.publish(key, holding.document(self._count, key))
        store.publish(keys.part_key(self._run, self._id, rank), seal(part, group=True))


def give_way(holding: Holding) -> None:
    """A job that waits for a hold has the link first, but not for so long that the commit would seem to be stuck."""
    deadline = time.monotonic() + min(holding.terms.timeout / 4, _COUNT_EVERY)
    while (left := min(holding.yields_until, deadline) - time.monotonic()) > 0:
        time.sleep(left)
