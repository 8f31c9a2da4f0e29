"""FSDP1 beyond the table of engines: its other strategies, its state_dicts, and what is refused."""

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision

from ckptd.errors import MismatchError, UnsupportedError
from support.engines import Net, start
from support.jobs import run_ranks
from support.states import assert_same

CPU = torch.device("cpu")


def strategies(rank, runs):
    halves = {"mixed_precision": MixedPrecision(torch.bfloat16, torch.float32)}
    cases = [("HYBRID_SHARD", True, {}), ("HYBRID_SHARD", False, {}), ("NO_SHARD", True, {}), ("NO_SHARD", False, {})]
    for number, (strategy, originals, more) in enumerate(
        [*cases, ("SHARD_GRAD_OP", True, {}), ("FULL_SHARD", False, halves)]
    ):
        saved, same = (start("FSDP1", seed, strategy=strategy, use_orig_params=originals, **more) for seed in (0, 1))
        saved.train(range(2))
        same.train([9])
        for job in (saved, same):
            with torch.no_grad():
                job.model(torch.zeros(1, 1, dtype=torch.long))
        runs.save(saved.state, run := f"strategy{number}")
        for live in (same, plain := start("plain", 1)):
            runs.restore(live.state, run)
        assert same.train([2, 3]) == saved.train([2, 3]), run
        runs.restore(saved.state, run)
        assert_same(plain.contents(), saved.contents(), run)


def test_every_strategy_resumes_even_after_a_forward_pass(runs):
    run_ranks(strategies, 4, runs)


def save_state_dicts(rank, runs):
    (job := start("FSDP1", 0)).train(range(2))
    for full in (False, True):
        weights, moments = get_state_dict(job.model, job.optimizer, options=StateDictOptions(full_state_dict=full))
        runs.save({"model": weights, "optimizer": moments}, f"dicts{full}")
    return job.contents()


def restore_state_dicts(rank, runs, expected):
    for run in ("dictsFalse", "dictsTrue"):
        for engine in ("plain", "FSDP1"):
            runs.restore((job := start(engine, 1)).state, run)
            assert_same(job.contents(), expected, engine)
        job = start("FSDP1", 1)
        state = dict(zip(job.state, get_state_dict(job.model, job.optimizer), strict=True))
        runs.restore(state, run)
        set_state_dict(job.model, job.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        assert_same(job.contents(), expected)


def test_its_state_dicts_restore_into_live_objects_and_into_state_dicts(runs):
    run_ranks(restore_state_dicts, 3, runs, run_ranks(save_state_dicts, 2, runs)[0])


class ByHalves(torch.optim.SGD):
    """Its state is neither a number nor one for each element."""

    def step(self):
        for parameter in (each for group in self.param_groups for each in group["params"] if each.grad is not None):
            state = self.state[parameter]
            state["sums"] = state.get("sums", 0) + torch.stack([parameter.grad.sum(), parameter.grad.abs().sum()])
            parameter.data -= parameter.grad / (1 + state["sums"][1])


class Counting(nn.Linear):
    count = 0

    def get_extra_state(self):
        return self.count

    def set_extra_state(self, count):
        self.count = count

    def _load_from_state_dict(self, state, prefix, *rest):
        if f"{prefix}matrix" in state:
            state[f"{prefix}weight"] = state.pop(f"{prefix}matrix")
        super()._load_from_state_dict(state, prefix, *rest)


def unusual(rank, runs):
    saved, live = (start("FSDP1", seed, make=ByHalves) for seed in (0, 1))
    saved.train(range(2))
    runs.save(saved.state, "halves")
    runs.restore(live.state, "halves")
    assert live.train([2, 3]) == saved.train([2, 3])

    layer = Counting(3, 5)
    old = {"matrix": torch.arange(15.0).view(5, 3), "bias": torch.ones(5), "_extra_state": 7}
    runs.save({"model": old}, "renamed")
    runs.restore({"model": (model := FullyShardedDataParallel(layer, device_id=CPU))}, "renamed")
    assert layer.count == 7
    assert_same(model(torch.eye(3)).detach(), old["matrix"].T + 1)

    job = start("FSDP1", 0)
    job.model(torch.zeros(1, 1, dtype=torch.long)).backward()
    runs.save(job.state, "middle")
    assert "without the gradients so far" in runs.restore(job.state, "middle")

    def refused(item, message):
        with pytest.raises(UnsupportedError, match=message):
            runs.save({"item": item}, "refused")

    for originals in (False, True):
        model = FullyShardedDataParallel(net := Net().requires_grad_(), device_id=CPU, use_orig_params=originals)
        for item in (net, torch.optim.Adam(model.parameters())):
            refused(item, "item.*belongs to FSDP1.*FullyShardedDataParallel object itself")
    with FullyShardedDataParallel.summon_full_params(model):
        refused(model, "FSDP1 with summon_full_params")
    convolution = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    refused(FullyShardedDataParallel(convolution, device_id=CPU), "not contiguous")


def elsewhere(rank, runs):
    job = start("FSDP1", 1, make=ByHalves)
    with pytest.raises(MismatchError, match=r"a ByHalves, cannot be divided.*only on the layout that saved it"):
        runs.restore(job.state, "halves")
    runs.restore(job.state, "halves", exclude="optimizer")


def test_own_loaders_state_that_cannot_be_divided_and_refusals(runs):
    run_ranks(unusual, 2, runs)
    run_ranks(elsewhere, 3, runs)
