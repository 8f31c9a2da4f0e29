"""Lightning with `CkptdCallback`: resumes are exact, and its files never promise more than the store holds."""

import json
import os
import shlex
import shutil
import types
from pathlib import Path

import pytest
import torch

import ckptd
import ckptd_client
from ckptd.repository import Repository
from ckptd.stores import open_store
from support.cli import ckptd as command
from support.daemons import stop_daemons
from support.frameworks import call, damage, frameworks, launch, lose_node, snapshots, steps  # noqa: F401
from support.jobs import eventually
from support.states import assert_same, frozen_copy

EVERY_3 = {"every_n_train_steps": 3}
BETWEEN = {"accumulate_grad_batches": 2, "val_check_interval": 3, "limit_val_batches": 1}
PLATEAU = {"net": {"plateau": True}, "limit_val_batches": 1}


def fit(*args, **options):
    from support.lightning_jobs import fit  # only in the jobs, which have Lightning already

    return fit(*args, **options)


def fit_error(*args, **options):
    with pytest.raises(ckptd.CkptdError) as caught:
        fit(*args, **options)
    return f"{caught.typename}: {caught.value}"


def files():
    return sorted(os.listdir("files"))


def assert_continues(resumed, straight, batches):
    """Each rank has taken the last `batches` of the uninterrupted run, and ended where that did."""
    assert_same(resumed, [each | {"seen": each["seen"][-batches:]} for each in straight])


RESUMES = {
    # The options, the batch before which the job is killed, and how many batches are left after the last checkpoint.
    "epoch end, DataLoader": ({"net": {"loader": "torch"}, "limit_val_batches": 1}, 6, 8),
    "epoch end": ({}, 6, 8),
    "mid-epoch, last is a link": ({"saving": EVERY_3 | {"save_last": "link"}}, 7, 6),
    "last batch of an epoch": ({"saving": {"every_n_train_steps": 4}}, 6, 8),
    "after validation, EMA": ({"ema": True, "limit_val_batches": 1, "val_check_interval": 2}, 7, 6),
    "after the last validation": ({"limit_val_batches": 1, "val_check_interval": 2}, 5, 8),
    "accumulating": ({"saving": EVERY_3, "accumulate_grad_batches": 2}, 7, 6),
    "first epoch, DataLoader with workers": ({"net": {"loader": "workers"}, "saving": EVERY_3}, 3, 9),
    "mid-epoch, DataLoader": ({"net": {"loader": "torch"}, "saving": EVERY_3, "max_steps": 11}, 7, 5),
    "mid-epoch, DataLoader with a generator": ({"net": {"loader": "seeded"}, "saving": EVERY_3}, 7, 6),
    "before validation": ({"saving": EVERY_3, "limit_val_batches": 1, "val_check_interval": 2}, 7, 6),
    "between accumulated batches": (BETWEEN, 7, 5),
    "accumulating by hand, across epochs": ({"manual": True}, 9, 4),
    "epoch end, plateau": (PLATEAU | {"max_steps": 12}, 9, 4),
    "last batch of an epoch, plateau": (PLATEAU | {"saving": {"every_n_train_steps": 4}}, 9, 4),
    "after the last validation, plateau": (PLATEAU | {"saving": {"save_on_train_epoch_end": False}}, 9, 4),
}


@pytest.mark.parametrize("world_size", [None, 2])
def test_resumed_fit_equals_plain_lightning(store, world_size):
    for number, (name, (options, kill, left)) in enumerate(RESUMES.items()):
        if world_size and number not in (0, 2, 4, 6, 8, 11, 14):
            continue
        print(name)
        run = f"run{number}"
        straight, _ = call(fit, world_size, None, **options | {"saving": {"dirpath": "plain"}})
        assert not any(call(fit, world_size, store, run=run, kill=kill, **options)[0])
        resumed, said = call(fit, world_size, store, run=run, seed=99, resume="last", **options)
        assert_continues(resumed, straight, left)
        assert f"resumed {run}@" in said and "not exact" not in said
        assert all(Path("files", each).stat().st_size < 1000 for each in files())
        shutil.rmtree("files")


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


DEFAULT = {"saving": {"dirpath": None, "save_last": False}, "csv": {"save_dir": "logs"}, "resume": "last"}


@pytest.mark.parametrize("world_size", [None, 2])
def test_last_with_the_default_dirpath_resumes_in_the_folder_that_it_had(store, world_size):
    options = DEFAULT | {"net": {"loader": "torch"}}
    straight, _ = call(fit, world_size, None, **options | {"csv": {"save_dir": "plain"}})
    call(fit, world_size, store, kill=5, **options)
    call(fit, world_size, store, seed=7, kill=9, **options)
    resumed, said = call(fit, world_size, store, seed=99, **options)
    assert_continues(resumed, straight, 4)
    assert "from scratch" not in said and 8 not in steps(store)
    assert {path.parts[2] for path in Path("logs").rglob("*.ckpt")} == {"version_0"}


def test_last_with_the_default_dirpath_takes_no_other_fit_for_its_own(store):
    fits = {
        "": {"net": {"fold": [0, 1, 2, 3]}},
        "the training data": {"net": {"fold": [0, 1, 2, 4]}},
        "the hyperparameter activation": {"net": {"fold": [0, 1, 2, 4], "activation": torch.nn.Tanh}},
        "the model": {"net": {"fold": [0, 1, 2, 4], "activation": torch.nn.Tanh}, "manual": True},
        "the folder for logs": {"net": {"fold": [0, 1, 2, 3]}, "csv": {"save_dir": "logs", "version": "seed-1"}},
        "the seed": {
            "net": {"fold": [0, 1, 2, 3]},
            "csv": {"save_dir": "logs", "version": "seed-1"},
            "seed_everything": 3,
        },
    }
    firsts = []
    for difference, options in fits.items():
        shutil.rmtree("logs", ignore_errors=True)  # a new node, on which the version is 0 again
        (result,), said = call(fit, None, store, max_epochs=2, **DEFAULT | options)
        assert len(result["seen"]) == 4 and (not difference or f"they differ from it in {difference}" in said)
        firsts.append(snapshots(store)[-1].id)
    for first, options in list(zip(firsts, fits.values(), strict=True))[:2]:
        (result,), said = call(fit, None, store, **DEFAULT | options)
        assert len(result["seen"]) == 2 and f"resumed run@{first}" in said


def data_marks():
    from torch.utils.data import DataLoader, Dataset, IterableDataset, SubsetRandomSampler, TensorDataset

    from ckptd_client.integrations.lightning.data import replayable_batches
    from ckptd_client.integrations.lightning.identity import Identity
    from support.lightning_jobs import CkptdCallback, Net, make_trainer

    class Files(Dataset):
        def __init__(self, folder, names):
            self.paths = [f"{folder}/{name}" for name in names]

        def __len__(self):
            return len(self.paths)

    class Stream(IterableDataset):
        def __iter__(self):
            return iter([(torch.ones(8),)] * 4)

    def mark(dataset, **options):
        identity = Identity()
        identity.marks = {"any": ""}
        identity.identify_data(types.SimpleNamespace(train_dataloader=DataLoader(dataset, **options)))
        return identity.marks["the training data"]

    rows = torch.arange(24.0).view(6, 4)
    assert mark(TensorDataset(rows[:3])) == mark(TensorDataset(rows[:3].clone())) != mark(TensorDataset(rows[3:]))
    assert mark(rows[:3].numpy()) != mark(rows[3:].numpy())
    assert mark(Files("job-1", "ab")) == mark(Files("job-2", "ab")) != mark(Files("job-1", "ac"))
    assert mark(rows, sampler=SubsetRandomSampler([0, 1])) != mark(rows, sampler=SubsetRandomSampler([0, 2]))
    for one, other in [([[0], [1, 2]], [[0, 1], [2]]), (["a", "b"], ["a", "c"])]:  # buckets, and keys
        assert mark(rows, sampler=SubsetRandomSampler(one)) != mark(rows, sampler=SubsetRandomSampler(other))
    assert mark(type("Endless", (torch.utils.data.Dataset,), {"__len__": None})(), sampler=[0])
    model, trainer = Net(), make_trainer([CkptdCallback("run", store="store")], max_steps=3)
    model.train_dataloader = lambda: DataLoader(Stream(), batch_size=2)
    trainer.fit(model, ckpt_path="last")
    return replayable_batches(trainer), trainer.global_step


def test_folds_are_told_apart_without_fetching_a_sample():
    assert call(data_marks, None)[0] == [(None, 3)]


def with_little_room(*args, **options):
    from ckptd_client.integrations.lightning import accumulation

    accumulation.MOST_BYTES = 0
    return fit(*args, **options)


def test_only_unused_gradients_are_saved_and_large_ones_as_their_mean(store):
    straight, _ = call(fit, 2, None, saving={"dirpath": "plain"}, **BETWEEN)
    saving = {"save_top_k": -1, "save_last": "link"}
    call(with_little_room, 2, store, saving=saving, check_val_every_n_epoch=None, **BETWEEN)
    saved = [ckptd_client.load(str(each), store=store)["lightning"] for each in snapshots(store)]
    assert [len(each.get("ckptd_gradients", ())) for each in saved] == [1, 0, 1, 0]  # after batches 3, 6, 9 and 12
    call(with_little_room, 2, store, run="mean", kill=7, saving={"dirpath": "mean"}, **BETWEEN)
    resumed, said = call(fit, 2, store, run="mean", seed=99, resume="last", saving={"dirpath": "mean"}, **BETWEEN)
    torch.testing.assert_close(resumed[0]["model"], straight[0]["model"])
    assert "each rank gets the mean" in said


def test_last_with_another_dirpath_starts_afresh_and_says_how_to_resume(store):
    straight, _ = call(fit, None, None, saving={"dirpath": "plain"})
    call(fit, None, store, max_epochs=1, resume="last")
    (fold,), said = call(fit, None, store, seed=5, max_epochs=1, resume="last", saving={"dirpath": "fold"})
    assert len(fold["seen"]) == 4
    command(*shlex.split(said.partition("the file from: ckptd")[2].splitlines()[0]))
    assert_continues(call(fit, None, store, seed=99, resume="resume.ckpt")[0], straight, 8)


def test_a_fit_that_max_steps_stopped_goes_on_within_its_epoch(store):
    options = {"net": {"loader": "torch"}, "limit_val_batches": 1}
    straight, _ = call(fit, None, None, saving={"dirpath": "plain"}, **options)
    call(fit, None, store, max_steps=6, **options)
    assert_continues(call(fit, None, store, seed=99, resume="last", **options)[0], straight, 6)


@pytest.mark.parametrize(
    ("world_size", "warn", "left"), [(2, ("on_after_backward", 7), 5), (None, ("on_validation_batch_start", 3), 4)]
)
def test_slurms_signal_is_answered_at_the_end_of_the_batch(store, world_size, warn, left):
    options = {"net": {"plateau": True}, "limit_val_batches": 1, "accumulate_grad_batches": 2}
    straight, _ = call(fit, world_size, None, saving={"dirpath": "plain"}, **options)
    assert_same(call(fit, world_size, store, warn=warn, **options)[0], straight)
    assert os.path.exists("requeued") and not os.path.exists("hpc_ckpt_2.ckpt")
    resumed, said = call(fit, world_size, store, seed=99, resume="hpc", **options)
    assert_continues(resumed, straight, left)
    assert "not exact" not in said


def validate_uneven_streams(store):
    from support.lightning_jobs import CkptdCallback, Net, Slurm, make_trainer

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter([(torch.ones(8),)] * (1 + 2 * trainer.global_rank))

    class Streaming(Net):
        def val_dataloader(self):
            return torch.utils.data.DataLoader(Stream())

        def validation_step(self, batch, index):
            validated.append(index)

    validated = []
    options = {"max_epochs": 1, "limit_val_batches": 5, "num_sanity_val_steps": 0}
    trainer = make_trainer([CkptdCallback("run", store=store)], plugins=[Slurm()], **options)
    trainer.fit(Streaming())
    return validated


def test_under_slurm_the_ranks_may_validate_streams_of_unequal_length(store):
    assert call(validate_uneven_streams, 2, store)[0] == [[0], [0, 1, 2]]
    assert steps(store) == [4]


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


def test_another_world_size_gets_new_streams(store):
    call(fit, 2, store, max_epochs=1, net={"loader": "torch"})
    (resumed,), said = call(fit, None, store, resume="last", net={"loader": "torch"})
    assert resumed["step"] == 12
    assert "the world size was 2 and is 1" in said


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


def around_fit(store):
    from lightning.pytorch.plugins.io import AsyncCheckpointIO
    from lightning.pytorch.strategies import ModelParallelStrategy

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
    with pytest.raises(ckptd.UnsupportedError, match="ModelParallelStrategy writes its own"):
        callback.setup(make_trainer([callback], strategy=ModelParallelStrategy()), model, "fit")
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
