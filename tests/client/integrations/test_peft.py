"""A PEFT model without its base."""

import os
import shutil

import pytest
import torch

import ckptd_client
from support.frameworks import call, frameworks  # noqa: F401
from support.states import assert_same


def train_resnet(*args, **options):
    from support.trainer_jobs import train_resnet

    return train_resnet(*args, **options)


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
