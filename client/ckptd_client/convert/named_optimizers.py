"""Storing an optimizer whose file names its parameters as a live one is stored, so that its state follows the names."""

from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from ckptd_client.convert.items import bare_names, is_weights
from ckptd_client.state.optimizers import is_optimizer_state


class ImportedModule(nn.Module):
    def __init__(self, weights: dict[str, Any]) -> None:
        super().__init__()
        self.weights = OrderedDict(weights)
        vars(self.weights).update(getattr(weights, "__dict__", {}))

    def state_dict(self, *_: Any, **__: Any) -> Any:
        return self.weights

    def parameter(self, name: str) -> nn.Parameter:
        tensor = self.weights[name]
        if not isinstance(tensor, nn.Parameter):
            self.weights[name] = nn.Parameter(tensor, tensor.is_floating_point() or tensor.is_complex())
        return self.weights[name]  # type: ignore[no-any-return]


class ImportedOptimizer(torch.optim.Optimizer):
    def __init__(self, saved: dict[str, Any], parameters: dict[Any, nn.Parameter]) -> None:
        groups = [group | {"params": [parameters[key] for key in group["params"]]} for group in saved["param_groups"]]
        state = {parameters.get(key, key): each for key, each in saved["state"].items()}
        # As unpickling does it. The constructor would import the compiler, which takes seconds.
        self.__setstate__({"defaults": {}, "state": state, "param_groups": groups})


def tie_optimizers(state: dict[str, Any], notes: list[str], keep_names: bool) -> None:
    """Replace each such optimizer in `state`, and its model, with a stand-in."""
    models = {item: value for item, value in state.items() if is_weights(value)}
    optimizers = {item: value for item, value in state.items() if is_optimizer_state(value)}
    for item, saved in optimizers.items():
        names = _parameter_names(saved)
        bare = names if keep_names else dict(zip(names, bare_names(names.values()).values(), strict=False))
        fits = {model: each for model in models for each in (names, bare) if _fits(saved, each, models[model])}
        owner = next(iter(fits)) if len(fits) == 1 else "model" if len(optimizers) == 1 else None
        if owner not in fits or saved.keys() != {"state", "param_groups"}:
            reason = "its names do not single out a model in the file" if names else "the file does not name them"
            notes.append(
                f"{item} will be matched with its parameters by position, since {reason}: "
                "restore it into an optimizer that has them in the same order"
            )
            continue
        if not isinstance(state[owner], ImportedModule):
            state[owner] = ImportedModule(models[owner])
        state[item] = ImportedOptimizer(saved, {key: state[owner].parameter(name) for key, name in fits[owner].items()})
        notes.append(f"{item} will be matched with the parameters of {owner} by name")


def _parameter_names(saved: dict[str, Any]) -> dict[Any, str]:
    """By their keys in the state. Empty unless each has a name of its own."""
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    names = [name for group in saved["param_groups"] for name in group.get("param_names") or group["params"]]
    usable = all(isinstance(name, str) for name in names) and all(isinstance(key, str | int) for key in keys)
    return dict(zip(keys, names, strict=True)) if usable and len(keys) == len(names) == len(set(names)) else {}


def _fits(saved: dict[str, Any], names: dict[Any, str], weights: dict[str, Any]) -> bool:
    def fits(key: Any, weight: Any) -> bool:
        state = saved["state"].get(key)
        moments = [state.get(name) for name in ("exp_avg", "momentum_buffer")] if isinstance(state, dict) else []
        return (
            isinstance(weight, torch.Tensor)
            and weight.layout is torch.strided
            and all(each.shape == weight.shape for each in moments if isinstance(each, torch.Tensor))
        )

    count = sum(len(group["params"]) for group in saved["param_groups"])
    return 0 < count == len(names) and all(fits(key, weights.get(name)) for key, name in names.items())
