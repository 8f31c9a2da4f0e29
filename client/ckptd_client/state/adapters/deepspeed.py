"""DeepSpeed: its partitions as slices of the parameters, its master weights, and its counters."""

import functools
import gc
import inspect
import math
import sys
import weakref
from collections import UserDict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from ckptd.errors import UnsupportedError, printable
from ckptd_client.runtime import _torch
from ckptd_client.runtime.owners import census
from ckptd_client.runtime.slices import Slice
from ckptd_client.state.adapters.shown import Shown, stand_in
from ckptd_client.state.flat import Buffer, FlatOptimizer, Member
from ckptd_client.state.items import LiveItem, in_order
from ckptd_client.state.naming import modules_in
from ckptd_client.state.placement import Grid

_FLAT_GROUPS = {
    "DeepSpeedZeroOptimizer": ("bit16_groups", "bit16_groups_flat", "single_partition_of_fp32_groups"),
    "BF16_Optimizer": ("bf16_groups", "bf16_groups_flat", "fp32_groups_flat_partition"),
    "FP16_Optimizer": ("fp16_groups", "fp16_groups_flat", "fp32_groups_flat"),
}
"""Where each wrapper lists its groups' parameters, the buffers that those lie in, and this rank's masters."""
_STAGE_3, _UNFUSED = "DeepSpeedZeroOptimizer_Stage3", "FP16_UnfusedOptimizer"
_HOOK = "DeepSpeedEngine._create_module_forward_pre_hook."
COUNTERS = ("global_steps", "global_samples", "skipped_steps")
LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def in_use() -> bool:
    """Whether DeepSpeed has set up its communication, as `initialize` and `zero.Init` do."""
    return getattr(sys.modules.get("deepspeed.comm.comm"), "cdb", None) is not None


def counts_in_integers(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("deepspeed.ops.")


def refuse_partitioned(tensors: Iterable[tuple[str, Any]]) -> None:
    """ZeRO-3 leaves a small parameter its shape, but that is only a copy which the next step replaces."""
    for path, tensor in tensors if in_use() else ():
        if _is_partitioned(tensor):
            raise _outside_module(path)


class Adapter:
    def __init__(self) -> None:
        self._found: list[weakref.ref[Any]] = []
        self._census = 0
        self._harmless: set[str] = set()

    def show(self, shown: Shown) -> None:
        if not in_use():
            return
        items, kinds = shown.items, _torch.loaded("deepspeed.runtime.engine", "DeepSpeedEngine")
        engines, partitions = self._engines(items, kinds), _Partitions(shown)
        for index, item in enumerate(items):
            if item.kind == "module":
                items[index] = item._replace(value=shown.unwrap(item.value, kinds)[0])
                partitions.show(items[index])
        for engine in engines:
            _show_engine(shown, engine, partitions)
        shown.items = in_order(items)

    def refuse_hollow(self, empty: dict[str, torch.Tensor]) -> None:
        """Of these tensors of shape [0], those that stand for a weight in a ready-made state_dict of ZeRO-3."""
        if empty.keys() <= self._harmless:
            return
        hollow = {_torch.storage_identity(each) for each in _instances((torch.Tensor,)) if _is_partitioned(each)}
        for path, tensor in empty.items() if hollow else ():
            if _torch.storage_identity(tensor) in hollow or path.endswith(("weight", "bias")):
                raise _outside_module(path)
        self._harmless.update(empty)

    def _engines(self, items: list[LiveItem], kinds: tuple[type, ...]) -> list[Any]:
        """One for each model: that in the state, or else the last that was made for it."""
        given: list[Any] = [each.value for each in items if isinstance(each.value, kinds)]
        engines = [engine for each in items if each.kind == "module" for engine in _hooked(each.value)] + given
        known = {id(each) for engine in engines for each in (engine, engine.module, *_optimizers(engine))}
        if not engines or any(id(each.value) not in known for each in items if each.kind in ("module", "optimizer")):
            engines = self._search(kinds) + engines
        return list({id(engine.module): engine for engine in engines}.values())

    def _search(self, kinds: tuple[type, ...]) -> list[Any]:
        """Nothing leads from an optimizer or a layer to its engine, so the process's objects are searched."""
        if (count := census(kinds)) != self._census or not all(each() is not None for each in self._found):
            self._found = [weakref.ref(each) for each in _instances(kinds) if "optimizer" in vars(each)]
            self._census = count
        engines = (each() for each in self._found)
        alive = (each for each in engines if each is not None and not vars(each).get("_destroyed"))
        return sorted(alive, key=lambda each: getattr(vars(each).get("module_forward_pre_hook"), "id", math.inf))


def _hooked(module: nn.Module) -> list[Any]:
    """The engines of a whole model, oldest first. Unlike a search, this finds those that `gc.freeze` hides."""
    hooks = (each for each in _torch.forward_pre_hooks(module) if getattr(each, "__qualname__", "").startswith(_HOOK))
    return [inspect.getclosurevars(each).nonlocals["self"] for each in hooks]


class _Progress:
    def __init__(self, engine: Any) -> None:
        self._engine, wrapper = engine, vars(engine.optimizer)
        scaler = wrapper.get("loss_scaler") or wrapper.get("loss_scale_config")
        self._scaler = scaler if getattr(scaler, "dynamic", getattr(scaler, "dynamic_loss_scale", False)) else None
        self._autocast = wrapper.get("torch_autocast_gradscaler") or vars(engine).get("torch_autocast_z0_gradscaler")

    def counters(self) -> dict[str, Any]:
        engine, size = self._engine, self._engine.gradient_accumulation_steps()
        scale = {name: getattr(self._scaler, name) for name in LOSS_SCALE} if self._scaler else {}
        counts = {name: getattr(engine, name) for name in COUNTERS}
        counts |= {"grad_scaler": self._autocast.state_dict()} if self._autocast else {}
        return counts | {"micro_batches": [engine.micro_steps % size, size], "loss_scale": scale}

    def restore(self, counters: dict[str, Any], step: int) -> None:
        engine, size = self._engine, self._engine.gradient_accumulation_steps()
        for name, otherwise in zip(COUNTERS, (step, step * engine.train_batch_size(), 0), strict=True):
            setattr(engine, name, int(counters.get(name, otherwise)))
        # A step begins where the size divides this count, and another world size mostly comes with another size.
        done, saved_size = counters.get("micro_batches", (0, size))
        engine.micro_steps = engine.global_steps * size + (int(done) if saved_size == size else 0)
        for name in LOSS_SCALE if self._scaler and counters.get("loss_scale") else ():
            setattr(self._scaler, name, counters["loss_scale"][name])
        if self._autocast and counters.get("grad_scaler"):
            self._autocast.load_state_dict(counters["grad_scaler"])

    def is_accumulating(self) -> bool:
        told = vars(self._engine).get("_is_gradient_accumulation_boundary")  # as accelerate does
        return bool(self._engine.micro_steps % self._engine.gradient_accumulation_steps()) if told is None else not told


class _Partitions:
    """The stand-ins for ZeRO-3's parameters, which know their partitions even before there is an engine."""

    def __init__(self, shown: Shown) -> None:
        self._shown, self._slices, self._grids = shown, dict[int, Slice](), dict[object, Grid]()

    def show(self, item: LiveItem) -> None:
        for module in modules_in(item.value):
            for name, parameter in _torch.registered(module)[0].items():
                if _is_partitioned(parameter):
                    self._shown.parameters(module)[name] = self.of(parameter, item.name)

    def of(self, parameter: Any, item: str) -> Slice:
        if id(parameter) not in self._slices:
            part, shape, group = parameter.ds_tensor, tuple(parameter.ds_shape), parameter.ds_process_group
            if hasattr(part, "ds_quant_scale"):
                raise _refusal(item, "quantized weights")
            if part.final_location == "nvme":
                raise _refusal(item, "parameters on NVMe")
            if group not in self._grids:
                if len(ranks := dist.get_process_group_ranks(group or dist.group.WORLD)) != dist.get_world_size():
                    raise _refusal(item, "MiCS or model parallelism")
                self._grids[group] = Grid.of(ranks)
            placement, start, stop = self._grids[group].place(shape, (0, part.ds_numel or 1))
            is_bare = part.shape == (stop - start,) and not part.requires_grad
            local = part if is_bare else part.detach()[start:stop]
            self._slices[id(parameter)] = stand_in(local, shape, placement, parameter)
            self._shown.after_restore.append(functools.partial(_drop_gathered, parameter))
        return self._slices[id(parameter)]


class _Fragments(UserDict[str, torch.Tensor | None]):
    """ZeRO-1 and 2 give each parameter views of the optimizer's state, which would keep a save from deferring that.

    These are made when they are asked for, and so through the gate.
    """

    def __init__(self, views: dict[str, Any], optimizer: Optimizer, stepped: torch.Tensor, where: slice) -> None:
        state = optimizer.state.get(stepped, {})
        super().__init__({key: None if _torch.viewed(each) is state.get(key) else each for key, each in views.items()})
        self._optimizer, self._stepped, self._where = optimizer, stepped, where

    @classmethod
    def install(cls, optimizer: Optimizer, buffer: Buffer, member: Member) -> None:
        mapping = vars(member.parameter).get("_hp_mapping")
        if mapping and type(mapping.optim_fragment) is dict:
            where = slice(start := mapping.hp_fragment_address.start, start + mapping.hp_fragment_address.numel)
            mapping.optim_fragment = cls(mapping.optim_fragment, optimizer, buffer.stepped, where)

    def __getitem__(self, key: str) -> torch.Tensor:
        kept = self.data[key]
        return self._optimizer.state[self._stepped][key][self._where] if kept is None else kept

    def clear(self) -> None:
        self.data.clear()


def _drop_gathered(parameter: Any) -> None:
    """A copy, such as one below the persistence threshold, would outlast a restore. No other rank takes part."""
    if parameter.ds_status.name == "AVAILABLE":
        parameter.ds_active_sub_modules.clear()
        parameter.partition()
    parameter.ds_secondary_tensor = None


def _show_engine(shown: Shown, engine: Any, partitions: _Partitions) -> None:
    items, own, optimizers = shown.items, _parameter_ids(engine.module), set(map(id, _optimizers(engine)))
    held = {
        index: own if each.value is engine.module else _parameter_ids(each.value)
        for index, each in enumerate(items)
        if each.kind == "module"
    }
    modules = [index for index, parameters in held.items() if not own.isdisjoint(parameters)]
    stepping = [i for i, each in enumerate(items) if id(each.value) in optimizers]
    concerned, obstacle = modules + stepping, _obstacle(engine)
    if concerned and obstacle:
        raise _refusal(items[concerned[0]].name, obstacle)
    if not concerned and (obstacle or type(engine.optimizer).__name__ == _STAGE_3):
        return
    # Otherwise a plain value may still hold its parameters, whose masters a restore must fill.
    for index in modules:  # data parallelism keeps them equal, or they are slices
        if own >= held[index]:
            items[index] = items[index]._replace(replicated=True)
    if not optimizers:
        return
    inner = vars(engine.optimizer).get("optimizer", engine.optimizer)
    buffers = {id(each.stepped): each for each in _buffers(engine.optimizer, partitions)}
    for buffer in buffers.values():
        shown.mastered |= {id(member.parameter): (member, buffer.elements) for member in buffer.members}
        for member in (each for each in buffer.members if type(each.parameter) is nn.Parameter):
            _Fragments.install(inner, buffer, member)
            if member.placement.is_sharded:
                shown.shares[id(member.parameter)] = member.share().as_parameter()
    stepped = [list(group["params"]) for group in inner.param_groups]
    if type(engine.optimizer).__name__ == _STAGE_3:  # which empties the groups between steps
        stepped = [[] for _ in stepped]
        for number, masters in enumerate(engine.optimizer.fp32_partitioned_groups_flat):
            stepped[engine.optimizer.sub_group_to_group_id[number]].append(masters)
        for group, masters in zip(inner.param_groups, stepped, strict=True):
            shown.swap(group, "params", masters)
        shown.after_restore.append(functools.partial(_empty_groups, inner))
    for index in stepping:
        optimizer = FlatOptimizer(inner, stepped, buffers, _Progress(engine), _optimizers(engine))
        # There, a rank keeps momentum for the whole of each matrix that it has a part of.
        if type(engine.optimizer).__name__ == "DeepSpeedZeroOptimizer" and "muon" in type(inner).__name__.lower():
            optimizer.show(divided=False)
        items[index] = items[index]._replace(kind="optimizer", value=optimizer, replicated=optimizer.divided)


def _empty_groups(optimizer: Optimizer) -> None:
    """A `load_state_dict` makes new groups, whose buffers the step of any other would step too."""
    for group in optimizer.param_groups:
        group["params"] = []


def _buffers(wrapper: Any, partitions: _Partitions) -> Iterable[Buffer]:
    kind, everyone = type(wrapper).__name__, list(range(dist.get_world_size()))
    if kind == _STAGE_3:
        for parameters, masters in zip(wrapper.fp16_groups, wrapper.fp32_partitioned_groups_flat, strict=True):
            members, start = [], 0
            for each in parameters:
                shown = partitions.of(each, "the optimizer")
                members.append(Member(shown, shown.placement, start, start + shown.local.numel()))
                start += each.ds_tensor.ds_numel
            yield Buffer(masters, masters.detach(), members)
    elif kind == _UNFUSED:
        grid = Grid.of(replicas=everyone)
        for parameters, copies in zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True):
            for each, master in zip(parameters, copies, strict=True):
                yield Buffer(master, master.detach(), [Member(each, *grid.place(tuple(each.shape), (0, 1)))])
    elif kind in _FLAT_GROUPS:
        groups = zip(*(getattr(wrapper, name) for name in _FLAT_GROUPS[kind]), strict=True)
        for number, (parameters, working, masters) in enumerate(groups):
            grid = Grid.of(replicas=everyone)
            if kind != "FP16_Optimizer":
                grid = Grid.of(dist.get_process_group_ranks(wrapper.real_dp_process_group[number] or dist.group.WORLD))
            flats = ((each.storage_offset() - working.storage_offset(), len(masters) or 1) for each in parameters)
            members = [Member(each, *grid.place(tuple(each.shape), next(flats))) for each in parameters]
            yield Buffer(masters, masters.detach(), members)


def _obstacle(engine: Any) -> str | None:
    wrapper = engine.optimizer
    kind, attributes = type(wrapper).__name__, vars(wrapper) if wrapper is not None else {}
    features = {
        "pipeline parallelism": engine.pipeline_parallelism,
        "expert parallelism": engine.has_moe_layers,
        "tensor parallelism": engine.mp_world_size > 1 or engine.autotp_size() > 1,
        "optimizer state on NVMe": attributes.get("swap_optimizer"),
        "an offload ratio below 1": attributes.get("backup_optimizer"),
        "offload_states in force": attributes.get("offloaded_states"),
        kind: isinstance(attributes.get("optimizer"), Optimizer)
        and _optimizers(engine)
        and kind not in (*_FLAT_GROUPS, _STAGE_3, _UNFUSED),
    }
    return next((name for name, is_there in features.items() if is_there), None)


def _optimizers(engine: Any) -> list[Any]:
    """What a user may call the engine's optimizer. An engine for inference has none."""
    if engine.basic_optimizer is None or type(engine.basic_optimizer).__name__ == "DummyOptim":
        return []
    return [engine.optimizer, engine.basic_optimizer, vars(engine.optimizer).get("optimizer", engine.optimizer)]


def _refusal(item: str, feature: str) -> UnsupportedError:
    return UnsupportedError(
        f"{item} belongs to DeepSpeed with {feature}, which ckptd cannot save or restore. "
        "Use the engine's save_checkpoint and load_checkpoint"
    )


def _parameter_ids(root: nn.Module) -> set[int]:
    return {id(each) for module in modules_in(root) for each in _torch.registered(module)[0].values()} - {id(None)}


def _is_partitioned(tensor: Any) -> bool:
    return "ds_id" in getattr(tensor, "__dict__", ())


def _instances(kinds: tuple[type, ...]) -> list[Any]:
    return [each for each in gc.get_objects() if issubclass(type(each), kinds)]


def _outside_module(path: str) -> UnsupportedError:
    return UnsupportedError(
        f"{printable(path)} belongs to DeepSpeed ZeRO-3, which keeps its values elsewhere. "
        "Put the engine itself in the state, and not its parameters or a state_dict"
    )
