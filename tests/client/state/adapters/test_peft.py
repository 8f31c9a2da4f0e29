"""Publishing adapters from their snapshot, against what `save_pretrained` writes."""

import importlib.util
import shutil

import pytest
import torch

from ckptd import average
from ckptd.errors import UsageError
from ckptd.export import export
from ckptd_client import Client, Replicated
from support.frameworks import call, frameworks, launch, steps  # noqa: F401
from support.jobs import run_alone


def publish_each_method(store):
    import peft

    from ckptd_client.integrations.peft import Adapter
    from support.pretrained import assert_as_stock, logits, tiny

    tiny().save_pretrained("base")
    targets, prompt = {"target_modules": ["q_proj"]}, {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}
    methods = {
        "lora": peft.LoraConfig(r=2, use_dora=True, modules_to_save=["norm"], **targets),
        "embeddings": peft.LoraConfig(r=2, target_modules=["embed_tokens"]),
        "resized": peft.LoraConfig(r=2, task_type="CAUSAL_LM", **targets),
        "two": peft.LoraConfig(r=2, **targets),
        "pruned": peft.AdaLoraConfig(init_r=3, target_r=2, total_step=9, **targets),
        "vera": peft.VeraConfig(r=2, **targets),
        "shira": peft.ShiraConfig(r=2, random_seed=0, **targets),
        "prompt": peft.PromptTuningConfig(**prompt),
        "prefix": peft.PrefixTuningConfig(**prompt),
    }

    def base(method):
        model = type(tiny()).from_pretrained("base")
        if method == "resized":
            model.resize_token_embeddings(40, mean_resizing=False)
        return model

    with Client("run", store=store) as client:
        for method, config in methods.items():
            model = peft.get_peft_model(base(method), config)
            if method == "two":
                model.add_adapter("other", peft.LoraConfig(r=1, target_modules=["v_proj"]))
            for name, parameter in model.named_parameters():
                if parameter.requires_grad:
                    parameter.data.normal_()
                if "lora_E" in name:
                    parameter.data[1] = 0
                    config.rank_pattern = (config.rank_pattern or {}) | {
                        name.removeprefix("base_model.model."): [True, False, True]
                    }
            # SHiRA's mask is in no state_dict but the view's.
            forms = {"view": Replicated(Adapter(model))} | ({} if method == "shira" else {"whole": model})
            for form, item in forms.items():
                client.save({"model": item}, step=1).wait()
                export("run", f"{method}-{form}", store=store, format="hf", max_shard_bytes=1)
            for form in forms:
                assert_as_stock(f"{method}-{form}", model)
            loaded = peft.PeftModel.from_pretrained(base(method), f"{method}-view")
            torch.testing.assert_close(logits(loaded), logits(model), msg=method)

        (model := base("")).add_adapter(peft.LoraConfig(r=2, init_lora_weights=False, **targets))
        client.save({"model": model}, step=1).wait()
        export("run", "added", store=store, format="hf")
        assert torch.equal(logits(type(model).from_pretrained("added")), logits(model))

        model = peft.get_peft_model(base(""), peft.PromptEncoderConfig(encoder_hidden_size=4, **prompt))
        client.save({"model": Adapter(model)}, step=1).wait()
        with pytest.raises(UsageError, match="computes its prompt"):
            export("run", "encoder", store=store, format="hf")


def test_each_method_has_the_files_of_save_pretrained_and_its_logits(store):
    call(publish_each_method, None, store)


def publish_qlora(rank, store):
    import peft
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    from ckptd_client.integrations.peft import Adapter
    from support.pretrained import assert_as_stock, logits, tiny

    # On a CPU with AVX-512, bitsandbytes would repack its weights to evaluate, and each state_dict() then alters them.
    importlib.import_module("bitsandbytes.nn.modules").has_avx512bf16 = lambda: False
    tiny().save_pretrained("base")

    def base():
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
        return AutoModelForCausalLM.from_pretrained("base", quantization_config=config, device_map="cpu")

    model = peft.get_peft_model(base(), peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"]))

    def fill(scale):
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.data.copy_(torch.arange(parameter.numel()).view_as(parameter) % 7 * scale / 32)

    for form, item in {"view": Adapter(model), "whole": model}.items():
        with Client(form, store=store) as client:
            for step in 3, 1:
                fill(step)
                client.save({"model": item}, step=step)
        for ref, scale in (form, 1), (average(form, last=2, store=store), 2):
            export(str(ref), folder := f"{form}{scale}", store=store, format="hf")
            fill(scale)
            assert_as_stock(folder, model)
            assert torch.equal(logits(peft.PeftModel.from_pretrained(base(), folder)), logits(model))


@pytest.mark.engines
@pytest.mark.skipif(not importlib.util.find_spec("bitsandbytes"), reason="bitsandbytes is not installed")
def test_an_adapter_on_a_quantized_base_is_published_and_averaged(store):
    run_alone(publish_qlora, store)


def train_until_killed(store, lora):
    from transformers import TrainerCallback, TrainingArguments

    from ckptd_client.integrations.transformers import CkptdTrainer
    from support.jobs import die, eventually
    from support.pretrained import TOKENS, logits, tokenizer
    from support.trainer_jobs import make_model

    class Kill(TrainerCallback):
        def on_save(self, *_, **__):
            torch.save(logits(model), "logits.pt")
            eventually(lambda: steps(store))
            die()

    model, data = make_model(lora), [{"input_ids": TOKENS[0], "labels": TOKENS[0]}] * 8
    arguments = TrainingArguments("out", max_steps=9, save_steps=2, learning_rate=0.1, use_cpu=True, report_to=[])
    given = {"train_dataset": data, "processing_class": tokenizer(), "callbacks": [Kill()]}
    CkptdTrainer(model, arguments, run="run", store=store, **given).train()


def load_release(lora):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from support.pretrained import logits
    from support.trainer_jobs import make_model

    assert AutoTokenizer.from_pretrained("release")("b a")["input_ids"] == [2, 1]
    if lora:
        return logits(PeftModel.from_pretrained(make_model(False), "release"))
    return logits(AutoModelForCausalLM.from_pretrained("release"))


@pytest.mark.parametrize("lora", [False, True])
def test_a_killed_trainer_is_published_from_the_store_alone(store, lora):
    with launch(train_until_killed, None, store, lora) as job:
        job.processes[0].join()
        assert steps(store) == [2], job.output()
    shutil.rmtree("out")
    export("run", "release", store=store, format="hf")
    assert torch.equal(call(load_release, None, lora)[0][0], torch.load("logits.pt"))
