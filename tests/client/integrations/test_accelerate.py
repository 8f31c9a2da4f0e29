"""`use_ckptd`: accelerate's `save_state` and `load_state`, against a script that never stopped."""

import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import ckptd
import ckptd_client
from support.frameworks import call, frameworks, snapshots, steps  # noqa: F401
from support.states import assert_same


def job(name, *args, **options):
    from support import accelerate_jobs

    return getattr(accelerate_jobs, name)(*args, **options)


def train(world_size, *args, **options):
    return call(job, world_size, "train", *args, **options)


def assert_continues(resumed, straight, start):
    assert_same([each[0] for each in resumed], [each[0] for each in straight])
    assert {each[1] for each in resumed} == {start}


def folders():
    return sorted(int(name.removeprefix("checkpoint_")) for name in os.listdir("project/checkpoints"))


@pytest.mark.parametrize(
    "engine",
    [None, *(pytest.param(each, marks=pytest.mark.engines) for each in ("FSDP1", "FSDP2", "ZeRO-1", "ZeRO-3"))],
)
def test_a_killed_script_equals_one_that_never_stopped(store, engine):
    straight, _ = train(2, None, engine)
    # From an epoch's last batch, and then from the middle of an epoch and, where gradients can be saved, of a step.
    within = 9 if engine in (None, "FSDP2") else 10
    options = {"saves": (4, 6, within, 14), "limit": 2}
    train(2, store, engine, kill=7, **options)
    train(2, store, engine, kill=11, seed=7, **options)
    shutil.rmtree("project")  # it went with the node
    resumed, said = train(2, store, engine, seed=99, **options)
    assert_continues(resumed, straight, (within, 2))
    assert "exact" not in said and "drifted" not in said
    assert folders() == steps(store) == [2, 3]
    assert os.listdir("project/checkpoints/checkpoint_3") == ["ckptd.json"]


@pytest.mark.cuda
def test_the_loss_scale_comes_back(store):
    if not all(map(find_spec, ("accelerate", "torchdata"))):
        pytest.skip("needs accelerate and torchdata")
    straight, _ = train(None, None, fp16=True)
    train(None, store, fp16=True, saves=[6], kill=7)
    assert_continues(train(None, store, fp16=True, seed=99)[0], straight, (6, 0))
    assert straight[0][0]["scaler"]["scale"] > 2


def test_a_loader_with_no_position_goes_on_with_its_next_shuffle(store):
    straight, _ = train(2, None, stateful=False)
    train(2, store, stateful=False, saves=[6], kill=7)
    assert_continues(train(2, store, stateful=False, seed=99)[0], straight, (6, 0))


@pytest.mark.engines
def test_a_script_goes_on_under_each_engine_and_world_size(store):
    (straight, _), _ = train(2, None, "FSDP2", dropout=0.0, end=24)[0]
    for index, (engine, size) in enumerate([("ZeRO-3", 3), ("FSDP2", 2), ("ZeRO-2", 3), ("FSDP1", 2)]):
        end = 6 * index + 6
        ((last, (first, _)), *_), _ = train(size, store, engine, dropout=0.0, seed=index, saves=[end], end=end)
        assert first == end - 6
    torch.testing.assert_close(last["weights"], straight["weights"])
    assert last["lr"] == straight["lr"]


def test_an_ordinary_checkpoint_resumes_and_counts_toward_the_limit(store):
    train(None, None, saves=[2, 4], end=4)
    stock, _ = train(None, None, seed=99)  # accelerate's own resume, which is not exact
    assert_continues(train(None, store, seed=99, saves=[8], limit=2)[0], stock, (4, None))
    assert (folders(), steps(store)) == ([1, 2], [2])


def test_hooks_save_a_model_themselves_and_the_folder_keeps_its_files(store):
    Path("mine").mkdir()
    Path("mine/notes.txt").touch()
    for restored, saved in call(job, 2, "with_hooks", store)[0]:
        assert_same(restored, saved)
    assert sorted(os.listdir("mine")) == ["ckptd.json", "notes.txt", "second.pt"]
    assert [(each.step, each.metrics) for each in snapshots(store)] == [(2, {"loss": 0.5})]
    assert ckptd_client.load("run", store=store, rank=0).keys() == {"model", "optimizer", "accelerate"}


def test_saving_on_rank_0_alone(store):
    for restored, saved in call(job, 2, "on_rank_0_alone", store)[0]:
        assert_same(restored, saved)
    assert steps(store) == [20]


def refusals(store):
    from support.accelerate_jobs import Progress, make_accelerator, make_net, use_ckptd

    accelerator = make_accelerator()
    saving = use_ckptd(accelerator, "run", store=store)
    net = accelerator.prepare(make_net(0))
    with pytest.raises(ckptd.UsageError, match="earlier use_ckptd"):
        use_ckptd(accelerator, "other", store=store)
    with pytest.raises(ValueError, match="folder does not exist"):
        accelerator.load_state("nowhere")
    folder = accelerator.save_state()
    accelerator.project_configuration.iteration = 0
    with pytest.raises(ckptd.UsageError, match="checkpoint_0 exists already"):
        accelerator.save_state()
    with accelerator.register_save_state_pre_hook(print), pytest.raises(ckptd.UnsupportedError, match="hook saves"):
        saving.hold(step=1)
    net.append(torch.nn.Linear(1, 1))
    with pytest.raises(ckptd.MismatchError, match=r"4\.weight"):
        accelerator.load_state(folder)
    assert accelerator.load_state(folder, strict=False)
    accelerator.register_for_checkpointing(Progress())
    with pytest.raises(ckptd.MismatchError, match="has 0 registered objects, and the accelerator 1"):
        accelerator.load_state(folder)
    saving.close()
    shutil.rmtree(Path(store, "run"))
    with use_ckptd(accelerator, "run", store=store):
        with pytest.raises(ckptd.NotFoundError, match="nothing is left to resume from"):
            accelerator.load_state()
        with pytest.raises(ckptd.NotFoundError, match="did not commit, or it has been deleted"):
            accelerator.load_state(folder)
    return True


def test_refusals(store):
    assert call(refusals, None, store)[0] == [True]


def test_a_restart_resumes_from_the_newest_hold(store):
    straight, _ = train(None, None)
    train(None, store, saves=[2], holds=[3, 4, 5], kill=5)
    assert folders() == [0]
    assert_continues(train(None, store, seed=99)[0], straight, (5, 5))
