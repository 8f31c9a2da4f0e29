"""A run that is saved, killed and resumed in new processes equals one that never stopped."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ckptd_client import Client
from support.daemons import daemon_of, stop_daemons
from support.frameworks import damage, snapshots
from support.jobs import die, run_ranks
from support.states import assert_same, frozen_copy, seed_all

STEPS, STOP, OVERFLOW = 10, 6, 1


def training(rank, store, seed, stop=None, save_every_step=False, source=None):
    seed_all(seed + rank)
    net = nn.Sequential(nn.Linear(8, 1024), nn.BatchNorm1d(1024), nn.Dropout(0.5), nn.Linear(1024, 1024))
    model = DistributedDataParallel(net) if torch.distributed.is_initialized() else net
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0, growth_interval=4)
    noise = torch.Generator().manual_seed(seed + rank)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler, "noise": noise}
    state["scales"] = []
    with Client("run", store=store) as client:
        resumed = client.restore(state)
        assert resumed is None or (resumed.step, resumed.epoch, resumed.notes) == (STOP, 1, [])
        assert source is None or (daemon_of(store).cached_bytes > 0) == (source == "memory")
        for step in range(resumed.step if resumed else 0, STEPS):
            batch = torch.randn(4, 8, generator=noise) * random.random() + np.random.standard_normal()
            loss = model(batch).square().mean() * (float("inf") if step == OVERFLOW else 1)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            state["scales"].append(scaler.get_scale())
            if save_every_step or step + 1 == stop:
                pending = client.save(state, step=step + 1, epoch=1, metrics={"loss": loss})
            if step + 1 == stop:
                pending.wait_staged()
                die()
    return frozen_copy({**state, "model": net, "noise": noise.get_state()})


@pytest.mark.parametrize("world_size", [None, 2])
@pytest.mark.parametrize("source", ["memory", "disk"])
def test_resumed_run_equals_uninterrupted_one(tmp_path, store, world_size, source):
    straight = run_ranks(training, world_size, str(tmp_path / "unused"), 0)
    assert straight[0]["scales"][:STOP] == [64, 32, 32, 32, 32, 64]

    assert not any(run_ranks(training, world_size, store, 0, STOP))
    if source == "disk":
        stop_daemons(store)
    resumed = run_ranks(training, world_size, store, 1234, None, False, source)

    assert_same(resumed, straight)


@pytest.mark.parametrize("world_size", [None, 2])
def test_saving_every_step_changes_nothing(tmp_path, store, world_size):
    straight = run_ranks(training, world_size, str(tmp_path / "unused"), 0)
    assert_same(run_ranks(training, world_size, store, 0, None, True), straight)


def test_a_snapshot_that_a_restore_found_damaged_does_not_displace_the_good_one(store):
    state = {"model": nn.Linear(4, 4)}
    with Client("run", store=store) as client:
        client.save(state, step=1)
        client.save(state, step=2)
    stop_daemons(store)
    damage(store, snapshots(store)[-1])
    with Client("run", store=store, keep_last=2) as client:
        assert client.restore(state).step == 1
        client.save(state, step=3)
    assert [(each.step, each.damaged) for each in snapshots(store)] == [(1, False), (2, True), (3, False)]
