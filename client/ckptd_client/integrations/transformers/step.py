"""A checkpoint that the Trainer makes within a step, as when it is told to stop between accumulated batches.

On a resume the Trainer takes that step from its first batch. The batches that were done are not computed again: their
gradients and losses come from the snapshot, and so do the buffers and RNG streams that they left. FSDP and
DeepSpeed keep their gradients out of sight, so there all of the step is computed again, from its first streams.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from ckptd_client.integrations.common.hooks import wrapped
from ckptd_client.state import rng
from ckptd_client.state.gradients import gradients_of, set_gradients

log = logging.getLogger("ckptd")


class Step(TrainerCallback):
    """Follows one call of `train`."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer: Any = trainer
        self.gpus = rng.rank_gpus([trainer.args.device], alone=trainer.args.world_size == 1)
        """Those whose RNG streams are this rank's."""
        self._shows_gradients = not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)
        self._first_streams: dict[str, Any] = {}
        self._saved_streams: dict[str, Any] | None = None
        self._step: int | None = None
        """How many steps were complete when the present one began."""
        self._batches = self._reached = self._tokens = 0
        self._losses: list[torch.Tensor] = []
        self.saved: dict[str, Any] | None = None
        """The `state` to take the next step up from, with the RNG `streams` to go on with."""
        self._save_after = self._ends_epoch = False

    @contextlib.contextmanager
    def following(self, other: TrainerCallback) -> Iterator[None]:
        """On the object, to be outside what a subclass does in these methods. The `other` callback comes along."""
        trainer = self._trainer
        with wrapped(trainer, "get_batch_samples", self._begin), wrapped(trainer, "training_step", self._batch):
            trainer.callback_handler.callbacks[:0] = [self, other]
            try:
                yield
            finally:
                trainer.remove_callback(self)
                trainer.remove_callback(other)

    @property
    def _within(self) -> bool:
        return bool(self._step == self._trainer.state.global_step)

    @property
    def is_over(self) -> bool:
        """After an epoch's last step, the Trainer has yet to evaluate and save for the epoch."""
        return not (self._within or self._ends_epoch)

    def puts_off_save(self) -> bool:
        """Once all batches are done, the gradients are clipped and the optimizer may have stepped, and a resume would
        do both again. The step is all but over, so the checkpoint is made at its end."""
        self._save_after = self._within and len(self._losses) == self._batches
        return self._save_after

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._save_after:
            control.should_save = True
        self._ends_epoch = float(state.epoch).is_integer()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._ends_epoch = False

    def state(self) -> dict[str, Any] | None:
        """This rank's, or None between steps."""
        trainer = self._trainer
        if not self._within:
            return None
        begun = {"batches": self._batches, "losses": [], "tokens": self._tokens, "gradients": {}}
        if not self._losses:
            return begun
        if not self._shows_gradients:
            return begun | {"streams": self._first_streams}
        return begun | {"losses": list(self._losses), "gradients": gradients_of(trainer.model)}

    def _begin(self, get_batch_samples: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer, saved = self._trainer, self.saved
        if trainer.state.global_step >= trainer.state.max_steps:
            # A resume from the last step. The Trainer looks at its limit only after a step, and would take one more.
            trainer.control.should_training_stop = True
            return [], None
        batches, items = get_batch_samples(*args, **kwargs)
        self._step = trainer.state.global_step if batches else None
        self._batches, self._reached, self._losses, self.saved = len(batches), 0, [], None
        if saved and (saved["batches"] != len(batches) or trainer.args.ignore_data_skip):
            log.warning("ckptd: the resume is not exact: this step has other batches now, and begins again")
        elif saved and saved["losses"] and not self._shows_gradients:
            log.warning("ckptd: the resume is not exact: this engine takes no gradients, so the step begins again")
        elif saved:
            if saved["gradients"]:
                set_gradients(trainer.model, saved["gradients"])
            self._losses = [loss.to(trainer.args.device) for loss in saved["losses"]]
            trainer.state.num_input_tokens_seen, self._saved_streams = saved["tokens"], saved["streams"]
            rng.check_streams(saved["streams"])
            rng.set_streams(saved["streams"], self.gpus)
        self._tokens = trainer.state.num_input_tokens_seen
        return batches, items

    def _batch(self, training_step: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        self._reached += 1
        if self._reached <= len(self._losses):
            return self._losses[self._reached - 1]
        if self._saved_streams:
            rng.set_streams(self._saved_streams, self.gpus)
            self._saved_streams = None
        if self._reached == 1 and self._batches > 1 and not self._shows_gradients:
            self._first_streams = rng.get_streams(self.gpus)
        loss = training_step(*args, **kwargs)
        self._losses.append(loss.detach())
        return loss
