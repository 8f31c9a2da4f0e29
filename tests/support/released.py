"""The job of four ranks that wrote the stores tests/fixtures/format-*-mesh. It uses only what every release has."""

import random

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

from ckptd_client import Client, Replicated


def grid(replica=0):
    """Large enough for the replicas of each half to share it out."""
    return torch.arange(6.0)[:, None] * 10 + torch.arange(50_001) // 10_000 + 1000 * replica


def layer(first):
    linear = nn.Linear(3, 3)
    linear.weight.data, linear.bias.data = torch.arange(9.0).reshape(3, 3) + first, torch.full((3,), -float(first))
    return linear


def plain_state(first=1, stages=(0, 1)):
    return {
        "text": "long enough to be stored once for all ranks " * 50 * first,
        "model": nn.Sequential(*(layer(first * index) for index in range(1, 5))),
        "stage": nn.ModuleDict({f"stage{index}": layer(first * (10 + index)) for index in stages}),
    }


def job_state(rank, *, blank=False):
    """Grids on a 2x2 mesh, DDP with ZeRO, and two pipeline stages. Ranks 2 and 3 are the second replica and stage."""
    mesh, (replica, half), scale = init_device_mesh("cpu", (2, 2)), divmod(rank, 2), int(not blank)
    state = plain_state(scale, [replica])
    for name, whole in {"grid": grid(), "apart": grid(replica), "mixed": grid(replica)}.items():
        state[name] = DTensor.from_local(whole.chunk(2)[half] * scale, mesh, [Replicate(), Shard(0)])
    optimizer = ZeroRedundancyOptimizer(state["model"].parameters(), torch.optim.Adam, lr=0.25)
    for parameter in [] if blank else optimizer.optim.param_groups[0]["params"]:
        optimizer.optim.state[parameter] = moments(parameter)
    number = Replicated(torch.tensor(scale * (rank + 1.0)))
    return state | {"model": DistributedDataParallel(state["model"]), "optimizer": optimizer, "number": number}


def moments(parameter):
    return {"step": torch.tensor(7.0), "exp_avg": -parameter.detach(), "exp_avg_sq": parameter.detach() + 100}


def write(rank, store, run="run"):
    """Only step 2 is kept. The drift of "apart" and "number" is known by then, and that of "mixed" is new."""
    state = job_state(rank)
    random.seed(rank)
    with Client(run, store=store, compress=True, keep_last=1) as client:
        client.save(state | {"mixed": None}, step=1).wait()
        client.save(state, step=2)
