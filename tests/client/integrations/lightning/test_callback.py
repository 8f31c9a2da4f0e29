"""Lightning with `CkptdCallback`: its files never promise more than the store holds."""

import json
from pathlib import Path

import pytest
import torch

import ckptd
import ckptd_client
from ckptd.repository import Repository
from ckptd.stores import open_store
from support.frameworks import call, frameworks, launch, lose_node, snapshots, steps  # noqa: F401
from support.jobs import eventually
from support.lightning_calls import files, fit, fit_error
from support.states import assert_same, frozen_copy


def best_at_once(store):
    from ckptd_client.integrations.lightning import load_from_checkpoint
    from support.lightning_jobs import CkptdCallback, ModelCheckpoint, Net, make_trainer, pl

    weights = {}

    class Reader(pl.Callback):
        def on_train_epoch_end(self, trainer, model):
            weights[trainer.current_epoch] = frozen_copy({"model": model})["model"]

        def on_train_end(self, trainer, model):
            assert_same(trainer.strategy.load_checkpoint(saving.last_model_path)["state_dict"], weights[3])

    saving = ModelCheckpoint("files", monitor="score", save_last=True)
    trainer = make_trainer([CkptdCallback("run", store=store), saving, Reader()], max_epochs=4, limit_val_batches=1)
    model = Net(width=5, activation=torch.nn.Tanh, scores=(3.0, 1.0, 2.0, 0.5))
    trainer.fit(model)
    with pytest.raises(ckptd.UsageError, match="pass them: activation"):
        load_from_checkpoint(Net, saving.best_model_path)
    assert_same(load_from_checkpoint(Net, saving.best_model_path, activation=None).state_dict(), weights[3])
    asked = []
    load_from_checkpoint(Net, saving.best_model_path, activation=None, map_location=lambda _, at: asked.append(at))
    assert asked == ["cpu"]

    model.layers.apply(lambda layer: getattr(layer, "reset_parameters", list)())
    streams = torch.get_rng_state()
    model.scores += (0.0,)
    model.val_dataloader = lambda: ckptd_client.Loader(model.data(), batch_size=8)
    trainer.validate(model, ckpt_path="best", verbose=False)
    assert_same(model.state_dict(), weights[3])
    assert torch.equal(torch.get_rng_state(), streams)
    return weights[3]


def test_best_and_last_on_a_slow_store(s3_url, s3_proxy):
    s3_proxy.delay = 0.01
    weights, said = call(best_at_once, 2, s3_url)
    assert files() == ["epoch=3-step=16.ckpt", "last.ckpt"]
    assert [(each.step, each.epoch, each.metrics["score"]) for each in snapshots(s3_url)] == [(16, 4, 0.5)] * 2
    assert_same(ckptd_client.load("run", store=s3_url)["model"], weights[0])
    assert said.count("not plain data, and are not saved: activation") == 1


def test_failed_save_fails_the_fit_and_deletes_nothing(s3_url, s3_proxy):
    s3_proxy.inject("error", "PUT", "-000002/rank", times=None, status=403, code="AccessDenied")
    (error,), _ = call(fit_error, None, s3_url, max_epochs=2, saving={"save_last": False})
    assert error.startswith("SaveError: the save of step 8")
    assert "epoch=0-step=4.ckpt" in files()
    assert steps(s3_url) == [4]


@pytest.mark.parametrize("last", [True, "link"])
def test_the_save_that_reports_an_earlier_failure_is_resumed_from(s3_url, s3_proxy, last):
    saving = {"every_n_train_steps": 1, "save_last": last, "save_top_k": 0 if last is True else 1}
    s3_proxy.inject("error", "PUT", "-000002/rank", times=None, status=403, code="AccessDenied")
    (error,), _ = call(fit_error, None, s3_url, saving=saving, settle=True)
    assert error.startswith("SaveError: the save of step 2") and steps(s3_url) == [1, 3]
    s3_proxy.heal()
    (resumed,), said = call(fit, None, s3_url, resume="last", saving=saving, max_epochs=1)
    assert "at step 3" in said and len(resumed["seen"]) == 1


def test_only_its_own_untagged_snapshots_are_deleted(store):
    saving = {"filename": "only", "save_last": False, "enable_version_counter": False}
    call(fit, None, store, max_epochs=1, saving=saving)
    call(fit, None, store, max_epochs=2, saving=saving)
    assert steps(store) == [4, 8]
    Repository(open_store(store)).tag(snapshots(store)[-1], "keep")
    call(fit, None, store, max_epochs=4, saving=saving, resume="files/only.ckpt")
    assert steps(store) == [4, 8, 16]

    (forked,), said = call(fit, None, "other", run="fork", max_epochs=5, saving=saving, resume="files/only.ckpt")
    assert (forked["step"], len(forked["seen"])) == (20, 4) and "loaded run@" in said
    assert (steps(store), steps("other", "fork")) == ([4, 8, 16], [20])


def test_an_ordinary_file_is_replaced_only_by_a_commit(s3_url, s3_proxy, runtime_dir):
    options = {"saving": {"save_top_k": 0, "every_n_train_steps": 4}, "net": {"loader": "torch"}}
    call(fit, None, None, max_epochs=1, **options)
    ordinary = Path("files/last.ckpt").read_bytes()
    stalled = s3_proxy.inject("stall", "PUT", "/rank", times=None)
    with launch(fit, None, s3_url, resume="last", **options) as job:
        eventually(lambda: stalled.hits)
        lose_node(job, runtime_dir)
    assert (files(), Path("files/last.ckpt").read_bytes()) == (["last.ckpt"], ordinary)
    s3_proxy.heal()
    call(fit, None, s3_url, resume="last", **options)
    assert json.loads(Path("files/last.ckpt").read_text())["step"] == steps(s3_url)[-1] >= 12


def load_from_urls(root):
    import fsspec

    from ckptd_client.integrations.lightning import CkptdIO
    from support.lightning_jobs import CkptdCallback
    from support.protocols import Folder

    fsspec.register_implementation("folder", Folder)
    fsspec.config.conf["folder"] = {"password": "open-sesame", "credential": object()}  # which no store takes
    plugin = CkptdIO(CkptdCallback("run"))
    for url in ("memory://files/plain.ckpt", f"folder://{root}/plain.ckpt"):
        plugin.save_checkpoint({"epoch": 3}, url)
        assert plugin.load_checkpoint(url) == {"epoch": 3}
    (root / "pointer.ckpt").write_text('{"ckptd":1}')
    with pytest.raises(ckptd.StoreError, match="setting 'credential'"):
        plugin.load_checkpoint(f"folder://{root}/pointer.ckpt")


def test_an_ordinary_file_loads_from_wherever_lightning_can_read(tmp_path):
    call(load_from_urls, None, tmp_path)


def around_fit(store):
    from lightning.pytorch.plugins.io import AsyncCheckpointIO
    from lightning.pytorch.strategies import SingleDeviceStrategy

    from ckptd_client.integrations.lightning import CkptdIO, load_from_checkpoint
    from support.lightning_jobs import CkptdCallback, ModelCheckpoint, Net, make_trainer

    callback, model = CkptdCallback("run", store=store), Net()
    saving = ModelCheckpoint("files", every_n_train_steps=1)
    trainer = make_trainer([callback, saving], strategy="ddp_fork", devices=2, max_steps=2)
    trainer.fit(model)
    assert_same(load_from_checkpoint(Net, saving.best_model_path).state_dict(), model.state_dict())

    trainer = make_trainer(
        [callback], max_steps=2, accumulate_grad_batches=2, val_check_interval=3, limit_val_batches=1
    )
    trainer.fit(model)
    trainer.fit_loop.epoch_loop.max_steps = 4
    trainer.fit(model)
    assert steps(store) == [2, 3]  # one of the forked job, and one of this Trainer
    trainer.save_checkpoint("final.ckpt")
    assert_same(torch.load("final.ckpt")["state_dict"], model.state_dict())
    assert_same(load_from_checkpoint(Net, "final.ckpt").state_dict(), model.state_dict())

    Path("cut.ckpt").write_bytes(Path(saving.best_model_path).read_bytes()[:40])
    with pytest.raises(ckptd.DamageError, match=r"cut\.ckpt is malformed"):
        make_trainer([callback]).fit(Net(), ckpt_path="cut.ckpt")
    with pytest.raises(ckptd.UsageError, match="remove AsyncCheckpointIO"):
        make_trainer([callback], plugins=[AsyncCheckpointIO()]).fit(Net())
    with pytest.raises(ckptd.UsageError, match="add CkptdCallback"):
        CkptdIO("run")
    own = type("Own", (SingleDeviceStrategy,), {"save_checkpoint": lambda *_, **__: None})
    with pytest.raises(ckptd.UnsupportedError, match="Own writes its own"):
        make_trainer([callback], strategy=own()).fit(Net())
    return True


def without_a_method(store):
    from lightning.pytorch.loops import _TrainingEpochLoop

    del _TrainingEpochLoop.update_lr_schedulers
    return fit_error(store)


def test_a_release_is_refused_for_what_it_lacks(store):
    (error,), _ = call(without_a_method, None, store)
    assert "relies on Trainer.fit_loop.epoch_loop.update_lr_schedulers, which Lightning 2." in error


def test_launchers_files_and_refusals(store):
    assert call(around_fit, None, store)[0] == [True]
