"""Ranks that share tensors need not have the same ones, as long as each tensor is whole."""

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from ckptd import SaveError
from ckptd_client import Replicated, load_into
from support.cli import ckptd
from support.jobs import run_ranks
from support.layouts import contents, lay_out
from support.states import assert_same


def skip_empty_shards(rank, runs, layout):
    """As an optimizer does that keeps no state for a shard without elements."""
    state, net = lay_out(layout, 0)
    for parameter in net.parameters():
        parameter.grad = parameter.detach().clone()
    state["optimizer"].step()
    expected = contents(state, net)
    if not net.wide.weight.to_local().numel():
        del state["optimizer"].state[net.wide.weight]
    runs.save(state, layout)
    live, bare = lay_out(layout, 1)
    runs.restore(live, layout)
    for saved, restored in zip(net.parameters(), bare.parameters(), strict=True):
        states = state["optimizer"].state.get(saved, {}), live["optimizer"].state.get(restored, {})
        assert_same(*({k: v.to_local() if isinstance(v, DTensor) else v for k, v in each.items()} for each in states))
    return expected, net.wide.weight in state["optimizer"].state


def test_optimizer_state_that_is_absent_where_a_shard_is_empty(runs):
    results = run_ranks(skip_empty_shards, 4, runs, layout := "hsdp")
    assert {has for _, has in results} == {True, False}
    load_into((plain := lay_out("plain", 1))[0], layout, store=runs.store)
    assert_same(contents(*plain), results[0][0])
    ckptd("verify", layout, store=runs.store)


def numbered(*shape):
    return torch.arange(float(torch.Size(shape).numel())).reshape(shape)


def permuted(rank, runs):
    """Rank 3 comes first in the mesh, and ranks 0 and 1 hold none of `narrow`, which they leave out."""
    mesh = DeviceMesh("cpu", [[3, 0], [2, 1]])
    shapes = {"narrow": (1, 200_000), "wide": (2, 100_000)}

    def tensors(scale):
        found = {name: numbered(*shape) * scale for name, shape in shapes.items()}
        placed = {
            name: distribute_tensor(each, mesh, [Replicate(), Shard(0)], src_data_rank=None)
            for name, each in found.items()
        }
        return {name: each for name, each in placed.items() if each.to_local().numel()}

    with runs.client("permuted") as client:
        assert client.save({"tensors": tensors(1)}, step=1).wait().notes == []
        client.restore(live := {"tensors": tensors(0)})
        assert_same(*([each.to_local() for each in held.values()] for held in (live["tensors"], tensors(1))))
        drifted = client.save({"tensors": tensors(1 + (rank == 1))}, step=2).wait()
    assert drifted.commit.drifted == ["tensors/wide"]


def test_a_permuted_mesh_whose_ranks_differ_in_their_rows(runs):
    run_ranks(permuted, 4, runs)
    loaded = runs.load("permuted@1", rank=2)["tensors"]
    assert_same(loaded, {"narrow": numbered(1, 200_000), "wide": numbered(2, 100_000)})
    assert_same(runs.load("permuted@1", rank=0)["tensors"], {"wide": numbered(2, 100_000)})


def misfits(rank, runs):
    sharded = distribute_tensor(torch.ones(4), DeviceMesh("cpu", [0, 1]), [Shard(0)])
    for state, message in (
        ({"a": sharded if rank else None}, r"share a, but .*\(2 of 4 .* none came from rank 0"),
        ({"a": Replicated(torch.ones(2 + rank))}, "share a, but disagree on its shape or dtype"),
        ({"a": Replicated([torch.ones(200_000) for _ in range(1 + rank)])}, "share a/0, but their pieces"),
    ):
        with pytest.raises(SaveError, match=message):
            runs.save(state, "misfits")


def test_tensors_that_are_not_whole_are_refused(runs):
    run_ranks(misfits, 2, runs)
