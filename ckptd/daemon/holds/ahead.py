"""Getting ready for a restore from other nodes while the job is still opening, so that the link need not wait for it.

A job that has as many ranks as the last is all but sure to want each rank's own part of the newest hold. That is only a
guess: its chunks go into the cache, where a restore finds them by their digests or not at all.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

from ckptd.daemon.holds.finding import SILENCE, Read, inventory_of, read_chunks
from ckptd.daemon.holds.keeper import Keeper
from ckptd.daemon.holds.nodes import Node, holders
from ckptd.daemon.holds.tending import Tender
from ckptd.daemon.peers.peer import Peer
from ckptd.daemon.resources import Resources
from ckptd.errors import CkptdError
from ckptd.format import keys, limits
from ckptd.format.metadata import Part, parse_part
from ckptd.reading.spans import Span

Take = Callable[[list[Span], Read], None]
"""Is given what a rank is likely to need, and a way to read it."""
_CHUNKS = 2
"""In a span, as in those that a client asks for."""


class Ahead:
    """For one launch. The methods are called without the lock."""

    def __init__(self, resources: Resources, keeper: Keeper, run: str, launch: str) -> None:
        self._resources, self._keeper, self._run, self._launch = resources, keeper, run, launch
        self._asked, self._earlier = False, ""
        """The last launch before this one that has held on several nodes."""
        self._job: list[Node] | None = None
        """Its nodes."""

    def expect(self, rank: int, tender: Callable[[], Tender | None], take: Take) -> None:
        """`tender` is called with the lock held, and gives the launch's unless the rank has left."""
        with contextlib.suppress(CkptdError):  # the restore will meet it again
            if not self._asked:  # only once, even if it fails, since the launch's commits wait behind this
                self._asked = True
                self._earlier = self._find_earlier()
            if self._earlier:
                with self._resources.lock:
                    if asker := tender():
                        self._keeper.make_way(self._run)
                        asker.soon(functools.partial(self._begin, asker, rank, take))

    def _find_earlier(self) -> str:
        launches = self._resources.repository.holding_launches(self._run)
        return next((each for each in reversed(launches) if keys.order(each) < keys.order(self._launch)), "")

    def _begin(self, asker: Tender, rank: int, take: Take) -> None:
        asker.nodes.announce(self._launch, [])
        if self._job is None:
            self._job = asker.nodes.read_all(self._earlier)
        with self._resources.lock:
            holding = self._keeper.find(self._run, self._earlier)
            here = holding and holding.newest and holding.newest.has(rank)
        if not here and sum(len(node.ranks) for node in self._job) == asker.holding.terms.parts:
            for node in holders(self._job, rank):  # both at once, since the one that is lost may be silent
                arguments = asker.dial(node, SILENCE), rank, take
                threading.Thread(target=self._fetch, args=arguments, name="ckptd-ahead", daemon=True).start()

    def _fetch(self, peer: Peer, rank: int, take: Take) -> None:
        with contextlib.suppress(CkptdError):
            if newest := inventory_of(peer, self._earlier).newest:
                folder = keys.part_folder(self._run, newest.id, rank)
                document = peer.get(f"object/{folder.partition('/')[2]}/{keys.ZARR_JSON}", limits.DOCUMENT_BYTES)
                part = parse_part(bytes(document), rank, f"rank {rank}'s part")
                take(list(_spans(folder, part)), functools.partial(read_chunks, self._resources, peer))


def _spans(folder: str, part: Part) -> Iterator[Span]:
    """In the order in which a restore reads them."""
    for dtype, array in sorted(part.arrays.items()):
        width = min(_CHUNKS, array.shard_chunks)
        for first in range(0, array.chunks, width):
            (shard, offset), digests = array.place(first), array.digests[first : first + width]
            yield Span(keys.shard_key(folder, dtype, shard), offset, array.chunk_bytes, digests)
