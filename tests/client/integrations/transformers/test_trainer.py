"""`CkptdTrainer`: resumes are exact, and its folders never promise more than the store holds."""

import os
import shutil
import sys

import pytest
import torch

import ckptd
import ckptd_client
from support.frameworks import call, frameworks, launch, lose_node, snapshots, steps  # noqa: F401
from support.jobs import eventually
from support.states import assert_same
from support.trainer_calls import assert_continues, folders, train, train_error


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
    if not world_size:  # a job that had finished, in mid-epoch, takes no step more
        assert_continues(call(train, None, store, resume=True, seed=5, **options)[0], straight, 0)
    saved = ckptd_client.load("run", store=store, items="model")["model"]
    assert len(saved) == (2 if lora else len(straight[0]["model"]))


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
    with pytest.raises(ckptd.UsageError, match="hold_every must be a whole number"):
        CkptdTrainer(make_model(False), run="run", hold_every=0.5)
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


@pytest.mark.parametrize(("world_size", "lora"), [(None, False), pytest.param(2, True, marks=pytest.mark.engines)])
def test_a_restart_resumes_from_the_newest_hold(store, world_size, lora):
    options = {"lora": lora, "scores": {4: 1.0, 8: 2.0, 10: 0.0}, "eval_strategy": "epoch", "save_strategy": "epoch"}
    options |= {"save_total_limit": 2, "load_best_model_at_end": False}
    straight, _ = call(train, world_size, None, **options)
    call(train, world_size, store, hold_every=1, die_at=3, **options)
    assert not os.path.exists("out/checkpoint-3")
    call(train, world_size, store, hold_every=2, die_at=7, resume=True, seed=7, **options)
    resumed, said = call(train, world_size, store, hold_every=1, resume="out/checkpoint-4", seed=99, **options)
    assert_continues(resumed, straight, 4)
    assert "at step 6" in said
    assert folders() == [8, 10] and 3 not in steps(store)  # which the first death committed
