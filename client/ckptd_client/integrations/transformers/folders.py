"""The Trainer's `checkpoint-N` folders: pointers, or ordinary checkpoints from before ckptd."""

import contextlib
import os
import re
from typing import Any, NamedTuple

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import TrainerState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from ckptd.errors import DamageError
from ckptd.format import keys
from ckptd.repository.snapshot import Snapshot
from ckptd_client.integrations.common.checkpoints import Checkpoints
from ckptd_client.integrations.common.pointers import Checkpoint, Pointer

POINTER = "ckptd.json"


class Found(NamedTuple):
    """What `resume_from_checkpoint` means."""

    folder: str | None
    pointer: Pointer | None
    ordinary_step: int | None
    """If the folder is a checkpoint of the Trainer's own."""
    named: bool
    """No other checkpoint will do. Scripts find the newest folder and pass its path, which is no such choice."""
    any_newest: bool
    """Whichever checkpoint is the newest will do."""


def find(top: str, wish: Any) -> Found:
    newest = get_last_checkpoint(top) if os.path.isdir(top) else None  # type: ignore[no-untyped-call]
    folder = newest if wish is True else os.fspath(wish)
    if folder is None:
        return Found(None, None, None, named=False, any_newest=True)
    named = not newest or os.path.realpath(folder) != os.path.realpath(newest)
    pointer, state = Checkpoint(folder, POINTER).read(), os.path.join(folder, TRAINER_STATE_NAME)
    step = TrainerState.load_from_json(state).global_step if not pointer and os.path.isfile(state) else None
    unfinished = not named and not pointer and step is None
    return Found(folder, pointer, step, named, any_newest=wish is True or unfinished)


def checkpoint_of(top: str, step: int) -> Checkpoint:
    return Checkpoint(os.path.abspath(os.path.join(top, f"{PREFIX_CHECKPOINT_DIR}-{step}")), POINTER)


def adopt(checkpoints: Checkpoints, top: str, resumed: Snapshot) -> None:
    """Give a folder back to each snapshot that has lost its own, so that the limit and the best model cover it."""
    snapshots = checkpoints.repository.history(resumed.run).snapshots
    for step, snapshot in {each.step: each for each in snapshots if each.lineage == resumed.lineage}.items():
        if not (checkpoint := checkpoint_of(top, step)).exists():
            checkpoints.adopt(checkpoint, snapshot)


def rotate(checkpoints: Checkpoints, top: str, limit: int, spared: set[str | None]) -> None:
    """Apply `save_total_limit`. The Trainer's own way deletes at once, before the new snapshot has committed."""
    if limit <= 0:
        return
    kept = {os.path.abspath(path) for path in spared if path}
    others = [each for each in _checkpoints_in(top) if each.path not in kept and not checkpoints.deleter.is_going(each)]
    for checkpoint in sorted(others, key=_age)[: max(0, len(others) + len(kept) - max(limit, len(kept)))]:
        checkpoints.remove(checkpoint)


def _checkpoints_in(top: str) -> list[Checkpoint]:
    """In the order of their steps."""
    names = os.listdir(top) if os.path.isdir(top) else []
    steps = [int(found[1]) for name in names if (found := re.fullmatch(rf"{PREFIX_CHECKPOINT_DIR}-([0-9]+)", name))]
    return [each for step in sorted(steps) if os.path.isdir((each := checkpoint_of(top, step)).path)]


def _age(checkpoint: Checkpoint) -> tuple[int, str, int]:
    """The order of saving, which after a rollback is not that of the steps. Ordinary checkpoints come first."""
    with contextlib.suppress(DamageError):
        if pointer := checkpoint.read():
            return keys.order(pointer.id)
    return 0, "", 0
