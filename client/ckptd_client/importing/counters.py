"""How many steps and epochs were complete when a file was saved."""

import contextlib
import math
from typing import Any

from ckptd_client.importing.layout import is_lightning, is_optimizer, unwrapped

_STEPS = ("global_step", "global_steps", "step", "steps", "iteration", "iter", "iter_num", "num_updates", "num_steps")
_EPOCHS = ("epoch", "current_epoch", "last_epoch")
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


def _find(saved: dict[Any, Any], names: tuple[str, ...]) -> tuple[int | None, str]:
    sections = {"": saved} | {f"{name}/": saved[name] for name in _SECTIONS if isinstance(saved.get(name), dict)}
    for prefix, section in sections.items():
        for name in names:
            if (count := _count(section.get(name))) is not None:
                return count, repr(prefix + name)
    return None, ""


def _count(value: Any) -> int | None:
    number = value.item() if math.prod(getattr(value, "shape", (0,))) == 1 else value
    return int(number) if type(number) in (int, float) and 0 <= number <= 2**53 else None


def _optimizer_steps(saved: dict[Any, Any]) -> int | None:
    states = [state for each in (saved, *saved.values()) if is_optimizer(each) for state in each["state"].values()]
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
