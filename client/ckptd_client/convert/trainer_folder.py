"""A checkpoint of Hugging Face's Trainer, as the items of `CkptdTrainer`, its random streams, and what publishes it."""

import re
import struct
from pathlib import Path
from typing import Any

import torch

from ckptd.errors import DamageError, UnsupportedError, name_ranks, some
from ckptd.format import pretrained
from ckptd.format.decoder import blaming
from ckptd.format.pretrained import Pretrained, Weight
from ckptd.format.values import pack_random
from ckptd_client.convert import peft_names
from ckptd_client.convert.files import dcp, detect, zero
from ckptd_client.convert.files.inputs import Inputs, shown
from ckptd_client.convert.items import without_wrappers
from ckptd_client.convert.named_optimizers import ImportedModule
from ckptd_client.convert.saving import Extras
from ckptd_client.convert.zero_items import engine_items
from ckptd_client.state import rng

RECORD = "trainer_state.json"

_FILES = {"optimizer": ("optimizer.pt", "optimizer.bin"), "scheduler": ("scheduler.pt",), "scaler": ("scaler.pt",)}
_ADAPTER = "adapter_config.json"
_CONFIGS = ("config.json", "generation_config.json", _ADAPTER)
_UNPUBLISHED = re.compile(rf".*\.(pt|pth|bin|pkl|ckpt)|{RECORD}|latest|zero_to_fp32\.py|\..*")
_BY_RANK = re.compile(r"(pytorch_model_fsdp|optimizer)(_[0-9]+)?_rank[0-9]+\.bin|rank[0-9]+-of-[0-9]+-optimizer\.pt")

Names = dict[str, dict[str, str]]
"""By the file that an export writes, the live name of each weight in it."""


def read_trainer(inputs: Inputs, folder: Path, keep_names: bool) -> tuple[dict[str, Any], Extras]:
    if (folder / detect.POINTER).exists():
        raise detect.only_points(folder)
    if pieces := [path.name for path in folder.iterdir() if _BY_RANK.fullmatch(path.name)]:
        raise UnsupportedError(
            f"{shown(folder)} has each rank's own state_dict, as in {some(sorted(pieces), 1)}; only FSDP's "
            "FULL_STATE_DICT, and SHARDED_STATE_DICT in DCP's folders, can be imported"
        )
    with blaming(f"{shown(folder)} is not laid out as the Trainer's checkpoints are"):
        adapters = _adapters(inputs, folder)
        state, names = _model(inputs, folder, adapters, keep_names)
        for item, files in _FILES.items():
            path = next((folder / name for name in files if (folder / name).exists()), None)
            if path and not inputs.excludes(item):
                state[item] = detect.read_file(inputs, path, within=item)
        if (folder / "optimizer_0").is_dir() and not inputs.excludes("optimizer"):
            state["optimizer"] = dcp.read_dcp(inputs, folder / "optimizer_0")["optimizer"]
        if absent := [item for item in ("optimizer", "scheduler") if item not in state]:
            inputs.notes.append(f"there is no {' and no '.join(absent)} to import, so a resume cannot be exact")
        state["trainer_state"] = inputs.map(folder / RECORD).tobytes().decode()
        model = state["model"]
        weights = model.weights if isinstance(model, ImportedModule) else model
        return state, Extras(_streams(inputs, folder), _documents(inputs, folder, adapters, names, weights))


def _adapters(inputs: Inputs, folder: Path) -> dict[str, tuple[str, dict[str, Any]]]:
    """By the subfolder of each: its name and its configuration."""
    paths = [*folder.glob(_ADAPTER), *sorted(folder.glob(f"*/{_ADAPTER}"))]
    found = {}
    for path in (path for path in paths if path.parent == folder or not (path.parent / RECORD).exists()):
        within, name = ("", "default") if path.parent == folder else (f"{path.parent.name}/", path.parent.name)
        found[within] = name, detect.json_object(path, inputs.map(path))
    return found


def _model(inputs: Inputs, folder: Path, adapters: dict[str, Any], keep_names: bool) -> tuple[dict[str, Any], Names]:
    """An engine's own files have the live names, and the master weights."""
    names: Names = {}
    stored: dict[str, Any] = {}
    for within, (adapter, config) in adapters.items():
        for path in [path for kind in ("safetensors", "bin") for path in folder.glob(f"{within}adapter_model.{kind}")][
            :1
        ]:
            weights = detect.read_file(inputs, path)
            live = {name: peft_names.live_name(name, adapter, config) for name in weights}
            names[f"{within}adapter_model.safetensors"] = live
            stored |= {live[name]: each for name, each in weights.items()}
    if tag := zero.tag_folder(inputs, folder):
        saved = zero.read_zero(inputs, tag)
        state = engine_items(saved, inputs.notes, keep_names) | saved.others
        return state, names
    if (folder / "pytorch_model_fsdp_0").is_dir():
        stored = _with_adapter(dcp.read_dcp(inputs, folder / "pytorch_model_fsdp_0")["model"], adapters)
    elif (folder / "pytorch_model_fsdp.bin").exists():
        stored = _with_adapter(detect.read_file(inputs, folder / "pytorch_model_fsdp.bin"), adapters)
    elif adapters and len(names) < len(adapters):
        raise DamageError(f"{shown(folder)} is incomplete: it has an {_ADAPTER} without its adapter_model.safetensors")
    elif not adapters:
        stored = detect.read_file(inputs, detect.weights_in(folder)[0])
    return {"model": stored if keep_names else without_wrappers(stored, "model", inputs.notes)}, names


def _with_adapter(weights: dict[str, Any], adapters: dict[str, Any]) -> dict[str, Any]:
    """Under FSDP, accelerate saves either the whole model, or the active adapter as PEFT names it."""
    for adapter, config in list(adapters.values())[:1]:
        if not any(adapter in name.split(".") for name in weights):
            return {peft_names.live_name(name, adapter, config): each for name, each in weights.items()}
    return weights


def _documents(
    inputs: Inputs, folder: Path, adapters: dict[str, Any], names: Names, weights: dict[str, Any]
) -> dict[str, Pretrained]:
    """Without a configuration there is nothing that `from_pretrained` could load."""
    tensors = {name: each for name, each in weights.items() if isinstance(each, torch.Tensor)}
    if not (names if adapters else (folder / "config.json").exists()):
        return {}
    if not adapters:
        # Of tied weights, `from_pretrained` takes both names as well as one.
        names = {"model.safetensors": {name: name for name in tensors}}
    used = {live for each in names.values() for live in each.values()}
    if absent := sorted(used - tensors.keys()):
        refusal = f"its checkpoint had {some(absent, 2)} only in the adapter's file"
        return {"model/": Pretrained("", refusal=refusal)}
    paths = [
        *folder.iterdir(),
        *folder.glob("additional_chat_templates/*"),
        *(folder / at / _ADAPTER for at in adapters),
    ]
    files: dict[str, bytes] = {}
    for path in sorted({path for path in paths if path.is_file() and not _UNPUBLISHED.fullmatch(path.name)}):
        if pretrained.is_weights(name := path.relative_to(folder).as_posix()) or inputs.excludes(name):
            continue
        data = inputs.map(path) if inputs.size(path) else memoryview(b"")
        is_small = len(data) + sum(map(len, files.values())) < pretrained.DOCUMENT_BYTES // 2
        if pretrained.is_path(name) and is_small and len(files) < pretrained.FILES:
            files[name] = data.tobytes()
        else:
            inputs.notes.append(f"{name} is left out, since a published folder takes no file of its name or size")
    own = {name: files.pop(name) for name in list(files) if name.rpartition("/")[2] in (*_CONFIGS, "README.md")}
    described = {
        file: {name: Weight(tuple(tensors[live].shape), live) for name, live in each.items()}
        for file, each in names.items()
    }
    model = Pretrained("", own, described, [name for name in weights if name not in used])
    return {"model/": model} | ({"processing_class": Pretrained(files=files)} if files else {})


def _streams(inputs: Inputs, folder: Path) -> list[dict[str, Any]]:
    found = (re.fullmatch(r"rng_state(?:_([0-9]{1,6}))?\.pth", path.name) for path in folder.iterdir())
    paths = {int(each[1] or 0): folder / each[0] for each in found if each}
    if not paths or inputs.excludes("rng"):
        return []
    if absent := [rank for rank in range(max(paths)) if rank not in paths]:
        raise DamageError(
            f"{shown(folder)} is incomplete: it lacks the rng_state_*.pth of {name_ranks(absent)}; "
            "to do without the random streams, pass --exclude rng"
        )
    return [_rank_streams(detect.read_file(inputs, paths[rank], within="rng"), rank) for rank in range(len(paths))]


def _rank_streams(saved: dict[str, Any], rank: int) -> dict[str, Any]:
    name, key, position, has_gauss, gauss = saved["numpy"]
    gpus = saved.get("cuda", [])
    gpus = [each.numpy().tobytes() for each in ([gpus] if isinstance(gpus, torch.Tensor) else gpus)]
    # Each rank saved the streams of all its node's GPUs. Its own has been drawn from: they end with their offsets.
    nearest = gpus[rank % len(gpus) :] + gpus if gpus else []
    streams = {
        "python": pack_random(saved["python"]),
        "numpy": {
            "bit_generator": name,
            "state": {"key": key, "pos": position},
            "has_gauss": has_gauss,
            "gauss": gauss,
        },
        "torch": saved["cpu"].numpy().tobytes(),
        "cuda": [max(nearest, key=lambda state: struct.unpack("<Q", state[-8:]))] if gpus else [],
    }
    rng.check_streams(streams)
    return streams
