"""FSDP1 beyond the table of engines: its other strategies, its state_dicts, and what is refused."""

import functools

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision

from ckptd.errors import MismatchError, UnsupportedError
from support.engines import Block, Fsdp1, Net, Plain, check_overlap, start
from support.jobs import run_ranks
from support.states import assert_same

CPU = torch.device("cpu")


def strategies(rank, runs):
    halves = {"mixed_precision": MixedPrecision(torch.bfloat16, torch.float32)}
    cases = [("HYBRID_SHARD", True, {}), ("HYBRID_SHARD", False, {}), ("NO_SHARD", True, {}), ("NO_SHARD", False, {})]
    for number, (strategy, originals, more) in enumerate(
        [*cases, ("SHARD_GRAD_OP", True, {}), ("FULL_SHARD", False, halves)]
    ):
        saved, same = (start("FSDP1", seed, strategy=strategy, use_orig_params=originals, **more) for seed in (0, 1))
        saved.train(range(2))
        same.train([9])
        for job in (saved, same):
            with torch.no_grad():
                job.model(torch.zeros(1, 1, dtype=torch.long))
        runs.save(saved.state, run := f"strategy{number}")
        for live in (same, plain := start("plain", 1)):
            runs.restore(live.state, run)
        assert same.train([2, 3]) == saved.train([2, 3]), run
        runs.restore(saved.state, run)
        assert_same(plain.contents(), saved.contents(), run)


def test_every_strategy_resumes_even_after_a_forward_pass(runs):
    run_ranks(strategies, 4, runs)


def for_state_dicts(engine, seed):
    torch.manual_seed(seed)
    net = Net()
    if torch.__version__ < "2.11":  # whose get_state_dict fails on a rank that has nothing of a parameter
        net.gain = nn.Parameter(torch.ones(11))
    return start(engine, seed, net=net)


def save_state_dicts(rank, runs):
    (job := for_state_dicts("FSDP1", 0)).train(range(2))
    for full in (False, True):
        weights, moments = get_state_dict(job.model, job.optimizer, options=StateDictOptions(full_state_dict=full))
        runs.save({"model": weights, "optimizer": moments}, f"dicts{full}")
    return job.contents()


def restore_state_dicts(rank, runs, expected):
    for run in ("dictsFalse", "dictsTrue"):
        for engine in ("plain", "FSDP1"):
            runs.restore((job := for_state_dicts(engine, 1)).state, run)
            assert_same(job.contents(), expected, engine)
        job = for_state_dicts("FSDP1", 1)
        state = dict(zip(job.state, get_state_dict(job.model, job.optimizer), strict=True))
        runs.restore(state, run)
        set_state_dict(job.model, job.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        assert_same(job.contents(), expected)


def test_its_state_dicts_restore_into_live_objects_and_into_state_dicts(runs):
    run_ranks(restore_state_dicts, 3, runs, run_ranks(save_state_dicts, 2, runs)[0])


class ByHalves(torch.optim.SGD):
    """Its state is neither a number nor one for each element."""

    def step(self):
        for parameter in (each for group in self.param_groups for each in group["params"] if each.grad is not None):
            state = self.state[parameter]
            state["sums"] = state.get("sums", 0) + torch.stack([parameter.grad.sum(), parameter.grad.abs().sum()])
            parameter.data -= parameter.grad / (1 + state["sums"][1])


class Counting(nn.Linear):
    count = 0

    def get_extra_state(self):
        return self.count

    def set_extra_state(self, count):
        self.count = count

    def _load_from_state_dict(self, state, prefix, *rest):
        if f"{prefix}matrix" in state:
            state[f"{prefix}weight"] = state.pop(f"{prefix}matrix")
        super()._load_from_state_dict(state, prefix, *rest)


def unusual(rank, runs):
    saved, live = (start("FSDP1", seed, make=ByHalves) for seed in (0, 1))
    saved.train(range(2))
    runs.save(saved.state, "halves")
    runs.restore(live.state, "halves")
    assert live.train([2, 3]) == saved.train([2, 3])

    layer = Counting(3, 5)
    old = {"matrix": torch.arange(15.0).view(5, 3), "bias": torch.ones(5), "_extra_state": 7}
    runs.save({"model": old}, "renamed")
    runs.restore({"model": (model := FullyShardedDataParallel(layer, device_id=CPU))}, "renamed")
    assert layer.count == 7
    assert_same(model(torch.eye(3)).detach(), old["matrix"].T + 1)

    job = start("FSDP1", 0)
    job.model(torch.zeros(1, 1, dtype=torch.long)).backward()
    runs.save(job.state, "middle")
    assert "without the gradients so far" in runs.restore(job.state, "middle")

    def refused(item, message):
        with pytest.raises(UnsupportedError, match=message):
            runs.save({"item": item}, "refused")

    for originals in (False, True):
        model = FullyShardedDataParallel(net := Net().requires_grad_(), device_id=CPU, use_orig_params=originals)
        for item in (net, torch.optim.Adam(model.parameters())):
            refused(item, "item.*belongs to FSDP1.*FullyShardedDataParallel object itself")
    with FullyShardedDataParallel.summon_full_params(model):
        refused(model, "FSDP1 with summon_full_params")
    convolution = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    refused(FullyShardedDataParallel(convolution, device_id=CPU), "not contiguous")


def elsewhere(rank, runs):
    job = start("FSDP1", 1, make=ByHalves)
    with pytest.raises(MismatchError, match=r"a ByHalves, cannot be divided.*only on the layout that saved it"):
        runs.restore(job.state, "halves")
    runs.restore(job.state, "halves", exclude="optimizer")


def test_own_loaders_state_that_cannot_be_divided_and_refusals(runs):
    run_ranks(unusual, 2, runs)
    run_ranks(elsewhere, 3, runs)


class Halving(nn.Linear):
    """Its loader reaches the weight by its attribute."""

    replaces = False

    def _load_from_state_dict(self, state, prefix, *rest):
        if (old := state.pop(f"{prefix}doubled", None)) is not None and self.replaces:
            self.weight = nn.Parameter(old / 2)
        elif old is not None:
            self.weight.detach().copy_(old / 2)


def wrapped_otherwise(rank, runs):
    def recomputed(job):
        apply_activation_checkpointing(job.model, check_fn=lambda each: isinstance(each, Block))

    def compiled(job):
        job.state["model"] = torch.compile(job.model, backend="eager")

    def ignoring(seed):
        torch.manual_seed(seed)
        net = Net()
        return Fsdp1(seed, net=net, ignored_states=[net.blocks[2].norm], use_orig_params=True)

    def changed(change, seed, **options):
        change(job := Fsdp1(seed, **options))
        return job

    cases = [
        functools.partial(changed, recomputed),
        functools.partial(changed, recomputed, use_orig_params=True),
        functools.partial(changed, compiled, use_orig_params=True),
        functools.partial(Fsdp1, make=functools.partial(torch.optim.SGD, momentum=0.9), use_orig_params=True),
        ignoring,
    ]
    for number, make in enumerate(cases):
        saved, live = make(0), make(1)
        plain = Plain(1, type(saved.optimizer))
        saved.train(range(2))
        runs.save(saved.state, run := f"wrapped{number}")
        for job in (live, plain):
            runs.restore(job.state, run)
        assert live.train([2, 3]) == (losses := saved.train([2, 3])), run
        assert plain.train([2, 3]) == pytest.approx(losses, rel=1e-4), run

    check_overlap(runs, Fsdp1, "overlap")

    # A walk that fails leaves the modules as they were.
    job, twin = Fsdp1(0), Fsdp1(0)
    with pytest.raises(UnsupportedError, match="cannot save"):
        runs.save(job.state | {"odd": [object()]}, "refused")
    assert job.train(range(2)) == twin.train(range(2))

    for strategy in ("NO_SHARD", "FULL_SHARD"):
        (job := Fsdp1(0, strategy=strategy)).train(range(2))
        expected = job.contents()
        with runs.client(f"solo-{strategy}", solo=True) as client:
            if rank == 0 and strategy == "NO_SHARD":
                client.save(job.state, step=2).wait()
                runs.load_into((plain := Plain(1)).state, client.run)
                assert_same(plain.contents(), expected)
            elif rank == 0:
                with pytest.raises(UnsupportedError, match="sharded, and with solo=True"):
                    client.save(job.state, step=2)

    # Layers that are wrapped after a first save.
    holder = nn.Sequential(nn.Linear(3, 5))
    with runs.client("late") as client:
        client.save({"model": holder}, step=0)
        holder[0] = FullyShardedDataParallel(holder[0], device_id=CPU)
        client.save({"model": holder, "optimizer": torch.optim.Adam(holder.parameters())}, step=1)

    runs.save({"model": {"doubled": torch.arange(15.0).view(5, 3) * 2}}, "doubled")
    runs.restore(state := {"model": FullyShardedDataParallel(Halving(3, 5, False), device_id=CPU)}, "doubled")
    assert_same(state["model"](torch.eye(3)).detach(), torch.arange(15.0).view(5, 3).T)
    state["model"].module.replaces = True
    with pytest.raises(MismatchError, match="its loader replaces weight"):
        runs.restore(state, "doubled")


def test_other_wrappers_overlap_solo_and_loaders_that_use_attributes(runs):
    run_ranks(wrapped_otherwise, 2, runs)
