"""An import from its file to a job that goes on from it."""

import os

import numpy as np
import pytest
import torch
from torch import nn

from ckptd import DamageError, NotFoundError
from ckptd_client import Client, load
from ckptd_client.importing import import_checkpoint
from support.states import assert_train_alike, make_model, train, trained


def test_training_goes_on_from_a_hand_rolled_checkpoint(file, store, tmp_path):
    def make(seed):
        state = trained(seed)
        return state | {"scheduler": torch.optim.lr_scheduler.MultiStepLR(state["optimizer"], [1, 3])}

    old, new = make(0), make(1)
    train(old["model"], old["optimizer"])
    old["scheduler"].step()
    saved = {f"{name}_state_dict": value.state_dict() for name, value in old.items()}
    saved["model_state_dict"] = nn.DataParallel(old["model"]).state_dict()
    seen = []
    path = file(saved | {"epoch": np.int64(4), "global_step": torch.tensor(1200), "loss": 0.5})
    imported = import_checkpoint(path, "run", store=store, progress=lambda *counts: seen.append(counts))
    assert (imported.snapshot.step, imported.snapshot.epoch) == (1200, 4)
    assert seen[0] == (0, path.stat().st_size) and seen[-1] == (path.stat().st_size,) * 2
    notes = "\n".join(imported.notes)
    for said in ("model_state_dict -> model", "module.0.weight -> 0.weight", "by position", "--epoch 5"):
        assert said in notes

    streams = torch.get_rng_state()
    with Client("run", store=store) as client:
        resumed = client.restore(new)
    assert "no RNG streams" in "\n".join(resumed.notes) and "not restored" not in "\n".join(resumed.notes)
    assert resumed.metrics == {"loss": 0.5}
    assert torch.equal(torch.get_rng_state(), streams)
    assert_train_alike(new, old)


def test_a_file_that_is_saved_again_meanwhile_leaves_no_snapshot(file, store):
    path = file(make_model(0).state_dict())
    os.utime(path, (0, 0))
    with pytest.raises(DamageError, match="changed while it was being imported"):
        import_checkpoint(
            path, "run", store=store, progress=lambda *_: path.stat().st_mtime or file(make_model(1).state_dict())
        )
    with pytest.raises(NotFoundError):
        load("run", store=store)
