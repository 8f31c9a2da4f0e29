"""Which items a file's contents become, and what they and their tensors are called. Every renaming is noted."""

import re
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch

from ckptd.errors import UnsupportedError, UsageError, printable, some
from ckptd.format import limits
from ckptd_client.convert import lightning_items
from ckptd_client.convert.files.inputs import Inputs, shown
from ckptd_client.runtime._torch import PARALLEL, PRIVATE_WRAPPERS
from ckptd_client.state.optimizers import is_optimizer_state


def is_weights(value: Any) -> bool:
    """Whether `value` looks like a module's state_dict."""
    return (
        isinstance(value, dict)
        and any(isinstance(each, torch.Tensor) for each in value.values())
        and all(isinstance(key, str) for key in value)
        and (hasattr(value, "_metadata") or all(_is_weight(key, each) for key, each in value.items()))
    )


def is_lightning(value: Any) -> bool:
    return isinstance(value, dict) and "pytorch-lightning_version" in value


def unwrapped(saved: Any) -> tuple[Any, str]:
    """A state that was saved under one name, like the `{"app": state}` of DCP's tutorial, and that name."""
    if isinstance(saved, dict) and len(saved) == 1:
        ((name, inner),) = saved.items()
        if isinstance(inner, dict) and not is_weights(inner) and any(map(is_weights, inner.values())):
            return inner, str(name)
    return saved, ""


def into_items(saved: Any, inputs: Inputs, item: str | None, keep_names: bool) -> dict[str, Any]:
    if isinstance(saved, dict) and not saved:
        raise UsageError(f"{shown(inputs.path)} holds nothing to import")
    if item is not None or not isinstance(saved, dict) or is_optimizer_state(saved):
        state = {item if item is not None else "optimizer" if is_optimizer_state(saved) else "value": saved}
    elif is_lightning(saved) and not keep_names:
        state = lightning_items.split(saved, torch.nn.Module())
        inputs.notes.append(f"a Lightning checkpoint, so its items are those of a Lightning run: {some(state)}")
        # Lightning saves no wrapper around its module, and wants every key back as it was.
        old, state["model"] = state["model"], without_wrappers(state["model"], "model", inputs.notes, parallel=False)
        if state["model"] is not old:
            keys = zip(state["model"], old, strict=True)
            state["lightning"][lightning_items.WRAPPED] = {bare: key for bare, key in keys if bare != key}
        return state
    else:
        state = entries(saved, inputs.notes, keep_names)
    if keep_names:
        return state
    return {name: without_wrappers(value, name, inputs.notes) for name, value in state.items()}


def bare_names(names: Iterable[str], *, parallel: bool = True) -> dict[str, str]:
    """Each name without its wrappers.

    With no model to look at, `module` counts as a wrapper only where all names begin with it, and only once: a
    restore can still drop one more, but cannot put one back. In an AveragedModel the first `module` is a real child.
    Unless the model may have been `parallel`, every `module` is.
    """
    parts = {name: name.split(".") for name in names}
    parts = {
        name: [part for part in each[:-1] if part not in PRIVATE_WRAPPERS] + each[-1:] for name, each in parts.items()
    }
    depth = int("n_averaged" in parts)
    inner = [each for name, each in parts.items() if name != "n_averaged"]
    if parallel and all(each[:-1][: depth + 1] == [PARALLEL] * (depth + 1) for each in inner):
        for each in inner:
            del each[0]
    return {name: ".".join(each) for name, each in parts.items()}


def _is_weight(key: Any, value: Any) -> bool:
    return isinstance(key, str) and (isinstance(value, torch.Tensor) or key.endswith("_extra_state"))


def _is_layers(key: Any, saved: dict[Any, Any]) -> bool:
    """Whether an entry is surely a layer's: a quantized one also has tuples and dtypes, and "mAP@0.5" is a score."""
    layer, value = key.rpartition(".")[0] if isinstance(key, str) else "", saved[key]
    if layer and isinstance(versions := getattr(saved, "_metadata", None), dict) and layer in versions:
        return True
    return isinstance(value, torch.Tensor) and value.ndim > 0 and bool(re.fullmatch(r"[\w.-]+", layer))


def entries(saved: dict[Any, Any], notes: list[str], keep_names: bool) -> dict[str, Any]:
    # Beside weights there may be more, as after `state_dict["epoch"] = 3`.
    if is_weights(saved) or any(_is_layers(key, saved) for key in saved):
        weights = OrderedDict(
            (key, value) for key, value in saved.items() if _is_weight(key, value) or _is_layers(key, saved)
        )
        vars(weights).update(getattr(saved, "__dict__", {}))
        found = [("the weights", "model", weights)]
        saved = {key: value for key, value in saved.items() if key not in weights}
        outer = ""
    else:
        saved, outer = (saved, "") if keep_names else unwrapped(saved)
        found = []
    found += [
        (f"{outer}/{key}" if outer else str(key), _item_name(key, keep_names), each) for key, each in saved.items()
    ]
    owners: dict[str, str] = {}
    for old, new, _ in found:
        if new in owners:
            way_out = "--item NAME" if keep_names else "--keep-names or --item NAME"
            raise UnsupportedError(f"{some([owners[new], old])} would both be the item {new!r}; import with {way_out}")
        owners[new] = old
    if renamed := [f"{old} -> {new}" for new, old in owners.items() if old not in (new, "the weights")]:
        notes.append(f"renamed items (--keep-names to avoid it): {some(renamed, 20)}")
    return {new: value for _, new, value in found}


def _item_name(key: Any, keep_names: bool) -> str:
    name = printable(str(key)).replace("/", "_").encode()[: limits.NAME].decode(errors="ignore") or "_"
    return name if keep_names else "model" if name == "state_dict" else re.sub(r"(?<=.)_state_dict$", "", name)


def without_wrappers(value: Any, item: str, notes: list[str], *, parallel: bool = True) -> Any:
    if not is_weights(value):
        return value
    names, owners = bare_names(value, parallel=parallel), dict[str, str]()
    for old, new in names.items():
        if owners.setdefault(new, old) != old:
            raise UnsupportedError(
                f"{some([owners[new], old])} in {item} would both be {printable(new)} without their wrapper names; "
                "import with --keep-names"
            )
    changed = [f"{old} -> {new}" for old, new in names.items() if old != new]
    if not changed:
        return value
    notes.append(f"dropped wrapper names in {item} (--keep-names to avoid it): {some(changed, 2)}")
    bare: Any = OrderedDict((new, value[old]) for old, new in names.items())
    if isinstance(versions := getattr(value, "_metadata", None), dict):
        bare._metadata = _versions(versions, names)
    return bare


def _versions(versions: dict[Any, Any], names: dict[str, str]) -> dict[str, Any]:
    """The versions of the layers that hold tensors, and of those above them, under their new names."""
    renamed: dict[str, Any] = {}
    for old, new in names.items():
        before, after = old.split(".")[:-1], new.split(".")[:-1]
        while True:
            if ".".join(before) in versions:
                renamed.setdefault(".".join(after), versions[".".join(before)])
            if not after:
                break
            while before.pop() != after[-1]:
                pass
            after.pop()
    return renamed
