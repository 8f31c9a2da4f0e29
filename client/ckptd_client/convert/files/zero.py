"""A folder that DeepSpeed's `save_checkpoint` wrote: which files it must have, and that they belong together."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ckptd.errors import DamageError, UnsupportedError, UsageError, name_ranks, some
from ckptd.format.decoder import blaming
from ckptd_client.convert.files import partitions
from ckptd_client.convert.files.inputs import Inputs, beside, shown
from ckptd_client.convert.files.partitions import Divided
from ckptd_client.convert.files.torch_file import read_torch
from ckptd_client.state.adapters.deepspeed import COUNTERS, LOSS_SCALE
from ckptd_client.state.optimizers import is_optimizer_state

_MODEL = "mp_rank_00_model_states.pt"
_OPTIMIZER = re.compile(r"(bf16_)?zero_pp_rank_([0-9]+)_?mp_rank_00_optim_states\.pt")
_REFUSED = {
    "expert parallelism": r"(layer_[0-9]+_)?expert_[0-9]+_.*|expp_rank_.*",
    "pipeline parallelism": r"layer_[0-9]+-model_.*",
    "tensor parallelism": r".*mp_rank_(?!00_)[0-9]+_.*",
    "optimizer state on NVMe": "offloaded_tensors",
    "the universal format": "zero",
}
_OWN = {
    *("module", "optimizer", "lr_scheduler", "buffer_names", "param_shapes", "shared_params", *COUNTERS),
    *("frozen_param_shapes", "frozen_param_fragments", "sparse_tensor_module_names", "csr_tensor_module_names"),
    *("dp_world_size", "mp_world_size", "checkpoint_parallel_dimensions", "universal_checkpoint_info"),
    *("ds_config", "ds_version"),
}
"""The other entries of the model's file are the client state."""


class Zero(NamedTuple):
    weights: dict[str, Any]
    buffers: set[str]
    optimizer: Divided | dict[str, Any] | None
    """A plain state_dict if the engine had only that."""
    counters: dict[str, Any]
    others: dict[str, Any]
    """The scheduler and the client state."""


def tag_folder(inputs: Inputs, folder: Path) -> Path | None:
    """The folder with the files, if this is DeepSpeed's."""
    if any(folder.glob("*mp_rank_*_states.pt")):
        return folder
    tags = sorted({path.parent.name for path in folder.glob("*/*mp_rank_*_states.pt")})
    if not tags:
        return None
    if (latest := folder / "latest").is_file():
        tag = beside(inputs, latest, inputs.map(latest)[:4096].tobytes().decode(errors="surrogateescape").strip())
        if not any(tag.glob("*mp_rank_*_states.pt")):
            raise DamageError(f"{shown(latest)} names {shown(tag)}, which holds no checkpoint; there are {some(tags)}")
        return tag
    if tags[1:]:
        raise UsageError(f"{shown(folder)} has no file named latest; import one of its folders: {some(tags, 4)}")
    return folder / tags[0]


def read_zero(inputs: Inputs, folder: Path) -> Zero:
    names = [path.name for path in folder.iterdir()]
    _refuse(folder, {what: any(re.fullmatch(each, name) for name in names) for what, each in _REFUSED.items()})
    with blaming(f"{shown(folder)} is not laid out as DeepSpeed's checkpoints are"):
        is_stage_3 = any(name.endswith(f"_{_MODEL}") for name in names)
        saved = _read(inputs, folder, [f"zero_pp_rank_0_{_MODEL}" if is_stage_3 else _MODEL])[0]
        degrees = saved.get("checkpoint_parallel_dimensions") or {}
        _refuse(
            folder,
            {
                "pipeline parallelism": saved["module"] is None or degrees.get("pp_degree", 1) > 1,
                "tensor parallelism": saved.get("mp_world_size", 1) > 1 or degrees.get("tp_degree", 1) > 1,
            },
        )
        weights, wanted = saved["module"], not inputs.excludes("optimizer")
        optimizer, wrapper = None, saved.get("optimizer") or {}
        if is_stage_3 or (wanted and saved.get("param_shapes")):
            shards = _optimizer_shards(inputs, folder, names, saved["dp_world_size"])
            optimizer, wrapper = partitions.of_zero(inputs, folder, saved, shards, state=wanted), shards[0]
        elif wrapper and not is_optimizer_state(wrapper):
            optimizer = partitions.of_stage_0(inputs, folder, weights, wrapper)
        if is_stage_3:
            assert optimizer
            others = _read(inputs, folder, [f"zero_pp_rank_{rank}_{_MODEL}" for rank in range(1, len(shards))])
            if odd := [rank for rank, each in enumerate(others, 1) if each["global_steps"] != saved["global_steps"]]:
                raise partitions.mixed(folder, f"the step of {name_ranks(odd)} is not that of rank 0")
            partitions.fill_stage_3(inputs, folder, [saved, *others], optimizer.masters)
        elif optimizer:
            partitions.check_masters(inputs, folder, weights, optimizer.masters)
        for alias, name in dict(saved.get("shared_params") or {}).items():
            # Before stage 3 it goes by address, so there it takes empty parameters for tied.
            if alias in weights and name in weights and (is_stage_3 or weights[name].numel()):
                weights[alias] = weights[name]
        counters = {name: int(saved[name]) for name in COUNTERS if name in saved}
        rest = {"scheduler": saved.get("lr_scheduler")} if not inputs.excludes("scheduler") else {}
        rest |= {key: value for key, value in saved.items() if key not in _OWN}
        return Zero(
            weights,
            {*(saved.get("buffer_names") or ())},
            (optimizer or wrapper or None) if wanted else None,
            counters | {"loss_scale": _loss_scale(wrapper)},
            {key: value for key, value in rest.items() if value is not None},
        )


def _optimizer_shards(inputs: Inputs, folder: Path, names: list[str], size: int) -> list[dict[str, Any]]:
    files = {int(found[2]): name for name in sorted(names) if (found := _OPTIMIZER.fullmatch(name))}
    if extra := [rank for rank in files if rank >= size]:
        raise partitions.mixed(folder, f"it was saved by {size} ranks, but has files of {name_ranks(sorted(extra))}")
    if len(files) < size:
        absent = [rank for rank in range(min(size, 1 << 20)) if rank not in files]
        raise DamageError(
            f"{shown(folder)} is incomplete: it lacks the *_optim_states.pt of {name_ranks(absent)}, of {size} ranks. "
            "If each node saved to its own disk, copy all their files into one folder"
        )
    shards = [each["optimizer_state_dict"] for each in _read(inputs, folder, [files[rank] for rank in range(size)])]
    counts = torch.tensor([each["partition_count"] for each in shards[:1]]).unique().tolist()
    _refuse(folder, {"MiCS, or other partitions over only some of the ranks": counts != [size]})
    return shards


def _read(inputs: Inputs, folder: Path, names: list[str]) -> list[dict[str, Any]]:
    if absent := [name for name in names if not (folder / name).exists()]:
        raise DamageError(f"{shown(folder)} is incomplete: it lacks {some(absent, 4)}")
    return [read_torch(inputs, inputs.map(folder / name), shown(folder / name)) for name in names]


def _loss_scale(wrapper: dict[str, Any]) -> dict[str, Any]:
    scaler = {"cur_hysteresis": 1} | wrapper.get("loss_scaler", wrapper)
    is_dynamic = scaler.get("dynamic", wrapper.get("dynamic_loss_scale"))
    return {name: scaler[name] for name in LOSS_SCALE} if is_dynamic else {}


def _refuse(folder: Path, features: dict[str, bool]) -> None:
    if feature := next((name for name, is_there in features.items() if is_there), None):
        raise UnsupportedError(f"{shown(folder)} was saved by DeepSpeed with {feature}, which ckptd cannot import")
