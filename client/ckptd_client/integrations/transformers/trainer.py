"""The `Trainer` methods that save and load, overridden."""

from typing import Any, NamedTuple

import transformers
from accelerate.scheduler import AcceleratedScheduler
from torch import nn
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import HubStrategy, TrainOutput
from transformers.utils.import_utils import is_sagemaker_mp_enabled

from ckptd.errors import UnsupportedError
from ckptd.format import keys
from ckptd.stores import Location
from ckptd_client.integrations.common.checkpoints import Checkpoints
from ckptd_client.integrations.common.folders import Folders
from ckptd_client.integrations.common.holding import check_hold_every
from ckptd_client.integrations.common.hooks import require
from ckptd_client.integrations.transformers import contents
from ckptd_client.integrations.transformers.folders import folders_in
from ckptd_client.integrations.transformers.loading import Loading
from ckptd_client.integrations.transformers.saving import Saving
from ckptd_client.integrations.transformers.step import Step
from ckptd_client.integrations.transformers.weights import Weights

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

_JOB = "Trainer"
"""A run has only one."""


class _Training(NamedTuple):
    """One call of `train`. It is all in one attribute, since the names on a Trainer are its subclasses' too."""

    checkpoints: Checkpoints
    weights: Weights
    step: Step
    loading: Loading
    saving: Saving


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
        self._ckptd_hold_every = check_hold_every(hold_every)
        self._ckptd: _Training | None = None
        super().__init__(*args, **kwargs)

    def checkpoint_state(self) -> dict[str, Any]:
        """What a checkpoint holds. Override it to add objects of your own, such as an EMA copy of the model."""
        weights = self._ckptd.weights if self._ckptd else Weights(self, None)
        state = {"model": weights.item(), "optimizer": self.optimizer, "scheduler": self.lr_scheduler}
        if isinstance(self.lr_scheduler, AcceleratedScheduler):  # as DeepSpeed's own are
            state["scheduler"] = self.lr_scheduler.scheduler
        if getattr(self, "use_adaptive_entropy", False):  # TRL's GRPOTrainer writes these to a file of its own
            state["entropy"] = contents.Attributes(self, ("entropy_coef", "_last_world_entropy"))
        scaler = getattr(self.accelerator, "scaler", None)
        return state if scaler is None else state | {"scaler": scaler}

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """With `resume_from_checkpoint=True`, a run that has no checkpoint yet starts afresh."""
        _check_supported(self.args)

        def folders() -> Folders:
            return folders_in(self._get_output_dir(trial))

        stock, every, step = super().train, self._ckptd_hold_every, Step(self)
        checkpoints = Checkpoints(*self._ckptd_options, solo=False, policy=contents.policy(self))
        checkpoints.job, weights = _JOB, Weights(self, checkpoints)
        loading = Loading(self, checkpoints, weights, step)
        saving = Saving(self, checkpoints, weights, step, self.checkpoint_state, folders, every)
        self._ckptd = _Training(checkpoints, weights, step, loading, saving)
        try:
            with checkpoints, step.following(saving):
                return loading.train(
                    lambda folder: stock(folder, trial, *args, **kwargs), resume_from_checkpoint, with_holds=bool(every)
                )
        finally:
            self._ckptd = None

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if not (self._ckptd and self._ckptd.loading.chosen):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Everything is restored here, where the model is wrapped or sharded and the optimizer exists."""
        if self._ckptd and self._ckptd.loading.chosen:
            self._ckptd.loading.restore(self.checkpoint_state())
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._ckptd and self._ckptd.loading.chosen:
            self._ckptd.loading.set_streams()
        else:
            super()._load_rng_state(checkpoint)

    def _load_best_model(self) -> None:
        if not (self._ckptd and self._ckptd.loading.load_best()):
            super()._load_best_model()

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        if not self._ckptd:
            super()._save_checkpoint(model, trial)
        elif not self._ckptd.step.puts_off_save():
            if self.hp_search_backend is None and trial is None:
                self.store_flos()
            self._ckptd.saving.save()

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """A hold comes after all that is due at its step, since a resume from it does none of that again."""
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if self._ckptd:
            self._ckptd.saving.hold_if_due()

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """The summary of the training is the last that the Trainer does before it deletes all folders but the best."""
        if self._ckptd and "train_runtime" in logs:
            self._ckptd.saving.finish()
        super().log(logs, *args, **kwargs)
        if self._ckptd:
            self._ckptd.saving.report()


def _check_supported(arguments: TrainingArguments) -> None:
    for unsupported, name in [
        (arguments.device.type == "xla", "XLA"),
        (is_sagemaker_mp_enabled(), "SageMaker's model parallelism"),
    ]:
        if unsupported:
            raise UnsupportedError(f"CkptdTrainer cannot save what {name} holds; use DDP, FSDP or DeepSpeed")
    if arguments.push_to_hub and arguments.hub_strategy != HubStrategy.END:
        raise UnsupportedError("the checkpoint folders hold no weights to push to the Hub; set hub_strategy='end'")
