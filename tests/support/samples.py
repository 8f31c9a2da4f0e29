"""One store of sample runs, made once, for the tests of the commands and of `open_zarr`."""

import argparse
import collections
import functools
import math
import random
import shutil
import tempfile
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from ckptd_client import Client
from support.daemons import stop_daemons
from support.jobs import run_alone, run_ranks
from support.states import train, trained

LOSSES = {10: 4.0, 20: 3.0, 30: 1.0, 40: 2.0, 50: 2.5}
HOSTILE = "\x1b]0;title\x07\x1b[2J[bold red]\n\u202e\x9b"
NARROW = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]


def wide_tensors():
    """Three shards' worth, with a tensor in each and one across two."""
    generator = torch.Generator().manual_seed(1)
    shapes = {"first": (1000, 1000), "across": (3, 1_200_000), "last": (700, 1000)}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def odd_values():
    tied = torch.arange(3.0)
    patterns = torch.arange(256, dtype=torch.uint8)
    return {
        HOSTILE: HOSTILE,
        "names": {
            name: torch.tensor([index]) for index, name in enumerate(["..", "", "a\\b", "zarr.json", "x", "x/y"])
        },
        "keys": {1: torch.tensor(1), "1": torch.tensor(2)},
        "tied": [tied, tied],
        "narrow": {name: patterns.clone().view(getattr(torch, name)) for name in NARROW},
        "halves": torch.tensor([1.5, -2.0, 0.25, 8.0]).half().view(torch.complex32),
        "complex": torch.tensor([1 + 2j, 3j], dtype=torch.complex128),
        "mask": torch.tensor([0.0, -math.inf, math.nan, 2.0]),
        "counter": torch.tensor([2**62, -(2**63)]),
        "flags": torch.tensor([True, False]),
        "zero": torch.zeros(2),
        "empty": torch.zeros(0, 3),
        "array": np.arange(1000.0).reshape(10, 100),
        "sparse": torch.eye(3).to_sparse(),
        "args": argparse.Namespace(lr=0.1, betas=(0.9, 0.99)),
        "one": 1,
        "nan": math.nan,
        "huge": 10**5000,
        "long": list(range(1000)),
        "recent": collections.deque([1, 2], 5),
        "generator": random.Random(1),
    }


def sharded_tensor():
    return torch.arange(7 * 10.0).reshape(7, 10)


def _save_alone(rank, store):
    with Client("train", store=store, best="loss:min") as client:
        state = trained() | {"config": {"batch": 8}}
        for step, loss in LOSSES.items():
            train(state["model"], state["optimizer"])
            client.save(state, step=step, epoch=step // 20, metrics={"loss": loss})
        client.report(40, {"acc": 0.5})
    for run, compress in (("wide", False), ("packed", True)):
        with Client(run, store=store, compress=compress) as client:
            tensors = wide_tensors()
            client.save({"w": tensors}, step=1)
            if not compress:
                tensors["last"][-1, -1] += 0.5
                client.save({"w": tensors}, step=2)
    with Client("odd", store=store) as client:
        odd = odd_values()
        client.save({"odd": odd}, step=1, metrics={"[red]x": math.inf, "y": math.nan})
        odd["mask"][3], odd["long"][700], odd["zero"][0], odd["flags"][1] = 3.0, -1, -0.0, True
        odd["counter"][0] += 1
        odd["complex"][1] += 3 + 4j
        odd["narrow"]["bfloat16"] = odd["narrow"]["bfloat16"].float()
        odd |= {"one": 1.0, "empty": torch.zeros(0, 4), "new": torch.ones(1), "recent": collections.deque([1, 2], 6)}
        odd[HOSTILE] += "!"
        del odd["args"].lr
        client.save({"odd": odd}, step=2, metrics={"[red]x": 1.0})
    with Client("frozen", store=store) as client:
        model = nn.Linear(64, 64)
        for step in range(1, 5):
            client.save({"model": model}, step=step)
        model.bias.data[0] = math.nan
        client.save({"model": model}, step=5)


def _save_ranks(rank, store, run):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    model.module[1].running_mean += rank
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    mine = {"same": torch.ones(3), "own": torch.full((3,), rank), "ragged": torch.ones(rank + 1), "seed": rank}
    state = {"model": model, "mine": mine, "sharded": distribute_tensor(sharded_tensor(), mesh, [Shard(1)])}
    with Client(run, store=store) as client:
        client.save(state, step=1)
        mine["own"] += 10 * (rank == 1)
        client.save(state, step=2)
    if run == "two":
        with Client("drifted", store=store) as client:
            for step in (1, 2, 3):
                model.module[0].weight.data.fill_(rank * step)
                client.save({"model": model}, step=step).wait()


@functools.cache
def _made():
    folder = tempfile.TemporaryDirectory(dir="/tmp")
    store = f"{folder.name}/store"
    with mock.patch.dict("os.environ", CKPTD_RUNTIME_DIR=folder.name):
        try:
            run_alone(_save_alone, store)
            run_ranks(_save_ranks, 2, store, "two")
            run_ranks(_save_ranks, 3, store, "three")
        finally:
            stop_daemons(store)
    return folder, store


def samples():
    """The store, which a test must not change."""
    return _made()[1]


def sample_copy(store, *runs):
    """Some of its runs, as if they had been trained in `store`."""
    for run in runs:
        shutil.copytree(f"{samples()}/{run}", f"{store}/{run}")
    return store
