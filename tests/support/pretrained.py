"""Tiny models of transformers' families, and comparing an export with what `save_pretrained` writes."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file

TOKENS = torch.tensor([[3, 5, 7, 11, 13, 17]])
_TEXT = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "max_position_embeddings": 32}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
_FAMILIES = {
    "GPT2LMHeadModel": {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1},
    "LlamaForCausalLM": _TEXT,
    "MixtralForCausalLM": _TEXT | {"num_local_experts": 3},
    "Qwen2MoeForCausalLM": _TEXT
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "shared_expert_intermediate_size": 8},
    "T5ForConditionalGeneration": {"vocab_size": 32, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1},
    "MarianMTModel": {"vocab_size": 32, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "pad_token_id": 0}
    | {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "max_position_embeddings": 8, "decoder_start_token_id": 0},
    "LlavaForConditionalGeneration": {
        "text_config": _TEXT | {"model_type": "llama"},
        "vision_config": _VISION | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4},
        "image_token_index": 31,
        "vision_feature_layer": -1,
    },
}
FAMILIES = list(_FAMILIES)


def tiny(family="LlamaForCausalLM"):
    torch.manual_seed(0)
    kind = getattr(transformers, family)
    return kind(kind.config_class(**json.loads(json.dumps(_FAMILIES[family])))).eval()


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, unk_token="?", pad_token="?")


@torch.no_grad()
def logits(model):
    inputs = {"input_ids": TOKENS} | ({"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {})
    if hasattr(model.config, "vision_config"):
        inputs["input_ids"] = torch.cat([torch.full((1, 4), 31), TOKENS], 1)
        inputs["pixel_values"] = torch.linspace(-1, 1, 192).reshape(1, 3, 8, 8)
    return model.eval()(**inputs).logits


def contents(folder):
    """The weights by folder and name, whatever their shards, and the other files by name."""
    weights, files = {}, {}
    for path in Path(folder).rglob("*.*"):
        name = path.relative_to(folder)
        if path.suffix == ".safetensors":
            weights |= {(str(name.parent), key): tensor for key, tensor in load_file(path).items()}
        elif not path.name.endswith((".index.json", ".md")):
            files[str(name)] = json.loads(path.read_text()) if path.suffix == ".json" else path.read_text()
    return weights, files


def assert_as_stock(folder, *objects):
    for each in objects:
        each.save_pretrained(f"{folder}-stock")
    (weights, files), (stock_weights, stock_files) = contents(folder), contents(f"{folder}-stock")
    assert files == stock_files, (files, stock_files)
    assert weights
    torch.testing.assert_close(weights, stock_weights, rtol=0, atol=0)
