"""Whose copy a rank gets: at the same world size, at another, and when replicas drift apart."""

import inspect
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

from ckptd import open_zarr
from ckptd.errors import MismatchError
from ckptd_client import Loader, Replicated
from support.cli import ckptd
from support.jobs import run_ranks
from support.layouts import mesh
from support.states import assert_same, frozen_copy, make_model, normalised, seed_all, train, trained


def with_expert(seed):
    net = nn.ModuleDict({"shared": make_model(seed), "expert": make_model(seed)})
    ignored = [name for name, _ in net.named_parameters() if name.startswith("expert")]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ignored)
    return DistributedDataParallel(net)


def job_state(rank, seed):
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    model = DistributedDataParallel(
        normalised(seed), **{"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    )
    return {
        "model": model,
        "optimizer": torch.optim.Adam(model.parameters()),
        "broadcast": DistributedDataParallel(normalised(seed)),
        "equal": {"table": torch.full((3,), seed), "names": dict.fromkeys("ab"[:: -1 if rank else 1], seed)},
        "equal_module": make_model(seed),
        "declared": Replicated({"table": torch.full((1 << 20,), float(seed))}),
        "declared_count": Replicated(seed + rank),
        "noise": torch.Generator().manual_seed(seed + rank),
        "own_count": seed + rank,
        "own_table": torch.full((3,), seed + rank),
        "own_module": make_model(seed + rank),
        "own_expert": with_expert(seed + rank),
    }


OWN = ["own_count", "own_table", "own_module", "own_expert"]


def plain(state):
    found = {name: item.value if isinstance(item, Replicated) else item for name, item in state.items()}
    return frozen_copy(found | {"noise": state["noise"].get_state()})


def draws(state):
    return random.random(), np.random.random(), torch.rand(1).item(), torch.rand(1, generator=state["noise"]).item()


def save_job(rank, runs):
    state = job_state(rank, 0)
    seed_all(rank)
    train(state["model"], state["optimizer"])
    state["broadcast"](torch.randn(4, 8) + 100 * rank)
    with runs.client("job") as client:
        assert client.save(state, step=1).wait().bytes < 1.5 * state["declared"].value["table"].nbytes
    return plain(state), draws(state)


@pytest.fixture(scope="module")
def saved(runs):
    return run_ranks(save_job, 2, runs)


def resume_job(rank, runs):
    state = job_state(rank, 50)
    assert runs.restore(state, "job") == ""
    return plain(state), draws(state)


def test_at_the_same_world_size_each_rank_gets_its_own(runs, saved):
    assert_same(run_ranks(resume_job, 2, runs), saved)
    for name in ("model", "broadcast"):
        assert not torch.equal(*(state[name]["module.1.running_mean"] for state, _ in saved))


def resume_elsewhere(rank, runs):
    state = job_state(rank, 50)
    before = plain(state)
    with runs.client("job") as client:
        for name in OWN:
            with pytest.raises(MismatchError, match=rf"ranks 0, 1 saved different values of {name}.*exclude="):
                client.restore(state, exclude=set(OWN) - {name})
        assert_same(plain(state), before)
        streams = []
        for _ in range(2):
            notes = "\n".join(client.restore(state, exclude=OWN).notes)
            streams.append(draws(state))
    assert streams[0] == streams[1]
    for note in ("the resume is not exact", "own buffers of model, and all get those of rank 0", "declared_count"):
        assert note in notes
    return {name: value for name, value in plain(state).items() if name not in (*OWN, "noise")}, streams[0]


@pytest.mark.parametrize("world_size", [1, 3])
def test_at_another_world_size(runs, saved, world_size):
    resumed = run_ranks(resume_elsewhere, world_size, runs)
    for state, _ in resumed:
        assert_same(state, {name: saved[0][0][name] for name in state})
    assert len({draw for _, streams in resumed for draw in streams}) == 4 * world_size


def test_load_says_whose_copy_it_gives(runs, saved, caplog):
    with pytest.raises(MismatchError, match="saved different values") as caught:
        runs.load("job")
    assert "rank=0" in caught.value.__notes__[0]
    assert runs.load("job", rank=1)["own_count"] == 1
    assert_same(runs.load("job", items="model")["model"]["1.running_var"], saved[0][0]["model"]["module.1.running_var"])
    assert "those of rank 0" in caplog.text


def separate_models(rank, runs):
    saved = trained(rank, steps=0)
    saved["model"][0].requires_grad_(rank == 0)
    train(*saved.values())
    for index, state in enumerate([saved, frozen_copy(saved)]):
        runs.save(state, f"separate{index}")
        runs.restore(live := trained(9), f"separate{index}")
        assert_same(frozen_copy(live), frozen_copy(saved))
    with pytest.raises(MismatchError, match="saved different values of model/"):
        runs.restore({"model": DistributedDataParallel(make_model())}, "separate0")

    def stage(seed):
        model, gain = make_model(seed), nn.Parameter(torch.full((rank + 1,), float(seed)))
        return {f"stage{rank}": model, "optimizer": torch.optim.Adam([*model.parameters(), gain])}, gain

    runs.save(stage(rank)[0], "stages")
    live, gain = stage(9)
    runs.restore(live, "stages")
    assert gain.tolist() == [rank] * (rank + 1)


def test_ranks_with_models_of_their_own_get_nothing_of_each_other(runs):
    run_ranks(separate_models, 2, runs)


def embedding(seed):
    torch.manual_seed(seed)
    return DistributedDataParallel(nn.Sequential(nn.Embedding(1024, 128), nn.Linear(128, 1)))


def rescaled(rank, runs):
    """With max_norm, each rank rescales the rows that it looks up, and DDP knows nothing of it."""

    def build(seed):
        torch.manual_seed(seed)
        net = nn.ModuleList([nn.Linear(8, 64), nn.Embedding(64, 8, max_norm=1), nn.EmbeddingBag(64, 8, max_norm=1)])
        net[0].weight = net[1].weight
        return {"model": DistributedDataParallel(net)}

    for layer in (saved := build(0))["model"].module[1:]:
        layer(torch.tensor([[rank, rank + 40]]))
    runs.save(saved, "rescaled")
    notes = runs.restore(live := build(1), "rescaled")
    assert "not exact" not in notes
    assert_same(frozen_copy(live), frozen_copy(saved))


def test_a_weight_that_is_known_to_drift_is_each_ranks_own_from_the_first_save(runs):
    run_ranks(rescaled, 2, runs)


def drift(rank, runs):
    model = embedding(0)
    with runs.client("drift") as client:
        assert client.save({"model": model}, step=0).wait().notes == []
        model.module[0].weight.detach()[rank::2] /= 2
        for step in (1, 2):
            assert "model/0.weight" in client.save({"model": model}, step=step).wait().notes[0]
    restored = [restore_drifted(rank, runs, step) for step in (1, 2)]
    with runs.client("drift") as client:  # a new launch knows of the drift from its first save on
        client.restore({"model": (again := embedding(1))})
        client.save({"model": again}, step=3)
    return model.module[0].weight.detach(), *restored, restore_drifted(rank, runs, 3)


def restore_drifted(rank, runs, step):
    notes = runs.restore({"model": (model := embedding(1))}, "drift", ref=step, rng=False)
    return model.module[0].weight.detach(), notes


def test_drift_is_noted_and_later_snapshots_are_exact(runs):
    ranks = run_ranks(drift, 2, runs)
    own = [each[0] for each in ranks]
    assert not torch.equal(*own)
    mixed = ranks[0][1][0]
    cut = (mixed != own[0]).flatten().nonzero()[0].item()
    assert 0.4 < cut / mixed.numel() < 0.6
    assert torch.equal(mixed.flatten()[cut:], own[1].flatten()[cut:])
    for weight, first, *later in ranks:
        assert_same(first[0], mixed)
        assert "the resume is not exact" in first[1]
        assert "model/0.weight" in first[1]
        for restored, notes in later:
            assert_same(restored, weight)
            assert "not exact" not in notes
    for restored, notes in run_ranks(restore_drifted, 3, runs, 2):
        assert_same(restored, own[0])
        assert "all get the first replica's" in notes


def drifting_shards(rank, runs):
    def tensors(offset):
        placements = [Replicate(), Shard(0)]
        found = [distribute_tensor(torch.zeros(rows, 70_000), mesh(2, 2), placements) for rows in (1, 5)]
        return {"tensors": [each + offset + rank // 2 for each in found]}

    with runs.client("shards") as client:
        for step in (1, 2):
            client.save(tensors(0), step=step).wait()
        notes = [" ".join(client.restore(live := tensors(9), step).notes) for step in (1, 2)]
    assert ["not exact" in each for each in notes] == [True, False]
    assert_same(*([each.to_local() for each in state["tensors"]] for state in (live, tensors(0))))


def test_drifted_shards_give_one_coherent_copy_elsewhere(runs):
    run_ranks(drifting_shards, 4, runs)
    assert runs.load("shards@1")["tensors"][1].unique().tolist() == [0, 1]
    assert [each.unique().tolist() for each in runs.load("shards@2")["tensors"]] == [[0], [0]]


def drifting_number(rank, runs):
    with runs.client("number") as client:
        for step in (1, 2):
            client.save({"scale": Replicated(torch.tensor(10.0 + rank * step))}, step=step).wait()
        for step in (1, 2):
            assert "not exact" not in " ".join(client.restore(live := {"scale": Replicated(None)}, step).notes)
            assert live["scale"].value.item() == 10 + rank * step


def test_every_reader_sees_each_ranks_own_of_a_single_number_that_differs(runs):
    run_ranks(drifting_number, 2, runs)
    for step in (1, 2):
        assert runs.load(f"number@{step}")["scale"] == open_zarr(f"number@{step}", store=runs.store)["scale"][()] == 10
        assert open_zarr(f"number@{step}", store=runs.store, rank=1)["scale"][()] == 10 + step
    (change,) = ckptd("diff", "number@1", "@2", "--path", "scale", "--json", store=runs.store).json["changes"]
    assert change["ranks"] == [1]


def data(rank, runs, saving):
    from torchdata.stateful_dataloader import StatefulDataLoader

    sampler = DistributedSampler(range(24), shuffle=False)
    state = {"loader": Loader(range(24), 2, shuffle=True), "opaque": StatefulDataLoader(range(24), 2, sampler=sampler)}
    if saving:
        batches = {name: iter(loader) for name, loader in state.items()}
        seen = [index for _ in range(3) for index in next(batches["loader"]).tolist()]
        next(batches["opaque"])
        runs.save(state, "data")
        live = StatefulDataLoader(range(24), 2, sampler=sampler)
        runs.restore({"opaque": live}, "data")
        assert_same(list(live), list(batches["opaque"]))
        return seen
    with pytest.raises(MismatchError, match=r"opaque.*2 ranks.*exclude"):
        runs.restore(state, "data")
    runs.restore(state, "data", exclude="opaque")
    return [index for batch in state["loader"] for index in batch.tolist()]


def test_only_a_global_data_position_follows_another_world_size(runs):
    before, after = run_ranks(data, 2, runs, True), run_ranks(data, 3, runs, False)
    assert sorted(index for seen in before + after for index in seen) == list(range(24))
