"""A job's save: a few ranks really walk and plan, the others' parts follow from theirs, and a daemon commits."""

import functools
import random
from collections import Counter
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import msgspec
from msgspec import Raw

from benchmarks.simulation.meter import apart, metered
from benchmarks.simulation.state import OWN, Job, position, seed
from benchmarks.simulation.store import CountingStore
from ckptd.daemon.saving import committer
from ckptd.format import keys
from ckptd.format.dtypes import DTYPES
from ckptd.format.layout import Layout, Structure
from ckptd.format.meshes import as_runs
from ckptd.format.metadata import Part, parse, seal
from ckptd.format.shard import SHARD, Array
from ckptd.format.shared import reference_in, set_aside
from ckptd.format.values import Encoder
from ckptd.repository import Repository
from ckptd.repository.commit import Header, StoredSaves
from ckptd.repository.inventory import objects_of
from ckptd_client.runtime.gc_pause import collection_paused
from ckptd_client.save.health import health_of
from ckptd_client.save.plan import Plan
from ckptd_client.save.schedule import Schedule
from ckptd_client.save.walk.walker import Walker
from ckptd_client.state import rng

RUN = "run"
RANKS_PER_NODE = 8
SPREAD = 10.0
"""Seconds from the first node's parts to the last node's."""


class Saved(NamedTuple):
    store: CountingStore
    owners: dict[str, int]
    """By key, the lowest rank whose part is or names each document."""
    costs: dict[str, Counter[str]]


def save(job: Job, *, memory: bool = True) -> Saved:
    """The costs are those of the busiest `rank`, of rank 0's daemon as the `leader`, and of a `follower`."""
    store = CountingStore()
    stored = StoredSaves(repository := Repository(store), RUN, repository.begin_launch(RUN))
    planned = {rank: apart(_plan, job, rank, traced=False) for rank in job.sample}
    objects, sizes, owners = apart(_all_parts, job, stored.id(1), {rank: each[:2] for rank, each in planned.items()})
    store.add(objects, sizes)
    nodes = job.ranks // RANKS_PER_NODE
    for rank in range(job.ranks):
        store.arrivals[keys.part_key(RUN, stored.id(1), rank)] = SPREAD * (rank // RANKS_PER_NODE * 37 % nodes) / nodes
    costs = {"rank": functools.reduce(Counter.__or__, (cost for *_, cost in planned.values()))}
    if memory:
        costs["rank"] |= apart(_plan, job, 0, traced=True)[2]
    for node, name in enumerate(("leader", "follower")):
        costs[name], written, ended = apart(_commit, job, stored, node, traced=False)
        if memory:
            costs[name] |= apart(_commit, job, stored, node, traced=True)[0]
        store.add(written, {})
        store.arrivals |= dict.fromkeys(written, ended)
        owners |= dict.fromkeys(written, 0)
    store.arrivals = {}
    return Saved(store, owners, costs)


def _plan(job: Job, rank: int, *, traced: bool) -> tuple[bytes, int, Counter[str]]:
    """What a rank's first save tells its daemon, and how many of its tensors have a fingerprint."""
    state, cost = job.state(rank, trained=True), Counter[str]()
    with collection_paused(), metered(cost, traced=traced):
        walker = Walker(range(job.ranks), solo=False, defer=True)
        walked = walker.walk(state)
        health = health_of(walked.leaves, walked.tensors, walked.state_dicts)
        plan = Plan(walked.leaves, health, rank, SHARD, (), compress=False)
        Schedule(plan, walked.deferrable.leaves)
        part = msgspec.json.encode(
            Part(rank, 5, plan.arrays, Raw(plan.table), walked.items, Raw(walked.rng), plan.groups)
        )
    cost["tensors"] = len(walked.leaves)
    return part, len(plan.sampled), cost


def _all_parts(
    job: Job, id: str, planned: dict[int, tuple[bytes, int]]
) -> tuple[dict[str, bytes], dict[str, int], dict[str, int]]:
    """The documents, the sizes of all objects, and the documents' owners.

    Each part is worked out from rank 0's, and must be the same to the byte as any that was really planned.
    """
    whole = parse(planned[0][0], Part, "rank 0")
    structure, (first, documents) = Structure.parse(whole.table, "rank 0"), set_aside(whole)
    common = {name: size for name, size in first.shared.items() if name != reference_in(first.rng)}
    objects, owners, parts = {keys.shared_key(RUN, id, name): documents[name] for name in common}, {}, []
    for rank in range(job.ranks):
        layout = Layout(structure, rank, groups := [as_runs([rank]), *first.groups[1:]])
        lengths = Counter(layout.listed_at) + structure.listed
        arrays = {dtype: Array.holding(length * DTYPES[dtype].size) for dtype, length in lengths.items()}
        seed(rank)
        streams = Raw(msgspec.json.encode(Encoder().encode(rng.get_streams(()), "")))
        own = msgspec.structs.replace(first.items[OWN], value=Raw(msgspec.json.encode(position(rank))))
        part = Part(rank, first.step, arrays, first.table, first.items | {OWN: own}, streams, groups)
        part, documents = set_aside(_with_hashes(part, layout))
        part.shared = dict(sorted((common | part.shared).items()))
        if rank in planned:
            real = set_aside(_with_hashes(parse(planned[rank][0], Part, f"rank {rank}"), layout))[0]
            real.shared = dict(sorted(real.shared.items()))
            if seal(real) != seal(part) or len(_fingerprints(layout)) != 8 * planned[rank][1]:
                raise AssertionError(f"rank {rank} plans another part than the simulation gives it")
        new = {keys.shared_key(RUN, id, name): document for name, document in documents.items()}
        objects |= new | {keys.part_key(RUN, id, rank): seal(part, group=True)}
        for key in *(keys.shared_key(RUN, id, name) for name in part.shared), keys.part_key(RUN, id, rank):
            owners.setdefault(key, rank)
        parts.append(part)
    return objects, objects_of(RUN, id, parts, {}), owners


def _with_hashes(part: Part, layout: Layout) -> Part:
    """Random ones stand for the hashes of the tensors' bytes."""
    draw = random.Random(part.rank).randbytes
    for array in part.arrays.values():
        array.digests = draw(16 * array.chunks).hex(" ", 16).split()
    return msgspec.structs.replace(part, fingerprints=Raw(msgspec.json.encode(_fingerprints(layout))))


def _fingerprints(layout: Layout) -> bytes:
    rows = zip(layout.structure.rows, layout.shares, strict=True)
    return b"".join(
        _random_bytes(f"{row.signature} {row.mesh.first_replica(share.position)}", 8 * len(row.names))
        for row, share in rows
        if len(row.mesh.replicas) > 1
    )


@functools.cache
def _random_bytes(name: str, count: int) -> bytes:
    return random.Random(name).randbytes(count)


def _commit(job: Job, stored: StoredSaves, node: int, *, traced: bool) -> tuple[Counter[str], dict[str, bytes], float]:
    """A daemon's first save, if its parts are durable before all others: the cost, what it wrote, and when."""
    store, save = stored.store, committer.NodeSave(1, began=0.0)
    header, before = msgspec.json.encode(Header(lineage=stored.launch, world_size=job.ranks)), len(store.objects)
    for rank in range(node * RANKS_PER_NODE, (node + 1) * RANKS_PER_NODE):
        document = store.objects[keys.part_key(RUN, stored.id(1), rank)]
        save.writers[rank] = SimpleNamespace(document=document, header=header, failure=None, progress=0, part=None)
    store.cost.clear()
    with mock.patch.object(committer, "time", store), metered(store.cost, traced=traced):
        committer.Committer(stored, job.ranks, store, lambda *_: set(), lambda _: 600.0, lambda: 600.0).resolve(save)
    return store.cost, dict(list(store.objects.items())[before:]), store.now
