"""A job's restore. A few ranks go through it together, and each answers for the ranks that are nearest to it."""

import contextlib
import functools
import socket
import tracemalloc
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

import msgspec
import torch

from benchmarks.simulation.meter import apart, forked, metered
from benchmarks.simulation.saving import RUN, Saved
from benchmarks.simulation.state import OWN, Job, position
from ckptd.format.keys import Ref
from ckptd.repository import Repository
from ckptd_client.job.ranks import Ranks
from ckptd_client.job.rendezvous import Rendezvous
from ckptd_client.restore.match.findings import Options
from ckptd_client.restore.relay import Relay
from ckptd_client.restore.restoration import Restoration
from ckptd_client.runtime import _torch

_METADATA = ("*/ckptd/format/*", "*/ckptd/repository/*", "*/reading/catalog.py", "*/job/*", "*/simulation/*")
"""What is allocated there is the snapshot's metadata: as it was read or passed on, parsed, and indexed."""


def restore(saved: Saved, job: Job, *, memory: bool = True) -> dict[int, Counter[str]]:
    """The cost of each rank of the sample. `memory` adds the `heap` of the one whose resident memory rose most."""
    rounds: list[bytes] = []

    def take_part(rank: int, line: Connection) -> Counter[str]:
        return _restore(saved, job, rank, lambda data: line.send(data) or line.recv_bytes(), traced=False)

    with contextlib.ExitStack() as stack:
        lines = {rank: stack.enter_context(forked(functools.partial(take_part, rank))) for rank in job.sample}
        while isinstance((said := {rank: line.recv() for rank, line in lines.items()})[0], bytes):
            rounds.append(msgspec.msgpack.encode(_everyone(said, job.ranks)))
            for line in lines.values():
                line.send_bytes(rounds[-1])
    if memory:
        busiest, replay = max(said, key=lambda rank: said[rank]["resident"]), iter(rounds)
        said[busiest] |= apart(_restore, saved, job, busiest, lambda _: next(replay), traced=True)
    return said


def _everyone(said: dict[int, bytes], ranks: int) -> list[tuple[bytes, list[int]]]:
    """A round's answers, as `Rendezvous` groups them. If no two of the sample agree, no two ranks do."""
    others = list(said)[1:]
    answers = [said[min(others, key=lambda other: abs(other - rank)) if rank else 0] for rank in range(ranks)]
    if len(set(said.values())) == len(said):
        return [(answer, [rank] if rank else []) for rank, answer in enumerate(answers)]
    groups = defaultdict(list)
    for rank, answer in enumerate(answers):
        groups[answer].append(rank)
    commonest = max(groups, key=lambda answer: len(groups[answer]))
    return [(commonest, []), *(group for group in groups.items() if group[0] != commonest)]


class _Posted:
    """The rendezvous store, where the other ranks have left the documents that it is their turn to read."""

    def __init__(self, saved: Saved, job: Job, rank: int) -> None:
        self._saved, self._job, self._rank, self._cost = saved, job, rank, saved.store.cost

    def check(self, names: list[str]) -> bool:
        owners = (self._saved.owners.get(name.partition("/objects/")[2], self._rank) for name in names)
        return all(owner % self._job.ranks != self._rank for owner in owners)

    def multi_get(self, names: list[str]) -> list[bytes]:
        found = [zlib.compress(self._saved.store.objects[name.partition("/objects/")[2]], 1) for name in names]
        self._cost["received"] += sum(map(len, found))
        return found

    def set(self, name: str, data: bytes) -> None:
        self._cost["posted"] += len(data)

    def add(self, name: str, value: object) -> int:
        return 0

    append = add


def _restore(saved: Saved, job: Job, rank: int, say: Callable[[bytes], bytes], *, traced: bool) -> Counter[str]:
    """Into a model and an optimizer that have just been built."""
    state, repository, cost = job.state(rank, trained=False), Repository(saved.store), saved.store.cost
    cost.clear()
    heaps: list[tracemalloc.Snapshot] = []

    def exchange(_: Rendezvous, data: bytes, doing: str) -> Any:
        cost["received"] += len(answer := say(data))
        cost["rounds"] += 1
        return msgspec.msgpack.decode(answer)

    def count_chunks(relay: Relay, _: object) -> None:
        heaps.extend([tracemalloc.take_snapshot()] if traced else [])
        spans = relay._reading.spans(saved.store.read_size)
        cost.update(chunk_requests=len(spans), chunk_bytes=sum(span.nbytes for span, _ in spans))

    with (
        mock.patch.object(_torch, "rendezvous_store", lambda: _Posted(saved, job, rank)),
        mock.patch.multiple(Rendezvous, open=lambda _: None, exchange=exchange),
        mock.patch.object(socket, "gethostname", lambda: f"node-{rank // 8}"),
        mock.patch.object(Relay, "run", count_chunks),
    ):
        snapshot = repository.resolve(Ref(RUN))
        if rank:  # rank 0 chooses for all
            cost.clear()
        same = snapshot.world_size == job.ranks
        options = Options(() if same else (OWN,), strict=True, rng=True)
        with metered(cost, traced=traced):
            Restoration(repository, Ranks(3600), (rank, job.ranks), state, options).attempt(snapshot, [])
    for heap in heaps:
        traces = heap.filter_traces([tracemalloc.Filter(True, pattern) for pattern in _METADATA]).traces
        cost["metadata"] = sum(trace.size for trace in traces)
    tensors = [*state["model"].parameters(), *(t for each in state["optimizer"].state.values() for t in each.values())]
    if len(tensors) != saved.costs["rank"]["tensors"] or (
        same and (state[OWN], torch.initial_seed()) != (position(rank), rank)
    ):
        raise AssertionError(f"rank {rank} did not get its state back")
    cost["needed"] = sum((_torch.local_tensor(each) if _torch.is_dtensor(each) else each).nbytes for each in tensors)
    return cost
