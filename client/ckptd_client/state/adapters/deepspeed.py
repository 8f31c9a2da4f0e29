"""What DeepSpeed keeps out of a module's sight. Where that would make a snapshot or a restore wrong, it is refused."""

import gc
import sys
import weakref
from collections.abc import Collection, Iterable
from typing import Any

import torch

from ckptd.errors import UnsupportedError, printable
from ckptd_client.runtime import _torch

_WORKING_WEIGHTS = ("bit16_groups", "bf16_groups", "fp16_groups")
"""Where DeepSpeed's optimizers list the weights that they overwrite from fp32 masters."""


def in_use() -> bool:
    """Whether DeepSpeed has set up its communication, as `initialize` and `zero.Init` do."""
    return getattr(sys.modules.get("deepspeed.comm.comm"), "cdb", None) is not None


def refuse_partitioned(tensors: Iterable[tuple[str, Any]]) -> None:
    """ZeRO-3 leaves a small parameter its shape, but that is only a copy which the next step replaces."""
    for path, tensor in tensors if in_use() else ():
        if "ds_id" in getattr(tensor, "__dict__", ()):
            raise _zero_3(path)


class LiveEngines:
    """Nothing leads from a module to its engine, so the process's objects are searched, as seldom as can be."""

    def __init__(self) -> None:
        self._engines: list[weakref.ref[Any]] = []
        self._harmless: set[str] = set()

    def alive(self) -> list[Any]:
        if not in_use():
            return []
        if not self._engines or any(engine() is None for engine in self._engines):
            kinds = _torch.loaded("deepspeed.runtime.engine", "DeepSpeedEngine")
            self._engines = [weakref.ref(each) for each in _instances(kinds)]
        return [engine for reference in self._engines if (engine := reference()) is not None]

    def are_accumulating(self) -> bool:
        """Whether an engine is between the micro-batches of a step, whose count and gradients are its own."""
        return any(engine.micro_steps % engine.gradient_accumulation_steps() for engine in self.alive())

    def refuse_hollow(self, empty: dict[str, torch.Tensor]) -> None:
        """Of these tensors of shape [0], those that stand for a weight in a ready-made state_dict of ZeRO-3."""
        if empty.keys() <= self._harmless:
            return
        hollow = {_torch.storage_identity(each) for each in _instances((torch.Tensor,)) if "ds_id" in vars(each)}
        for path, tensor in empty.items() if hollow else ():
            if _torch.storage_identity(tensor) in hollow or path.endswith(("weight", "bias")):
                raise _zero_3(path)
        self._harmless.update(empty)

    def splits_masters(self, restored: Collection[int]) -> bool:
        """Whether these tensors and items, by `id`, are only some of an engine's weights and their masters."""
        for wrapper in (engine.optimizer for engine in self.alive()):
            groups = next((vars(wrapper)[name] for name in _WORKING_WEIGHTS if name in dir(wrapper)), None)
            if not groups:
                continue
            masters = [each for group in wrapper.optimizer.param_groups for each in group["params"]]
            tied = [*(each for group in groups for each in group), *([wrapper] if id(wrapper) in restored else masters)]
            if len({id(each) in restored for each in tied}) > 1:
                return True
        return False


def refuse_optimizer(optimizer: Any, item: str) -> None:
    """ZeRO-3 takes the parameters out of its optimizer's groups between steps."""
    if not in_use():
        return
    partitioned = _torch.loaded("deepspeed.runtime.zero.stage3", "DeepSpeedZeroOptimizer_Stage3")
    emptied = isinstance(optimizer, torch.optim.Optimizer) and not any(
        group["params"] for group in getattr(optimizer, "param_groups", ())
    )
    if isinstance(optimizer, partitioned) or (
        emptied and any(w.optimizer is optimizer for w in _instances(partitioned))
    ):
        raise _zero_3(item)


def _instances(kinds: tuple[type, ...]) -> list[Any]:
    return [each for each in gc.get_objects() if issubclass(type(each), kinds)]


def _zero_3(path: str) -> UnsupportedError:
    return UnsupportedError(
        f"{printable(path)} belongs to DeepSpeed ZeRO-3, whose partitions ckptd cannot save or restore. "
        "Use the engine's save_checkpoint and load_checkpoint, or ZeRO stage 1 or 2"
    )
