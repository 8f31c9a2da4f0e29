"""A Lightning checkpoint as a snapshot's items, and back. The weights and optimizers get items of their own, so that
`ckptd export` and `load_into` find them as in any other run."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from ckptd.errors import UnsupportedError
from ckptd.format import configs
from ckptd_client.save.walk.collector import Collector
from ckptd_client.state.placement import Placements

WITHOUT_OPTIMIZERS = ("model", "lightning")
LEFT_OUT = "ckptd_left_out"
OWN = "ckptd"
"""The entry for what ckptd adds to a checkpoint."""
WRAPPED = "ckptd_wrapped_names"
"""A live module is stored under bare names. This entry has the keys that differ, as those below `torch.compile` do."""

_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
_CONTAINER_TYPES = ("hparams_type", "datamodule_hparams_type")


def split(checkpoint: Mapping[str, Any], module: nn.Module) -> dict[str, Any]:
    """The checkpoint is stored as the hooks left it, and not read from the live objects: one that averages weights
    has put the average in `state_dict`, and the weights in training elsewhere."""
    rest = {key: value for key, value in checkpoint.items() if key not in _CONTAINER_TYPES}
    model = copy.copy(rest.pop("state_dict", {}))
    # Only what is marked as trainable is checked for NaN.
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if parameter.requires_grad and isinstance(saved := model.get(name), torch.Tensor) and saved.is_floating_point():
            model[name] = saved.detach().requires_grad_()
    optimizers = optimizer_items(rest.get("optimizer_states", ()))
    if "optimizer_states" in rest:
        rest["optimizer_states"] = list(optimizers)
    for key in _HYPERPARAMETERS:
        if (given := rest.get(key)) is not None and not (_is_config(given) and _is_storable(given)):
            rest[key] = {name: value for name, value in given.items() if _is_storable(value)}
            rest[f"{LEFT_OUT}_{key}"] = [str(name) for name in given if name not in rest[key]]
    return {"model": model, **optimizers, "lightning": rest}


def optimizer_items(optimizers: Iterable[Any]) -> dict[str, Any]:
    return {f"optimizer_{index}" if index else "optimizer": each for index, each in enumerate(optimizers)}


def left_out(state: Mapping[str, Any]) -> list[str]:
    """The hyperparameters that only pickle could store. A resume needs none of them."""
    return [name for key in _HYPERPARAMETERS for name in state["lightning"].get(f"{LEFT_OUT}_{key}", ())]


def join(state: Mapping[str, Any]) -> dict[str, Any]:
    checkpoint = dict(state["lightning"])
    checkpoint[LEFT_OUT] = checkpoint.get(f"{LEFT_OUT}_hyper_parameters", [])
    for key, kind in zip(_HYPERPARAMETERS, _CONTAINER_TYPES, strict=True):
        if configs.is_config(checkpoint.get(key)):
            checkpoint[kind] = type(checkpoint[key])
    checkpoint["state_dict"] = model = state["model"]
    model.update({name: value.detach() for name, value in model.items() if isinstance(value, torch.Tensor)})
    if keys := checkpoint.pop(WRAPPED, None):
        model.update({keys.get(name, name): model.pop(name) for name in list(model)})
    names = checkpoint.pop("optimizer_states", None)
    if names is not None and all(name in state for name in names):
        checkpoint["optimizer_states"] = [state[name] for name in names]
    return checkpoint


def _is_config(value: Any) -> bool:
    return type(value) is configs.Unbuilt or configs.is_config(value)


def _is_storable(value: Any) -> bool:
    try:
        Collector(Placements(), solo=True).encode(value, "")
    except UnsupportedError:
        return False
    return True
