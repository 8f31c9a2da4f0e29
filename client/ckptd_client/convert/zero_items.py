"""DeepSpeed's checkpoint as the items that a live engine is saved as."""

from typing import Any

import torch
from torch import nn

from ckptd_client.convert.files.partitions import Divided
from ckptd_client.convert.files.zero import Zero
from ckptd_client.convert.items import bare_names, without_wrappers
from ckptd_client.convert.named_optimizers import ImportedModule, ImportedOptimizer
from ckptd_client.state.flat import FlatOptimizer


class _Counted:
    """The `Progress` of an engine that is only ever saved."""

    def __init__(self, counters: dict[str, Any]) -> None:
        self._counters = counters

    def counters(self) -> dict[str, Any]:
        return self._counters

    def restore(self, counters: dict[str, Any], step: int) -> None:
        self._counters = counters

    def is_accumulating(self) -> bool:
        return False


def engine_items(zero: Zero, notes: list[str], keep_names: bool) -> dict[str, Any]:
    """`model`, and `optimizer` if there is one."""
    weights = zero.weights if keep_names else without_wrappers(zero.weights, "model", notes)
    saved = zero.optimizer
    if not isinstance(saved, Divided):
        return {"model": weights} | ({"optimizer": saved} if saved else {})
    names = {name: name for name in zero.weights} if weights is zero.weights else bare_names(zero.weights)
    trained, made = {id(zero.weights[name]) for name in saved.masters}, dict[int, nn.Parameter]()
    model = ImportedModule(weights)
    for name, value in zero.weights.items():
        is_state = name in zero.buffers or name.endswith("_extra_state")
        if type(value) is torch.Tensor and (id(value) in trained or not is_state):
            model.weights[names[name]] = made.setdefault(id(value), nn.Parameter(value, id(value) in trained))
    parameters = {name: model.parameter(names[name]) for name in saved.masters}
    inner = ImportedOptimizer({"state": saved.state, "param_groups": saved.param_groups}, parameters)
    optimizer = FlatOptimizer(inner, [group["params"] for group in inner.param_groups], {}, _Counted(zero.counters))
    optimizer.masters = {id(parameters[name]): master for name, master in saved.masters.items()}
    return {"model": model, "optimizer": optimizer}
