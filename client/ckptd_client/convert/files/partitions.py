"""DeepSpeed's flat partitions, as the tensors of the parameters that lie in them.

Before stage 3, a group's parameters lie end to end and each rank has one stretch of them all. In stage 3, each rank has
an equal, padded share of every parameter.
"""

import bisect
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ckptd.errors import DamageError, UnsupportedError, name_ranks, printable, some
from ckptd_client.convert.files.inputs import Inputs, shown
from ckptd_client.runtime import _torch
from ckptd_client.state.flat import NUMBERS, own_copy

Shapes = dict[str, tuple[int, ...]]


class Divided(NamedTuple):
    """An optimizer by parameter name."""

    param_groups: list[dict[str, Any]]
    state: dict[str, dict[str, Any]]
    masters: dict[str, torch.Tensor]


class _Flat(NamedTuple):
    """What the real optimizer has as one parameter."""

    shapes: Shapes
    gaps: Sequence[int]
    """The padding after each parameter."""
    masters: list[torch.Tensor]
    states: list[dict[str, Any]]
    """These two by rank."""


def mixed(folder: Path, sign: str) -> DamageError:
    return DamageError(f"{shown(folder)} mixes the files of several saves: {sign}")


def of_zero(inputs: Inputs, folder: Path, saved: dict[str, Any], shards: list[Any], *, state: bool) -> Divided:
    if len({each.get("zero_stage") for each in shards}) > 1:
        raise mixed(folder, "its ranks had different stages")
    is_stage_3, layout = "fp32_flat_groups" in shards[0], saved["param_shapes"]
    masters = [each["fp32_flat_groups" if is_stage_3 else "single_partition_of_fp32_groups"] for each in shards]
    inner = [each["optimizer_state_dict" if is_stage_3 else "base_optimizer_state"] for each in shards]
    if isinstance(inner[0], list):
        inputs.notes.append("elastic_checkpoint saves no settings of the optimizer, so a restore keeps the live ones")
        groups, step = [{"params": [number]} for number in range(len(layout))], "base_optimizer_state_step"
        groups = [group | {"step": shards[0][step]} for group in groups] if step in shards[0] else groups
        inner = [{"state": dict(enumerate(each)), "param_groups": groups} for each in inner]
    keys = [key for group in inner[0]["param_groups"] for key in group["params"]]
    if any(len(each) != len(layout) for each in (keys, *masters)):
        raise mixed(folder, "the optimizer has other groups than the model's file lists")
    gaps = shards[0].get("param_alignment_paddings") or [[0] * len(each) for each in layout]
    flats = {
        key: _Flat(
            {name: tuple(shape) for name, shape in layout[number].items()},
            gaps[number],
            [each[number] for each in masters],
            [each["state"].get(key, {}) if state else {} for each in inner],
        )
        for number, key in enumerate(keys)
    }
    return _divide(inputs, folder, inner[0]["param_groups"], flats, saved["module"], shares=is_stage_3)


def of_stage_0(inputs: Inputs, folder: Path, weights: dict[str, Any], wrapper: dict[str, Any]) -> Divided:
    """Its file names no parameter, but in half precision the weights show which master is whose."""
    inner, tensors = wrapper["optimizer_state_dict"], {n: t for n, t in weights.items() if torch.is_tensor(t)}
    keys = [key for group in inner["param_groups"] for key in group["params"]]
    if "fp32_groups" in wrapper:
        masters = [master for group in wrapper["fp32_groups"] for master in group]
        runs = [{name: tensors[name]} for name in _first_names(tensors)]
        inputs.notes.append("the file does not name the optimizer's parameters, so they were told by their values")
    else:
        masters, storages = wrapper["fp32_groups_flat"], dict[object, dict[str, torch.Tensor]]()
        for name in sorted(_first_names(tensors), key=lambda name: tensors[name].storage_offset()):
            storages.setdefault(_torch.storage_identity(tensors[name]), {})[name] = tensors[name]
        runs = list(storages.values())
    flats, position = {}, 0
    for key, master in zip(keys, masters, strict=True):
        # Of equal weights, the next in the model's order.
        order = itertools.chain(range(position, len(runs)), range(position))
        if (position := next((index for index in order if _rounds_to(master, runs[index])), -1)) < 0:
            raise UnsupportedError(
                f"{shown(folder)} does not name its optimizer's parameters, and its master weights are not those of "
                "the model; leave it out with --exclude optimizer"
            )
        shapes = {name: tuple(each.shape) for name, each in runs.pop(position).items()}
        flats[key] = _Flat(shapes, [0] * len(shapes), [master], [inner["state"].get(key, {})])
    return _divide(inputs, folder, inner["param_groups"], flats, weights, shares=False)


def fill_stage_3(inputs: Inputs, folder: Path, ranks: list[dict[str, Any]], masters: dict[str, torch.Tensor]) -> None:
    """Give rank 0's state_dict, which has empty tensors for its parameters, their values."""
    saved, weights = ranks[0], ranks[0]["module"]
    frozen = {name: tuple(shape) for name, shape in (saved.get("frozen_param_shapes") or {}).items() if name in weights}
    for name, master in masters.items():
        dtype = weights[name].dtype
        weights[name] = master if dtype == master.dtype else inputs.scratch.empty(master.shape, dtype).copy_(master)
    for name, shape in frozen.items():
        pieces = [each["frozen_param_fragments"][name] for each in ranks]
        # One that was never partitioned is whole.
        whole = pieces[0].numel() == math.prod(shape)
        weights[name] = pieces[0].view(shape) if whole else _cut(inputs, folder, pieces, {name: shape}, [0], True)[name]
    known, ties = {*masters, *frozen, *(saved.get("buffer_names") or ())}, dict(saved.get("shared_params") or {})
    hollow = [name for name, each in weights.items() if getattr(each, "shape", None) == (0,)]
    if lost := [name for name in hollow if ties.get(name, name) not in known and not name.endswith("_extra_state")]:
        inputs.notes.append(f"left out, since DeepSpeed saved no values for them: {some(lost)}")
    for name in lost:
        del weights[name]


def check_masters(inputs: Inputs, folder: Path, weights: dict[str, Any], masters: dict[str, torch.Tensor]) -> None:
    """A script may change a weight after the step, as by clamping it, but hardly many."""
    odd = [name for name, master in masters.items() if not _rounds_to(master, {name: weights[name]})]
    if len(odd) > max(len(masters) // 4, 1):
        raise mixed(
            folder,
            f"the optimizer's master weights are not those of the model, as for {some(odd, 3)}. "
            "For the weights alone, pass --exclude optimizer",
        )
    if odd:
        inputs.notes.append(f"these differ from the optimizer's master weights: {some(odd)}")


def _divide(
    inputs: Inputs, folder: Path, groups: list[Any], flats: dict[Any, _Flat], weights: dict[str, Any], *, shares: bool
) -> Divided:
    divided = Divided([], {}, {})
    for flat in flats.values():
        if not inputs.exclude and (odd := [name for name in flat.shapes if name not in weights]):
            raise UnsupportedError(f"the optimizer in {shown(folder)} has {some(odd, 3)}, which the model's file lacks")
        divided.masters.update(_cut(inputs, folder, flat.masters, flat.shapes, flat.gaps, shares))
        if apart := [rank for rank, each in enumerate(flat.states) if _facts(each) != _facts(flat.states[0])]:
            raise mixed(folder, f"the optimizer of {name_ranks(apart)} is at another step than that of rank 0")
        for entry, first in flat.states[0].items():
            if _is_number(entry, first):
                parts = {name: own_copy(first) for name in flat.shapes}
            elif torch.is_tensor(first) and 0 <= first.numel() - flat.masters[0].numel() <= 2 * len(flat.masters):
                parts = _cut(inputs, folder, [each[entry] for each in flat.states], flat.shapes, flat.gaps, shares)
            else:
                raise UnsupportedError(
                    f"the optimizer's {printable(str(entry)):.100} in {shown(folder)} is neither one number nor has "
                    "one for each weight, so it cannot be divided among the parameters; pass --exclude optimizer"
                )
            for name in parts.keys() & weights.keys():
                divided.state.setdefault(name, {})[entry] = parts[name]
    for name in divided.masters.keys() - weights.keys():
        del divided.masters[name]
    for group in groups:
        names = [name for key in group["params"] for name in flats[key].shapes if name in weights]
        settings = {key: value for key, value in group.items() if key != "param_names"}
        divided.param_groups.append(settings | {"params": names})
    return divided


def _cut(
    inputs: Inputs, folder: Path, ranks: list[torch.Tensor], shapes: Shapes, gaps: Sequence[int], shares: bool
) -> dict[str, torch.Tensor]:
    """What lies within one rank's tensor stays in its file."""
    ranks, size = [each.detach().reshape(-1) for each in ranks], len(ranks)
    counts = [math.prod(shape) for shape in shapes.values()]
    strides = [-(-count // size) if shares else count + gap for count, gap in zip(counts, gaps, strict=True)]
    starts, ends = [0, *itertools.accumulate(strides)], list(itertools.accumulate(map(len, ranks)))
    fits = {*map(len, ranks)} == {starts[-1]} if shares else 0 <= ends[-1] - starts[-1] < 2 * size
    if not fits or len({each.dtype for each in ranks}) > 1:
        raise mixed(folder, f"the partitions of {some(shapes, 2)} do not have the sizes that the model's file gives")
    found = {}
    for (name, shape), count, start, stride in zip(shapes.items(), counts, starts, strides, strict=False):
        if shares:
            pieces = [each[start : start + stride][: max(count - rank * stride, 0)] for rank, each in enumerate(ranks)]
        else:
            holders = range(bisect.bisect(ends, start), bisect.bisect_left(ends, start + count) + 1)
            firsts = {rank: start - (ends[rank] - len(ranks[rank])) for rank in holders}
            pieces = [ranks[rank][max(first, 0) : first + count] for rank, first in firsts.items()]
        if len(pieces) != 1:
            pieces = [torch.cat(pieces or [ranks[0][:0]], out=inputs.scratch.empty((count,), ranks[0].dtype))]
        found[name] = pieces[0].view(shape)
    return found


def _is_number(entry: str, value: Any) -> bool:
    return (
        (entry in NUMBERS or not value.ndim) if torch.is_tensor(value) else isinstance(value, int | float | str | None)
    )


def _facts(state: dict[str, Any]) -> tuple[set[str], float]:
    return set(state), float(state.get("step", 0))


def _first_names(tensors: dict[str, torch.Tensor]) -> list[str]:
    """Without the other names of tied weights, and what cannot have been trained."""
    first: dict[int, str] = {}
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.numel():
            first.setdefault(tensor.data_ptr(), name)
    return list(first.values())


def _rounds_to(master: torch.Tensor, weights: dict[str, torch.Tensor]) -> bool:
    """Whether the weights, end to end, are its copy. Some kernels round another way than torch."""
    counts = [each.numel() for each in weights.values()]
    if sum(counts) != master.numel():
        return False
    for part, weight in zip(master.detach().reshape(-1).split(counts), weights.values(), strict=True):
        eps, tiny = torch.finfo(weight.dtype).eps, torch.finfo(weight.dtype).tiny
        blocks = zip(part.split(1 << 22), weight.detach().reshape(-1).split(1 << 22), strict=True)
        if not all(torch.allclose(ours.to(its.dtype), its, eps, tiny, equal_nan=True) for ours, its in blocks):
            return False
    return True
