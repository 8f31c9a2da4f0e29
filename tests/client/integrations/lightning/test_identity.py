"""A fit that asks for "last" gets its own snapshots, and no other fit's."""

import shlex
import shutil
import types
from pathlib import Path

import pytest
import torch

from support.cli import ckptd as command
from support.frameworks import call, frameworks, snapshots, steps  # noqa: F401
from support.lightning_calls import assert_continues, fit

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


def test_last_with_another_dirpath_starts_afresh_and_says_how_to_resume(store):
    straight, _ = call(fit, None, None, saving={"dirpath": "plain"})
    call(fit, None, store, max_epochs=1, resume="last")
    (fold,), said = call(fit, None, store, seed=5, max_epochs=1, resume="last", saving={"dirpath": "fold"})
    assert len(fold["seen"]) == 4
    command(*shlex.split(said.partition("the file from: ckptd")[2].splitlines()[0]))
    assert_continues(call(fit, None, store, seed=99, resume="resume.ckpt")[0], straight, 8)


def save_as_release_0_2(store):
    import ckptd_client
    from ckptd_client.convert import lightning_items

    fit(None, max_epochs=1)
    checkpoint = torch.load("files/last.ckpt")
    with ckptd_client.Client("run", store=store) as client:
        client.save(lightning_items.split(checkpoint, torch.nn.Module()), step=4)
    shutil.rmtree("files")


def test_a_snapshot_without_marks_is_only_for_the_fit_with_its_dirpath(store):
    call(save_as_release_0_2, None, store)
    assert "from scratch" in call(fit, None, store, max_epochs=1, resume="last", saving={"dirpath": "fold"})[1]
    assert len(call(fit, None, store, max_epochs=2, resume="last")[0][0]["seen"]) == 4
