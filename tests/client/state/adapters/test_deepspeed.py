"""The real DeepSpeed, on the CPU, beyond the table of engines."""

import functools
import gc
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from ckptd import open_zarr
from ckptd.errors import MismatchError, UnsupportedError
from ckptd_client import Client, load
from support.cli import ckptd, row
from support.engines import Net, Plain, Zero, check_overlap, groups, import_deepspeed
from support.jobs import run_ranks
from support.states import assert_same, frozen_copy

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


def from_a_release(rank, store):
    for run in ("fp32", "bf16"):
        config = BF16 if run == "bf16" else {}
        job, twin, other = (Zero(1, stage, config=config) for stage in (2, 2, 3))
        with Client(run, store=store) as client:
            assert client.restore({"model": job.net, "optimizer": job.given}).step == job.model.global_steps == 3
            with pytest.raises(MismatchError, match="only on the layout that saved it"):
                client.restore(other.state)
        # A job that never stopped would round otherwise on another processor, so torch's loaders fill the twin.
        saved, arrays = load(run, store=store, rank=rank), open_zarr(run, store=store, rank=rank)
        twin.net.load_state_dict(saved["model"])
        twin.given.load_state_dict(saved["optimizer"])
        for number, masters in enumerate(twin.optimizer.single_partition_of_fp32_groups):
            masters.detach().copy_(torch.from_numpy(arrays[f"optimizer/params/#{number}"][:]))
        losses = job.train(range(3, 6))
        assert losses == twin.train(range(3, 6))
        assert_same(job.contents(), twin.contents())
        assert losses == pytest.approx(Zero(0, 2, config=config).train(range(6))[3:], rel=3e-2 if config else 1e-4)


def test_flat_buffers_that_a_release_saved_resume(store):
    """`Zero(0, 2)` wrote the store on two ranks after three steps, with its `net` and `given` as the state."""
    shutil.copytree(Path(__file__).parents[3] / "fixtures" / "format-1-zero", store)
    run_ranks(from_a_release, 2, store)


def own_optimizers(rank, runs):
    adam = {"optimizer": {"type": "AdamW", "params": {"lr": 0.5, "weight_decay": 0.3}}}
    (source := Plain(0)).train(range(3))
    runs.save(source.state, "torch")
    contents, losses = frozen_copy(source.contents()), source.train(range(3, 9))
    for stage in (2, 3):
        job, plain = Zero(1, stage, None, adam, **OFFLOAD), Plain(1)
        assert type(job.given).__name__ == "DeepSpeedCPUAdam"
        runs.restore(job.state, "torch")
        assert_same(job.contents(), contents)
        assert job.train(range(3, 6)) == pytest.approx(losses[:3], rel=1e-4)
        runs.save(job.state, run := f"cpu-adam{stage}")
        for live in (plain, again := Zero(2, stage, None, adam, **OFFLOAD)):
            runs.restore(live.state, run)
            assert_same(live.contents(), job.contents())
        for live in (plain, again):
            assert live.train(range(6, 9)) == pytest.approx(losses[3:], rel=1e-4)


def test_deepspeeds_own_adam_trades_state_with_torchs(runs):
    """The first run compiles it."""
    run_ranks(own_optimizers, 2, runs)


class Loading(torch.optim.AdamW):
    def load_state_dict(self, state):
        super().load_state_dict(state)


def other_optimizers(rank, runs):
    torch.compiler.config.force_disable_caches = torch._dynamo.config.disable = True  # Muon's kernels
    muon = {"optimizer": {"type": "Muon", "params": {"lr": 0.01, "torch_adam": True}}}
    autocast = {"torch_autocast": {"enabled": True, "dtype": "float16"}}
    cases = [
        {"stage": 3, "make": Loading, **OFFLOAD},
        {"stage": 3, "make": functools.partial(torch.optim.SGD, momentum=0.9)},
        {"stage": 2, "make": functools.partial(torch.optim.SGD, momentum=0.9)},
        {"stage": 2, "make": torch.optim.Adagrad},
        {"stage": 2, "make": None, "config": muon, "reduce_scatter": False},
        {"stage": 3, "make": None, "config": muon, "reduce_scatter": False},
        {"stage": 0, "config": autocast},
        {"stage": 2, "config": autocast},
    ]
    for number, case in enumerate(cases):
        saved, live = Zero(0, **case), Zero(1, **case)
        saved.train(range(3))
        runs.save(saved.state, run := f"optimizer{number}")
        assert "exact" not in runs.restore(live.state, run), case
        assert live.train(range(3, 7)) == saved.train(range(3, 7)), case
        if case.get("config") == autocast:
            scalers = (
                each.model.torch_autocast_z0_gradscaler or each.optimizer.torch_autocast_gradscaler
                for each in (live, saved)
            )
            assert_same(*(each.state_dict() for each in scalers))

    import bitsandbytes as bnb

    # Their buffers are of one length, and hold different elements.
    make = lambda groups, lr: bnb.optim.AdamW8bit(groups, lr, min_8bit_size=8)  # noqa: E731
    saved, live = (Zero(0, stage, make, net=nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))) for stage in (2, 3))
    runs.save(saved.state, "even")
    with pytest.raises(MismatchError, match="only on the layout that saved it"):
        runs.restore(live.state, "even")


def test_other_optimizers_and_autocasts_loss_scale(runs):
    run_ranks(other_optimizers, 2, runs)


class Odd(Net):
    """It has a parameter of no dimensions, and extra state that is each rank's own."""

    def __init__(self):
        super().__init__()
        self.gain, self.seen = nn.Parameter(torch.tensor(1.5)), 0

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, seen):
        self.seen = seen


def save_odd(rank, runs):
    with import_deepspeed().zero.Init(dtype=torch.float32):
        net = Odd()
    student, teacher = Zero(0, 3, net=net), Zero(1, 3, None)
    student.train(range(2))
    net.seen = 10 + rank
    state = student.state | {"teacher": teacher.model}
    runs.save(state, "odd")
    expected, net.seen = student.contents(), 0
    student.train([2])
    runs.restore(state, "odd")
    assert net.seen == 10 + rank
    assert_same(student.contents(), expected)
    return expected


def restore_odd(rank, runs, expected):
    torch.manual_seed(1)
    weights = Net().state_dict()
    for stage in (3, 2):
        student, teacher = Zero(2, stage, net=Odd()), Zero(2, 3, None)
        runs.restore(student.state | {"teacher": teacher.model}, "odd")
        assert_same(student.contents(), expected)
        with import_deepspeed().zero.GatheredParameters(list(teacher.net.parameters())):
            assert_same(teacher.net.state_dict(), weights)


def test_zero_init_two_engines_and_a_single_number_go_to_one_rank(runs):
    run_ranks(restore_odd, 1, runs, run_ranks(save_odd, 3, runs)[0])


def finding_engines(rank, runs):
    net, _other = Net(), Zero(0, 1)
    optimizer = torch.optim.AdamW(groups(net))
    state = {"model": nn.Sequential(net), "optimizer": optimizer}
    with runs.client("late") as client:
        client.save(state, step=0)
        (job := Zero(0, 3, lambda *_, **__: optimizer, net=net)).train(range(2))
        client.save(state, step=2)
    plain = Plain(1)
    runs.restore({"model": nn.Sequential(plain.net), "optimizer": plain.optimizer}, "late")
    assert_same(plain.contents(), job.contents())

    # A model's second engine is the one whose masters count, wherever the search finds the first.
    runs.save({"model": plain.net}, "plain")
    runs.save({"model": nn.Sequential(plain.net)}, "inside")
    for run in ("inside", "plain"):
        first = Zero(0, 1, config=BF16)
        gc.collect()
        second = Zero(0, 1, config=BF16, net=first.net)
        if run == "plain":
            gc.freeze()
        runs.restore({"model": first.net if run == "plain" else nn.Sequential(first.net)}, run)
        second.optimizer.update_lp_params()
        assert_same(first.net.gain.detach(), plain.net.gain.detach().bfloat16())
        assert_same(first.net.embed.weight.detach(), plain.net.embed.weight.detach().bfloat16())


def test_an_engine_is_found_when_it_is_late_or_the_second_or_frozen(runs):
    run_ranks(finding_engines, 2, runs)


def overlapping(rank, runs):
    for stage in (2, 3):
        check_overlap(runs, functools.partial(Zero, stage=stage, config=BF16), f"overlap{stage}")


def test_large_buffers_are_copied_behind_the_next_step(runs):
    run_ranks(overlapping, 2, runs)


def save_twice(rank, runs):
    job, found = Zero(0, 3, config=BF16), []
    with runs.client("tools") as client:
        for step in (1, 2):
            job.train([step])
            client.save(job.state, step=step)
            found.append(job.contents())
    return found


def test_the_commands_take_a_snapshot_of_slices_with_master_weights(runs, tmp_path):
    (first, last), store, name = run_ranks(save_twice, 2, runs)[0], runs.store, "blocks.0.up.weight"
    ckptd("verify", "tools", store=store)
    assert row(name, ckptd("show", "tools", store=store).out).startswith("bfloat16 [13, 7]")
    changed = {each["name"] for each in ckptd("diff", "tools@1", "@2", "--json", store=store).json["changes"]}
    assert f"model/{name}" in changed and "model/blocks.1.up.weight" not in changed
    ckptd("export", "tools", tmp_path / "all.pt", store=store)
    exported = torch.load(tmp_path / "all.pt")
    assert_same(exported["model"][name], last[name].bfloat16())
    assert any(
        torch.equal(each["exp_avg"], last[f"{name}/exp_avg"]) for each in exported["optimizer"]["state"].values()
    )
    ckptd("export", "tools", tmp_path / "model.safetensors", "--dtype", "float32", store=store)
    assert_same(safetensors.torch.load_file(tmp_path / "model.safetensors")[name], last[name])
    assert open_zarr("tools", store=store)[f"optimizer/masters/model/{name}"][5:8].tolist() == last[name][5:8].tolist()
    ckptd("average", "tools", "--last", 2, store=store)
    mean = (first[name].double() + last[name].double()) / 2
    assert_same(runs.load("tools-average")["model"][name], mean.bfloat16())
