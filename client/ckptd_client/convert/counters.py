"""How many steps and epochs were complete when a file was saved, and its loss."""

import contextlib
import math
from typing import Any

from ckptd.errors import some
from ckptd_client.convert.items import is_lightning, unwrapped
from ckptd_client.state.optimizers import is_optimizer_state

_STEPS = ("global_step", "global_steps", "step", "steps", "iteration", "iter", "iter_num", "num_updates", "num_steps")
_EPOCHS = ("epoch", "current_epoch", "last_epoch")
_LOSSES = ("loss", "train_loss", "val_loss")
_SECTIONS = ("train_state", "trainer_state", "meta")


def counters(saved: Any, notes: list[str], step: int | None, epoch: int | None) -> tuple[int, int | None]:
    """Those that were given, or else the file's."""
    saved = unwrapped(saved)[0] if isinstance(saved, dict) else {}
    if step is None:
        step, source = _find(saved, _STEPS)
        if step is None:
            step, source = _optimizer_steps(saved), "the optimizer's count"
        if step is None:
            notes.append("the file does not say its step, so it is 0; set it with --step")
        elif not is_lightning(saved):
            notes.append(f"took {source} as the number of complete steps, {step}; if it is not, pass --step")
    if epoch is None and is_lightning(saved):
        epoch = _lightning_epochs(saved)
    elif epoch is None:
        epoch, source = _find(saved, _EPOCHS)
        if epoch is not None:
            notes.append(
                f"took {source} as the number of complete epochs, {epoch}; "
                f"if it is the index of the last one, pass --epoch {epoch + 1}"
            )
    return step or 0, epoch


def take_records(state: dict[str, Any], step: int, epoch: int | None, notes: list[str]) -> dict[str, float]:
    """Remove the items that a snapshot records by itself, and return those that are metrics.

    A script reads them from `Restored`, so as items they would be left over at its resume.
    """
    numbers = {name: number for name in _STEPS + _EPOCHS + _LOSSES if (number := _number(state.get(name))) is not None}
    if len(numbers) == len(state):  # a snapshot needs an item
        return {}
    taken = []
    for own, names, count in (("step", _STEPS, step), ("epoch", _EPOCHS, epoch)):
        name = next((name for name in names if _count(numbers.get(name)) is not None), None)
        # Under another name, a number that was overridden may mean something else, such as the steps planned.
        if name and (numbers[name] == count or (name == own and numbers[name] % 1 == 0)):
            taken.append(name)
    metrics = {name: numbers[name] for name in _LOSSES if name in numbers}
    if taken := taken + list(metrics):
        notes.append(
            f"stored {some(taken)} as the snapshot's step, epoch or metrics; to have items as well, pass --keep-names"
        )
    for name in taken:
        del state[name]
    return metrics


def _find(saved: dict[Any, Any], names: tuple[str, ...]) -> tuple[int | None, str]:
    sections = {"": saved} | {f"{name}/": saved[name] for name in _SECTIONS if isinstance(saved.get(name), dict)}
    for prefix, section in sections.items():
        for name in names:
            if (count := _count(section.get(name))) is not None:
                return count, repr(prefix + name)
    return None, ""


def _number(value: Any) -> float | None:
    number = value.item() if hasattr(type(value), "item") and math.prod(value.shape) == 1 else value
    return number if type(number) is float or (type(number) is int and abs(number) <= 2**53) else None


def _count(value: Any) -> int | None:
    number = _number(value)
    return int(number) if number is not None and 0 <= number <= 2**53 else None


def _optimizer_steps(saved: dict[Any, Any]) -> int | None:
    optimizers = filter(is_optimizer_state, (saved, *saved.values()))
    states = [state for each in optimizers for state in each["state"].values()]
    counts = [_count(state.get("step")) for state in states if isinstance(state, dict)]
    return max((count for count in counts if count is not None), default=None)


def _lightning_epochs(saved: dict[Any, Any]) -> int | None:
    """Lightning's `epoch` is the index of the one that it is in, even when it saves at that epoch's end."""
    with contextlib.suppress(LookupError, TypeError):
        loop = saved["loops"]["fit_loop"]
        batches = loop["epoch_loop.batch_progress"]
        if batches["is_last_batch"] and batches["current"]["processed"] == batches["current"]["ready"] > 0:
            return _count(loop["epoch_progress"]["current"]["started"])
    return _count(saved.get("epoch"))
