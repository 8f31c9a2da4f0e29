"""What one call of `train` saves: its checkpoints with their folders, and the holds between them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME

from ckptd.errors import UsageError, some
from ckptd_client.integrations.common.checkpoints import Checkpoints
from ckptd_client.integrations.common.folders import Folders
from ckptd_client.integrations.common.holding import Cadence
from ckptd_client.integrations.common.resuming import ACCUMULATED
from ckptd_client.integrations.transformers import contents
from ckptd_client.integrations.transformers.contents import TRAINER_STATE
from ckptd_client.integrations.transformers.step import Step
from ckptd_client.integrations.transformers.weights import Weights
from ckptd_client.state.items import PerRank, Replicated, is_stateful


class Saving(TrainerCallback):
    """`objects` gives what a checkpoint holds, and `folders` where it goes."""

    def __init__(
        self,
        trainer: Trainer,
        checkpoints: Checkpoints,
        weights: Weights,
        step: Step,
        objects: Callable[[], dict[str, Any]],
        folders: Callable[[], Folders],
        hold_every: int | None,
    ) -> None:
        self._trainer, self._checkpoints, self._weights, self._step = trainer, checkpoints, weights, step
        self._objects, self._folders, self._hold_every = objects, folders, hold_every
        self._cadence: Cadence | None = None
        self._saved: int | None = None
        """The step of the last checkpoint, for as long as the model has the weights that it holds."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._hold_every:
            self._cadence = Cadence(self._hold_every, state.global_step)

    def save(self) -> None:
        trainer, checkpoints, folders = self._trainer, self._checkpoints, self._folders()
        checkpoint = folders.of(step := trainer.state.global_step)
        if best_step := trainer.state.best_global_step:
            best = folders.of(best_step)
            if checkpoints.from_rank_0(lambda: best == checkpoint or best.exists(), bool):
                trainer.state.best_model_checkpoint = best.path
        state = self._state(for_file=True)
        if trainer.args.save_only_model:
            state = {name: state[name] for name in ("model", TRAINER_STATE, "processing_class") if name in state}
        elif accumulated := self._step.state():
            state[ACCUMULATED] = accumulated
        checkpoints.save(checkpoint, state, step=step, epoch=self._epoch(), metrics=contents.logged(trainer))
        self._saved = step
        if self._cadence:
            self._cadence.committed(step, resumable=not trainer.args.save_only_model)
        if checkpoints.rank == 0:
            Path(checkpoint.path, TRAINER_STATE_NAME).write_text(state[TRAINER_STATE])
            contents.save_config(trainer, checkpoint.path, adapters=self._weights.adapter() is not None)
            spared = {checkpoint.path, trainer.state.best_model_checkpoint}
            folders.rotate(checkpoints, trainer.args.save_total_limit, spared)

    def hold_if_due(self) -> None:
        if self._cadence and self._step.is_over and self._cadence.is_due(step := self._trainer.state.global_step):
            self._trainer.store_flos()
            self._checkpoints.hold(self._state(for_file=False), step=step, epoch=self._epoch())

    def report(self) -> None:
        """What is logged after the checkpoint of its step, such as an evaluation at the end of an epoch."""
        if self._saved == self._trainer.state.global_step:
            self._checkpoints.report(contents.logged(self._trainer))

    def finish(self) -> None:
        """Before the Trainer loads the best model, and deletes all folders but that one."""
        state, checkpoints, self._saved = self._trainer.state, self._checkpoints, None
        checkpoints.opened.wait()
        # Another node may not see the folder, and all ranks must load the best model or none.
        state.best_model_checkpoint = best = checkpoints.from_rank_0(lambda: state.best_model_checkpoint, str | None)
        if checkpoints.rank == 0 and best and self._trainer.args.save_total_limit == 1:
            self._folders().rotate(checkpoints, 1, {best})  # the Trainer would leave their snapshots behind
        checkpoints.wait()

    def _epoch(self) -> int:
        return int(self._trainer.state.epoch or 0)

    def _state(self, *, for_file: bool) -> dict[str, Any]:
        trainer, state = self._trainer, self._objects()
        if plain := [name for name, each in state.items() if not _comes_back(each)]:
            raise UsageError(
                f"a resume could not hand back {some(plain)}: checkpoint_state takes objects with a state_dict"
            )
        if trainer.args.process_index:
            return state
        return state | {TRAINER_STATE: contents.state_text(trainer, for_file=for_file), **contents.processor(trainer)}


def _comes_back(entry: object) -> bool:
    """A restore replaces a plain value in the state, where the Trainer's subclass would never see it."""
    return isinstance(entry, Replicated | PerRank) or is_stateful(entry)
