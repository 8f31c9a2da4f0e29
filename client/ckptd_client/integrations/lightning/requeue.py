"""Slurm's warning of the time limit. Lightning saves in the signal's handler: on each rank at another moment, and most
likely in the middle of a batch, from where no resume is exact. Here the handler waits for the batch's end."""

import signal
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer

from ckptd_client.integrations.common.hooks import wrapped
from ckptd_client.integrations.lightning.data import has_true_length
from ckptd_client.integrations.lightning.position import Position

RELIED_ON = ("_signal_connector._slurm_sigusr_handler_fn", "_accelerator_connector.cluster_environment")
"""Of a Trainer."""


class Requeue:
    """Made before Lightning installs its handler. It acts until `wraps` is closed."""

    def __init__(self, trainer: Trainer, position: Position, wraps: ExitStack) -> None:
        self._trainer, self._position = trainer, position
        self._signalled = False
        self._handler: Callable[..., None] = trainer._signal_connector._slurm_sigusr_handler_fn
        environment = trainer._accelerator_connector.cluster_environment
        self._active = bool(getattr(environment, "auto_requeue", False))
        self._signal = getattr(environment, "requeue_signal", signal.SIGUSR1)
        self._in_step = False
        """Whether all ranks have as many batches to validate, and so can agree after each."""
        wraps.enter_context(wrapped(trainer._signal_connector, "_slurm_sigusr_handler_fn", self._put_off))
        wraps.enter_context(wrapped(trainer.fit_loop.epoch_loop, "on_advance_end", self._after_batch))

    def before_validation(self) -> None:
        trainer, self._in_step = self._trainer, False
        if self._active and not trainer.sanity_checking:
            batches = sum(trainer.fit_loop.epoch_loop.val_loop.max_batches)
            same = trainer.strategy.broadcast(batches) == batches and has_true_length(trainer.val_dataloaders)
            self._in_step = trainer.world_size == 1 or trainer.strategy.reduce_boolean_decision(same)

    def after_validation_batch(self) -> None:
        if self._in_step:
            self._run_handler()

    def _put_off(self, *_: Any) -> None:
        self._signalled = True

    def _after_batch(self, on_advance_end: Callable[..., None], *args: Any) -> None:
        if self._active:
            with self._position.after_batch():
                self._run_handler()
        on_advance_end(*args)

    def _run_handler(self) -> None:
        """On all ranks, if any has had the signal."""
        if self._trainer.strategy.reduce_boolean_decision(self._signalled, all=False):
            self._handler(self._signal, None)
            self._signalled = False
