"""Holds in a framework, by way of Lightning: no file points to one, and a restart finds the newest."""

import os

import pytest

import ckptd
from ckptd_client.integrations.common.holding import Cadence, check_hold_every
from support.daemons import stop_daemons
from support.frameworks import call, frameworks, steps  # noqa: F401
from support.states import assert_same


def test_a_hold_is_due_once_in_each_interval_that_has_no_resumable_commit():
    cadence, held = Cadence(3, 1), []
    for step in (1, 2, 3, 3, 4, 6, 7, 7, 8, 10, 11):
        if step in (6, 7):
            cadence.committed(step, resumable=step == 6)
        held += [step] * cadence.is_due(step)
    assert held == [3, 7, 8, 10]
    for bad in (0, True, 1.5, "2"):
        with pytest.raises(ckptd.UsageError, match="hold_every"):
            check_hold_every(bad)


def fit(name, store, **options):
    from support.lightning_strategies import fit

    saving = {"every_n_train_steps": 4} | options.pop("saving", {}) if store else ()
    model = fit(name, store, noisy=True, max_epochs=3, saving=saving, ckptd={"hold_every": 1}, **options)
    return model.losses, model.weights


@pytest.mark.parametrize(("name", "size"), [("one device", None), pytest.param("FSDP", 2, marks=pytest.mark.engines)])
def test_a_killed_fit_resumes_from_its_newest_hold(store, name, size):
    straight, _ = call(fit, size, name, None)
    call(fit, size, name, store, kill=2)
    assert not os.path.exists("run")
    assert "at step 2" in call(fit, size, name, store, seed=8, resume="last", kill=6)[1]
    assert sorted(os.listdir("run")) == ["epoch=0-step=4.ckpt", "last.ckpt"]
    assert "at step 6" in call(fit, size, name, store, seed=8, resume="last", kill=7)[1]

    stop_daemons(store)  # which commits the hold
    resumed, said = call(fit, size, name, store, seed=9, resume="last")
    assert_same(resumed, [(losses[7:], weights) for losses, weights in straight])
    assert "not exact" not in said
    assert steps(store)[-1] == 12 and not {2, 6, 7} & set(steps(store))


@pytest.mark.engines
def test_a_hold_is_not_taken_by_another_job_or_for_a_named_checkpoint(store):
    call(fit, None, "one device", store, kill=6, saving={"save_top_k": -1})
    ((losses, _),), _ = call(fit, None, "one device", store, resume="last", max_steps=1, saving={"dirpath": "other"})
    assert len(losses) == 1
    _, said = call(fit, None, "one device", store, resume="run/epoch=0-step=4.ckpt", max_steps=5)
    assert "at step 4" in said


@pytest.mark.engines
def test_a_hold_is_taken_only_if_it_is_newer_than_an_ordinary_checkpoint(store):
    def plain(steps):
        from support.lightning_calls import fit

        call(fit, None, None, max_steps=steps, resume="last", saving={"every_n_train_steps": 2})

    plain(2)
    for kill in (3, 4):
        _, said = call(held, None, store, kill)
    assert "at step 3" in said
    plain(6)
    assert "resumed run@" not in call(held, None, store, 7)[1]


def held(store, kill):
    from support.lightning_jobs import CkptdCallback, Interrupt, ModelCheckpoint, Net, make_trainer

    saving = ModelCheckpoint("files", save_last=True, every_n_train_steps=100)
    make_trainer([CkptdCallback("run", store=store, hold_every=1), saving, Interrupt(kill, "die")]).fit(
        Net(), ckpt_path="last"
    )
