"""The Trainer's `checkpoint-N` folders: pointers, or ordinary checkpoints from before ckptd."""

import os
from typing import Any, NamedTuple

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import TrainerState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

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
    """A folder that a killed job left half made stands for the newest checkpoint, and hides none before it."""
    folders = folders_in(top)
    newest_first = [folders.of(number).path for number in reversed(folders.numbers())]
    if wish is not True:
        folder = os.fspath(wish)
        named = not newest_first or os.path.realpath(folder) != os.path.realpath(newest_first[0])
        if (held := _held_in(folder)) or named:
            return Found(folder, *held or (None, None), named=named, any_newest=False)
    for folder in newest_first:
        if held := _held_in(folder):
            return Found(folder, *held, named=False, any_newest=True)
    return Found(None, None, None, named=False, any_newest=True)


def _held_in(folder: str) -> tuple[Pointer | None, int | None] | None:
    if pointer := Checkpoint(folder, POINTER).read():
        return pointer, None
    state = os.path.join(folder, TRAINER_STATE_NAME)  # which the Trainer writes last
    return (None, TrainerState.load_from_json(state).global_step) if os.path.isfile(state) else None


def folders_in(top: str) -> Folders:
    return Folders(top, f"{PREFIX_CHECKPOINT_DIR}-")
