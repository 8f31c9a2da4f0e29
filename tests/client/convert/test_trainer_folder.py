"""Folders that the Trainer really writes. `CkptdTrainer` must go on from their import as the Trainer does from them."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

from ckptd import DamageError, UsageError
from ckptd.export import export
from ckptd_client.convert.peft_names import live_name
from ckptd_client.importing import import_checkpoint
from support.cli import ckptd
from support.frameworks import call, frameworks  # noqa: F401
from support.pretrained import TOKENS, logits, tiny, tokenizer
from support.states import assert_same
from support.trainer_jobs import train

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("lora", [False, True])
def test_a_resume_from_the_import_equals_the_trainers_own(store, tmp_path, monkeypatch, lora):
    monkeypatch.chdir(tmp_path)
    train(None, lora=lora, max_steps=5)
    imported = ckptd("import", "plain/checkpoint-3", "run", "--json", store=store).json
    assert imported["step"] == 3 and "loss" in imported["metrics"]
    export("run", "published", store=store, format="hf")
    weights, stock_weights = (
        load_file(next(Path(each).glob("*.safetensors"))) for each in ("published", "plain/checkpoint-3")
    )
    assert_same(dict(sorted(weights.items())), dict(sorted(stock_weights.items())))
    expected = train(None, lora=lora, max_steps=5, seed=1, resume="plain/checkpoint-3")
    assert expected["taken"] == 2
    assert_same(train(store, lora=lora, max_steps=5, seed=2, resume=True), expected)


def stock():
    train(None, max_steps=5)
    dist.barrier()
    return train(None, max_steps=5, seed=1, resume="plain/checkpoint-3")


@pytest.mark.engines
def test_each_rank_gets_its_own_random_streams(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = call(stock, 2)[0]
    import_checkpoint("plain/checkpoint-3", "run", store=store)
    assert_same(call(train, 2, store, max_steps=5, seed=2, resume=True)[0], expected)
    Path("plain/checkpoint-3/rng_state_0.pth").unlink()
    with pytest.raises(DamageError, match=r"incomplete.*rng_state.* rank 0"):
        import_checkpoint("plain/checkpoint-3", "other", store=store)
    import_checkpoint("plain/checkpoint-3", "other", store=store, exclude="rng")


def test_the_tokenizer_is_published_and_broken_folders_are_named(store, tmp_path):
    model, folder = tiny(), tmp_path / "out" / "checkpoint-1"
    arguments = transformers.TrainingArguments(tmp_path / "out", max_steps=1, use_cpu=True, report_to=[])
    data = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}]
    transformers.Trainer(model, arguments, train_dataset=data, processing_class=tokenizer()).train()
    import_checkpoint(folder, "run", store=store)
    export("run", published := tmp_path / "published", store=store, format="hf")
    assert torch.equal(logits(transformers.AutoModelForCausalLM.from_pretrained(published)), logits(model))
    assert transformers.AutoTokenizer.from_pretrained(published)("b a")["input_ids"] == [2, 1]
    training = {"optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json", "training_args.bin"}
    assert {path.name for path in folder.iterdir()} - {path.name for path in published.iterdir()} == training

    with pytest.raises(UsageError, match="one at a time: checkpoint-1"):
        import_checkpoint(tmp_path / "out", "other", store=store)
    for name in ("optimizer.pt", "model.safetensors", "rng_state.pth", "trainer_state.json"):
        broken = shutil.copytree(folder, tmp_path / name)
        (broken / name).write_bytes((folder / name).read_bytes()[:-9])
        with pytest.raises(DamageError, match=f"/{name} is cut short"):
            import_checkpoint(broken, "other", store=store)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=1, target_modules=["q_proj", "embed_tokens"], modules_to_save=["lm_head", "norm"]),
        peft.LoraConfig(r=1, target_modules=["q_proj"], use_dora=True, trainable_token_indices=[1]),
        peft.AdaLoraConfig(target_modules=["q_proj"], total_step=9),
        peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
        peft.LoHaConfig(r=1, target_modules=["q_proj"]),
        peft.LoKrConfig(r=1, target_modules=["q_proj"]),
        peft.OFTConfig(oft_block_size=4, target_modules=["q_proj"]),
        peft.VeraConfig(r=1, target_modules=["q_proj"]),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_an_adapters_weights_get_their_live_names(config):
    model = peft.get_peft_model(tiny(), config, "mine")
    settings, live = config.to_dict() | {"peft_type": config.peft_type.value}, model.state_dict()
    stored = peft.get_peft_model_state_dict(model, adapter_name="mine")
    named = {live_name(name, "mine", settings): each for name, each in stored.items()}
    assert all(torch.equal(live[name], each) for name, each in named.items())
    assert named.keys() >= {name for name, each in model.named_parameters() if each.requires_grad}
