"""A snapshot from any layout restores into any other, and no rank handles more than its share."""

import itertools
import random
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.parallel import DistributedDataParallel

from ckptd.errors import MismatchError, UnsupportedError
from ckptd.stores.local import LocalStore
from ckptd_client import Loader, Replicated
from support.jobs import run_ranks
from support.layouts import contents, lay_out, mesh, sharded, step
from support.states import assert_same, make_model, seed_all, train

WORLDS = {
    None: ["plain", "data parallel"],
    2: ["ddp", "tp", "pipeline", "zero"],
    3: ["fsdp", "zero", "plain"],
    4: ["hsdp", "fsdp over tp", "pipeline of fsdp"],
}
SAVES = [(world_size, layout) for world_size, layouts in WORLDS.items() for layout in layouts]


def save_layouts(rank, runs, world_size):
    found = {}
    with runs.client("layouts") as client:
        for layout in WORLDS[world_size]:
            index = SAVES.index((world_size, layout))
            state, net = lay_out(layout, index)
            for _ in range(2):  # the second save must not hold anything of the first
                step(state)
                client.save(state, step=index)
            found[index] = contents(state, net)
    return found


@pytest.fixture(scope="module")
def saved(runs):
    found = [{} for _ in SAVES]
    for world_size in WORLDS:
        for each in run_ranks(save_layouts, world_size, runs, world_size):
            for index, tensors in each.items():
                found[index] |= tensors
    assert all(len(tensors) == 1 + 4 * 5 for tensors in found)
    return found


def restore_layouts(rank, runs, world_size, saved):
    names = set()
    with runs.client("layouts") as client:
        for layout in WORLDS[world_size]:
            state, net = lay_out(layout, 99)
            for index, expected in enumerate(saved):
                if index % 2:
                    getattr(state["optimizer"], "optim", state["optimizer"]).state.clear()
                assert all("settings again: lr" in note for note in client.restore(state, index, rng=False).notes)
                found = contents(state, net)
                assert_same(found, {name: expected[name] for name in found}, f"{SAVES[index]} in {layout}")
                names |= {(layout, index, name) for name in found}
            step(state)
    return names


@pytest.mark.parametrize("world_size", WORLDS)
def test_every_layout_restores_into_every_other(runs, saved, world_size):
    names = set().union(*run_ranks(restore_layouts, world_size, runs, world_size, saved))
    assert names == set(itertools.product(WORLDS[world_size], range(len(saved)), saved[0]))


def test_every_layout_loads_as_ordinary_state_dicts(runs, saved):
    for index, expected in enumerate(saved):
        state, net = lay_out("plain", 99)
        for name, value in runs.load(f"layouts@{index}").items():
            state[name].load_state_dict(value)
        assert_same(contents(state, net), expected)


def load_stages(rank, runs, saved):
    state, net = lay_out("pipeline", 99)
    index = SAVES.index((2, "pipeline"))
    runs.load_into(state, f"layouts@{index}")
    found = contents(state, net)
    assert_same(found, {name: saved[index][name] for name in found})
    return len(found)


def test_a_stage_can_load_its_part_by_itself(runs, saved):
    assert run_ranks(load_stages, 2, runs, saved) == [13, 9]


def partition(rng, tensor):
    over = mesh(*rng.choice([(4,), (2, 2), (1, 4)] if dist.get_world_size() == 4 else [(3,), (3, 1)]))
    choices = [Replicate(), *map(Shard, range(tensor.ndim))]
    return distribute_tensor(tensor, over, [rng.choice(choices) for _ in range(over.ndim)], src_data_rank=None)


def random_tensors():
    rng, tensors = random.Random(0), {}
    torch.manual_seed(0)
    for index in range(120):
        shape = [rng.choice([0, 1, 1, 2, 3, 5, 7, 8, 13]) for _ in range(rng.randrange(4))]
        shape += [rng.randrange(3000, 9000)] * (index % 10 == 0 and len(shape) < 3)
        rng.shuffle(shape)
        tensors[str(index)] = (torch.randn(shape) * 50).to(rng.choice([torch.float32, torch.bfloat16, torch.int8]))
    return tensors


def repartition(rank, runs, seed, saving):
    rng, tensors = random.Random(seed), random_tensors()
    if saving:
        runs.save({"tensors": {name: partition(rng, each) for name, each in tensors.items()}}, "partitions")
    expected = {name: partition(rng, each) for name, each in tensors.items()}
    runs.restore(state := {"tensors": expected}, "partitions")
    for name, tensor in state["tensors"].items():
        assert tensor is not expected[name]
        assert_same(tensor.to_local(), expected[name].to_local(), name)


def test_any_partition_reads_back_under_any_other(runs):
    for seed, (world_size, saving) in enumerate([(4, True), (3, False)]):
        run_ranks(repartition, world_size, runs, seed, saving)
    assert_same(runs.load("partitions"), {"tensors": random_tensors()})


def sharded_training(rank, runs, seed, stop):
    seed_all(seed)
    model = sharded(nn.Sequential(*make_model(seed, 7), nn.BatchNorm1d(4), nn.Linear(4, 1)), mesh())
    seed_all(seed + rank)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    loader = Loader(torch.arange(8 * 24.0).view(24, 8).sin(), 2, shuffle=True, seed=seed)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}

    def evaluate():
        """This leaves the root's parameters gathered."""
        with torch.no_grad():
            model.eval()(torch.ones(2, 8))
        assert not isinstance(model.train()[0].weight, DTensor)

    with runs.client("training") as client:
        evaluate()
        resumed = client.restore(state)
        assert not resumed or (resumed.step, resumed.notes) == (3, [])
        done = resumed.step if resumed else 0
        while loader.epoch < 2:
            for batch in loader:
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
                scheduler.step()
                if (done := done + 1) == stop:
                    evaluate()
                    client.save(state, step=done)
    return contents(state, model), dict(model.named_buffers()), bool(resumed)


def test_a_resumed_run_under_fsdp2_equals_an_uninterrupted_one(runs):
    straight = run_ranks(sharded_training, 3, runs, 0, 3)
    resumed = run_ranks(sharded_training, 3, runs, 50, None)
    assert_same(resumed, [(*each[:2], True) for each in straight])
    assert not torch.equal(straight[0][1]["5.running_mean"], straight[1][1]["5.running_mean"])


class LocalMomentum(torch.optim.Optimizer):
    """Like an 8-bit optimizer, it keeps plain tensors for its rank's shard."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state, gradient = self.state[parameter], parameter.grad.to_local()
            state["local"] = state.get("local", 0) + gradient
            state["whole"] = state.get("whole", 0) + torch.full(parameter.shape, dist.get_rank())
            parameter.to_local().sub_(0.1 * state["local"])


def other_optimizers(rank, runs):
    for kind in (torch.optim.NAdam, torch.optim.Adagrad, LocalMomentum):
        found = []
        for seed in (0, 1):
            model = fully_shard(make_model(seed, 6), mesh=mesh())
            state = {"model": model, "optimizer": kind(model.parameters())}
            if seed:
                runs.restore(state, kind.__name__)
            else:
                train(*state.values())
                runs.save(state, kind.__name__)
            train(*state.values())
            found.append(contents(state, model))
        assert_same(*found)
    model = make_model(0, 6)
    for layout in (DistributedDataParallel, lambda net: parallelize_module(net, mesh(), {"3": RowwiseParallel()})):
        with pytest.raises(MismatchError, match="saved different values of optimizer/state"):
            runs.restore({"model": (m := layout(model)), "optimizer": kind(m.parameters())}, kind.__name__)


def test_other_optimizers_under_fsdp2(runs):
    run_ranks(other_optimizers, 2, runs)


def peak_memory():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def measure(rank, runs):
    with torch.device("meta"):
        model = fully_shard(nn.Linear(4096, 8192, bias=False), mesh=mesh())
    local = model.to_empty(device="cpu").weight.to_local().detach().fill_(rank + 1)
    state, read = {"model": model, "other": distribute_tensor(torch.ones(4 << 20), mesh(), [Shard(0)])}, []
    with runs.client("large") as client, CommDebugMode() as collectives:
        client.save(state, step=1).wait()
    assert collectives.get_total_counts() == 0

    def counting(self, *args, read_into=LocalStore.read_into):
        read.append(read_into(self, *args))
        return read[-1]

    LocalStore.read_into, LocalStore.readers = counting, 2
    local.zero_()
    Path("/proc/self/clear_refs").write_text("5")
    before = peak_memory()
    runs.load_into({"model": model}, "large")
    assert peak_memory() - before < local.nbytes / 2
    assert local.nbytes <= sum(read) <= local.nbytes + (4 << 20)
    assert local.min() == local.max() == rank + 1
    read.clear()
    assert runs.load("large", items="other")["other"].sum() == 4 << 20
    assert sum(read) <= 24 << 20


def test_no_rank_gathers_or_reads_more_than_it_needs(runs):
    run_ranks(measure, 2, runs)


def refusals(rank, runs):
    def refused(state, message, **options):
        with pytest.raises(UnsupportedError, match=message):
            runs.save(state, "refused", **options)

    odd = DTensor.from_local(torch.ones(4), mesh(), [Partial()], run_check=False)
    refused({"odd": [odd]}, "odd/0 is a DTensor that ckptd cannot place.*Redistribute")
    lopsided = DTensor.from_local(torch.ones(1 + 2 * rank), mesh(), [Shard(0)], shape=torch.Size([4]), stride=(1,))
    refused({"odd": lopsided}, "does not follow from its placements")

    state, _ = lay_out("zero", 0)
    overlapped = type(state["optimizer"])(state["model"].parameters(), torch.optim.SGD, overlap_with_ddp=True, lr=1)
    refused(state | {"optimizer": overlapped}, "overlap_with_ddp")

    for layout in ("fsdp", "zero"):
        state, _ = lay_out(layout, 0)
        with runs.client("refused", solo=True) as client:
            if rank == 0:
                with pytest.raises(UnsupportedError, match=r"sharded.*solo=True"):
                    client.save(state, step=1)
            assert client.restore(state) is None


def test_what_cannot_be_placed_is_refused(runs):
    run_ranks(refusals, 2, runs)


def ready_made(rank, runs):
    state, net = lay_out("fsdp", 0)
    step(state)
    runs.save({name: item.state_dict() for name, item in state.items()}, "ready")
    expected = contents(state, net)
    for layout in ("fsdp", "ddp"):
        live, bare = lay_out(layout, 1)
        runs.restore(live, "ready")
        assert_same(contents(live, bare), expected)


def test_ready_made_state_dicts_of_sharded_jobs(runs):
    run_ranks(ready_made, 2, runs)


def interleaved(rank, runs):
    cases = [
        (mesh(), [_StridedShard(0, split_factor=3)], (24, 5)),
        (mesh(), [_StridedShard(1, split_factor=2)], (3, 16)),
        (mesh(2, 2), [_StridedShard(1, split_factor=3), _StridedShard(0, split_factor=2)], (8, 12)),
        (mesh(2, 2), [Replicate(), _StridedShard(1, split_factor=2)], (300, 1000)),
    ]
    cases += [(mesh(), [_StridedShard(1, split_factor=3)], (2, 17))] if torch.__version__ >= "2.10" else []

    def spread(full, over, placements):
        local = full
        for axis, (each, index) in enumerate(zip(placements, over.get_coordinate(), strict=True)):
            if not isinstance(each, Replicate):
                stretches = [
                    [*one.chunk(over.size(axis), each.dim)] for one in local.chunk(each.split_factor, each.dim)
                ]
                local = torch.cat([one[index] for one in stretches if index < len(one)] or [local[:, :0]], each.dim)
        return DTensor.from_local(local, over, placements, run_check=False, shape=full.shape, stride=full.stride())

    for number, (over, placements, shape) in enumerate(cases):
        full = torch.arange(torch.Size(shape).numel(), dtype=torch.float32).view(shape)
        saved = spread(full, over, placements)
        runs.save({"x": saved}, run := f"interleaved{number}")
        assert_same(runs.load(run)["x"], full)
        runs.save({"x": Replicated(full)}, plain := f"whole{number}")
        for source in (run, plain):
            runs.restore(live := {"x": nn.Parameter(spread(torch.zeros(shape), over, placements))}, source)
            assert_same(live["x"].to_local().detach(), saved.to_local())

    # FSDP2 cuts up what tensor parallelism has interleaved, which is not what the placements say from left to right.
    full, over, layer = torch.arange(48.0).view(16, 3), mesh(2, 2), nn.Linear(3, 16, bias=False)
    layer.weight = nn.Parameter(spread(full, over["b"], [_StridedShard(0, split_factor=2)]))
    own = fully_shard(layer, mesh=over["a"]).weight.to_local().detach()
    if type(layer.weight.placements[0]) is Shard:
        with pytest.raises(UnsupportedError, match="for two layouts"):
            runs.save({"model": layer}, "packed")
        return
    runs.save({"model": layer}, "packed")
    assert_same(runs.load("packed")["model"]["weight"], full)
    expected = own.clone()
    own.zero_()
    runs.restore({"model": layer}, "packed")
    assert_same(own, expected)


def test_interleaved_dtensors_are_several_boxes(runs):
    run_ranks(interleaved, 4, runs)
