"""Which items, names, step and epoch an imported file gets."""

import os

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from ckptd import UnsupportedError
from ckptd_client import load
from ckptd_client.convert.items import entries
from ckptd_client.importing import import_checkpoint
from support.files import Net, read
from support.states import assert_same, frozen_copy, trained


def test_only_wrapper_names_are_dropped(file, store):
    net = Net()
    bare = net.state_dict()

    def renamed(change):
        return {change(name): tensor for name, tensor in bare.items()}

    saved = {
        "plain": bare,
        "parallel": nn.DataParallel(net).state_dict(),
        "compiled": renamed(lambda name: f"_orig_mod.module.{name}"),
        "inner": renamed(lambda name: "module._orig_mod." + name.replace(".0.", ".0._checkpoint_wrapped_module.")),
        "average": AveragedModel(net).state_dict(),
        "average_of_parallel": AveragedModel(nn.DataParallel(net)).state_dict(),
    }
    import_checkpoint(file(saved), "run", store=store)
    loaded = load("run", store=store)
    for name, weights in loaded.items():
        assert_same(dict(weights), dict(saved["average"] if name.startswith("average") else bare), name)
    assert loaded["parallel"]._metadata == bare._metadata

    assert not [n for n in import_checkpoint(file(saved), "run", store=store, keep_names=True).notes if "->" in n]
    assert_same(load("run", store=store), saved)


def test_names_that_would_become_one_are_refused(file, store):
    one = torch.ones(1)
    for saved in ({"a._orig_mod.w": one, "a.w": one + 1}, {"model": {"w": one}, "model_state_dict": {"w": one + 1}}):
        with pytest.raises(UnsupportedError, match=r"would both be.*--keep-names"):
            import_checkpoint(file(saved), "run", store=store)
    assert not os.path.exists(store)


def test_items_steps_and_epochs_of_other_layouts(file, store):
    state = frozen_copy(trained(steps=3))
    weights = state["model"]
    cases = [
        (weights, {}, ["model"], 0, None),
        (weights, {"item": "ema", "step": 7, "epoch": 2}, ["ema"], 7, 2),
        (dict(weights, epoch=3), {}, ["model"], 0, 3),
        (dict(weights, epoch=3), {"keep_names": True}, ["model", "epoch"], 0, 3),
        (dict(weights, epoch=2.5), {}, ["model", "epoch"], 0, 2),
        (dict(weights, epoch=3, steps=900), {"step": 7, "epoch": 4}, ["model", "steps"], 7, 4),
        ({"step": 5, "loss": 0.5}, {}, ["step", "loss"], 5, None),
        (state["optimizer"], {}, ["optimizer"], 3, None),
        ({"state_dict": weights, "meta": {"iter": 9, "epoch": -1}}, {}, ["model", "meta"], 9, None),
        ({"state": state | {"iter_num": 8}}, {}, ["model", "optimizer"], 8, None),
        ({"val/acc": 0.1, 3: weights, "\x1b[2J": 1, "step": True}, {}, ["val_acc", "3", "\\x1b[2J", "step"], 0, None),
        (
            {"net": weights, "AP@0.5": torch.ones(2), "val.acc": torch.ones(())},
            {},
            ["net", "AP@0.5", "val.acc"],
            0,
            None,
        ),
        ([weights, 5], {}, ["value"], 0, None),
    ]
    for number, (saved, options, items, step, epoch) in enumerate(cases):
        imported = import_checkpoint(file(saved), f"run{number}", store=store, **options)
        assert list(load(f"run{number}", store=store)) == items
        assert (imported.snapshot.step, imported.snapshot.epoch) == (step, epoch)
        assert all(note.isprintable() for note in imported.notes)


def test_a_layer_keeps_its_entries_that_are_no_tensors(file):
    weights = nn.Sequential(nn.Linear(2, 2)).state_dict()
    weights |= {"0.dtype": torch.qint8, "0._packed_params": (torch.ones(2), None)}  # as a quantized layer has
    layers, weights["val.loss"] = list(weights), 0.5
    state = entries(read(file(weights)), [], False)
    assert list(state) == ["model", "val.loss"] and list(state["model"]) == layers
