"""Taking a fit up at the very point where its checkpoint was made.

Lightning guesses that point from its counters, and each release guesses otherwise: one repeats the batch, another
skips the validation after it. So the counters are rounded to a whole batch or epoch, which all releases read alike,
and what was left to do of that batch or epoch is done here.
"""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from ckptd_client.integrations.common.hooks import wrapped
from ckptd_client.integrations.lightning import data, schedules
from ckptd_client.state import rng

log = logging.getLogger("ckptd")

RELIED_ON = (
    "fit_loop._restarting",
    "fit_loop.setup_data",
    "fit_loop.on_advance_end",
    "fit_loop.epoch_progress",
    "fit_loop.epoch_loop.batch_progress",
    "fit_loop.epoch_loop._num_ready_batches_reached",
    "fit_loop.epoch_loop.reset",
    "fit_loop.epoch_loop.on_run_start",
    "fit_loop.epoch_loop.on_advance_end",
    "fit_loop.epoch_loop.update_lr_schedulers",
    "fit_loop.epoch_loop.val_loop.batch_progress",
    "fit_loop.epoch_loop.val_loop.run",
)
"""Of a Trainer."""

_COUNTERS = ("ready", "started", "processed", "completed")


class Position:
    """One fit's. A checkpoint's `left` is what remains to do: "validation" and then the "batch"'s end, the rest of
    the "epoch", the schedulers that wait for a "plateau" after it, or "nothing"."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._loop: Any = trainer.fit_loop
        self._saved: dict[str, Any] = {}
        """While the resume is under way."""
        self._built = self._begun = ""
        """The streams before the loaders were first made, and before this epoch's first batch was fetched."""
        self._validating = ""
        """And before the last validation, which a resume from within it begins again."""
        self._cut_short = self._after_batch = False

    def follow(self, wraps: contextlib.ExitStack) -> None:
        loop = self._loop
        wraps.enter_context(wrapped(loop, "setup_data", self._setup_data))
        wraps.enter_context(wrapped(loop.epoch_loop, "reset", self._reset))
        wraps.enter_context(wrapped(loop.epoch_loop, "on_run_start", self._begin_epoch))
        wraps.enter_context(wrapped(loop, "on_advance_end", self._end_epoch))
        wraps.enter_context(wrapped(loop.epoch_loop.val_loop, "run", self._validate))

    # Saving

    @contextlib.contextmanager
    def after_batch(self) -> Iterator[None]:
        """For a save between a batch's last hook and its validation, which the counters do not show."""
        self._after_batch = True
        try:
            yield
        finally:
            self._after_batch = False

    def _validate(self, run: Callable[[], Any]) -> Any:
        self._validating = data.get_streams(self._trainer)
        return run()

    def state(self) -> dict[str, Any]:
        """Collective."""
        trainer = self._trainer
        batches = None if self._loop.epoch_loop._num_ready_batches_reached() else data.replayable_batches(trainer)
        built = self._built if trainer.current_epoch == 0 else ""
        left = self._left()
        again = self._validating if trainer.validating and left == "validation" else ""
        ranks = [(again or data.get_streams(trainer), [built, self._begun] if batches else [])]
        if trainer.world_size > 1 and dist.is_initialized():
            mine, ranks = ranks[0], ranks * trainer.world_size
            dist.all_gather_object(ranks, mine)
        return {
            "rng": [streams for streams, _ in ranks],
            "loaders": data.get_positions(trainer),
            "replay": {"batches": batches, "rng": [marks for _, marks in ranks]} if batches and self._begun else None,
            "left": left,
            "learning": schedules.learning(trainer),
            "metrics": {
                name: value.detach().cpu()
                for name, value in trainer.callback_metrics.items()
                if type(value) is torch.Tensor and not value.ndim
            },
        }

    def _left(self) -> str:
        trainer, inner = self._trainer, self._loop.epoch_loop
        epoch = self._loop.epoch_progress.current
        batch, validation = inner.batch_progress, inner.val_loop.batch_progress
        if epoch.started == epoch.processed:
            if batch.current.ready and not inner._num_ready_batches_reached():
                return "epoch" if trainer.global_step == trainer.max_steps else "nothing"
            return "plateau" if epoch.completed < epoch.processed else "nothing"
        if self._after_batch or batch.current.completed < batch.current.processed:
            return "validation"
        if trainer.validating:
            whole = validation.is_last_batch and validation.current.completed == validation.current.ready
            return "batch" if whole else "validation"
        return "epoch"

    # Resuming

    def load(self, saved: dict[str, Any], loops: dict[str, Any]) -> None:
        """Before Lightning reads `loops`, which this changes."""
        trainer, epoch, batch = self._trainer, loops["epoch_progress"], loops["epoch_loop.batch_progress"]
        begun, done = epoch["current"]["started"], batch["current"]["processed"]
        if not (left := saved.get("left")):  # the counters say most of it
            within = "validation" if batch["current"]["completed"] < done else "batch"
            left = within if begun > epoch["current"]["processed"] else "nothing"
        self._saved = saved = saved | {"left": left, "epochs": begun}
        between = left in ("plateau", "nothing")
        ended = begun if between else begun - 1
        for scope in ("total", "current"):
            epoch[scope] = dict(zip(_COUNTERS, (begun, begun, ended, ended), strict=True))
        if not between and batch["current"]["ready"] > done:
            batch["is_last_batch"] = False
            self._warn("the checkpoint was made in the middle of a batch")
        for scope in ("total", "current"):
            batch[scope] = dict.fromkeys(_COUNTERS, batch[scope]["processed"])
        if len(saved["rng"]) == trainer.world_size:
            data.set_streams(trainer, saved["rng"][trainer.global_rank])
            return
        self._warn(f"the world size was {len(saved['rng'])} and is {trainer.world_size}, so the RNG streams are new")
        rng.seed_streams(rng.derive_seed(saved["rng"][0].encode(), trainer.global_rank, trainer.world_size))
        saved |= {"rng": None, "replay": None}

    def start(self) -> None:
        """When training starts: the loaders exist, and none has been read."""
        trainer, saved, loop = self._trainer, self._saved, self._loop
        if not saved:
            return
        data.set_positions(trainer, saved["loaders"])
        schedules.unfreeze(trainer, saved.get("learning", []))
        device = trainer.strategy.root_device
        trainer.callback_metrics.update({name: value.to(device) for name, value in saved.get("metrics", {}).items()})
        # Or they would save this step again, after a part of the next one's batches if gradients are accumulated.
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint) and not callback.every_n_epochs:
                callback._last_global_step_saved = trainer.global_step
        if saved["left"] not in ("plateau", "nothing"):
            if saved.get("replay") and saved["replay"]["batches"] != data.replayable_batches(trainer):
                saved["replay"] = None
                self._warn("the data is not as it was, so this epoch takes it from its start")
            return
        counters = dict.fromkeys(_COUNTERS, saved["epochs"])
        if saved["left"] == "plateau":
            loop.epoch_progress.current.completed = saved["epochs"] - 1
            self._step_plateau_schedulers()
        loop.epoch_progress.load_state_dict({"total": counters, "current": counters})
        self._take_up()

    def _setup_data(self, setup_data: Callable[[], None]) -> None:
        """The first epoch's iterator is made here, and those of the others when they begin."""
        if not self._built:
            if (replay := self._saved.get("replay")) and (built := replay["rng"][self._trainer.global_rank][0]):
                data.set_streams(self._trainer, built)
            self._built = data.get_streams(self._trainer)
        setup_data()

    def _reset(self, reset: Callable[[], None]) -> None:
        if not self._saved.get("replay"):
            return reset()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch ended")
            reset()

    def _begin_epoch(self, on_run_start: Callable[[Any], None], fetcher: Any) -> None:
        trainer, saved, inner = self._trainer, self._saved, self._loop.epoch_loop
        self._begun = "" if saved else data.get_streams(trainer)
        on_run_start(fetcher)
        if not saved:
            return
        schedules.enter_epoch(trainer)
        if saved.get("replay"):
            self._replay(fetcher, saved["replay"]["rng"][trainer.global_rank][1])
        self._take_up()
        if saved["left"] != "batch" or "metrics" not in saved:
            self._cut_short = inner._num_ready_batches_reached()
        if saved["left"] == "epoch":
            return
        with wrapped(inner.val_loop, "run", lambda run: run() if saved["left"] == "validation" else None):
            inner.on_advance_end(fetcher)

    def _replay(self, fetcher: Any, begun: str) -> None:
        trainer, done = self._trainer, self._loop.epoch_loop.batch_progress.current.completed
        if trainer.is_global_zero:
            log.warning("ckptd: reading this epoch's first %d batches again; ckptd_client.Loader would not", done)
        self._begun = begun
        data.set_streams(trainer, begun)
        if trainer.current_epoch:
            iter(fetcher)
        for _ in range(done):
            next(fetcher.iterator)
        fetcher.fetched = done

    def _take_up(self) -> None:
        """From here on the loops run as if they had never stopped."""
        saved, self._saved = self._saved, {}
        for loop in (self._loop, self._loop.epoch_loop, self._loop.epoch_loop.val_loop):
            loop._restarting = False
            if hasattr(loop, "on_iteration_done"):  # where a release keeps more flags, this clears them
                loop.on_iteration_done()
        if saved["rng"]:
            data.set_streams(self._trainer, saved["rng"][self._trainer.global_rank])

    def _end_epoch(self, on_advance_end: Callable[[], None]) -> None:
        """If none of the epoch's batches ran in this process, a hook that sums up their outputs would fail. Lightning
        then calls no hook at all, which costs the epoch its checkpoint and its say in early stopping."""
        if not self._cut_short:
            return on_advance_end()
        trainer, self._cut_short = self._trainer, False
        self._loop.epoch_progress.increment_processed()
        for callback in [*trainer.early_stopping_callbacks, *trainer.checkpoint_callbacks]:
            if getattr(callback, "monitor", None) in (None, *trainer.callback_metrics):
                callback.on_train_epoch_end(trainer, trainer.lightning_module)
        self._step_plateau_schedulers()
        self._loop.epoch_progress.increment_completed()

    def _step_plateau_schedulers(self) -> None:
        trainer = self._trainer
        monitors = {config.monitor for config in trainer.lr_scheduler_configs if config.reduce_on_plateau}
        if monitors <= trainer.callback_metrics.keys():
            self._loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)

    def _warn(self, reason: str) -> None:
        if self._trainer.is_global_zero:
            log.warning("ckptd: the resume is not exact: %s", reason)
