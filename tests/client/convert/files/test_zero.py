"""Folders that DeepSpeed really writes, imported where it is not installed."""

import shutil
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

from ckptd import DamageError, UnsupportedError, UsageError
from ckptd_client.convert.files.inputs import Inputs
from ckptd_client.convert.sources import read_source
from ckptd_client.importing import import_checkpoint
from support.engines import Net, Zero, start
from support.jobs import run_ranks
from support.states import assert_same

pytestmark = pytest.mark.engines


class Fused(torch.optim.AdamW):
    """DeepSpeed flattens the masters of stage 0 only for its FusedAdam, which needs a compiler."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        sys.modules["deepspeed.runtime.engine"].FusedAdam = Fused


BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 12, "loss_scale_window": 2, "hysteresis": 1}}
WARMUP = {"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 20}}}
CASES = {
    "1": {"stage": 1},
    "2-round-robin": {"stage": 2, "round_robin_gradients": True, "config": WARMUP},
    "2-aligned-bf16": {"stage": 2, "parameter_alignment": True, "config": BF16},
    "2-fp16": {"stage": 2, "config": FP16},
    "2-elastic": {"stage": 2, "elastic_checkpoint": True},
    "1-fp32-gradients": {"stage": 1, "config": BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}},
    "3": {"stage": 3},
    "3-sub-groups-bf16": {"stage": 3, "sub_group_size": 40, "config": BF16},
    "0-bf16": {"stage": 0, "config": BF16},
    "0-fp16": {"stage": 0, "config": FP16, "make": Fused},
}


def progress(job):
    engine, wrapper = job.model, vars(job.optimizer)
    scaler = wrapper.get("loss_scaler") or wrapper.get("loss_scale_config")
    scale = [getattr(scaler, name, None) for name in ("cur_scale", "cur_iter", "last_overflow_iter")]
    counts = [engine.global_steps, engine.global_samples, engine.skipped_steps]
    return counts + (scale if engine.fp16_enabled() else []) + [getattr(engine.lr_scheduler, "last_batch_iteration", 0)]


def save_each(rank, folder, runs):
    """DeepSpeed's own calls cannot gather in every case, so a live save stands beside each checkpoint."""
    found = {}
    for name, options in CASES.items():
        job = Zero(0, **options)
        job.train(range(5))
        job.model.save_checkpoint(folder / name, "earlier")
        job.train([5])
        job.model.save_checkpoint(folder / name, client_state={"epoch": 2, "seen": {"tokens": 7}})
        with runs.client(f"live-{name}") as client:
            client.save(job.state, step=6)
        found[name] = progress(job), job.contents() if name in ("1", "3") else None, job.train(range(6, 9))
    return found


@pytest.fixture(scope="module")
def saved(tmp_path_factory, runs):
    folder = tmp_path_factory.mktemp("zero")
    found = run_ranks(save_each, 3, folder, runs)[0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "deepspeed", None)
        for name in CASES:
            snapshot = import_checkpoint(folder / name, f"zero-{name}", store=runs.store).snapshot
            assert (snapshot.step, snapshot.epoch) == (6, 2)
    return folder, found


def trained(runs, run):
    """The master weights and the moments, by name."""
    job = start("plain", 1)
    runs.load_into(job.state, run)
    return job.contents()


@pytest.mark.parametrize("name", CASES)
def test_an_import_holds_what_a_live_save_does(saved, runs, name):
    imported, live = (trained(runs, f"{kind}-{name}") for kind in ("zero", "live"))
    assert "embed.weight/exp_avg" in live
    assert_same(imported | ({"lr": live["lr"]} if "elastic" in name else {}), live)
    items = runs.load(f"zero-{name}")
    assert_same(dict(items["model"]), dict(runs.load(f"live-{name}", items="model")["model"]))
    assert items["model"]["head.weight"] is items["model"]["embed.weight"] and items["seen"] == {"tokens": 7}


def restore_elsewhere(rank, runs, found):
    for name in ("1", "3"):
        for engine in ("FSDP2", "FSDP1", "ZeRO-2", "ZeRO-3"):
            job = start(engine, 1)
            runs.restore(job.state, f"zero-{name}")
            assert_same(job.contents(), found[name][1], f"{name} into {engine}")
            assert job.train(range(6, 9)) == pytest.approx(found[name][2], rel=1e-4)


def test_it_restores_under_other_engines_on_another_number_of_ranks(saved, runs):
    run_ranks(restore_elsewhere, 2, runs, saved[1])


def go_on(rank, runs, found):
    for name, options in CASES.items():
        job = Zero("elastic" not in name, **options)
        runs.restore(job.state, f"zero-{name}")
        assert progress(job) == found[name][0], name
        assert job.train(range(6, 9)) == found[name][2], name


def test_the_same_engine_goes_on_as_if_it_had_never_stopped(saved, runs):
    assert saved[1]["2-fp16"][0][2] > 0, "no step was skipped"
    run_ranks(go_on, 3, runs, saved[1])


def read(path, *exclude):
    return read_source(Inputs(path, list(exclude)), None, None, None, keep_names=False)


@pytest.mark.parametrize("name", ["1", "3"])
def test_broken_folders_are_named(saved, tmp_path, name):
    optimizer = "zero_pp_rank_{}_mp_rank_00_optim_states.pt".format
    model = "zero_pp_rank_{}_mp_rank_00_model_states.pt".format if name == "3" else "mp_rank_00_model_states.pt".format

    def older(file):
        return lambda tag: shutil.copy(tag.parent / "earlier" / file, tag)

    faults = [
        (lambda tag: (tag / optimizer(2)).unlink(), "incomplete.* rank 2"),
        (lambda tag: (tag / optimizer(0)).unlink(), "incomplete.* rank 0"),
        (lambda tag: (tag / model(0)).unlink(), "incomplete.*model_states"),
        (lambda tag: (tag / model(2)).unlink(), "incomplete.*model_states"),
        (lambda tag: (tag / optimizer(1)).write_bytes((tag / optimizer(1)).read_bytes()[:-99]), "rank_1.* cut short"),
        (lambda tag: shutil.copy(tag / optimizer(1), tag / optimizer(3)), "mixes.* rank 3"),
        (older(optimizer(1)), "mixes.* rank 1 is at another step"),
        (older(model(1)), "mixes"),
        (lambda tag: shutil.rmtree(tag), "latest names 'global_step6', which is missing"),
    ]
    for number, (damage, cause) in enumerate(faults):
        damage(shutil.copytree(saved[0] / name, tmp_path / str(number)) / "global_step6")
        with pytest.raises(DamageError, match=cause):
            read(tmp_path / str(number))
    (tmp_path / "0" / "latest").unlink()
    with pytest.raises(UsageError, match="earlier, global_step6"):
        read(tmp_path / "0")
    assert read(tmp_path / "0" / "earlier").step == 5
    assert read(saved[0] / name, "optimizer", "seen").state.keys() == {"model"}


def save_others(rank, folder):
    job = Zero(0, stage=0)
    job.train(range(2))
    job.model.save_checkpoint(folder / "plain")
    contents = {name: each.detach().clone() for name, each in job.net.named_parameters()}
    contents |= {"embed.weight/exp_avg": job.given.state[job.net.embed.weight]["exp_avg"]}
    Zero(0, stage=3).model.save_checkpoint(folder / "unfrozen", exclude_frozen_parameters=True)

    import deepspeed
    from deepspeed.moe.layer import MoE

    class Columns:
        def __init__(self):
            self.alone = [dist.new_group([each]) for each in range(2)][rank]

        get_model_parallel_rank, get_model_parallel_world_size = lambda _: rank, lambda _: 2
        get_data_parallel_rank, get_data_parallel_world_size = lambda _: 0, lambda _: 1
        get_model_parallel_group, get_data_parallel_group = lambda _: dist.group.WORLD, lambda self: self.alone

    models = {
        "expert": lambda: {"model": MoE(4, nn.Linear(4, 4), num_experts=2, ep_size=2)},
        "tensor": lambda: {"model": Net(), "mpu": Columns()},
        "pipeline": lambda: {"model": deepspeed.PipelineModule([nn.Linear(2, 2), nn.Linear(2, 2)], num_stages=2)},
    }
    for name, make in models.items():
        given = make()
        given |= {"optimizer": torch.optim.AdamW(given["model"].parameters())}
        deepspeed.initialize(**given, config={"train_micro_batch_size_per_gpu": 1})[0].save_checkpoint(folder / name)
    return contents


def test_other_layouts_are_imported_or_refused_by_name(tmp_path, runs):
    contents = run_ranks(save_others, 2, tmp_path)[0]
    assert "by position" in import_checkpoint(tmp_path / "plain", "plain", store=runs.store).notes[-1]
    found = trained(runs, "plain")
    assert_same({name: found[name] for name in contents}, contents)
    weights = read(tmp_path / "unfrozen").state["model"].weights
    assert weights.keys() == {name for name in Net().state_dict() if not name.startswith("blocks.1.")}
    for name in ("expert", "tensor", "pipeline"):
        with pytest.raises(UnsupportedError, match=f"with {name} parallelism"):
            read(tmp_path / name)
