"""Plans and schedules for states of any size, checked without the memory that they would take."""

import itertools
import json
import random

import pytest
import torch

from ckptd.format.meshes import Mesh, as_runs
from ckptd.format.shard import HEADER, SHARD
from ckptd_client import Client, load
from ckptd_client.save.plan import Plan
from ckptd_client.save.schedule import Schedule
from ckptd_client.save.walk.leaves import Leaf
from ckptd_client.state.placement import Placement, replicated_over
from support.daemons import stop_daemons


def assert_end_to_end(ranges, start, stop):
    edges = [(start, start), *sorted(ranges), (stop, stop)]
    assert all(a < b for a, b in ranges)
    assert all(earlier[1] == later[0] for earlier, later in itertools.pairwise(edges))


@pytest.mark.parametrize("seed", range(40))
def test_the_jobs_of_all_ranks_copy_every_byte_once_and_stay_inside_their_slots(seed):
    chance = random.Random(seed)
    ranks, side = chance.choice([1, 1, 2, 3, 8]), chance.choice([30, 2000, 3000, 9000])
    leaves = [
        Leaf(
            f"item/{index}",
            chance.choice([torch.float32, torch.float32, torch.bfloat16]),
            torch.Size([chance.randint(0, side), chance.randint(side // 2, side)]),
            chance.randrange(5),
            torch.device("cpu"),
            replicated_over(range(ranks)),
        )
        for index in range(chance.randint(1, 150))
    ]
    deferred = {index for index in range(len(leaves)) if chance.random() < 0.5}
    sources = [[] for _ in leaves]
    for rank in range(ranks):
        plan = Plan(
            leaves, [None] * len(leaves), rank, chance.choice([SHARD, SHARD, SHARD // 2, 1 << 20]), (), compress=False
        )
        schedule = Schedule(plan, deferred)
        for shard, now, later in zip(plan.shards, schedule.now, schedule.later, strict=True):
            assert all(move.leaf not in deferred for job in now for move in job.moves)
            moves, array = [move for job in now + later for move in job.moves], plan.arrays[shard.dtype]
            used = min(array.shard_bytes, array.nbytes - shard.index * array.shard_bytes)
            assert_end_to_end([(move.target, move.target + move.nbytes) for move in moves], HEADER, HEADER + used)
            for move in moves:
                assert move.source % leaves[move.leaf].dtype.itemsize == 0
                sources[move.leaf].append((move.source, move.source + move.nbytes))
    for leaf, ranges in zip(leaves, sources, strict=True):
        assert_end_to_end(ranges, 0, leaf.shape.numel() * leaf.dtype.itemsize)


@pytest.mark.parametrize(("splits", "order"), [((), "abcd"), (((0, 0),), "bdac"), (((0, 1),), "cdab")])
def test_the_tensors_of_a_row_that_are_cut_at_the_same_places_lie_together(splits, order):
    """Or a restore on another mesh would read all the chunks of every part that it needs a little of."""
    mesh, shapes = Mesh((4,), splits), {"d": (8, 4), "c": (16, 4), "b": (8, 12), "a": (16, 12)}
    placed = {name: Placement(as_runs(range(4)), mesh, mesh.boxes(shape, None, 0)) for name, shape in shapes.items()}
    leaves = [Leaf(f"m/{n}", torch.float32, torch.Size(shapes[n]), 1, torch.device("cpu"), placed[n]) for n in shapes]
    table = json.loads(Plan(leaves, [None] * 4, 0, SHARD, (), compress=False).table)
    assert list(table["tensors"]) == [f"m/{name}" for name in order]


def test_a_state_of_full_size_shards_comes_back(store):
    def numbered(index):
        return torch.arange(index * 3_240_000, (index + 1) * 3_240_000, dtype=torch.int32)

    state = {"tensors": [numbered(index) for index in range(85)]}
    with Client("run", store=store) as client:
        assert client.save(state, step=1).wait().bytes > 16 * SHARD
    state.clear()
    stop_daemons(store)
    assert all(torch.equal(tensor, numbered(i)) for i, tensor in enumerate(load("run", store=store)["tensors"]))


def test_a_gpus_copies_are_cut_up_only_when_they_are_deferred():
    leaves = [
        Leaf(f"item/{i}", torch.uint8, torch.Size([4 * SHARD]), 0, torch.device("cuda", 0), None) for i in range(8)
    ]
    schedule = Schedule(Plan(leaves, [None] * 8, 0, SHARD, (), compress=False), {4, 5, 6, 7})
    assert [job.nbytes for jobs in schedule.now for job in jobs] == [SHARD] * 16
    assert len([job for jobs in schedule.later for job in jobs]) > 16
