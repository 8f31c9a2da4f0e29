"""Which snapshot a fit resumes from when pointers are lost or snapshots are no good."""

import os
import shutil

import pytest

import ckptd_client
from support.daemons import stop_daemons
from support.frameworks import call, damage, frameworks, launch, lose_node, snapshots, steps  # noqa: F401
from support.jobs import eventually
from support.lightning_calls import EVERY_3, assert_continues, files, fit, fit_error
from support.states import assert_same, frozen_copy


@pytest.mark.parametrize("world_size", [None, 2])
def test_last_resumes_from_the_store_if_the_pointers_are_lost(store, world_size):
    straight, _ = call(fit, world_size, None, saving={"dirpath": "plain"})
    assert "from scratch" not in call(fit, world_size, store, max_epochs=1, resume="last")[1]
    shutil.rmtree("files")
    resumed, said = call(fit, world_size, store, seed=99, resume="last")
    assert_continues(resumed, straight, 8)
    assert "resumed run@" in said and "from scratch" not in said
    assert files() == ["epoch=2-step=12.ckpt", "last.ckpt"] and steps(store) == [12, 12]


def best_after_resume(store):
    from support.lightning_jobs import CkptdCallback, ModelCheckpoint, Net, make_trainer

    for epochs in (2, 3):
        shutil.rmtree("files", ignore_errors=True)
        saving = ModelCheckpoint("files", monitor="score", save_top_k=2)
        trainer = make_trainer([CkptdCallback("run", store=store), saving], max_epochs=epochs, limit_val_batches=1)
        trainer.fit(model := Net(scores=(1.0, 3.0, 2.0, 0.0)), ckpt_path="last")
    trainer.validate(model, ckpt_path="best", verbose=False)
    return frozen_copy({"model": model})["model"]


def test_lost_pointers_are_made_again(store):
    (best,), _ = call(best_after_resume, None, store)
    assert files() == ["epoch=0-step=4.ckpt", "epoch=2-step=12.ckpt"] and steps(store) == [4, 12]
    assert_same(best, ckptd_client.load("run@4", store=store)["model"])


def spawned_twice(store):
    from support.lightning_jobs import CkptdCallback, Net, make_trainer

    for limit in (2, 3):
        shutil.rmtree("checkpoints", ignore_errors=True)
        make_trainer([CkptdCallback("run", store=store)], strategy="ddp_fork", max_steps=limit).fit(
            Net(), None, None, None, "last"
        )


def test_last_reaches_ranks_that_lightning_starts(store):
    call(spawned_twice, None, store)
    assert snapshots(store)[-1].step == 3 and snapshots(store)[-1].commit.parent


def fit_in_own_folder(*args, **options):
    os.makedirs(folder := f"node-{os.environ['RANK']}", exist_ok=True)
    os.chdir(folder)
    return fit(*args, **options)


def test_last_resumes_all_ranks_if_only_rank_0_sees_the_pointers(store):
    call(fit_in_own_folder, 2, store, max_epochs=1)
    resumed, _ = call(fit_in_own_folder, 2, store, resume="last", max_epochs=2)
    assert [(each["step"], len(each["seen"])) for each in resumed] == [(8, 4)] * 2


def test_last_without_pointers_passes_over_what_is_no_good_and_never_starts_afresh(store):
    saving = {"save_last": False, "save_top_k": -1}
    call(fit, None, store, max_epochs=2, saving=saving)
    _, said = call(fit, None, store, max_epochs=1, saving=saving | {"save_weights_only": True})
    assert "from scratch" in said
    stop_daemons(store)
    first, second, _ = snapshots(store)
    damage(store, second)
    (resumed,), said = call(fit, None, store, resume="last", saving={"save_last": False, "save_top_k": 0})
    assert (resumed["step"], len(resumed["seen"]), "passed over run@" in said) == (12, 8, True)

    stop_daemons(store)
    damage(store, first)
    (error,), _ = call(fit_error, None, store, resume="last", saving=saving)
    assert "nothing is left to resume from" in error


def test_node_lost_before_a_commit(s3_url, s3_proxy, runtime_dir):
    saving = EVERY_3 | {"save_on_train_epoch_end": False}
    straight, _ = call(fit, None, None, saving={"dirpath": "plain"})
    stalled = s3_proxy.inject("stall", "PUT", "-00000[34]/rank", times=None)
    with launch(fit, None, s3_url, hold=7, saving=saving) as job:
        eventually(lambda: os.path.exists("waiting") and stalled.hits and len(steps(s3_url)) == 2)
        lose_node(job, runtime_dir)
    s3_proxy.heal()
    assert files() == ["epoch=0-step=3.ckpt", "epoch=1-step=6.ckpt", "last.ckpt"]
    assert set(steps(s3_url)) == {3}

    (error,), _ = call(fit_error, None, s3_url, resume="files/epoch=1-step=6.ckpt", saving=saving)
    assert error.startswith("NotFoundError") and "(step 6)" in error and "did not commit" in error
    resumed, said = call(fit, None, s3_url, seed=99, resume="last", saving=saving)
    assert_continues(resumed, straight, 9)
    assert "passed over run@" in said
    assert set(steps(s3_url)) == {12}


def test_last_falls_back_from_nan_and_damage(store):
    straight, _ = call(fit, None, None, saving={"dirpath": "plain"}, max_epochs=4)
    call(fit, None, store, net={"nan_from": 4}, max_epochs=4, saving={"save_top_k": 0, "every_n_train_steps": 2})
    assert [(each.step, each.healthy) for each in snapshots(store)] == [(4, True), (16, False)]
    resumed, said = call(fit, None, store, resume="last", max_epochs=4, saving={"save_top_k": -1, "save_last": "link"})
    assert_continues(resumed, straight, 12)
    assert "NaN" in said

    stop_daemons(store)
    damage(store, snapshots(store)[-1])
    (error,), _ = call(fit_error, None, store, resume="files/epoch=3-step=16.ckpt", max_epochs=4)
    assert error.startswith("DamageError")
    assert_continues(call(fit, None, store, resume="last", max_epochs=4)[0], straight, 4)

    shutil.move(store, "moved")
    stop_daemons(store)
    (error,), _ = call(fit_error, None, "elsewhere", resume="last")
    assert "nothing is left to resume from" in error and f"is still in {store}" in error


def test_weights_alone_are_no_way_back_from_nan(store):
    weights = {"dirpath": "weights", "monitor": "loss", "save_weights_only": True, "save_top_k": -1}
    call(fit, None, store, net={"nan_from": 4}, also=weights)
    (resumed,), said = call(fit, None, store, resume="last", max_epochs=2)
    assert "at step 4" in said and len(resumed["seen"]) == 4


def test_a_last_that_stayed_on_an_earlier_node_leads_to_the_jobs_newest(store):
    call(fit, None, store, max_epochs=1)
    os.rename("files", "first-node")
    call(fit, None, store, max_epochs=2, resume="last")
    shutil.rmtree("files")
    os.rename("first-node", "files")
    (resumed,), said = call(fit, None, store, resume="last")
    assert "at step 8" in said and len(resumed["seen"]) == 4
