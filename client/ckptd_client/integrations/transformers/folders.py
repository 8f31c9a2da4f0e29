"""The Trainer's `checkpoint-N` folders: pointers, or ordinary checkpoints from before ckptd."""

import os
from typing import Any, NamedTuple

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import TrainerState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from ckptd_client.integrations.common.folders import POINTER, Folders
from ckptd_client.integrations.common.pointers import Checkpoint, Pointer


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


def folders_in(top: str) -> Folders:
    return Folders(top, f"{PREFIX_CHECKPOINT_DIR}-")
