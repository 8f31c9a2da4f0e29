"""Snapshots that a release wrote open, whole, in every later one. The stores in tests/fixtures never change."""

import argparse
import collections
import math
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import ckptd
from ckptd_client import Client, load
from support.jobs import run_ranks
from support.states import assert_same, frozen_copy
from support.steps import repository_of

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "format-1"


def counted(*shape, start=0):
    return torch.arange(start, start + math.prod(shape), dtype=torch.float32).reshape(shape)


def make_state(rank, *, blank=False):
    """What each of the two ranks saved as steps 1 and, compressed, 2."""
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3, bias=False))
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=1 if blank else 0.25)
    state = {"model": model, "optimizer": optimizer, "rows": torch.zeros(5, 2), "values": None, "own": None}
    if blank:
        return state
    for index, parameter in enumerate(model.parameters()):
        parameter.data.copy_(counted(*parameter.shape, start=10 * index))
        moments = {"exp_avg": -parameter.detach(), "exp_avg_sq": parameter.detach() + 100}
        optimizer.state[parameter] = {"step": torch.tensor(7.0), **moments}
    values = {
        "numbers": (1, 2**70, 0.5, math.inf, 1j, True, None),
        "containers": [{1: b"one"}, {"a", "b"}, collections.Counter("aab"), collections.deque([1], 3)],
        "config": argparse.Namespace(path=Path("data/ü"), dtype=torch.bfloat16),
        "numpy": [np.float32(1.5), np.arange(3, dtype=np.int16), np.arange(600.0)],
        "tensors": [counted(4).bfloat16(), counted(0, 2), counted(2, 2).to_sparse(), torch.tensor(True)],
    }
    return state | {"rows": counted(5, 2), "values": values, "own": f"rank {rank}"}


def spread(state):
    rows = distribute_tensor(state["rows"], init_device_mesh("cpu", (2,)), [Shard(0)])
    return state | {"model": DistributedDataParallel(state["model"]), "rows": rows}


def resume(rank, store, ref):
    bare = make_state(rank, blank=True)
    state = spread(bare)
    with Client("run", store=store) as client:
        restored = client.restore(state, ref)
    assert restored.notes == ["optimizer/param_groups/0 has its saved settings again: lr 1 -> 0.25"]
    assert random.random() == random.Random(rank).random()
    return frozen_copy(state | {"model": bare["model"], "rows": state["rows"].full_tensor()})


def test_version_1_lists_its_history():
    snapshots = repository_of(str(VERSION_1)).history("run").snapshots
    assert [(s.step, s.epoch, s.world_size, s.tags, s.metrics) for s in snapshots] == [
        (1, 0, 2, ("plain",), {"loss": 0.5, "late": 1}),
        (2, 0, 2, ("compressed",), {"loss": math.inf}),
    ]
    assert snapshots[1].commit.parent == snapshots[0].id


@pytest.mark.parametrize("ref", ["best", "compressed"])
def test_version_1_loads_and_resumes(store, ref):
    expected = [frozen_copy(make_state(rank)) for rank in range(2)]
    assert_same(load(f"run@{ref}", store=VERSION_1, rank=1), expected[1])
    assert ckptd.open_zarr(f"run@{ref}", store=VERSION_1)["rows"][2:4].tolist() == [[4, 5], [6, 7]]
    assert_same(run_ranks(resume, 2, shutil.copytree(VERSION_1, store), ref), expected)
