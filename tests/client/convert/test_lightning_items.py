"""Files that Lightning really writes, and exports that it really loads."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from ckptd.export import export
from ckptd_client import load_into
from ckptd_client.convert.counters import counters
from ckptd_client.importing import import_checkpoint
from ckptd_client.integrations.lightning import CkptdCallback
from support.files import read
from support.regression import Regression, fit
from support.states import assert_same


class AfterValidation(ModelCheckpoint):
    """Lightning takes only one of a class with the same intervals."""


@pytest.mark.filterwarnings("ignore")
def test_lightning_resumes_from_a_checkpoint_that_went_in_and_out(store, tmp_path):
    savers = [
        ModelCheckpoint(tmp_path / "epoch", "{step}", save_top_k=-1),
        ModelCheckpoint(tmp_path / "batch", "{step}", save_top_k=-1, every_n_train_steps=1),
        AfterValidation(tmp_path / "validation", "{step}", save_top_k=-1, save_on_train_epoch_end=False),
    ]
    straight = fit(tmp_path, 3, *savers)
    straight.save_checkpoint(tmp_path / "end.ckpt")
    paths = list(tmp_path.rglob("*.ckpt"))
    assert len(paths) == 3 + 3 + 9 + 1
    for path in paths:
        step, epoch = counters(read(path), [], None, None)
        assert (step, epoch) == (int(path.stem.removeprefix("step=").replace("end", "9")), step // 3), path

    imported = import_checkpoint(tmp_path / "epoch" / "step=6.ckpt", "run", store=store)
    assert (imported.snapshot.step, imported.snapshot.epoch) == (6, 2)
    module = Regression()
    load_into({"model": module, "optimizer": module.configure_optimizers()[0][0]}, "run", store=store)
    assert_same(module.state_dict(), torch.load(tmp_path / "epoch" / "step=6.ckpt")["state_dict"])
    export("run", tmp_path / "back.ckpt", store=store)
    resumed = fit(tmp_path, 3, resume=tmp_path / "back.ckpt")
    assert_same(resumed.lightning_module.state_dict(), straight.lightning_module.state_dict())
    assert Regression.load_from_checkpoint(tmp_path / "back.ckpt").hparams.lr == 0.1


@pytest.mark.filterwarnings("ignore")
def test_stock_lightning_resumes_from_a_run_that_was_saved_through_ckptd(store, tmp_path):
    straight = fit(tmp_path / "straight", 2)
    fit(tmp_path / "first", 1, CkptdCallback("run", store=store))
    export("run", tmp_path / "left.ckpt", store=store)
    resumed = fit(tmp_path / "second", 2, resume=tmp_path / "left.ckpt")
    assert_same(resumed.lightning_module.state_dict(), straight.lightning_module.state_dict())
