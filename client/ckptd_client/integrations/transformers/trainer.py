"""The `Trainer` methods that save and load, overridden."""

import functools
import logging
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from accelerate.scheduler import AcceleratedScheduler
from torch import nn
from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import HubStrategy, TrainOutput
from transformers.utils.import_utils import is_sagemaker_mp_enabled

from ckptd.errors import UnsupportedError, UsageError, some
from ckptd.format import keys
from ckptd.repository.snapshot import Snapshot
from ckptd.stores import Location
from ckptd_client.integrations.common import holding
from ckptd_client.integrations.common.checkpoints import ACCUMULATED, Checkpoints, check_hold_every
from ckptd_client.integrations.common.folders import POINTER
from ckptd_client.integrations.common.hooks import require
from ckptd_client.integrations.common.pointers import Checkpoint, Pointer
from ckptd_client.integrations.transformers import contents
from ckptd_client.integrations.transformers.deepspeed import left_unloaded
from ckptd_client.integrations.transformers.folders import Found, find, folders_in
from ckptd_client.integrations.transformers.step import Step
from ckptd_client.state import rng
from ckptd_client.state.items import PerRank, Replicated, is_stateful

log = logging.getLogger("ckptd")

_RELIED_ON = (
    "_get_output_dir",
    "_load_best_model",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_rng_state",
    "_maybe_log_save_evaluate",
    "_save_checkpoint",
    "get_batch_samples",
)
"""What this overrides or calls, of which `Trainer` promises nothing. No public hook replaces its saving and loading."""

_TRAINER_STATE = "trainer_state"
_JOB = "Trainer"
"""A run has only one."""
_Train = Callable[[str | None], TrainOutput]


class CkptdTrainer(Trainer):
    """A `Trainer` whose checkpoint folders point to snapshots. `TrainingArguments` still say when to save and what
    to keep. With a subclass of `Trainer`, put this first: `class MyTrainer(CkptdTrainer, Seq2SeqTrainer)`.

    `run`, `store`, `address` and `timeout` are those of `Client`. With `hold_every`, each step that is a multiple
    of it and has no checkpoint gets a hold, which a restart resumes from.
    """

    def __init__(
        self,
        *args: Any,
        run: str,
        store: Location = None,
        address: str | None = None,
        hold_every: int | None = None,
        timeout: float = 600.0,
        **kwargs: Any,
    ) -> None:
        require(Trainer, _RELIED_ON, "Trainer", f"transformers {transformers.__version__}")
        self._ckptd_options = keys.check_run(run), store, address, timeout
        self._hold_every = check_hold_every(hold_every)
        self._checkpoints: Checkpoints | None = None
        self._resuming: tuple[Snapshot, Pointer | None] | None = None
        self._streams: Any = None
        self._ckptd_trial: Any = None
        self._ckptd_step: Step | None = None
        self._ckptd_saved: int | None = None
        """The step of the last checkpoint, for as long as the model has the weights that it holds."""
        self._ckptd_held: int | None = None
        self._ckptd_adapter: tuple[nn.Module, Any] | None = None
        super().__init__(*args, **kwargs)

    def checkpoint_state(self) -> dict[str, Any]:
        """What a checkpoint holds. Override it to add objects of your own, such as an EMA copy of the model."""
        state = {"model": self._model_item(), "optimizer": self.optimizer, "scheduler": self.lr_scheduler}
        if isinstance(self.lr_scheduler, AcceleratedScheduler):  # as DeepSpeed's own are
            state["scheduler"] = self.lr_scheduler.scheduler
        if getattr(self, "use_adaptive_entropy", False):  # TRL's GRPOTrainer writes these to a file of its own
            state["entropy"] = contents.Attributes(self, ("entropy_coef", "_last_world_entropy"))
        scaler = getattr(self.accelerator, "scaler", None)
        return state if scaler is None else state | {"scaler": scaler}

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """With `resume_from_checkpoint=True`, a run that has no checkpoint yet starts afresh."""
        self._check_supported()
        self._checkpoints = checkpoints = Checkpoints(*self._ckptd_options, solo=False, policy=contents.policy(self))
        checkpoints.job = _JOB
        self._ckptd_trial, stock = trial, super().train
        self._ckptd_step = step = Step(self, self._gpus)
        try:
            with step.following():
                output = self._train(checkpoints, resume_from_checkpoint, lambda at: stock(at, trial, *args, **kwargs))
        except BaseException as error:
            checkpoints.close(error)
            raise
        finally:
            self._checkpoints = self._resuming = self._streams = None
            self._ckptd_step = self._ckptd_adapter = self._ckptd_saved = self._ckptd_held = None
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
            checkpoints.from_rank_0(lambda: folders_in(top).adopt(checkpoints, snapshot, lambda each: each.step), None)
            return self._resume(checkpoints, train, None, snapshot)

        # For the newest, the store decides: the folders may have gone with their node, or be from before a rollback.
        # A hold may be newer than an ordinary checkpoint, and has no folder to show it.
        ask_store = found.any_newest or (self._hold_every and not (found.named or found.pointer))
        if ask_store and (output := checkpoints.resume(top, None, resume_newest, named=False)):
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
            with left_unloaded(self, folder):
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
        if self._ckptd_step and (accumulated := state.get(ACCUMULATED)):
            self._ckptd_step.saved = {"streams": self._streams} | accumulated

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
        folders, step = folders_in(self._get_output_dir(trial)), self.state.global_step
        checkpoint = folders.of(step)
        if best_step := self.state.best_global_step:
            best = folders.of(best_step)
            if checkpoints.from_rank_0(lambda: best == checkpoint or best.exists(), bool):
                self.state.best_model_checkpoint = best.path
        state = self._ckptd_state(for_file=True)
        if self.args.save_only_model:
            state = {name: state[name] for name in ("model", _TRAINER_STATE, "processing_class") if name in state}
        elif accumulated := self._ckptd_step.state():
            state[ACCUMULATED] = accumulated
        checkpoints.save(checkpoint, state, step=step, epoch=int(self.state.epoch or 0), metrics=contents.logged(self))
        self._ckptd_saved = step
        if checkpoints.rank == 0:
            Path(checkpoint.path, TRAINER_STATE_NAME).write_text(state[_TRAINER_STATE])
            contents.save_config(self, checkpoint.path, adapters=self._adapter() is not None)
            spared = {checkpoint.path, self.state.best_model_checkpoint}
            folders.rotate(checkpoints, self.args.save_total_limit, spared)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """A hold comes after all that is due at its step, since a resume from it does none of that again."""
        super()._maybe_log_save_evaluate(*args, **kwargs)
        checkpoints, every, step = self._checkpoints, self._hold_every, self.state.global_step
        if not (checkpoints and every and self._ckptd_step and self._ckptd_step.is_over):
            return
        is_saved = step == self._ckptd_held or (step == self._ckptd_saved and not self.args.save_only_model)
        if step % every == 0 and not is_saved:
            self.store_flos()
            self._ckptd_held, state = step, self._ckptd_state(for_file=False)
            checkpoints.hold(state, step=step, epoch=int(self.state.epoch or 0), metrics=holding.metrics_of(_JOB))

    def _ckptd_state(self, *, for_file: bool) -> dict[str, Any]:
        state = self.checkpoint_state()
        if plain := [name for name, each in state.items() if not _comes_back(each)]:
            raise UsageError(
                f"a resume could not hand back {some(plain)}: checkpoint_state takes objects with a state_dict"
            )
        if self.args.process_index:
            return state
        return state | {_TRAINER_STATE: contents.state_text(self, for_file=for_file), **contents.processor(self)}

    # Finishing

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """The summary of the training is the last that the Trainer does before it deletes all folders but the best."""
        if (checkpoints := self._checkpoints) and "train_runtime" in logs:
            self._ckptd_saved = None
            checkpoints.opened.wait()
            # Another node may not see the folder, and all ranks must load the best model or none.
            best = checkpoints.from_rank_0(lambda: self.state.best_model_checkpoint, str | None)
            self.state.best_model_checkpoint = best
            if checkpoints.rank == 0 and best and self.args.save_total_limit == 1:
                # The Trainer's own deletion would leave their snapshots behind.
                folders_in(self._get_output_dir(self._ckptd_trial)).rotate(checkpoints, 1, {best})
            checkpoints.wait()
        super().log(logs, *args, **kwargs)
        if checkpoints and self._ckptd_saved == self.state.global_step:  # as for an evaluation at the end of an epoch
            checkpoints.report(contents.logged(self))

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

            uncompiled: Any = getattr(self.model, "_orig_mod", self.model)  # still inside FSDP1's wrapper
            adapter = Adapter(uncompiled if self.is_fsdp_enabled else model)
            # PEFT asks the Hub whether the embeddings were resized, which may answer only some ranks.
            if self._checkpoints:
                adapter.kept = self._checkpoints.from_rank_0(lambda: adapter.kept, set[str])
            self._ckptd_adapter = model, adapter
        return self._ckptd_adapter[1]

    def _gpus(self) -> list[int]:
        return rng.rank_gpus([self.args.device], alone=self.args.world_size == 1)

    def _check_supported(self) -> None:
        for unsupported, name in [
            (self.args.device.type == "xla", "XLA"),
            (is_sagemaker_mp_enabled(), "SageMaker's model parallelism"),
        ]:
            if unsupported:
                raise UnsupportedError(f"CkptdTrainer cannot save what {name} holds; use DDP, FSDP or DeepSpeed")
        if self.args.push_to_hub and self.args.hub_strategy != HubStrategy.END:
            raise UnsupportedError("the checkpoint folders hold no weights to push to the Hub; set hub_strategy='end'")


def _comes_back(entry: object) -> bool:
    """A restore replaces a plain value in the state, where the Trainer's subclass would never see it."""
    return isinstance(entry, Replicated | PerRank) or is_stateful(entry)
