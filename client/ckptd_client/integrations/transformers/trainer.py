"""The `Trainer` methods that save and load, overridden."""

import dataclasses
import functools
import json
import logging
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from torch import nn
from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import HubStrategy, TrainOutput
from transformers.utils.import_utils import is_sagemaker_mp_enabled

from ckptd.errors import UnsupportedError, UsageError, some
from ckptd.format import keys
from ckptd.repository.snapshot import Snapshot
from ckptd.stores import Location
from ckptd_client.integrations.common.checkpoints import ACCUMULATED, Checkpoints
from ckptd_client.integrations.common.hooks import require
from ckptd_client.integrations.common.pointers import Checkpoint, Pointer
from ckptd_client.integrations.transformers.folders import POINTER, Found, adopt, checkpoint_of, find, rotate
from ckptd_client.integrations.transformers.step import Step
from ckptd_client.state import rng
from ckptd_client.state.adapters.transformers import is_model, is_processor
from ckptd_client.state.items import PerRank, Replicated, is_stateful

log = logging.getLogger("ckptd")

_RELIED_ON = (
    "_get_output_dir",
    "_load_best_model",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_rng_state",
    "_save_checkpoint",
    "get_batch_samples",
)
"""What this overrides or calls, of which `Trainer` promises nothing. No public hook replaces its saving and loading."""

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
        self._ckptd_options = keys.check_run(run), store, address, timeout
        self._checkpoints: Checkpoints | None = None
        self._resuming: tuple[Snapshot, Pointer | None] | None = None
        self._streams: Any = None
        self._ckptd_trial: Any = None
        self._ckptd_step: Step | None = None
        self._ckptd_adapter: tuple[nn.Module, Any] | None = None
        super().__init__(*args, **kwargs)

    def checkpoint_state(self) -> dict[str, Any]:
        """What a checkpoint holds. Override it to add objects of your own, such as an EMA copy of the model."""
        state = {"model": self._model_item(), "optimizer": self.optimizer, "scheduler": self.lr_scheduler}
        scaler = getattr(self.accelerator, "scaler", None)
        return state if scaler is None else state | {"scaler": scaler}

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """With `resume_from_checkpoint=True`, a run that has no checkpoint yet starts afresh."""
        self._check_supported()
        self._checkpoints = checkpoints = Checkpoints(*self._ckptd_options, solo=False)
        self._ckptd_trial, stock = trial, super().train
        self._ckptd_step = step = Step(self, lambda: rng.set_streams(self._streams, self._gpus()))
        try:
            with step.following():
                output = self._train(checkpoints, resume_from_checkpoint, lambda at: stock(at, trial, *args, **kwargs))
        except BaseException as error:
            checkpoints.close(error)
            raise
        finally:
            self._checkpoints = self._resuming = self._streams = self._ckptd_step = self._ckptd_adapter = None
        checkpoints.close(None)
        return output

    # Resuming

    def _train(self, checkpoints: Checkpoints, wish: Any, train: _Train) -> TrainOutput:
        if not wish:
            return train(None)
        top = str(self.args.output_dir)
        found = checkpoints.from_rank_0(lambda: find(top, wish), Found)

        def resume_newest(snapshot: Snapshot) -> TrainOutput:
            if found.ordinary_step is not None and found.ordinary_step > snapshot.step:
                self._resuming = None
                return train(found.folder)
            checkpoints.from_rank_0(lambda: adopt(checkpoints, top, snapshot), None)
            return self._resume(checkpoints, train, None, snapshot)

        # For the newest, the store decides: the folders may have gone with their node, or be from before a rollback.
        if found.any_newest and (output := checkpoints.resume(top, None, resume_newest, named=False)):
            return output
        if found.folder and found.pointer:
            resume = functools.partial(self._resume, checkpoints, train, found.pointer)
            output = checkpoints.resume(found.folder, found.pointer, resume, named=found.named)
            assert output
            return output
        return train(None if found.any_newest and found.ordinary_step is None else found.folder)

    def _resume(
        self, checkpoints: Checkpoints, train: _Train, pointer: Pointer | None, snapshot: Snapshot
    ) -> TrainOutput:
        self._resuming = snapshot, pointer
        # The Trainer reads its state from a folder, which this node may not have.
        with tempfile.TemporaryDirectory(prefix="ckptd-resume-") as folder:
            Path(folder, TRAINER_STATE_NAME).write_text(checkpoints.text(snapshot, pointer, _TRAINER_STATE))
            return train(folder)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if not self._resuming:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Everything is restored here, where the model is wrapped or sharded and the optimizer exists."""
        if not (self._resuming and self._checkpoints):
            return super()._load_optimizer_and_scheduler(checkpoint)
        snapshot, state, items = self._resuming[0], self.checkpoint_state(), self._checkpoints.items(*self._resuming)
        if "optimizer" not in items:
            log.warning("ckptd: %s was saved with save_only_model, so the optimizer starts afresh", snapshot)
            state = {"model": state["model"]}
        if ACCUMULATED in items and snapshot.world_size != self.args.world_size:
            log.warning("ckptd: the resume is not exact: on other ranks, the step that was under way begins again")
        elif ACCUMULATED in items:
            state[ACCUMULATED] = None
        self._restore(self._checkpoints, state := state | {_TRAINER_STATE: None}, *self._resuming, rng=True)
        self._streams = rng.get_streams(self._gpus())
        if self._ckptd_step:
            self._ckptd_step.saved = state.get(ACCUMULATED)

    def _restore(
        self, checkpoints: Checkpoints, state: dict[str, Any], snapshot: Snapshot, pointer: Pointer | None, *, rng: bool
    ) -> None:
        """What is kept of a PEFT model can differ between launches, so the snapshot says what to fill."""
        adapter = self._adapter()
        if adapter is None or not (isinstance(state["model"], Replicated) and state["model"].value is adapter):
            return checkpoints.restore(state, snapshot, pointer, rng=rng)
        try:
            lacking = adapter.narrow_to(set(checkpoints.names(snapshot, pointer, "model")))
            if lacking and checkpoints.rank == 0:
                log.warning("ckptd: these are not in %s, and stay as they are: %s", snapshot, some(lacking))
            checkpoints.restore(state, snapshot, pointer, rng=rng)
        finally:
            adapter.narrow_to(None)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Again, since the Trainer has drawn from the streams while it skipped the batches that were done."""
        if self._resuming:
            rng.set_streams(self._streams, self._gpus())
        else:
            super()._load_rng_state(checkpoint)

    # Saving

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        if not ((checkpoints := self._checkpoints) and self._ckptd_step):
            return super()._save_checkpoint(model, trial)
        if self._ckptd_step.puts_off_save():
            return
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        top, step = self._get_output_dir(trial), self.state.global_step
        checkpoint = checkpoint_of(top, step)
        if best_step := self.state.best_global_step:
            best = checkpoint_of(top, best_step)
            if checkpoints.from_rank_0(lambda: best == checkpoint or best.exists(), bool):
                self.state.best_model_checkpoint = best.path
        state = self.checkpoint_state()
        plain = [
            name for name, value in state.items() if not (isinstance(value, Replicated | PerRank) or is_stateful(value))
        ]
        if plain:
            raise UsageError(
                f"a resume could not hand back {some(plain)}: checkpoint_state takes objects with a state_dict"
            )
        if self.args.save_only_model:
            state = {"model": state["model"]}
        elif accumulated := self._ckptd_step.state():
            state[ACCUMULATED] = accumulated
        if checkpoints.rank == 0:
            state |= {_TRAINER_STATE: self._state_text(), **self._processor()}
        logged = [entry for entry in self.state.log_history[-8:] if entry.get("step") == step]
        metrics = {name: value for entry in logged for name, value in entry.items() if name not in ("step", "epoch")}
        checkpoints.save(checkpoint, state, step=step, epoch=int(self.state.epoch or 0), metrics=metrics)
        if checkpoints.rank == 0:
            Path(checkpoint.path, TRAINER_STATE_NAME).write_text(state[_TRAINER_STATE])
            self._save_config(checkpoint.path)
            spared = {checkpoint.path, self.state.best_model_checkpoint}
            rotate(checkpoints, top, self.args.save_total_limit or 0, spared)

    def _state_text(self) -> str:
        """The text of `trainer_state.json`, with the callbacks as they are now."""
        states: dict[str, list[Any]] = {}
        for callback in [*self.callback_handler.callbacks, self.control]:
            if isinstance(callback, ExportableState):
                states.setdefault(type(callback).__name__, []).append(callback.state())
        self.state.stateful_callbacks = {name: each if each[1:] else each[0] for name, each in states.items()}  # type: ignore[assignment]
        return json.dumps(dataclasses.asdict(self.state), indent=2, sort_keys=True) + "\n"

    def _processor(self) -> dict[str, Any]:
        """The tokenizer that `save_model` would write, if there is a model to publish it with."""
        found = self.processing_class
        found = getattr(self.data_collator, "tokenizer", None) if found is None else found
        wanted = is_processor(found) and any(map(is_model, self.model_wrapped.modules()))
        return {"processing_class": found} if wanted else {}

    def _save_config(self, folder: str) -> None:
        """For the scripts that look for it in a checkpoint's folder."""
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        if isinstance(model, transformers.PreTrainedModel):
            model.config.save_pretrained(folder)
        for name, config in getattr(model, "peft_config", {}).items() if self._adapter() is not None else ():
            config.save_pretrained(folder if name == "default" else os.path.join(folder, name))

    # Finishing

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """The summary of the training is the last that the Trainer does before it deletes all folders but the best."""
        if (checkpoints := self._checkpoints) and "train_runtime" in logs:
            checkpoints.opened.wait()
            # Another node may not see the folder, and all ranks must load the best model or none.
            best = checkpoints.from_rank_0(lambda: self.state.best_model_checkpoint, str | None)
            self.state.best_model_checkpoint = best
            if checkpoints.rank == 0 and best and self.args.save_total_limit == 1:
                # The Trainer's own deletion would leave their snapshots behind.
                rotate(checkpoints, self._get_output_dir(self._ckptd_trial), 1, {best})
            checkpoints.wait()
        super().log(logs, *args, **kwargs)

    def _load_best_model(self) -> None:
        checkpoints, folder = self._checkpoints, str(self.state.best_model_checkpoint)
        pointer = checkpoints and checkpoints.from_rank_0(Checkpoint(folder, POINTER).read, Pointer | None)
        if not (checkpoints and pointer):
            return super()._load_best_model()
        checkpoints.opened.wait()
        state = {"model": self._model_item()}
        checkpoints.resume(
            folder, pointer, lambda best: self._restore(checkpoints, state, best, pointer, rng=False), named=True
        )

    def _model_item(self) -> Any:
        """Of a PEFT model not the base, as the Trainer has it: that may be huge, or quantized."""
        return self.model_wrapped if (adapter := self._adapter()) is None else Replicated(adapter)

    def _adapter(self) -> Any:
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        if not ((peft := sys.modules.get("peft")) and isinstance(model, peft.PeftModel | peft.PeftMixedModel)):
            return None
        if not self._ckptd_adapter or self._ckptd_adapter[0] is not model:
            from ckptd_client.integrations.peft import Adapter  # only now, since peft need not be installed

            adapter = Adapter(model)
            # PEFT asks the Hub whether the embeddings were resized, which may answer only some ranks.
            if self._checkpoints:
                adapter.kept = self._checkpoints.from_rank_0(lambda: adapter.kept, set[str])
            self._ckptd_adapter = model, adapter
        return self._ckptd_adapter[1]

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
