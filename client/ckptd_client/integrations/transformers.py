"""Hugging Face's `Trainer` with its checkpoints as snapshots: `CkptdTrainer(model, args, ..., run="run")`."""

import contextlib
import dataclasses
import functools
import json
import logging
import os
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from torch import nn
from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState, TrainerState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, HubStrategy, TrainOutput, get_last_checkpoint
from transformers.utils.import_utils import is_sagemaker_mp_enabled

from ckptd.errors import DamageError, UnsupportedError, UsageError, some
from ckptd.format import keys
from ckptd.snapshot import Snapshot
from ckptd.stores import Location
from ckptd_client import rng
from ckptd_client.integrations.hooks import require
from ckptd_client.integrations.keeper import Keeper
from ckptd_client.integrations.pointers import Checkpoint, Pointer
from ckptd_client.items import Replicated, is_stateful

__all__ = ["CkptdTrainer"]

log = logging.getLogger("ckptd")

_RELIED_ON = (
    "_get_output_dir",
    "_load_best_model",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_rng_state",
    "_save_checkpoint",
)
"""The private methods of `Trainer` that this overrides or calls. No public hook replaces its saving and loading."""

_POINTER = "ckptd.json"
_TRAINER_STATE = "trainer_state"
_Train = Callable[[str | None], TrainOutput]


class CkptdTrainer(Trainer):
    """A `Trainer` whose checkpoint folders point to snapshots. `TrainingArguments` still say when to save and what
    to keep. With a subclass of `Trainer`, put this first: `class MyTrainer(CkptdTrainer, Seq2SeqTrainer)`.

    `run`, `store`, `address` and `timeout` are those of `Client`.
    """

    def __init__(
        self,
        *args: Any,
        run: str,
        store: Location = None,
        address: str | None = None,
        timeout: float = 600.0,
        **kwargs: Any,
    ) -> None:
        require(Trainer, _RELIED_ON, "Trainer", f"transformers {transformers.__version__}")
        self._open_keeper = functools.partial(Keeper, keys.check_run(run), store, address, timeout, solo=False)
        self._keeper: Keeper | None = None
        self._resuming: tuple[Snapshot, Pointer | None] | None = None
        self._streams: Any = None
        self._ckptd_trial: Any = None
        super().__init__(*args, **kwargs)

    def checkpoint_state(self) -> dict[str, Any]:
        """What a checkpoint holds. Override it to add objects of your own, such as an EMA copy of the model."""
        state = {"model": self._model_item(), "optimizer": self.optimizer, "scheduler": self.lr_scheduler}
        scaler = getattr(self.accelerator, "scaler", None)
        return state if scaler is None else state | {"scaler": scaler}

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """With `resume_from_checkpoint=True`, a run that has no checkpoint yet starts afresh."""
        self._check_supported()
        self._keeper = keeper = self._open_keeper()
        self._ckptd_trial, stock = trial, super().train
        try:
            output = self._train(keeper, resume_from_checkpoint, lambda folder: stock(folder, trial, *args, **kwargs))
        except BaseException as error:
            keeper.close(error)
            raise
        finally:
            self._keeper = self._resuming = self._streams = None
        keeper.close(None)
        return output

    # Resuming

    def _train(self, keeper: Keeper, wish: Any, train: _Train) -> TrainOutput:
        if not wish:
            return train(None)
        top = str(self.args.output_dir)
        found = keeper.from_rank_0(lambda: _find(top, wish), _Found)

        def resume_newest(snapshot: Snapshot) -> TrainOutput:
            if found.ordinary_step is not None and found.ordinary_step > snapshot.step:
                self._resuming = None
                return train(found.folder)
            keeper.from_rank_0(lambda: self._adopt(keeper, snapshot), None)
            return self._resume(keeper, train, None, snapshot)

        # For the newest, the store decides: the folders may have gone with their node, or be from before a rollback.
        if found.any_newest and (output := keeper.resume(top, None, resume_newest, named=False)):
            return output
        if found.folder and found.pointer:
            resume = functools.partial(self._resume, keeper, train, found.pointer)
            output = keeper.resume(found.folder, found.pointer, resume, named=found.named)
            assert output
            return output
        return train(None if found.any_newest and found.ordinary_step is None else found.folder)

    def _resume(self, keeper: Keeper, train: _Train, pointer: Pointer | None, snapshot: Snapshot) -> TrainOutput:
        self._resuming = snapshot, pointer
        # The Trainer reads its state from a folder, which this node may not have.
        with tempfile.TemporaryDirectory(prefix="ckptd-resume-") as folder:
            Path(folder, TRAINER_STATE_NAME).write_text(keeper.text(snapshot, pointer, _TRAINER_STATE))
            return train(folder)

    def _adopt(self, keeper: Keeper, resumed: Snapshot) -> None:
        """Give a folder back to each snapshot that has lost its own, so that the limit and the best model cover it."""
        line = [each for each in keeper.repository.history(resumed.run).snapshots if each.lineage == resumed.lineage]
        for step, snapshot in {each.step: each for each in line}.items():
            if not (checkpoint := _checkpoint(str(self.args.output_dir), step)).exists():
                keeper.adopt(checkpoint, snapshot)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if not self._resuming:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Everything is restored here, where the model is wrapped or sharded and the optimizer exists."""
        if not (self._resuming and self._keeper):
            return super()._load_optimizer_and_scheduler(checkpoint)
        state = self.checkpoint_state()
        if "optimizer" not in self._keeper.items(*self._resuming):
            log.warning("ckptd: %s was saved with save_only_model, so the optimizer starts afresh", self._resuming[0])
            state = {"model": state["model"]}
        self._keeper.restore(state | {_TRAINER_STATE: None}, *self._resuming, rng=True)
        self._streams = rng.get_streams(self._gpus())

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Again, since the Trainer has drawn from the streams while it skipped the batches that were done."""
        if self._resuming:
            rng.set_streams(self._streams, self._gpus())
        else:
            super()._load_rng_state(checkpoint)

    # Saving

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        if not (keeper := self._keeper):
            return super()._save_checkpoint(model, trial)
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        top, step = self._get_output_dir(trial), self.state.global_step
        checkpoint = _checkpoint(top, step)
        if best_step := self.state.best_global_step:
            best = _checkpoint(top, best_step)
            if keeper.from_rank_0(lambda: best == checkpoint or best.exists(), bool):
                self.state.best_model_checkpoint = best.path
        state = self.checkpoint_state()
        if plain := [
            name for name, value in state.items() if not isinstance(value, Replicated) and not is_stateful(value)
        ]:
            raise UsageError(
                f"a resume could not hand back {some(plain)}: checkpoint_state takes objects with a state_dict"
            )
        if self.args.save_only_model:
            state = {"model": state["model"]}
        if keeper.rank == 0:
            state[_TRAINER_STATE] = self._state_text()
        logged = [entry for entry in self.state.log_history[-8:] if entry.get("step") == step]
        metrics = {name: value for entry in logged for name, value in entry.items() if name not in ("step", "epoch")}
        keeper.save(checkpoint, state, step=step, epoch=int(self.state.epoch or 0), metrics=metrics)
        if keeper.rank == 0:
            Path(checkpoint.path, TRAINER_STATE_NAME).write_text(state[_TRAINER_STATE])
            self._save_config(checkpoint.path)
            self._rotate(keeper, top, {checkpoint.path, self.state.best_model_checkpoint})

    def _state_text(self) -> str:
        """The text of `trainer_state.json`, with the callbacks as they are now."""
        states: dict[str, list[Any]] = {}
        for callback in [*self.callback_handler.callbacks, self.control]:
            if isinstance(callback, ExportableState):
                states.setdefault(type(callback).__name__, []).append(callback.state())
        self.state.stateful_callbacks = {name: each if each[1:] else each[0] for name, each in states.items()}  # type: ignore[assignment]
        return json.dumps(dataclasses.asdict(self.state), indent=2, sort_keys=True) + "\n"

    def _save_config(self, folder: str) -> None:
        """With this, exporting the weights into the folder is all that `from_pretrained` needs."""
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        if isinstance(model, transformers.PreTrainedModel):
            model.config.save_pretrained(folder)

    def _rotate(self, keeper: Keeper, top: str, spared: set[str | None]) -> None:
        """Apply `save_total_limit`. The Trainer's own way deletes at once, before the new snapshot has committed."""
        limit = self.args.save_total_limit or 0
        if limit <= 0:
            return
        kept = {os.path.abspath(path) for path in spared if path}
        found = _checkpoints(top)
        others = [each for each in found if each.path not in kept and not keeper.is_going(each)]
        for checkpoint in sorted(others, key=_age)[: max(0, len(others) + len(kept) - max(limit, len(kept)))]:
            keeper.remove(checkpoint)

    # Finishing

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """The summary of the training is the last that the Trainer does before it deletes all folders but the best."""
        if (keeper := self._keeper) and "train_runtime" in logs:
            keeper.client.wait()
            best = self._agree_on_best(keeper)
            if keeper.rank == 0 and best and self.args.save_total_limit == 1:  # it would leave their snapshots behind
                self._rotate(keeper, self._get_output_dir(self._ckptd_trial), {best})
            keeper.wait()
        super().log(logs, *args, **kwargs)

    def _agree_on_best(self, keeper: Keeper) -> str | None:
        """Another node may not see the folder, and all ranks must load the best model or none."""
        best: str | None = keeper.from_rank_0(lambda: self.state.best_model_checkpoint, str | None)
        self.state.best_model_checkpoint = best
        return best

    def _load_best_model(self) -> None:
        keeper, folder = self._keeper, str(self.state.best_model_checkpoint)
        pointer = keeper and keeper.from_rank_0(Checkpoint(folder, _POINTER).read, Pointer | None)
        if not (keeper and pointer):
            return super()._load_best_model()
        keeper.client.wait()
        state = {"model": self._model_item()}
        keeper.resume(folder, pointer, lambda best: keeper.restore(state, best, pointer, rng=False), named=True)

    def _model_item(self) -> Any:
        """Of a PEFT model only what is trained, as the Trainer has it: the base model may be huge, or quantized."""
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        if not ((peft := sys.modules.get("peft")) and isinstance(model, peft.PeftModel | peft.PeftMixedModel)):
            return self.model_wrapped
        state = model.state_dict(keep_vars=True)
        return Replicated({name: value for name, value in state.items() if getattr(value, "requires_grad", False)})

    def _gpus(self) -> list[int]:
        return rng.rank_gpus([self.args.device], alone=self.args.world_size == 1)

    def _check_supported(self) -> None:
        fsdp1 = self.is_fsdp_enabled and getattr(self.accelerator.state.fsdp_plugin, "fsdp_version", 1) == 1
        for unsupported, name in [
            (self.is_deepspeed_enabled, "DeepSpeed"),
            (fsdp1, "FSDP1"),
            (self.args.device.type == "xla", "XLA"),
            (is_sagemaker_mp_enabled(), "SageMaker's model parallelism"),
        ]:
            if unsupported:
                raise UnsupportedError(f"CkptdTrainer cannot save what {name} holds; use DDP or FSDP2")
        if self.args.push_to_hub and self.args.hub_strategy != HubStrategy.END:
            raise UnsupportedError("the checkpoint folders hold no weights to push to the Hub; set hub_strategy='end'")


class _Found(NamedTuple):
    """What `resume_from_checkpoint` means."""

    folder: str | None
    pointer: Pointer | None
    ordinary_step: int | None
    """If the folder is a checkpoint of the Trainer's own."""
    named: bool
    """No other checkpoint will do. Scripts find the newest folder and pass its path, which is no such choice."""
    any_newest: bool
    """Whichever checkpoint is the newest will do."""


def _find(top: str, wish: Any) -> _Found:
    newest = get_last_checkpoint(top) if os.path.isdir(top) else None  # type: ignore[no-untyped-call]
    folder = newest if wish is True else os.fspath(wish)
    if folder is None:
        return _Found(None, None, None, named=False, any_newest=True)
    named = not newest or os.path.realpath(folder) != os.path.realpath(newest)
    pointer, state = Checkpoint(folder, _POINTER).read(), os.path.join(folder, TRAINER_STATE_NAME)
    step = TrainerState.load_from_json(state).global_step if not pointer and os.path.isfile(state) else None
    unfinished = not named and not pointer and step is None
    return _Found(folder, pointer, step, named, any_newest=wish is True or unfinished)


def _checkpoint(top: str, step: int) -> Checkpoint:
    return Checkpoint(os.path.abspath(os.path.join(top, f"{PREFIX_CHECKPOINT_DIR}-{step}")), _POINTER)


def _checkpoints(top: str) -> list[Checkpoint]:
    """In the order of their steps."""
    names = os.listdir(top) if os.path.isdir(top) else []
    steps = [int(found[1]) for name in names if (found := re.fullmatch(rf"{PREFIX_CHECKPOINT_DIR}-([0-9]+)", name))]
    return [each for step in sorted(steps) if os.path.isdir((each := _checkpoint(top, step)).path)]


def _age(checkpoint: Checkpoint) -> tuple[int, str, int]:
    """The order of saving, which after a rollback is not that of the steps. Ordinary checkpoints come first."""
    with contextlib.suppress(DamageError):
        if pointer := checkpoint.read():
            return keys.order(pointer.id)
    return 0, "", 0
