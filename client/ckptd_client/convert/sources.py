"""What an import saves, whichever tool wrote its source."""

import math
from typing import Any, NamedTuple

from torch import nn

from ckptd.errors import UnsupportedError, some
from ckptd_client.convert import lightning_items, trainer_folder
from ckptd_client.convert.counters import counters, take_records
from ckptd_client.convert.files import detect, zero
from ckptd_client.convert.files.inputs import Inputs
from ckptd_client.convert.items import entries, into_items, is_lightning
from ckptd_client.convert.named_optimizers import ImportedModule, tie_optimizers
from ckptd_client.convert.saving import Extras
from ckptd_client.convert.zero_items import engine_items


class Source(NamedTuple):
    state: dict[str, Any]
    step: int
    epoch: int | None
    metrics: dict[str, float]
    extras: Extras


def read_source(inputs: Inputs, item: str | None, step: int | None, epoch: int | None, keep_names: bool) -> Source:
    """Of a folder with several items, `item` takes the weights."""
    path, notes, extras, metrics = inputs.path, inputs.notes, Extras([], {}), dict[str, float]()
    if is_trainers := (record := path / trainer_folder.RECORD).is_file():
        saved = detect.json_object(record, inputs.map(record))
        state, extras = trainer_folder.read_trainer(inputs, path, keep_names)
        step, epoch = counters(saved, [], step, epoch)
        metrics = _logged(saved, step)
    elif tag := path.is_dir() and zero.tag_folder(inputs, path):
        engine = zero.read_zero(inputs, tag)
        step, epoch = counters(engine.others, notes, engine.counters["global_steps"] if step is None else step, epoch)
        state = _with_client_state(engine_items(engine, notes, keep_names), engine.others, notes, keep_names)
    else:
        saved = detect.read_checkpoint(inputs)
        step, epoch = counters(saved, notes, step, epoch)
        state, tag = into_items(saved, inputs, item, keep_names), None
    inputs.note_exclusions()
    if item is not None and (is_trainers or tag):
        model = state["model"]
        state, extras = {item: model.weights if isinstance(model, ImportedModule) else model}, Extras([], {})
        notes.append(f"only the weights were imported from the folder, as {item}")
    elif item is None and not keep_names:
        metrics |= take_records(state, step, epoch, notes)
    tie_optimizers(state, notes, keep_names)
    return Source(state, step, epoch, metrics, extras)


def _with_client_state(
    state: dict[str, Any], others: dict[str, Any], notes: list[str], keep_names: bool
) -> dict[str, Any]:
    if is_lightning(others) and not keep_names:  # which has the schedulers too
        rest = {key: value for key, value in others.items() if key != "scheduler"}
        rest |= {"optimizer_states": [None]} if "optimizer" in state else {}
        return state | {"lightning": lightning_items.split(rest, nn.Module())["lightning"]}
    if both := state.keys() & others.keys():
        raise UnsupportedError(f"the client state has an entry {some(both)} too; leave it out with --exclude")
    return entries(state | others, notes, keep_names)


def _logged(record: dict[str, Any], step: int) -> dict[str, float]:
    history = record.get("log_history")
    logs = (
        [each for each in history if type(each) is dict and each.get("step") == step] if type(history) is list else []
    )
    values = ((name, each.get(name)) for each in logs for name in ("loss", "eval_loss"))
    return {name: value for name, value in values if type(value) is float and math.isfinite(value)}
