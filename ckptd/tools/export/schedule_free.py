"""The weights that a schedule-free optimizer's `eval()` would put in place of those that it trains."""

from typing import Any

from ckptd.errors import UsageError, some
from ckptd.format.decoder import blaming
from ckptd.format.values import TENSOR_TAGS, tag_of
from ckptd.reading.catalog import Catalog, Source, names_in
from ckptd.tools.export.rearranging import Between
from ckptd.tools.export.request import CASTABLE


def evaluation_weights(catalog: Catalog, optimizer: str, weights: dict[str, Source]) -> dict[str, Source | Between]:
    """Those of `weights` that the item of that name has moved. They are given by the keys of their parameters."""
    item = catalog.items.get(optimizer)
    if not (item and item.kind == "optimizer" and item.type.startswith("schedulefree.")):
        raise UsageError(
            f"{catalog.snapshot} was saved while a schedule-free optimizer was in training mode, so its weights are "
            "not the ones to publish, and it lacks what would give those. Call optimizer.eval() before the save"
        )
    found: dict[str, Source | Between] = {}
    with blaming(f"the item {optimizer!r} of {catalog.snapshot} is malformed"):
        for tree, ranks in catalog.item(optimizer).versions:
            for group in tree["param_groups"][1:]:
                settings = names_in(group["settings"]) or {}
                for key in group["params"][1:] if settings.get("train_mode") else ():
                    state = names_in(tree["state"].get(key, {})) or {}
                    name = "x" if "x" in state else "z"
                    if key in weights and key not in found and tag_of(state.get(name)) in TENSOR_TAGS:
                        other = catalog.source(state[name][1], ranks)
                        a, b = other.tensor, weights[key].tensor
                        if a.shape != b.shape or a.dtype not in CASTABLE or b.dtype not in CASTABLE:
                            raise ValueError(f"the state of {some([key])} does not fit it")
                        found[key] = other if name == "x" else Between(weights[key], other, _weight(settings))
    return found


def _weight(settings: dict[str, Any]) -> float:
    momentum = float(settings["betas"][1] if "betas" in settings else settings["momentum"])  # [0] is the tuple's tag
    if not 0 < momentum <= 1:
        raise ValueError(f"its momentum is {momentum}")
    return 1 - 1 / momentum
