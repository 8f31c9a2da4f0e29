"""The real DeepSpeed, on the CPU, beyond the table of engines."""

import pytest
import torch
from torch import nn

from ckptd.errors import UnsupportedError
from support.engines import Plain, Zero
from support.jobs import run_ranks
from support.states import assert_same

pytestmark = pytest.mark.engines

BF16 = {"bf16": {"enabled": True}}
WARMUP = {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 9, "warmup_max_lr": 0.01}}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 17, "loss_scale_window": 2, "hysteresis": 1}}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
CASES = [
    {"stage": 0},
    {"stage": 0, "config": BF16},
    {"stage": 1, "config": BF16 | WARMUP},
    {"stage": 1, "config": BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}},
    {"stage": 2, "config": BF16 | {"gradient_accumulation_steps": 2}, "round_robin_gradients": True},
    {"stage": 2, "config": FP16},
    {"stage": 2, "config": BF16, **OFFLOAD},
    {"stage": 3, "config": BF16 | WARMUP, "sub_group_size": 100},
    {"stage": 3, "config": FP16},
    {"stage": 3, "config": BF16, "offload_param": {"device": "cpu"}, **OFFLOAD},
]


def counters(job):
    scale = getattr(job.optimizer, "cur_scale", None)
    return [job.model.global_steps, job.model.global_samples, job.model.skipped_steps, job.model.micro_steps, scale]


def resume_each(rank, runs):
    found = {}
    for number, case in enumerate(CASES):
        saved, live = Zero(0, **case), Zero(1, **case)
        saved.train(range(8))
        assert (saved.model.skipped_steps > 0) == (case.get("config") == FP16), case
        runs.save(saved.state, run := f"case{number}")
        # The model and the optimizer that were given to `initialize` will do as well.
        state = live.state | {"model": live.net, "optimizer": live.given} if number % 2 else live.state
        assert "exact" not in runs.restore(state, run)
        assert counters(live) == counters(saved), case
        # DeepSpeed's calls cannot gather the state without ZeRO, and misplace it in round-robin order.
        gathers = case["stage"] and "round_robin_gradients" not in case
        found[run] = saved.contents() if gathers else {n: p.detach().clone() for n, p in saved.net.named_parameters()}
        assert live.train(range(8, 14)) == saved.train(range(8, 14)), case
        assert counters(live) == counters(saved), case
    return found


def continue_elsewhere(rank, runs, expected):
    for run, contents in expected.items():
        runs.restore((plain := Plain(1)).state, run)
        if "lr" in contents:
            assert_same(plain.contents(), contents, run)  # fp32 takes the masters
        else:
            assert_same({name: plain.contents()[name].to(each.dtype) for name, each in contents.items()}, contents, run)
        runs.restore((halves := Plain(1, dtype=torch.bfloat16)).state, run)
        halves.train([0])
        zero = Zero(1, 3 if run < "case7" else 2, config=BF16 | {"gradient_accumulation_steps": 3})
        runs.restore(zero.state, run)
        assert zero.model.micro_steps % 3 == 0
        trained = {name for name in plain.contents() if name != "shift" and not name.startswith("blocks.1")}
        assert_same(*({n: v for n, v in each.contents().items() if n in trained} for each in (zero, plain)), run)


def test_each_precision_and_offload_resumes_exactly_and_goes_on_elsewhere(runs):
    run_ranks(continue_elsewhere, 3, runs, run_ranks(resume_each, 2, runs)[0])


def unusual(rank, runs):
    (source := Plain(0)).train(range(2))
    runs.save({"model": source.model}, "weights")
    for stage in (2, 3):  # a warm start, which the next step must not undo
        job = Zero(1, stage, config=BF16)
        runs.load_into({"model": job.model}, "weights")
        job.given.param_groups[0]["lr"] = job.given.param_groups[1]["lr"] = 0.0
        job.train([0])
        assert_same(job.contents()["embed.weight"], source.contents()["embed.weight"])

    model = job.net
    hollow = [model.state_dict(), {key: each.clone() for key, each in model.state_dict().items()}]
    for form in (dict(model.named_parameters()), *hollow):
        with pytest.raises(UnsupportedError, match=r"belongs to DeepSpeed ZeRO-3.*engine itself"):
            runs.save({"item": form}, "refused")
    runs.save({"model": source.model, "empty": torch.zeros(0)}, "beside")

    job = Zero(0, 2, config={"gradient_accumulation_steps": 2})
    job.train(range(3))
    runs.save(job.state, "middle")
    assert "without the gradients so far" in runs.restore(job.state, "middle")

    import bitsandbytes as bnb

    for stage in (2, 3):  # blocks of 8 bits stay as they are
        make = lambda groups, lr: bnb.optim.AdamW8bit(groups, lr, min_8bit_size=8)  # noqa: E731
        saved, live = (Zero(seed, stage, make, BF16) for seed in (0, 1))
        saved.train(range(2))
        runs.save(saved.state, f"blocks{stage}")
        runs.restore(live.state, f"blocks{stage}")
        assert live.train(range(2, 5)) == saved.train(range(2, 5))

    import deepspeed

    experts = nn.Sequential(nn.Linear(4, 4), deepspeed.moe.layer.MoE(4, nn.Linear(4, 4), num_experts=2, ep_size=2))
    with pytest.raises(UnsupportedError, match="model belongs to DeepSpeed with expert parallelism"):
        runs.save(Zero(0, 0, net=experts).state, "refused")
    stages = deepspeed.PipelineModule([nn.Linear(4, 4) for _ in range(2)], num_stages=2, loss_fn=nn.MSELoss())
    with pytest.raises(UnsupportedError, match="model belongs to DeepSpeed with pipeline parallelism"):
        runs.save(Zero(0, 0, net=stages).state, "refused")


def test_warm_starts_state_that_cannot_be_divided_and_refusals(runs):
    run_ranks(unusual, 2, runs)
