"""What a checkpoint takes from the Trainer, besides the objects that it trains."""

import dataclasses
import itertools
import json
import os
from typing import Any

import transformers
from transformers import Trainer
from transformers.trainer_callback import ExportableState

from ckptd.repository.retention import Policy
from ckptd_client.state.adapters.transformers import is_model, is_processor

TRAINER_STATE = "trainer_state"
"""The item with the text of `trainer_state.json`, which rank 0 saves."""


@dataclasses.dataclass
class Attributes:
    """Some of an object's, as an item."""

    owner: object
    names: tuple[str, ...]

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self.owner, name) for name in self.names}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self.owner).update({name: state[name] for name in self.names})


def state_text(trainer: Trainer, *, for_file: bool) -> str:
    """The text of `trainer_state.json`, with the callbacks as they are now. Indenting a long history is slow."""
    state, states = trainer.state, dict[str, list[Any]]()
    for callback in [*trainer.callback_handler.callbacks, trainer.control]:
        if isinstance(callback, ExportableState):
            states.setdefault(type(callback).__name__, []).append(callback.state())
    state.stateful_callbacks = {name: each if each[1:] else each[0] for name, each in states.items()}  # type: ignore[assignment]
    fields = {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
    return json.dumps(fields, indent=2 if for_file else None, sort_keys=True, default=dataclasses.asdict) + "\n"


def logged(trainer: Trainer) -> dict[str, Any]:
    """The metrics of this step."""
    history, step = reversed(trainer.state.log_history), trainer.state.global_step
    entries = list(itertools.takewhile(lambda entry: entry.get("step") == step, history))[::-1]
    return {name: value for entry in entries for name, value in entry.items() if name not in ("step", "epoch")}


def policy(trainer: Trainer) -> Policy:
    """It deletes nothing, and only says what `RUN@best` is."""
    if not (metric := trainer.args.metric_for_best_model):
        return Policy()
    return Policy(best=f"eval_{metric.removeprefix('eval_')}:{'max' if trainer.args.greater_is_better else 'min'}")


def processor(trainer: Trainer) -> dict[str, Any]:
    """The tokenizer that `save_model` would write, if there is a model to publish it with."""
    found = trainer.processing_class
    found = getattr(trainer.data_collator, "tokenizer", None) if found is None else found
    wanted = is_processor(found) and any(map(is_model, trainer.model_wrapped.modules()))
    return {"processing_class": found} if wanted else {}


def save_config(trainer: Trainer, folder: str, *, adapters: bool) -> None:
    """For the scripts that look for it in a checkpoint's folder."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    if isinstance(model, transformers.PreTrainedModel):
        model.config.save_pretrained(folder)
    for name, config in model.peft_config.items() if adapters else ():
        config.save_pretrained(folder if name == "default" else os.path.join(folder, name))
