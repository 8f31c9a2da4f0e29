"""The scripts in examples/, run as their README says but with tiny models and no network."""

import os
import re
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import ckptd_client
from ckptd.connection import control
from support.daemons import stop_daemons
from support.frameworks import EXAMPLES, call, command, example, frameworks, launch, snapshots, steps  # noqa: F401
from support.states import assert_same


def run(name, world_size, *arguments):
    return call(example, world_size, name, *arguments)[1]


def make_tiny_gpt2():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = ["?", "the", "a", "is", "of", "class", "object", "name", "to", "in", "."]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("tiny")
    config = GPT2Config(vocab_size=11, n_positions=64, n_embd=8, n_layer=2, n_head=1, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained("tiny")


def lines(output, start):
    return [line for line in output.splitlines() if line.startswith(start)]


def load(ref, store="checkpoints"):
    return ckptd_client.load(ref, store=store, rank=0)


def test_finetune_kill_resume_reshard_and_export(s3_url):
    call(make_tiny_gpt2, None)
    job = ["--model", "tiny", "--store", s3_url, "--save-every", 2]
    straight = run("finetune_gpt2.py", 2, *job, "--steps", 6, "--name", "straight")
    run("finetune_gpt2.py", 2, *job, "--steps", 6, "--kill-at", 3)
    resumed = run("finetune_gpt2.py", 2, *job, "--steps", 6)
    assert lines(resumed, "step") == lines(straight, "step")[2:] != []
    before = load("gpt2", s3_url)
    assert_same(before, load("straight", s3_url))

    assert len(lines(run("finetune_gpt2.py", 3, *job, "--steps", 7, "--fsdp"), "step")) == 1
    after = load("gpt2", s3_url)
    assert [(each.step, each.world_size) for each in snapshots(s3_url, "gpt2")] == [(6, 2), (7, 3)]
    assert after["loader"]["position"] == 6 * 4 + 6
    assert {int(each["step"]) for each in after["optimizer"]["state"].values()} == {7}
    assert 0 < max((after["model"][name] - weights).abs().max() for name, weights in before["model"].items()) < 1e-4

    call(command, None, "export", "gpt2", "tuned", "--format", "hf", "--store", s3_url)
    assert "missing: [], unexpected: []\ntied: True\n" in run("generate.py", None, "tuned")
    exported = load_file("tuned/model.safetensors")
    assert_same(exported, {name: after["model"][name] for name in exported})


def test_a_second_process_scores_and_a_third_publishes_the_best():
    call(make_tiny_gpt2, None)
    output = run("beside_training.py", None, "--model", "tiny", "--steps", 6, "--save-every", 2)
    assert "ms of CPU" in output and "val_loss" in ckptd_client.snapshots("beside")[-1].metrics
    published, best = load_file("best/model.safetensors"), load("beside@best")["model"]
    assert all(torch.equal(published[name], best[name]) for name in published) and len(published) == len(best) - 1
    assert {"config.json", "tokenizer.json"} <= set(os.listdir("best"))


def preempted(*arguments):
    """A scheduler signals the whole job, loader workers included: here, when the second epoch has taken a step."""
    os.setpgid(0, 0)
    taken = []

    def count(*_):
        taken.append(None)
        if len(taken) == 3:
            os.killpg(0, signal.SIGTERM)

    update = torch.optim.swa_utils.AveragedModel.update_parameters
    torch.optim.swa_utils.AveragedModel.update_parameters = lambda *both: (update(*both), count())
    example("resnet.py", *arguments)


def test_resnet_preempted_resumed_and_evaluated():
    job = ["--epochs", 5, "--samples", 64, "--width", 2]
    straight = lines(run("resnet.py", None, *job, "--name", "straight"), "epoch")
    first = call(preempted, None, *job)[1]
    assert "preempted at step 3" in first
    assert lines(first + run("resnet.py", None, *job, "--data-parallel"), "epoch") == straight
    assert_same(load("resnet"), load("straight"))

    ranked = sorted(range(1, 6), key=lambda epoch: float(re.search(r"val_loss': ([\d.]+)", straight[epoch - 1])[1]))
    assert {each.epoch for each in snapshots("checkpoints", "resnet")} == {*ranked[:2], 5}
    stop_daemons("checkpoints")
    assert lines(run("resnet.py", None, *job, "--evaluate", "best"), "epoch") == [straight[ranked[0] - 1]]
    assert not control.running("checkpoints")


def test_torch_save_checkpoint_continues_under_ddp():
    run("migrate.py", None, "before", "old.pt", 40)
    run("migrate.py", None, "before", "straight.pt", 50)
    call(command, None, "import", "old.pt", "migrated")
    run("migrate.py", 2, "after", "migrated", 50)
    assert steps("checkpoints", "migrated") == [40, 50]
    # Two ranks add up a batch's gradients in another order, so the last bits differ.
    ours, theirs = load("migrated"), torch.load("straight.pt")
    torch.testing.assert_close(
        {f"module.{name}": each for name, each in ours["model"].items()}, theirs["model_state_dict"]
    )
    torch.testing.assert_close(ours["optimizer"]["state"], theirs["optimizer_state_dict"]["state"])


@pytest.mark.parametrize("world_size", [None, 2])
def test_accelerate_resumes_exactly(world_size):
    run("with_accelerate.py", world_size, "--steps", 12, "--name", "straight")
    run("with_accelerate.py", world_size, "--steps", 5)
    assert "at step 5" in run("with_accelerate.py", world_size, "--steps", 12)
    assert_same(load("accelerate"), load("straight"))
    assert snapshots("checkpoints", "accelerate")[-1].world_size == (world_size or 1)


@pytest.mark.parametrize("world_size", [None, 2])
def test_peft_resumes_exactly_and_saves_only_the_adapter(world_size):
    call(make_tiny_gpt2, None)
    run("with_peft.py", world_size, "--model", "tiny", "--steps", 4, "--name", "straight", "--output", "straight")
    run("with_peft.py", world_size, "--model", "tiny", "--steps", 2)
    assert "at step 2" in run("with_peft.py", world_size, "--model", "tiny", "--steps", 4)
    assert_same(load("lora"), load("straight"))
    assert_same(load_file("adapter/adapter_model.safetensors"), load_file("straight/adapter_model.safetensors"))
    assert [".lora_" in name for name in load("lora")["adapter"]] == [True] * 4


@pytest.mark.engines
def test_the_demo_resumes_bit_for_bit():
    ended = subprocess.run([sys.executable, EXAMPLES / "demo.py"], capture_output=True, text=True)
    assert "at step 30" in ended.stdout and "bit for bit" in ended.stdout, ended.stdout + ended.stderr


@pytest.mark.nodes
def test_the_demo_loses_a_node_and_resumes_at_most_two_steps_back():
    ended = subprocess.run([sys.executable, EXAMPLES / "demo_nodes.py"], capture_output=True, text=True)
    assert re.search(r"reached step \d+ and resumed at step \d+: [012] back", ended.stdout), ended.stdout + ended.stderr
