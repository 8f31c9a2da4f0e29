"""What one call of `train` loads: the checkpoint that it resumes from, and at its end the best model."""

import functools
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import TrainOutput

from ckptd_client.integrations.common.checkpoints import Checkpoints
from ckptd_client.integrations.common.folders import POINTER
from ckptd_client.integrations.common.pointers import Checkpoint, Pointer
from ckptd_client.integrations.common.resuming import ACCUMULATED, Chosen, resume
from ckptd_client.integrations.transformers.contents import TRAINER_STATE
from ckptd_client.integrations.transformers.deepspeed import left_unloaded
from ckptd_client.integrations.transformers.folders import Found, find, folders_in
from ckptd_client.integrations.transformers.step import Step
from ckptd_client.integrations.transformers.weights import Weights
from ckptd_client.state import rng

log = logging.getLogger("ckptd")

_Train = Callable[[str | None], TrainOutput]
"""The Trainer's own, given the folder to resume from."""


class Loading:
    def __init__(self, trainer: Trainer, checkpoints: Checkpoints, weights: Weights, step: Step) -> None:
        self._trainer, self._checkpoints, self._weights, self._step = trainer, checkpoints, weights, step
        self.chosen: Chosen | None = None
        """None at a fresh start, and where the Trainer resumes from a checkpoint of its own."""
        self._streams: Any = None

    def train(self, train: _Train, wish: Any, *, with_holds: bool) -> TrainOutput:
        """`wish` is `resume_from_checkpoint`. The training runs within `resume`, which tries again after damage."""
        if not wish:
            return train(None)
        checkpoints, top = self._checkpoints, str(self._trainer.args.output_dir)
        found = checkpoints.from_rank_0(lambda: find(top, wish), Found)

        def from_newest(chosen: Chosen) -> TrainOutput:
            snapshot = chosen.snapshot
            if found.ordinary_step is not None and found.ordinary_step > snapshot.step:
                self.chosen = None
                return train(found.folder)
            checkpoints.from_rank_0(lambda: folders_in(top).adopt(checkpoints, snapshot, lambda each: each.step), None)
            return self._train_from(train, chosen)

        # For the newest, the store decides: the folders may have gone with their node, or be from before a rollback.
        # A hold may be newer than an ordinary checkpoint, and has no folder to show it.
        ask_store = found.any_newest or (with_holds and not (found.named or found.pointer))
        if ask_store and (output := resume(checkpoints, top, None, from_newest, named=False)):
            return output
        if not (found.folder and found.pointer):
            return train(found.folder)
        from_pointer = functools.partial(self._train_from, train)
        output = resume(checkpoints, found.folder, found.pointer, from_pointer, named=found.named)
        assert output
        return output

    def _train_from(self, train: _Train, chosen: Chosen) -> TrainOutput:
        self.chosen = chosen
        # The Trainer reads its state from a folder, which this node may not have.
        with tempfile.TemporaryDirectory(prefix="ckptd-resume-") as folder:
            Path(folder, TRAINER_STATE_NAME).write_text(chosen.text(TRAINER_STATE))
            with left_unloaded(self._trainer, folder):
                return train(folder)

    def restore(self, state: dict[str, Any]) -> None:
        chosen = self.chosen
        assert chosen
        if "optimizer" not in chosen.items:
            log.warning("ckptd: %s was saved with save_only_model, so the optimizer starts afresh", chosen.snapshot)
            state = {"model": state["model"]}
        if ACCUMULATED in chosen.items and chosen.snapshot.world_size != self._trainer.args.world_size:
            log.warning("ckptd: the resume is not exact: on other ranks, the step that was under way begins again")
        elif ACCUMULATED in chosen.items:
            state[ACCUMULATED] = None
        self._weights.restore(chosen, state, rng=True)
        self._streams = rng.get_streams(self._step.gpus)
        if accumulated := state.get(ACCUMULATED):
            self._step.saved = {"streams": self._streams} | accumulated

    def set_streams(self) -> None:
        """Again, since the Trainer has drawn from them while it skipped the batches that were done."""
        rng.set_streams(self._streams, self._step.gpus)

    def load_best(self) -> bool:
        """False if the best checkpoint is one of the Trainer's own."""
        checkpoints, folder = self._checkpoints, str(self._trainer.state.best_model_checkpoint)
        if not (pointer := checkpoints.from_rank_0(Checkpoint(folder, POINTER).read, Pointer | None)):
            return False
        checkpoints.opened.wait()
        state = {"model": self._weights.item()}
        resume(checkpoints, folder, pointer, lambda best: self._weights.restore(best, state, rng=False), named=True)
        return True
