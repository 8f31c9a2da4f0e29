"""What `save_pretrained` would write of a PEFT model. It asks no server, reads no weight and starts no collective."""

import contextlib
import copy
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ckptd.errors import UnsupportedError, some
from ckptd.format.pretrained import Weight
from ckptd_client.runtime import _torch
from ckptd_client.runtime.tracing import Trace


def has_adapters(model: object) -> bool:
    """Whether it is PEFT's wrapper, or a transformers model after `add_adapter`."""
    return _is_wrapper(model) or bool(vars(model).get("_hf_peft_config_loaded"))


def settings_of(model: Any) -> object:
    return {name: vars(config) for name, config in model.peft_config.items()}, list(_folders(model))


def write_configs(model: Any, folder: str) -> None:
    for adapter, within in _folders(model).items():
        config, options = _config_of(model, adapter), {}
        if _is_wrapper(model):
            base = model.get_base_model()
            config.inference_mode = True
            config.base_model_name_or_path = config.base_model_name_or_path or vars(base).get("name_or_path") or None
            if config.task_type is None:
                kind = next(each for each in type(base).__mro__ if not each.__name__.startswith("FSDP"))
                options["auto_mapping_dict"] = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
        config.save_pretrained(os.path.join(folder, within), **options)


def weights_of(
    model: Any, state: dict[str, torch.Tensor], names: Mapping[int, str], trace: Trace
) -> dict[str, dict[str, Weight]]:
    """By file. `state` has the stand-ins of `trace`, and `names` the live tensors' names, by `id`."""
    if isinstance(model, _torch.loaded("peft.mixed_model", "PeftMixedModel")):
        raise UnsupportedError("PEFT has no files for a PeftMixedModel")
    if getattr(model, "_tp_size", None):
        raise UnsupportedError("PEFT gathers the adapters of a tensor-parallel model from all the ranks")
    files, prefix = {}, "" if _is_wrapper(model) else "base_model.model."
    # An Adapter's own buffers have names that PEFT would take for its own.
    given = {name: tensor for name, tensor in state.items() if "." in name}
    for adapter, within in _folders(model).items():
        embeddings = _is_resized(model, adapter) or "auto"
        with _offline(model, adapter), trace:
            kept = sys.modules["peft"].get_peft_model_state_dict(
                model, given, adapter, save_embedding_layers=embeddings
            )
        if model.peft_config[adapter].is_prompt_learning:
            _check_prompt(model.prompt_encoder[adapter], kept)
        # PEFT takes some tensors from the model itself.
        kept = {key: state.get(names.get(id(tensor), ""), tensor) for key, tensor in kept.items()}
        weights = {prefix + key: trace.weight(key, tensor) for key, tensor in kept.items()}
        files[f"{within}adapter_model.safetensors"] = weights
    return files


def _is_wrapper(model: object) -> bool:
    kinds = _torch.loaded("peft.peft_model", "PeftModel") + _torch.loaded("peft.mixed_model", "PeftMixedModel")
    return isinstance(model, kinds)


def _folders(model: Any) -> dict[str, str]:
    if _is_wrapper(model):
        return {name: "" if name == "default" else f"{name}/" for name in model.peft_config}
    active = model.active_adapters()
    return {name: f"{name}/" if active[1:] else "" for name in active}


def _config_of(model: Any, adapter: str) -> Any:
    config = copy.copy(model.peft_config[adapter])
    if config.peft_type == "ADALORA" and config.rank_pattern:
        config.rank_pattern = {key.replace(f".{adapter}", ""): kept for key, kept in config.rank_pattern.items()}
    return config


@contextlib.contextmanager
def _offline(model: Any, adapter: str) -> Iterator[None]:
    """With the base's name PEFT would ask the Hub about it, and in training mode it would run a prompt's encoder."""
    live = model.peft_config[adapter]
    config = model.peft_config[adapter] = copy.copy(live)
    config.base_model_name_or_path, config.inference_mode = None, True
    try:
        yield
    finally:
        model.peft_config[adapter] = live


def _is_resized(model: Any, adapter: str) -> bool:
    """Whether the vocabulary differs from the base's, whose configuration is at hand if the base was loaded here."""
    base, config = model.peft_config[adapter].base_model_name_or_path, getattr(model, "config", None)
    if not (base and config and (size := getattr(config, "vocab_size", None))):
        return False
    try:
        found, _ = config.get_config_dict(base, local_files_only=True, revision=getattr(config, "_commit_hash", None))
    except (OSError, ValueError):
        return False
    return bool(found) and size != type(config).from_dict(found).vocab_size


def _check_prompt(encoder: torch.nn.Module, kept: dict[str, torch.Tensor]) -> None:
    held = set(map(id, kept.values()))
    if rest := [name for name, each in encoder.named_parameters() if id(each) not in held]:
        raise UnsupportedError(f"save_pretrained computes its prompt from {some(rest, 2)}")
