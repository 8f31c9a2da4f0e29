"""What `save_pretrained` would write of a transformers model or tokenizer. Neither is changed, nor a weight read."""

import copy
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ckptd.errors import UnsupportedError
from ckptd.format.pretrained import Weight
from ckptd_client.runtime import _torch
from ckptd_client.runtime.tracing import Trace

_PROCESSORS = (
    ("transformers.tokenization_utils_base", "PreTrainedTokenizerBase"),
    ("transformers.processing_utils", "ProcessorMixin"),
    ("transformers.image_processing_base", "ImageProcessingMixin"),
    ("transformers.feature_extraction_utils", "FeatureExtractionMixin"),
)
_TOKENIZER_SETTINGS = ("chat_template", "special_tokens_map", "padding_side", "truncation_side", "model_max_length")


def in_use() -> bool:
    return "transformers" in sys.modules


def is_model(value: object) -> bool:
    return isinstance(value, _torch.loaded("transformers.modeling_utils", "PreTrainedModel"))


def is_processor(value: object) -> bool:
    """A tokenizer, or anything else that prepares a model's input."""
    return in_use() and any(isinstance(value, _torch.loaded(*kind)) for kind in _PROCESSORS)


def settings_of(value: Any) -> object:
    """What a program may change about a model or a processor between saves. It is quick to get."""
    if isinstance(value, torch.nn.Module):
        configs = getattr(value, "config", None), getattr(value, "generation_config", None)
        return [getattr(each, "__dict__", None) for each in configs]
    if isinstance(value, _torch.loaded(*_PROCESSORS[0])):
        # Its length would build the whole vocabulary.
        added = len(getattr(value, "added_tokens_decoder", ()))
        return [added, *(getattr(value, name, None) for name in _TOKENIZER_SETTINGS)]
    public = ((name, each) for name, each in vars(value).items() if not name.startswith("_"))
    return {name: settings_of(each) if is_processor(each) else each for name, each in public}


def files_of(write: Callable[[str], object]) -> dict[str, bytes]:
    """What `write` puts in a folder."""
    with tempfile.TemporaryDirectory(prefix="ckptd-") as folder:
        write(folder)
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def write_configs(model: Any, folder: str) -> None:
    """Without the checks of `save_pretrained`: nobody can mend the settings of a run that has ended."""
    config = copy.deepcopy(model.config)
    config.dtype = str(model.dtype).removeprefix("torch.")
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    for owner in (model, config):
        if getattr(owner, "_auto_class", None):
            sys.modules["transformers.dynamic_module_utils"].custom_object_save(owner, folder, config=config)
    if model.can_generate() and (generation := copy.deepcopy(model.generation_config)):
        for name, value in getattr(config, "_get_non_default_generation_parameters", dict)().items():
            setattr(generation, name, value)
            setattr(config, name, None)
        generation.compile_config = None
        generation.to_json_file(Path(folder, "generation_config.json"))
    config.to_json_file(Path(folder, "config.json"))


def weights_of(model: Any, state: dict[str, torch.Tensor], trace: Trace) -> dict[str, Weight]:
    """`state` has the stand-ins of `trace`, and the same one for tied names."""
    if getattr(model, "hf_quantizer", None):
        raise UnsupportedError("it is quantized, and only its quantizer knows how to write it")
    ignored = getattr(model, "_keys_to_ignore_on_save", None) or ()
    state = _untied(model, {name: tensor for name, tensor in state.items() if name not in ignored})
    with trace:
        if conversions := sys.modules.get("transformers.core_model_loading"):
            state = conversions.revert_weight_conversion(model, state)
        else:
            state = _renamed_in_version_4(model, state)
    return {name: trace.weight(name, tensor) for name, tensor in state.items()}


def is_precise(model: Any, name: str) -> bool:
    """Whether `from_pretrained` loads a tensor as float32 even into a model of another dtype."""
    return any(
        re.search(part.replace("*", ".*"), name) for part in getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    )


def _untied(model: Any, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Without the names that loading ties to another. Any other tie is written under each of its names."""
    patterns, ties = list[str](), defaultdict[int, list[str]](list)
    for prefix, module in model.named_modules():
        for kind in ("_tied_weights_keys", "_dynamic_tied_weights_keys"):
            patterns += [f"{prefix}.{key}" if prefix else key for key in getattr(module, kind, None) or ()]
    for name in sorted(state):
        ties[id(state[name])].append(name)
    dropped = set[str]()
    for names in (names for names in ties.values() if names[1:]):
        dropped.update([name for name in names if any(re.search(each, name) for each in patterns)][: len(names) - 1])
    return {name: tensor for name, tensor in state.items() if name not in dropped}


def _renamed_in_version_4(model: Any, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    families = sys.modules["transformers.modeling_utils"].VLMS
    is_renamed = any(family in kind.__name__.lower() for kind in type(model).__mro__ for family in families)
    mapping = getattr(model, "_checkpoint_conversion_mapping", {}) if is_renamed else {}
    back = {live: re.sub(r"\(.*\)", "", stored.lstrip("^")) for stored, live in mapping.items()}

    def rename(name: str) -> str:
        return next((re.sub(live, stored, name) for live, stored in back.items() if re.search(live, name)), name)

    fix = getattr(model, "_fix_state_dict_keys_on_save", dict)
    return fix({rename(name): tensor for name, tensor in state.items()})
