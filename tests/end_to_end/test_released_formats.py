"""Snapshots that a release wrote open, whole, in every later one. The stores in tests/fixtures never change."""

import argparse
import collections
import math
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import zarr
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from ckptd import open_zarr
from ckptd_client import Client, load, load_into
from support import released
from support.cli import ckptd, files_in, folder_of, listed, row
from support.jobs import run_ranks
from support.states import assert_same, frozen_copy
from support.steps import repository_of

FIXTURES = Path(__file__).parents[1] / "fixtures"
VERSION_1 = FIXTURES / "format-1"


def counted(*shape, start=0):
    return torch.arange(start, start + math.prod(shape), dtype=torch.float32).reshape(shape)


def make_state(rank, *, blank=False):
    """What each of the two ranks saved as steps 1 and, compressed, 2."""
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3, bias=False))
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=1 if blank else 0.25)
    state = {"model": model, "optimizer": optimizer, "rows": torch.zeros(5, 2), "values": None, "own": None}
    if blank:
        return state
    for index, parameter in enumerate(model.parameters()):
        parameter.data.copy_(counted(*parameter.shape, start=10 * index))
        moments = {"exp_avg": -parameter.detach(), "exp_avg_sq": parameter.detach() + 100}
        optimizer.state[parameter] = {"step": torch.tensor(7.0), **moments}
    values = {
        "numbers": (1, 2**70, 0.5, math.inf, 1j, True, None),
        "containers": [{1: b"one"}, {"a", "b"}, collections.Counter("aab"), collections.deque([1], 3)],
        "config": argparse.Namespace(path=Path("data/ü"), dtype=torch.bfloat16),
        "numpy": [np.float32(1.5), np.arange(3, dtype=np.int16), np.arange(600.0)],
        "tensors": [counted(4).bfloat16(), counted(0, 2), counted(2, 2).to_sparse(), torch.tensor(True)],
    }
    return state | {"rows": counted(5, 2), "values": values, "own": f"rank {rank}"}


def spread(state):
    rows = distribute_tensor(state["rows"], init_device_mesh("cpu", (torch.distributed.get_world_size(),)), [Shard(0)])
    return state | {"model": DistributedDataParallel(state["model"]), "rows": rows}


def resume(rank, store, ref):
    bare = make_state(rank, blank=True)
    state = spread(bare)
    with Client("run", store=store) as client:
        restored = client.restore(state, ref)
    assert restored.notes == ["optimizer/param_groups/0 has its saved settings again: lr 1 -> 0.25"]
    assert random.random() == random.Random(rank).random()
    return frozen_copy(state | {"model": bare["model"], "rows": state["rows"].full_tensor()})


def test_version_1_lists_its_history():
    snapshots = repository_of(str(VERSION_1)).history("run").snapshots
    assert [(s.step, s.epoch, s.world_size, s.tags, s.metrics) for s in snapshots] == [
        (1, 0, 2, ("plain",), {"loss": 0.5, "late": 1}),
        (2, 0, 2, ("compressed",), {"loss": math.inf}),
    ]
    assert snapshots[1].commit.parent == snapshots[0].id


@pytest.mark.parametrize("ref", ["best", "compressed"])
def test_version_1_loads_and_resumes(store, ref):
    expected = [frozen_copy(make_state(rank)) for rank in range(2)]
    assert_same(load(f"run@{ref}", store=VERSION_1, rank=1), expected[1])
    assert open_zarr(f"run@{ref}", store=VERSION_1)["rows"][2:4].tolist() == [[4, 5], [6, 7]]
    assert_same(run_ranks(resume, 2, shutil.copytree(VERSION_1, store), ref), expected)


def test_version_1_opens_with_every_command(store, tmp_path):
    shutil.copytree(VERSION_1, store)
    expected = frozen_copy(make_state(1))
    assert listed("run", store) == [1, 2]
    assert row("rows", ckptd("show", "run@1", store=store).out).startswith("float32 [5, 2]")
    ckptd("verify", store=store)
    ckptd("diff", "run@1", "@2", "--exit-code", store=store)

    for name in ("all.pt", "model.safetensors", "all.zarr"):
        ckptd("export", "run@compressed", tmp_path / name, "--rank", 1, store=store)
    exported = torch.load(tmp_path / "all.pt")
    assert_same(
        [exported[name] for name in ("optimizer", "rows", "own")], [expected[n] for n in ("optimizer", "rows", "own")]
    )
    assert_same(safetensors.torch.load_file(tmp_path / "model.safetensors")["0.weight"], counted(3, 3))
    assert zarr.open_group(tmp_path / "all.zarr", mode="r")["rows"][...].tolist() == counted(5, 2).tolist()
    load_into(live := make_state(0, blank=True), "run@1", store=store, exclude="own")
    assert_same(frozen_copy(live), expected | {"own": None})

    ckptd("cp", "run", "--all", "--to", tmp_path / "copy", store=store)
    for ref in ("run@plain", "run@compressed"):
        assert files_in(folder_of(ref, tmp_path / "copy")) == files_in(folder_of(ref, VERSION_1))
    ckptd("rm", "run@2", "--yes", "--force", store=tmp_path / "copy")
    assert len(list(tmp_path.glob("copy/run/0*"))) == 1

    ckptd("tag", "run@2", "another", store=store)
    ckptd("untag", "run@plain", store=store)
    assert [sorted(tags) for tags in listed("run", store, "tags")] == [[], ["another", "compressed"]]


def continue_on_three_ranks(rank, store):
    state = spread(make_state(rank, blank=True))
    with Client("run", store=store, keep_last=2, best="loss:min") as client:
        assert client.restore(state, exclude="own").step == 2
        for step in (3, 4, 5):
            client.save(state, step=step, metrics={"loss": 1 / step}).wait()


def test_a_version_1_run_continues_on_other_ranks_and_is_pruned_in_place(store):
    shutil.copytree(VERSION_1, store)
    ckptd("untag", "run@plain", store=store)
    run_ranks(continue_on_three_ranks, 3, store)
    changes = ckptd("diff", "run@2", "@5", "--json", store=store).json["changes"]
    assert {change["name"] for change in changes if change["ranks"] != [2]} == {"own"}
    history = repository_of(store).history("run")
    assert [(each.step, each.commit.version) for each in history.snapshots] == [(2, 1), (4, 2), (5, 2)]
    assert len({each.lineage for each in history.snapshots}) == 1 and not history.uncommitted
    assert_same(load("run", store=store), frozen_copy(make_state(0)) | {"own": None})
    ckptd("verify", store=store)
    ckptd("untag", "run@compressed", store=store)
    ckptd("prune", "run", "--keep-last", 1, store=store)
    assert list(Path(store).glob("run/0*")) == [folder_of("run@5", store)]


def mixed_grid(version):
    """Replica 0 wrote the start of each half: two rows in version 1, and half the elements in version 2."""
    halves, first = released.grid(1).view(2, -1), {1: 2 * 50_001, 2: 3 * 50_001 // 2}[version]
    halves[:, :first] -= 1000
    return halves.view(6, -1)


@pytest.mark.parametrize("version", [1, 2])
def test_a_job_on_a_mesh_loads_in_one_process(version):
    store, expected = FIXTURES / f"format-{version}-mesh", released.plain_state()
    ckptd("verify", store=store)
    live = released.plain_state(0) | dict.fromkeys(["grid", "apart", "mixed", "number"])
    live["optimizer"] = torch.optim.Adam(live["model"].parameters())
    notes = "\n".join(load_into(live, "run", store=store).notes)
    assert "replicas of mixed had drifted apart" in notes and "each saved their own apart, number" in notes
    for parameter in live["model"].parameters():
        assert_same(live["optimizer"].state[parameter], released.moments(parameter))
    expected |= {
        "grid": released.grid(),
        "apart": released.grid(),
        "mixed": mixed_grid(version),
        "number": torch.tensor(1.0),
    }
    assert_same(frozen_copy({name: live[name] for name in expected}), frozen_copy(expected))
    assert_same(load("run", store=store, items="apart", rank=3)["apart"], released.grid(1))
    third = open_zarr("run", store=store, rank=3)
    assert (third["number"][()], third["apart"][5, -1], third["grid"][2, 25_000]) == (4, 1055, 22)


def resume_on_the_mesh(rank, stores):
    for version, store in stores.items():
        live, expected = released.job_state(rank, blank=True), released.job_state(rank)
        with Client("run", store=store) as client:
            assert client.restore(live).step == 2
        assert random.random() == random.Random(rank).random()
        expected["mixed"].to_local().copy_(mixed_grid(version).chunk(2)[rank % 2])
        for state in (live, expected):
            state |= {name: state[name].to_local() for name in ("grid", "apart", "mixed")}
            state |= {"optimizer": state["optimizer"].optim.state_dict()["state"], "number": state["number"].value}
        assert_same(frozen_copy(live), frozen_copy(expected))


def test_a_job_on_a_mesh_resumes(tmp_path):
    stores = {each: shutil.copytree(FIXTURES / f"format-{each}-mesh", tmp_path / str(each)) for each in (1, 2)}
    run_ranks(resume_on_the_mesh, 4, stores)


def test_the_versions_differ_only_where_they_cut_a_drifted_tensor():
    old, new = (FIXTURES / f"format-{version}-mesh" for version in (1, 2))
    changes = ckptd("diff", "run", "run", "--other-store", new, "--json", store=old).json["changes"]
    assert {change["name"] for change in changes} == {"mixed"}
