"""Files that Lightning really writes, and exports that it really loads."""

import enum

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from omegaconf import DictConfig, OmegaConf

from ckptd.export import export
from ckptd_client import load, load_into
from ckptd_client.convert.counters import counters
from ckptd_client.importing import import_checkpoint
from ckptd_client.integrations.lightning import CkptdCallback, load_from_checkpoint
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


def test_lightning_gets_back_the_keys_of_a_compiled_child_that_is_called_module(store, tmp_path):
    weights = {"module._orig_mod.weight": torch.ones(2), "module._orig_mod.bias": torch.zeros(2)}
    torch.save({"pytorch-lightning_version": "2.5.0", "state_dict": weights}, tmp_path / "old.ckpt")
    import_checkpoint(tmp_path / "old.ckpt", "run", store=store)
    assert list(load("run", store=store)["model"]) == ["module.weight", "module.bias"]
    export("run", tmp_path / "back.ckpt", store=store)
    assert_same(dict(torch.load(tmp_path / "back.ckpt")["state_dict"]), weights)


class Mode(enum.Enum):
    FAST = "fast"


class Configured(Regression):
    def __init__(self, config, mode=None):
        super(Regression, self).__init__()
        self.save_hyperparameters(*[] if mode else [config])
        self.config, self.mode, self.layer = config, mode, torch.nn.Linear(2, 1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.config.lr)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", [None, Mode.FAST], ids=["as the hyperparameters", "among them"])
def test_a_fit_resumes_from_an_import_that_holds_a_configuration(store, tmp_path, mode):
    def make():
        return Configured(OmegaConf.create({"base": 0.1, "lr": "${base}", "mode": Mode.FAST}), mode)

    straight = fit(tmp_path, 2, ModelCheckpoint(tmp_path / "old", "{step}", save_top_k=-1), make=make)
    import_checkpoint(tmp_path / "old" / "step=3.ckpt", "run", store=store)
    saving = ModelCheckpoint(tmp_path / "new", "{step}", save_top_k=-1)
    resumed = fit(tmp_path, 2, CkptdCallback("run", store=store), saving, resume="last", make=make)
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["step=6.ckpt"]
    assert_same(resumed.lightning_module.state_dict(), straight.lightning_module.state_dict())
    loaded = load_from_checkpoint(Configured, tmp_path / "new" / "step=6.ckpt")
    assert type(loaded.config) is DictConfig and (loaded.config.lr, loaded.config.mode) == (0.1, Mode.FAST)
    assert loaded.mode is mode
