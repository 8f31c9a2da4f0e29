"""Files that transformers and Lightning really write, and exports that they really load."""

import importlib
import runpy
import sys

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from ckptd.export import export
from ckptd_client import Client, load_into
from ckptd_client.convert.counters import counters
from ckptd_client.importing import import_checkpoint
from ckptd_client.integrations.lightning import CkptdCallback
from support.files import read
from support.states import assert_same


def framework_attributes():
    """Every function and method of the frameworks' modules that have been imported, by name."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("lightning", "transformers", "accelerate"):
            for key, value in list(vars(module).items()):
                found[name, key] = value
                if type(value) is not type(sys) and issubclass(type(value), type):
                    found |= {(name, key, inner): each for inner, each in vars(value).items()}
    return {key: value for key, value in found.items() if callable(value)}


@pytest.mark.filterwarnings("ignore")
def test_the_integrations_patch_no_class_or_module_and_leave_the_trainer_as_it_was(store, tmp_path):
    importlib.import_module("ckptd_client.integrations.transformers")
    fit(tmp_path / "plain", 1)
    before = framework_attributes()
    assert (
        "lightning.pytorch.trainer.connectors.checkpoint_connector",
        "_CheckpointConnector",
        "resume_start",
    ) in before
    for name in [name for name in sys.modules if name.startswith("ckptd_client.integrations.")]:
        runpy.run_path(sys.modules[name].__file__)  # as its first import did
    trainer = fit(tmp_path, 1, CkptdCallback("run", store=store), resume="last")
    after = framework_attributes()
    assert [key for key, value in before.items() if after.get(key) is not value] == []
    for owner in (trainer._checkpoint_connector, trainer.fit_loop, trainer.fit_loop.epoch_loop):
        assert not [name for name in vars(owner) if callable(getattr(type(owner), name, None))]


def make_gpt2(seed):
    torch.manual_seed(seed)
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 8, "vocab_size": 40, "n_positions": 8}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


@pytest.mark.parametrize("shard_bytes", [10**9, 2000])
def test_transformers_loads_an_export_and_its_own_files_import(store, tmp_path, shard_bytes):
    model = make_gpt2(0)
    with Client("run", store=store) as client:
        client.save({"model": model}, step=1)
    model.config.save_pretrained(tmp_path / "ours")
    export("run", tmp_path / "ours", store=store, max_shard_bytes=shard_bytes)
    loaded, report = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not any(report.values())
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert_same(loaded.state_dict(), model.state_dict())

    model.save_pretrained(tmp_path / "theirs", max_shard_size=shard_bytes)
    import_checkpoint(tmp_path / "theirs", "imported", store=store)
    load_into({"model": (other := make_gpt2(1))}, "imported", store=store)
    assert_same(other.state_dict(), model.state_dict())


class Regression(lightning.LightningModule):
    def __init__(self, lr=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.layer = nn.Linear(2, 1)

    def training_step(self, batch, _):
        return self.layer(batch).square().mean()

    validation_step = training_step

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


class AfterValidation(ModelCheckpoint):
    """Lightning takes only one of a class with the same intervals."""


def fit(folder, epochs, *callbacks, resume=None):
    torch.manual_seed(0)
    module, data = Regression(), torch.utils.data.DataLoader(torch.randn(3, 2))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(default_root_dir=folder, max_epochs=epochs, callbacks=list(callbacks), **quiet)
    trainer.fit(module, data, data, ckpt_path=resume)
    return trainer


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
