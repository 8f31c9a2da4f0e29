"""The Trainer and TRL under DeepSpeed and FSDP."""

import pytest
import torch

import ckptd_client
from ckptd.reading.catalog import find
from support.frameworks import call, frameworks, snapshots, steps  # noqa: F401
from support.states import assert_same
from support.trainer_calls import assert_continues, folders


def job(name, *args, **options):
    from support import trainer_engine_jobs

    return getattr(trainer_engine_jobs, name)(*args, **options)


def train(world_size, *args, **options):
    return call(job, world_size, "train", *args, **options)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.engines, id="-".join(map(str, values)))


@pytest.mark.parametrize(
    ("engine", "adapter", "sft"),
    [
        ("FSDP1", "lora+", False),
        *(slow(each, None, False) for each in ("FSDP1 flat", "FSDP2", "ZeRO-2 bf16", "ZeRO-3 bf16 own")),
        slow("ZeRO-3", "prompt", False),
        slow("ZeRO-3", "lora", True),
        slow("FSDP2", "lora", True),
        slow("ZeRO-1", None, True),
    ],
)
def test_a_killed_job_equals_the_stock_trainer_and_is_published(store, engine, adapter, sft):
    options = {"adapter": adapter, "sft": sft, "save_total_limit": 2}
    straight, _ = train(2, None, engine, **options)
    assert not any(train(2, store, engine, resume=True, kill=(5, 4), **options)[0])
    resumed, said = train(2, store, engine, resume=True, seed=99, **options)
    assert_continues(resumed, straight, 4)
    assert "exact" not in said and "drifted" not in said
    assert folders() == steps(store) == [6, 8]
    saved = ckptd_client.load("run", store=store, items="model")["model"]
    assert any("mlp" in name for name in saved) == (not adapter)

    (exported,), _ = call(job, None, "exported", store, adapter)
    weights = {name: each for name, each in straight[0]["weights"].items() if name in saved}
    assert weights.keys() == saved.keys()
    assert_same({name: exported[name].to(each.dtype) for name, each in weights.items()}, weights)


@pytest.mark.engines
@pytest.mark.parametrize("adapter", [None, "lora"])
def test_a_run_goes_on_under_each_engine_and_world_size(store, adapter):
    engines = [("ZeRO-3", 3), ("FSDP2", 2), ("ZeRO-1", 3), ("FSDP1", 2), ("DDP", 3), ("ZeRO-2", 2), ("plain", None)]
    options = {"adapter": adapter, "dropout": 0.0, "max_steps": 2 * len(engines)}
    (straight,), _ = train(None, None, "plain", **options)
    for index, (engine, size) in enumerate(engines):
        (last, *_), _ = train(size, store, engine, resume=True, seed=index, end=2 * index + 2, **options)
        assert last["taken"] == 2
    assert [each.world_size for each in snapshots(store)] == [size or 1 for _, size in engines]
    assert last["losses"] == pytest.approx(straight["losses"], rel=1e-4)
    torch.testing.assert_close(last["weights"], straight["weights"], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("engine", "adapter", "greater"),
    [
        ("FSDP2", None, False),
        slow("FSDP1 flat", None, True),
        slow("ZeRO-2 bf16", None, True),
        slow("ZeRO-3", "lora", False),
    ],
)
def test_the_best_model(store, engine, adapter, greater):
    sign = 1 if greater else -1
    options = {"scores": {2: sign, 4: 3 * sign, 6: 3 * sign, 8: 2 * sign}, "greater_is_better": greater}
    results, _ = train(2, store, engine, adapter=adapter, load_best_model_at_end=True, save_total_limit=2, **options)
    assert results[0]["final"] == results[0]["scored"][4] != results[0]["scored"][8]
    assert folders() == steps(store) == [4, 8]
    assert find("run@best", store)[1].step == 4


def test_a_score_that_comes_after_its_checkpoint_counts(store):
    train(None, store, "plain", scores={3: 2, 6: 1}, max_steps=6, save_steps=3, eval_strategy="epoch")
    assert [each.metrics["eval_score"] for each in snapshots(store)] == [2, 1]
    assert find("run@best", store)[1].step == 3


@pytest.mark.parametrize("engine", [slow("FSDP1"), slow("ZeRO-2")])
def test_a_step_that_was_under_way_is_computed_again_exactly(store, engine):
    straight, _ = train(2, None, engine)
    for seed, step in enumerate([3, 4]):  # the first is an epoch's first
        train(2, store, engine, resume=True, seed=seed, stop=(step, "on_substep_end"), save_strategy="no")
    resumed, said = train(2, store, engine, resume=True, seed=99, save_strategy="no")
    assert_continues(resumed, straight, 4)
    assert "exact" not in said


@pytest.mark.engines
def test_grpo_keeps_its_entropy_coefficient(store):
    ((first, saved),), _ = call(job, None, "grpo", store, 2)
    ((resumed, _),), _ = call(job, None, "grpo", store, 3)
    assert resumed == saved != first
