"""Every format's export of what several ranks saved."""

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
import zarr
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from ckptd import MismatchError
from ckptd.export import export
from support.exports import arrays_of, save
from support.jobs import run_ranks
from support.states import assert_same, make_model, train


def save_sharded(rank, store):
    mesh = init_device_mesh("cpu", (3,))
    model = fully_shard(make_model(width=7), mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer)
    norm = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(2))
    norm.module.running_mean.fill_(rank + 1)
    state = {"model": model, "optimizer": optimizer, "norm": norm, "seen": torch.tensor(rank), "same": torch.ones(2)}
    save(store, state | {"columns": distribute_tensor(torch.arange(20.0).view(4, 5), mesh, [Shard(1)])})
    save(store, {"model": make_model(seed=rank)}, "apart")
    save(store, {"model": nn.ModuleDict({f"stage{rank}": nn.Linear(1, 1, bias=False)})}, "stages")
    moments = [optimizer.state[parameter]["exp_avg"].full_tensor() for parameter in model.parameters()]
    return {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}, moments


def test_sharded_snapshots_export_whole(store, tmp_path):
    weights, moments = run_ranks(save_sharded, 3, store)[0]
    export("run", tmp_path / "run.safetensors", store=store)
    assert_same(safetensors.torch.load_file(tmp_path / "run.safetensors"), weights)
    for name in ("run.pt", "run.zarr"):
        exported = export("run", tmp_path / name, store=store)
        assert any(line.startswith("seen (differs between the ranks") for line in exported.left_out)
        assert any("buffers of norm" in note for note in exported.notes)
    file, arrays = torch.load(tmp_path / "run.pt"), arrays_of(zarr.open_group(tmp_path / "run.zarr", mode="r"))
    model = make_model(width=7)
    optimizer = torch.optim.AdamW(model.parameters())
    model.load_state_dict(file["model"])
    optimizer.load_state_dict(file["optimizer"])
    assert_same(dict(model.state_dict()), weights)
    assert_same([optimizer.state[parameter]["exp_avg"] for parameter in model.parameters()], moments)
    assert_same(arrays["columns"], np.arange(20, dtype="f4").reshape(4, 5))
    assert_same(arrays["optimizer/state/model/0.weight/exp_avg"], moments[0].numpy())
    assert arrays["norm/running_mean"][0] == file["norm"]["running_mean"][0] == 1
    assert "same" in arrays and "same" in file and "seen" not in arrays and "seen" not in file

    for name, open_it in {"rank.pt": torch.load, "rank.safetensors": safetensors.torch.load_file}.items():
        with pytest.raises(MismatchError, match="--rank"):
            export("apart", tmp_path / name, store=store)
        export("apart", tmp_path / name, store=store, items="model", rank=2)
        assert_same(dict(open_it(tmp_path / name)), dict(make_model(seed=2).state_dict()))
        export("stages", tmp_path / name, store=store, items="model", force=True)
        assert list(open_it(tmp_path / name)) == [f"stage{rank}.weight" for rank in range(3)]
