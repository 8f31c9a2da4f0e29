"""`CkptdTrainer`: resumes are exact, and its folders never promise more than the store holds."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

import ckptd
import ckptd_client
from support.daemons import stop_daemons
from support.frameworks import call, damage, frameworks, launch, lose_node, snapshots, steps  # noqa: F401
from support.jobs import eventually
from support.states import assert_same


def train(*args, **options):
    from support.trainer_jobs import train  # only in the jobs, which have transformers already

    return train(*args, **options)


def train_error(*args, **options):
    with pytest.raises(ckptd.CkptdError) as caught:
        train(*args, **options)
    return f"{caught.typename}: {caught.value}"


def train_resnet(*args, **options):
    from support.trainer_jobs import train_resnet

    return train_resnet(*args, **options)


def folders():
    return sorted(int(name.removeprefix("checkpoint-")) for name in os.listdir("out"))


def assert_continues(resumed, straight, taken):
    assert_same(resumed, [each | {"taken": taken} for each in straight])


@pytest.mark.parametrize(("world_size", "lora"), [(None, False), (2, False), (2, True)])
def test_resumed_training_equals_plain_trainer(store, world_size, lora):
    options = {"lora": lora, "save_total_limit": 2, "save_steps": 2}
    straight, _ = call(train, world_size, None, **options)
    assert not any(call(train, world_size, store, resume=True, kill=(5, 4), **options)[0])
    # From the end of an epoch, and then from the middle of one.
    assert not any(call(train, world_size, store, resume=True, kill=(7, 6), seed=7, **options)[0])
    resumed, said = call(train, world_size, store, resume="out/checkpoint-6", seed=99, **options)
    assert_continues(resumed, straight, 4)
    assert [line for line in said.splitlines() if line.startswith("ckptd") and "non-persistent" not in line] == [
        f"ckptd: resumed run@{snapshots(store)[0].commit.parent} at step 6"
    ]
    assert folders() == steps(store) == [8, 10]
    assert (snapshots(store)[-1].epoch, snapshots(store)[-1].metrics["loss"]) == (2, straight[0]["losses"][-1])
    saved = ckptd_client.load("run", store=store, items="model")["model"]
    assert len(saved) == (2 if lora else len(straight[0]["model"]))


@pytest.mark.parametrize("world_size", [None, 2])
def test_a_checkpoint_from_within_a_step_resumes_exactly(store, world_size):
    straight, _ = call(train, world_size, None)
    # Each stop follows a resume from the one before. The step after 4 is an epoch's first.
    for seed, stop in enumerate(
        [(1, "on_substep_end"), (4, "on_step_begin"), (5, "on_pre_optimizer_step"), (7, "on_substep_end")]
    ):
        call(train, world_size, store, resume=True, seed=seed, extra=stop, save_strategy="no")
    assert steps(store) == [1, 4, 6, 7]
    resumed, said = call(train, world_size, store, resume=True, seed=99)
    assert_continues(resumed, straight, 3)
    assert "not exact" not in said
    assert "accumulated" not in ckptd_client.load("run", store=store, rank=0)
    if world_size:
        (alone,), said = call(train, None, store, resume="out/checkpoint-7", save_strategy="no")
        assert alone["taken"] == 3 and "the step that was under way begins again" in said


@pytest.mark.parametrize(("method", "world_size"), [("modules", 2), ("frozen", None), ("shira", None)])
def test_peft_keeps_buffers_frozen_adapters_and_masks(store, method, world_size):
    options = {"gradient_accumulation_steps": 2, "ddp_find_unused_parameters": True, "ddp_broadcast_buffers": False}
    straight, _ = call(train_resnet, world_size, "straight", method, **options)
    shutil.rmtree("out")
    call(train_resnet, world_size, store, method, stop=(3, "on_substep_end"), **options)
    resumed, said = call(train_resnet, world_size, store, method, seed=1, resume=True, **options)
    assert_same(resumed, straight)
    assert "drifted" not in said and os.path.isfile("out/checkpoint-6/adapter_config.json")
    assert not any("base_layer" in name for name in ckptd_client.load("run", store=store, items="model")["model"])


def test_the_best_peft_model_is_the_one_that_was_scored(store):
    options = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "score"}
    (result,), _ = call(train_resnet, None, store, "modules", load_best_model_at_end=True, **options)
    assert result["first"] == [result["final"]]


def adapter_names():
    from ckptd_client.integrations.peft import Adapter
    from support.trainer_jobs import make_model, peft

    base = make_model(False)
    base.config.save_pretrained("base")
    base.name_or_path = base.config.name_or_path = "base"
    base.resize_token_embeddings(40, mean_resizing=False)
    base.transformer.h[0].mlp.register_buffer("packed", torch.zeros(4, 4, dtype=torch.int32))
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
    return [name.split(".")[-3:-1] for name in Adapter(model).state_dict()]


def test_an_adapter_has_resized_embeddings_and_no_quantized_weights():
    (names,), _ = call(adapter_names, None)
    assert names == [["transformer", "wte"], ["lora_A", "default"], ["lora_B", "default"], ["model", "lm_head"]]


def test_the_save_that_reports_an_earlier_failure_is_resumed_from(s3_url, s3_proxy):
    s3_proxy.inject("error", "PUT", "-000002/rank", times=None, status=403, code="AccessDenied")
    (error,), _ = call(train_error, None, s3_url, save_steps=1, extra="settle")
    assert error.startswith("SaveError: the save of step 2") and (folders(), steps(s3_url)) == ([1, 2, 3], [1, 3])
    s3_proxy.heal()
    assert call(train, None, s3_url, resume="out/checkpoint-3", save_strategy="no")[0][0]["taken"] == 7


def test_limit_of_one_and_best_model_on_a_slow_store(s3_url, s3_proxy):
    world_size = 2
    s3_proxy.delay = 0.01
    options = {"scores": {3: 1.0, 6: 3.0, 9: 2.0, 12: 2.0}, "max_steps": 30, "save_total_limit": 1}
    straight, _ = call(train, world_size, None, **options)
    assert straight[0]["taken"] == 12
    call(train, world_size, s3_url, kill=(10, 9), **options)
    shutil.rmtree("out")  # it went with the node
    resumed, _ = call(train, world_size, s3_url, resume=True, seed=99, **options)
    assert_continues(resumed, straight, 3)
    assert folders() == steps(s3_url) == [6]
    assert_same(dict(ckptd_client.load("run", store=s3_url, items="model")["model"]), dict(straight[0]["model"]))


def test_node_lost_before_a_commit(s3_url, s3_proxy, runtime_dir):
    straight, _ = call(train, None, None)
    stalled = s3_proxy.inject("stall", "PUT", "-000002/rank", times=None)
    with launch(train, None, s3_url, hold=7, save_total_limit=1) as job:
        eventually(lambda: os.path.exists("waiting") and stalled.hits and steps(s3_url))
        lose_node(job, runtime_dir)
    s3_proxy.heal()
    assert (folders(), steps(s3_url)) == ([3, 6], [3])

    (error,), _ = call(train_error, None, s3_url, resume="out/checkpoint-6", output_dir="other")
    assert error.startswith("NotFoundError") and "(step 6)" in error and "did not commit" in error
    resumed, said = call(train, None, s3_url, resume="out/checkpoint-6", seed=99, save_total_limit=1)
    assert_continues(resumed, straight, 7)
    assert "passed over run@" in said
    assert folders() == steps(s3_url) == [10]


def test_failed_save_fails_the_training_and_deletes_nothing(s3_url, s3_proxy):
    s3_proxy.inject("error", "PUT", "-000002/rank", times=None, status=403, code="AccessDenied")
    (error,), _ = call(train_error, None, s3_url, max_steps=6, save_total_limit=1)
    assert error.startswith("SaveError: the save of step 6")
    assert 3 in folders() and steps(s3_url) == [3]


def test_damage_rollback_and_half_made_folder(store):
    world_size = 2
    straight, _ = call(train, world_size, store)
    stop_daemons(store)
    damage(store, snapshots(store)[-1])
    Path("out/checkpoint-12").mkdir()
    errors, _ = call(train_error, world_size, store, resume="out/checkpoint-10")
    assert all(error.startswith("DamageError") for error in errors)
    resumed, said = call(train, world_size, store, resume="out/checkpoint-12", seed=99)
    assert_continues(resumed, straight, 1)
    assert "passed over run@" in said
    assert steps(store) == [3, 6, 9, 10]

    # After a rollback the newest checkpoint has a lower step than others, and must be kept and found all the same.
    call(train, world_size, store, resume="out/checkpoint-3", save_total_limit=2, kill=(7, 6))
    assert_continues(call(train, world_size, store, resume=True, seed=99, save_strategy="no")[0], straight, 4)


def test_moving_from_ordinary_checkpoints(store):
    straight, _ = call(train, None, None, output_dir="out")
    shutil.rmtree("out/checkpoint-10")
    assert_continues(call(train, None, store, resume=True, seed=99, save_strategy="no")[0], straight, 1)
    resumed, _ = call(train, None, store, resume="out/checkpoint-6", seed=99, save_total_limit=2)
    assert_continues(resumed, straight, 4)
    assert folders() == steps(store) == [9, 10]
    assert sorted(os.listdir("out/checkpoint-9")) == ["ckptd.json", "config.json", "trainer_state.json"]

    (error,), _ = call(train_error, None, "empty", resume=True)
    assert "nothing is left to resume from" in error
    call(train, None, store, max_steps=2, save_only_model=True, save_total_limit=1)
    assert (folders(), steps(store)) == ([2], [9, 10, 2])
    (resumed,), said = call(train, None, store, resume=True, max_steps=3)
    assert resumed["taken"] == 1 and "the optimizer starts afresh" in said


def subclass(store):
    from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments

    from support.trainer_jobs import CkptdTrainer, make_model

    class WithMore(CkptdTrainer, Seq2SeqTrainer):
        def checkpoint_state(self):
            return super().checkpoint_state() | {"more": self.more}

    def train(more, steps):
        data = [{"input_ids": [1, 2], "labels": [1, 2]}]
        arguments = Seq2SeqTrainingArguments("out", max_steps=steps, use_cpu=True)
        trainer = WithMore(make_model(False), arguments, train_dataset=data, run="run", store=store)
        trainer.more = more
        trainer.train(resume_from_checkpoint=True)

    with pytest.raises(ckptd.UsageError, match="could not hand back more"):
        train(3, 1)
    saved, restored = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    train(saved, 1)
    train(restored, 2)
    return torch.equal(saved.weight, restored.weight)


def test_subclass_with_more_state(store):
    assert call(subclass, None, store)[0] == [True]


def refusals():
    from support.trainer_jobs import CkptdTrainer, Trainer, TrainingArguments, make_model

    trainer = CkptdTrainer(make_model(False), TrainingArguments("out", use_cpu=True), run="run")
    trainer.args.push_to_hub = True
    with pytest.raises(ckptd.UnsupportedError, match="hub_strategy='end'"):
        trainer.train()
    sys.modules["transformers"].__version__ = "99.0"
    CkptdTrainer(make_model(False), TrainingArguments("out", use_cpu=True), run="run")
    del Trainer._load_rng_state
    with pytest.raises(ckptd.UnsupportedError, match=r"relies on Trainer\._load_rng_state, which transformers"):
        CkptdTrainer(make_model(False), run="run")
    return True


def test_refusals():
    assert call(refusals, None)[0] == [True]
