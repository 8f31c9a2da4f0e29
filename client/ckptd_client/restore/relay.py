"""Reading once for several nodes: each rank of a ring fetches a share of the chunks, and all pass them round.

To the reader the ring is one more cache. So what comes from it is verified, and whatever goes wrong is only a miss.
"""

import contextlib
import logging
import secrets
import socket
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from ckptd.errors import CkptdError
from ckptd.format.shard import CHUNK, digest
from ckptd.reading.catalog import Catalog
from ckptd.reading.reader import Lender, Reading
from ckptd.reading.spans import Span
from ckptd.reading.targets import Elements
from ckptd.system.memory import Buffers, address_of, move
from ckptd_client.job.ranks import Ranks
from ckptd_client.restore.rings import ring_of, sample_of

if TYPE_CHECKING:
    from ckptd.connection.cache import DaemonCache
    from ckptd_client.runtime.gloo import Pair

log = logging.getLogger("ckptd")

_LEAST = 32 << 20
"""A rank that lacks fewer bytes has read them about as soon as it would have connected."""
_CONNECT = 5.0
_SILENCE = 30.0
"""Seconds to wait for a chunk, which may be waiting for the store's retries."""
_TRIAL = 10.0
"""Seconds after which the ring's pace is compared with the store's."""
_WINDOW = 24
"""The chunks that a rank has in hand, each with a thread and a buffer."""
_TALLY = np.dtype([("id", "<u8"), ("needed", "<u4"), ("held", "<u4"), ("holder", "<u4")])
"""For a chunk: how many ranks need it, how many have it in their daemon's memory, and the place of one that does."""


class Relay:
    """One rank's reads. Making it is collective. Close it once all ranks have read, or their last chunks are lost."""

    def __init__(self, ranks: Ranks, catalog: Catalog, reading: Reading, cache: "DaemonCache | None", doing: str):
        self._rank, self._reading, self._cache, self._store = ranks.rank, reading, cache, catalog.repository.store
        self._connecting, self._silence = min(_CONNECT, ranks.timeout), min(_SILENCE, ranks.timeout)
        self._ring: list[int] = []
        self._pairs: dict[int, Pair] = {}
        """By this rank's side of it: 0 sends to the next rank, and 1 receives from the one before."""
        self._failures: list[Exception] = []
        self._turns: dict[tuple[str, int], tuple[int, int]] = {}
        """By the key and offset of a chunk yet to begin: its tag, and how many ranks have it before this one."""
        self._buffers, self._in_hand = Buffers(CHUNK), threading.local()
        if ranks.size == 1:
            return
        work = reading.spans(CHUNK)
        lacking = Counter[int]()
        for span, ((part, *_),) in work:
            lacking[part] += 0 if self._holds(span) else span.nbytes
        # Where each rank reads only its own part, as under FSDP, they have nothing to show each other.
        of_others = sum(nbytes for part, nbytes in lacking.items() if part != catalog.rank)
        opening = ranks.gather((of_others >= _LEAST // 2, "" if ranks.rank else secrets.token_hex(8)), doing)
        if not any(worth for worth, _ in opening.distinct):
            return
        # Equal answers travel once. Many ranks have the same node, and many the same need, but no two have both.
        self._nodes = ranks.gather(_hash((socket.gethostname(), cache and cache.address)), doing)
        if len(self._nodes.distinct) == 1:
            return
        self._work = {_hash(each[1]): each for each in work} if lacking.total() >= _LEAST else {}
        sample = sample_of({id: span.nbytes for id, (span, _) in self._work.items()})
        needs = ranks.gather((len(self._work), sample), doing)
        self._ring = ring_of(ranks.rank, self._nodes, [sample for _, sample in needs])
        self._name, self._listed = f"ckptd/{opening[0][1]}", needs[self._ring[0]][0] if self._ring else 0

    def run(self, buffers: Lender | None) -> None:
        """Do the reads: first those that the ring shares, and then the rest, with any that it failed to bring."""
        if self._ring:
            order: list[int] = []
            with self._guarded():
                self._connect()
                order = self._schedule(self._tally())
            with self._store.batch() as self._batch, self._on_trial(order):
                self._reading.take(self, [self._work[id] for id in order], _WINDOW, buffers)
            if self._failures:
                level = logging.INFO if self._rank else logging.WARNING
                log.log(level, "ckptd: reading from the store what other nodes did not pass on: %s", self._failures[0])
            if self._cache:
                self._cache.locate(span for span, _ in self._reading.spans())
        self._reading.run(self._cache, buffers=buffers)

    def close(self) -> None:
        self._fail(RuntimeError("the restore has ended"))  # after Ctrl-C, threads may still be waiting
        self._pairs.clear()

    @contextlib.contextmanager
    def holding(self, span: Span) -> Iterator[None]:
        """A chunk is passed on before it is verified, and even if the store lacks it. Each rank finds that out."""
        tag, distance = self._turns.pop((span.key, span.offset))
        sent: Callable[[], object] = int
        try:
            with self._buffers.borrow() as buffer:
                data = buffer[: span.chunk_bytes]
                if not (distance or self._failures):
                    self._fetch(span, data)
                self._in_hand.data = None
                if not self._failures:
                    with self._guarded():
                        if distance:
                            self._pairs[1].receive(buffer, tag, self._silence)
                        self._in_hand.data = data
                        if distance < len(self._ring) - 1:
                            sent = self._pairs[0].send(data, tag, self._silence)
                yield
                with self._guarded():
                    sent()
        except BaseException as error:
            self._fail(RuntimeError(repr(error)))  # or the others would wait for the chunks that follow
            raise

    def read(self, digest: str, start: int, buffers: list[memoryview]) -> bool:
        if (data := self._in_hand.data) is None:
            return False
        for buffer in filter(None, buffers):
            move(address_of(buffer), address_of(data) + start, len(buffer))
            start += len(buffer)
        return True

    def _holds(self, span: Span) -> bool:
        return bool(self._cache and self._cache.holds(span.digests[0]))

    def _fetch(self, span: Span, data: memoryview) -> None:
        (expected,) = span.digests
        if not (self._cache and self._cache.read(expected, 0, [data]) and digest(data) == expected):
            span.fetch(self._batch, data)

    @contextlib.contextmanager
    def _on_trial(self, order: list[int]) -> Iterator[None]:
        """gloo may have been given a slow network, such as that for managing a cluster whose file system is fast."""
        if not order or self._rank != self._ring[0]:
            yield
            return
        last = max((self._work[id][0] for id in reversed(order)), key=lambda span: span.nbytes)  # not yet in any cache
        timer = threading.Timer(_TRIAL, self._race, (last, len(order), time.monotonic()))
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()

    def _race(self, span: Span, chunks: int, began: float) -> None:
        """Give up if even one stream from the store would end sooner, by more than giving up may take."""
        asked = time.monotonic()
        pace = (asked - began) / max(chunks - len(self._turns), 1)
        with contextlib.suppress(CkptdError), self._buffers.borrow() as buffer:
            fetched, gain = span.fetch(self._batch, buffer), pace - (time.monotonic() - asked)
            if fetched and gain * len(self._turns) > self._silence:
                self._fail(RuntimeError("their network is slower than the store; GLOO_SOCKET_IFNAME chooses it"))

    def _connect(self) -> None:
        """Both ways at once. The threads are not daemons: one that came out of gloo during the exit would abort it."""
        from ckptd_client.runtime.gloo import Pair  # not every build of torch has what it imports

        outcomes: dict[int, Pair | Exception] = {}
        senders = self._rank, self._ring[self._ring.index(self._rank) - 1]

        def meet(name: str, side: int, patience: float) -> None:
            try:
                outcomes[side] = Pair(name, side, patience)
            except Exception as error:
                outcomes[side] = RuntimeError(str(error))

        threads = [
            threading.Thread(target=meet, args=(f"{self._name}/{sender}", side, self._connecting), name="ckptd-connect")
            for side, sender in enumerate(senders)
        ]
        deadline = time.monotonic() + self._connecting
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        self._pairs = {side: pair for side, pair in outcomes.copy().items() if isinstance(pair, Pair)}
        if unmet := [side for side in (0, 1) if side not in self._pairs]:
            raise RuntimeError(f"gloo did not connect: {outcomes.get(unmet[0], 'no answer')}")

    def _tally(self) -> Elements:
        """The first rank's list of chunks goes round twice: for each to mark it, and for each to see all the marks."""
        place, last = self._ring.index(self._rank), len(self._ring) - 1
        tally, patience = np.zeros(self._listed, _TALLY), 2 * self._connecting
        data = tally.view(np.uint8).data
        # Before the list comes, since the whole ring waits for what each rank does with it.
        needs = np.array(list(self._work), "u8")
        has = np.array([id for id, (span, _) in self._work.items() if self._holds(span)], "u8")
        if place:
            self._pairs[1].receive(data, 0, patience)
        else:
            tally["id"] = needs
        held = np.isin(tally["id"], has)
        tally["needed"] += np.isin(tally["id"], needs)
        tally["held"] += held
        tally["holder"][held] = place
        self._pairs[0].send(data, int(place == last), patience)()
        if place < last:
            self._pairs[1].receive(data, 1, patience)
        if place < last - 1:
            self._pairs[0].send(data, 1, patience)()
        return tally

    def _schedule(self, tally: Elements) -> list[int]:
        """The chunks that all need, in this rank's order: one of its own, one of the rank before, and so on round.

        A chunk is then one turn later at each rank than at the one before, so the ring cannot jam.
        """
        size, place = len(self._ring), self._ring.index(self._rank)
        mates = defaultdict[int, list[int]](list)
        for index, member in enumerate(self._ring):
            mates[self._nodes[member]].append(index)
        shares, turns = Counter[int](), []
        for tag, (id, _, held, holder) in enumerate(tally[(tally["needed"] == size) & (tally["held"] < size)].tolist()):
            if id not in self._work or holder >= size:
                raise RuntimeError("the list of chunks came garbled")
            able = mates[self._nodes[self._ring[holder]]] if held else range(size)
            shares[owner := able[tag % len(able)]] += 1
            span, distance = self._work[id][0], (place - owner) % size
            self._turns[span.key, span.offset] = tag + 2, distance
            turns.append((shares[owner], distance, id))
        return [id for _, _, id in sorted(turns)]

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        """The neighbours learn at once, and do the same."""
        self._failures.append(error.with_traceback(None))
        if self._failures[0] is error:
            for pair in list(self._pairs.values()):
                pair.cut()


def _hash(value: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(value).encode())
