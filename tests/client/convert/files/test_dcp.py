"""Importing the folders of torch.distributed.checkpoint."""

import os
import pickle
import resource
import shutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from ckptd import DamageError, UnsupportedError
from ckptd_client import load, load_into
from ckptd_client.importing import import_checkpoint
from support.files import MakesAFolder, read
from support.jobs import run_alone, run_ranks
from support.states import assert_same, assert_train_alike, frozen_copy, make_model, trained

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class Twins(nn.Module):
    def __init__(self, order):
        super().__init__()
        for name in order:
            self.add_module(name, nn.Linear(7, 1 if name == "head" else 7))

    def forward(self, x):
        return self.head(self.second(self.first(x).tanh()))


def save_sharded(rank, folder):
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (3,))
    model = fully_shard(Twins(["first", "second", "head"]), mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.25)
    model(torch.randn(4, 7)).sum().backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    columns = distribute_tensor(torch.arange(20.0).view(4, 5).bfloat16(), mesh, [Shard(1)])
    app = {"model": weights, "optimizer": moments, "columns": columns, "step": 12, "best": np.float32(0.5)}
    dcp.save({"app": app}, checkpoint_id=folder / "nested")
    flat = get_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=True))[1]
    dcp.save({**weights, "optimizer": flat, "train_state": {"step": 12}}, checkpoint_id=folder / "flat")
    torch.save(weights, folder / f"rank{rank}.pt")
    return {
        name: (parameter.full_tensor().detach(), optimizer.state[parameter]["exp_avg"].full_tensor())
        for name, parameter in model.named_parameters()
    }


def test_a_sharded_dcp_restores_by_name(tmp_path, store, monkeypatch):
    expected = run_ranks(save_sharded, 3, tmp_path)[0]
    for run in ("nested", "flat"):
        imported = import_checkpoint(tmp_path / run, run, store=store)
        assert imported.snapshot.step == 12 and "by name" in "\n".join(imported.notes)
        model = Twins(["head", "second", "first"])
        optimizer = torch.optim.AdamW(model.parameters())
        load_into({"model": model, "optimizer": optimizer}, run, store=store)
        restored = {name: (p.detach(), optimizer.state[p]["exp_avg"]) for name, p in model.named_parameters()}
        assert_same(restored, expected)
        assert optimizer.param_groups[0]["lr"] == 0.25
        monkeypatch.setattr("ckptd_client.convert.files.scratch.IN_MEMORY", 0)
    others = {"columns": torch.arange(20.0).view(4, 5).bfloat16(), "best": np.float32(0.5)}
    assert_same(load("nested", store=store, items=others), others)
    with pytest.raises(UnsupportedError, match="one rank's piece"):
        read(tmp_path / "rank0.pt")


def test_a_dcp_of_plain_state_dicts_gets_its_integer_keys_back(tmp_path, store):
    def make(seed):
        state = trained(seed)
        plain = torch.optim.SGD(state["model"].parameters(), lr=0.1 + seed)
        return state | {"plain": plain, "scheduler": torch.optim.lr_scheduler.MultiStepLR(state["optimizer"], [2])}

    old, new = make(0), make(1)
    dcp.save(frozen_copy(old), checkpoint_id=tmp_path / "dcp")
    import_checkpoint(tmp_path / "dcp" / ".metadata", "run", store=store)
    load_into(new, "run", store=store)
    assert_train_alike(new, old)


def read_with_few_descriptors(_, folder):
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    return {name: tensor.item() for name, tensor in read(folder).items()}


def test_a_dcp_with_more_files_than_descriptors(tmp_path):
    writer = dcp.FileSystemWriter(tmp_path, single_file_per_rank=False, sync_files=False)
    dcp.save({f"w{number}": torch.tensor(number) for number in range(100)}, storage_writer=writer)
    assert run_alone(read_with_few_descriptors, tmp_path) == {f"w{number}": number for number in range(100)}


def test_a_value_that_dcp_stored_whole_stays_as_it_is(tmp_path):
    state = {"labels": {0: "cat", 5: "dog"}, "w": torch.ones(1)}
    dcp.save(state, checkpoint_id=tmp_path, planner=dcp.DefaultSavePlanner(False, False))
    assert_same(read(tmp_path), state)


def test_broken_dcp_folders_are_named_and_no_code_is_run(tmp_path):
    hook, good, data = MakesAFolder(tmp_path / "ran"), tmp_path / "good", "__0_0.distcp"
    dcp.save({"model": make_model().state_dict(), "hook": hook}, checkpoint_id=good)
    dcp.save({"model": make_model(width=17).state_dict(), "hook": hook}, checkpoint_id=tmp_path / "other")
    with pytest.raises(UnsupportedError, match=r"posix\.mkdir at hook"):
        read(good)
    assert_same(read(good, "hook"), {"model": dict(make_model().state_dict())})

    def change_metadata(folder, change):
        metadata = pickle.loads((folder / ".metadata").read_bytes())
        change(metadata)
        (folder / ".metadata").write_bytes(pickle.dumps(metadata))

    def move_outside(metadata):
        for place in metadata.storage_data.values():
            place.relative_path = f"../good/{data}"

    def lose_a_row(metadata):
        metadata.state_dict_metadata["model.0.weight"].size = torch.Size([17, 8])

    faults = {
        "did not finish": lambda folder: (folder / ".metadata").unlink(),
        "metadata is cut short": lambda folder: os.truncate(folder / ".metadata", 500),
        "missing from its folder": lambda folder: (folder / data).unlink(),
        "distcp is cut short": lambda folder: os.truncate(folder / data, 5000),
        "two saves|another save": lambda folder: shutil.copy(tmp_path / "other" / data, folder),
        r"pickled posix\.mkdir": lambda folder: (folder / ".metadata").write_bytes(pickle.dumps(hook)),
        "outside its folder": lambda folder: change_metadata(folder, move_outside),
        "do not make it whole": lambda folder: change_metadata(folder, lose_a_row),
    }
    for number, (cause, damage) in enumerate(faults.items()):
        damage(folder := shutil.copytree(good, tmp_path / str(number)))
        with pytest.raises((DamageError, UnsupportedError), match=cause):
            read(folder, "hook")
    change_metadata(good, lambda metadata: setattr(metadata, "storage_meta", hook))
    assert "model" in read(good, "hook") and not (tmp_path / "ran").exists()
