"""Whatever a module's or an optimizer's own loader takes from `torch.load`, it takes from ckptd."""

import io

import pytest
import torch
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from ckptd.errors import MismatchError, UnsupportedError
from support.jobs import run_alone, run_ranks
from support.layouts import mesh, whole
from support.states import assert_same, frozen_copy, make_model, train, trained

pytest_plugins = ["support.runs"]

pytestmark = pytest.mark.filterwarnings("ignore")


def through_torch(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


class Queue(nn.Module):
    def __init__(self, length, kind=torch.Tensor):
        super().__init__()
        if kind is nn.Parameter:
            self.keys = nn.Parameter(torch.randn(length, 8))
        else:
            self.register_buffer("keys", None if length is None else torch.randn(length, 8))
        self.kind = kind

    def forward(self, batch):
        return batch @ self.keys.T

    def _load_from_state_dict(self, state, prefix, *rest):
        if self.keys is not None and self.keys.shape == state[f"{prefix}keys"].shape and self.kind is torch.Tensor:
            self.keys.zero_()
        else:
            self.keys = self.kind(torch.zeros_like(state[f"{prefix}keys"]))
        super()._load_from_state_dict(state, prefix, *rest)


class Turned(nn.Linear):
    """Its second version holds its weight transposed."""

    def __init__(self, version):
        super().__init__(8, 8)
        self._version = version

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata["version"] < self._version:
            state[f"{prefix}weight"] = state[f"{prefix}weight"].T
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Renamed(nn.Module):
    def __init__(self):
        super().__init__()
        self.new = nn.Linear(8, 2)

    def load_state_dict(self, state):
        super().load_state_dict({key.replace("old", "new"): value for key, value in state.items()})


def with_hook(module):
    def drop(_, state, prefix, *rest):
        state.pop(f"{prefix}mask", None)
        state.setdefault(f"{prefix}bias", torch.ones(2))

    module.register_load_state_dict_pre_hook(drop)
    return module


def with_mask():
    (layer := nn.Linear(8, 2, bias=False)).register_buffer("mask", torch.ones(3))
    return layer


def old_norm(bias=True):
    return nn.utils.weight_norm(nn.Linear(8, 4, bias=bias))


def new_norm(bias=True):
    return nn.utils.parametrizations.weight_norm(nn.Linear(8, 4, bias=bias))


MODULES = {
    "grown": (lambda: Queue(5), lambda: Queue(2)),
    "cleared": (lambda: Queue(5), lambda: Queue(5)),
    "created": (lambda: Queue(5), lambda: Queue(None)),
    "renamed": (old_norm, new_norm),
    "all renamed": (lambda: old_norm(False), lambda: new_norm(False)),
    "converted": (lambda: Turned(1), lambda: Turned(2)),
    "dropped and filled in": (with_mask, lambda: with_hook(nn.Linear(8, 2))),
}


@pytest.mark.parametrize("wrap", [lambda each: each, nn.DataParallel, checkpoint_wrapper])
@pytest.mark.parametrize("case", MODULES)
def test_a_module_gets_what_its_own_loader_makes_of_the_snapshot(runs, case, wrap):
    old, new = MODULES[case]
    saved, control = (nn.Sequential(make_model(seed), make()) for seed, make in enumerate((old, new)))
    control.load_state_dict(through_torch(saved.state_dict()))
    for form in (saved, saved.state_dict()):
        live = nn.Sequential(make_model(7), new())
        assert runs.carry({"model": form}, {"model": wrap(nn.Sequential(live[0], wrap(live[1])))}) == ""
        assert_same(dict(live.state_dict()), dict(control.state_dict()))
    runs.carry({"model": saved[1]}, {"model": (alone := new())})
    assert_same(alone.state_dict(), control[1].state_dict())


def test_an_override_of_load_state_dict_may_rename(runs):
    saved = nn.ModuleDict({"old": nn.Linear(8, 2)})
    runs.carry({"model": saved}, {"model": (live := Renamed())})
    assert_same(live.new.state_dict(), saved.old.state_dict())


def test_an_old_batch_norm_needs_no_counter(runs):
    saved = {key: value + 1 for key, value in nn.BatchNorm1d(2).state_dict().items() if "batches" not in key}
    assert "num_batches_tracked" in runs.carry({"model": saved}, {"model": (live := nn.BatchNorm1d(2))})
    assert live.running_var.tolist() == [2, 2]


@pytest.mark.parametrize(
    ("old", "new"), [(old_norm, new_norm), (lambda: Queue(5, nn.Parameter), lambda: Queue(2, nn.Parameter))]
)
def test_the_optimizer_follows_parameters_that_a_loader_renames_or_replaces(runs, old, new):
    saved, live = ({"model": (m := make()), "optimizer": optim.Adam(m.parameters())} for make in (old, new))
    train(*saved.values(), 2)
    run = runs.save(saved)
    train(*saved.values(), 2)
    runs.restore(live, run)
    train(*live.values(), 2)
    assert_same(*([each.detach() for each in state["model"].parameters()] for state in (live, saved)))


def test_a_mismatch_beside_a_loader_is_found_first_and_one_that_it_leaves_is_named(runs):
    run = runs.save({"model": nn.Sequential(nn.Linear(8, 2), Queue(5))})
    before = frozen_copy(live := {"model": nn.Sequential(nn.Linear(8, 3), Queue(2))})
    with pytest.raises(MismatchError, match=r"model/0\.weight has shape"):
        runs.restore(live, run)
    assert_same(frozen_copy(live), before)

    (live := nn.Sequential(nn.Linear(8, 2), Queue(2)))[1].register_buffer("more", torch.ones(1))
    with pytest.raises(MismatchError, match=r"restored in part.*not in the snapshot: model/1\.more"):
        runs.restore({"model": live}, run)
    assert "not in the snapshot: model/1.more" in runs.restore({"model": live}, run, strict=False)
    with pytest.raises(MismatchError, match="nothing in model matches"):
        runs.restore({"model": new_norm()}, run, strict=False)


def loaders_on_ranks(rank, runs):
    runs.save({"model": DistributedDataParallel(saved := nn.Sequential(old_norm(), Queue(3)))}, "ranks")
    live = nn.Sequential(new_norm(), Queue(1))
    runs.restore({"model": DistributedDataParallel(live)}, "ranks")
    assert_same([live[0](torch.eye(8)), live[1].keys], [saved[0](torch.eye(8)), saved[1].keys])

    sharded = fully_shard(make_model(width=5), mesh=mesh())
    runs.save({"model": make_model()}, "wider")
    before = [whole(each) for each in sharded.parameters()]
    with pytest.raises(MismatchError, match="does not fit the state"):  # FSDP2's hooks are no loaders
        runs.restore({"model": sharded}, "wider")
    assert_same([whole(each) for each in sharded.parameters()], before)


def test_loaders_on_ranks(runs):
    run_ranks(loaders_on_ranks, 2, runs)


class Lookahead(optim.Optimizer):
    """Like most such wrappers, it never runs `Optimizer.__init__`."""

    def __init__(self, inner):
        self.inner, self.slow, self.calls = inner, {}, 0

    @property
    def param_groups(self):
        return self.inner.param_groups

    def zero_grad(self):
        self.inner.zero_grad()

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.calls += 1
        for parameter in self.param_groups[0]["params"] if self.calls % 2 else ():
            parameter.copy_(self.slow.setdefault(parameter, parameter.detach().clone()).lerp_(parameter, 0.5))

    def state_dict(self):
        return {"fast": self.inner.state_dict(), "slow": dict(self.slow), "calls": self.calls}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["fast"])
        self.slow, self.calls = state["slow"], state["calls"]


class PassingOn(Lookahead):
    def step(self):
        self.inner.step()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


def wrapped(kind, seed, layout=lambda net: net):
    model = layout(make_model(seed))
    return {"model": model, "optimizer": kind(optim.AdamW([*model.parameters()]))}


def resume_wrapped(rank, runs, kind, layouts):
    for name in layouts:
        layout = {
            "plain": lambda net: net,
            "ddp": DistributedDataParallel,
            "fsdp": lambda n: fully_shard(n, mesh=mesh()),
        }
        saved, live = (wrapped(kind, seed, layout[name]) for seed in (0, 1))
        train(*saved.values(), 3)
        runs.save(saved, run := f"{kind.__name__}-{name}")
        train(*saved.values(), 3)
        assert runs.restore(live, run) == ""
        train(*live.values(), 3)
        assert_same(*([whole(each) for each in state["model"].parameters()] for state in (live, saved)))


@pytest.mark.parametrize("kind", [Lookahead, PassingOn])
def test_an_optimizer_wrapper_resumes(runs, kind):
    resume_wrapped(0, runs, kind, ["plain"])


def test_an_optimizer_wrapper_resumes_on_ranks_and_at_another_world_size(runs):
    run_ranks(resume_wrapped, 2, runs, Lookahead, ["ddp", "fsdp"])
    for name in ("ddp", "fsdp"):
        runs.restore(live := wrapped(Lookahead, 1), f"Lookahead-{name}")
        loaded = runs.load(f"Lookahead-{name}")["optimizer"]
        assert_same(live["optimizer"].inner.state_dict()["state"], loaded["fast"]["state"])
        assert (live["optimizer"].calls, len(loaded["fast"]["state"])) == (3, 6)


def test_a_layout_of_its_own_is_restored_whole_or_not_at_all(runs):
    train(*(saved := wrapped(Lookahead, 0)).values())
    runs.carry(
        {"optimizer": saved["optimizer"].state_dict()}, {"optimizer": (ready := wrapped(Lookahead, 1)["optimizer"])}
    )
    assert ready.calls == 1
    run, live = runs.save(saved), wrapped(Lookahead, 1)
    live["optimizer"].param_groups[0]["params"].reverse()
    with pytest.raises(MismatchError, match="same parameters in the same order"):
        runs.restore(live, run)
    with pytest.raises(MismatchError, match="not the state_dict of one like it"):
        runs.restore(trained(), run)


class Preconditioned(optim.Optimizer):
    """Its bases are column-major, and its moments are views of one buffer."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for weight in (each for each in self.param_groups[0]["params"] if each.ndim == 2):
            if not (state := self.state[weight]):
                left, _, right = torch.linalg.svd(weight.grad)
                state |= {"left": left, "right": right[:3], "both": (both := torch.zeros(2, *weight.shape))}
                state |= {"first": both[0], "second": both[1]}
            state["both"] *= 0.9
            state["first"] += state["left"].T @ weight.grad @ state["right"].T @ state["right"]
            state["second"] += weight.grad.square()
            weight -= 0.01 * state["left"] @ state["first"] / (state["second"].sqrt() + 1)


@pytest.mark.parametrize("steps", [0, 1])
def test_optimizer_state_keeps_its_strides_and_views(runs, steps):
    saved, live = ({"model": (m := make_model(seed)), "optimizer": Preconditioned(m.parameters())} for seed in (0, 1))
    train(*saved.values(), 3)
    train(*live.values(), steps)
    for state in live["optimizer"].state.values():
        state["left"] = state["left"].contiguous()
    run, strides = runs.save(saved), [[t.stride() for t in each.values()] for each in saved["optimizer"].state.values()]
    train(*saved.values(), 9)
    runs.restore(live, run)
    assert [[t.stride() for t in each.values()] for each in live["optimizer"].state.values()] == strides
    train(*live.values(), 9)
    assert_same(frozen_copy(live), frozen_copy(saved))


@pytest.mark.parametrize("kind", [optim.Adam, type("Custom", (optim.Adam,), {})])
@pytest.mark.parametrize("formats", [(torch.channels_last, torch.contiguous_format)[::way] for way in (1, -1)])
def test_state_that_was_laid_out_as_its_parameter_is_so_again(runs, kind, formats):
    saved, live = (
        {"model": (m := nn.Conv2d(3, 4, 2).to(memory_format=f)), "optimizer": kind(m.parameters())} for f in formats
    )
    saved["model"](torch.ones(3, 2, 2)).sum().backward()
    saved["optimizer"].step()
    runs.carry(saved, live)
    assert live["optimizer"].state[live["model"].weight]["exp_avg"].stride() == live["model"].weight.stride()


def test_resuming_a_stateful_loader_draws_no_extra_random_number(runs):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def go(loader, first, client=None):
        draws = []
        for epoch in range(first, 3):
            for batch in loader:
                draws.append((batch.item(), torch.rand(1).item()))
                if client:
                    client.save({"loader": loader}, step=len(draws), epoch=epoch)
        return draws

    with runs.client() as client:
        expected = go(StatefulDataLoader(range(2)), 0, client)
        for step in (1, 2, 3):
            resumed = client.restore(state := {"loader": StatefulDataLoader(range(2))}, step)
            assert go(state["loader"], resumed.epoch) == expected[step:]


def prepared_loaders(rank, runs):
    from accelerate import Accelerator, DataLoaderConfiguration

    def prepare(**options):
        options = DataLoaderConfiguration(use_seedable_sampler=True, data_seed=1, **options)
        return Accelerator(cpu=True, dataloader_config=options).prepare(DataLoader(range(12), 2, shuffle=True))

    saved, live, again = (prepare(use_stateful_dataloader=True) for _ in range(3))
    list(saved)
    next(batches := iter(saved))
    run = runs.save({"loader": saved})
    runs.restore({"loader": live}, run)
    runs.carry({"loader": live}, {"loader": again})
    expected = [list(batches), list(saved)]
    for loader in (live, again):
        assert_same([list(loader), list(loader)], expected)
    for call in (runs.save, lambda state: runs.restore(state, run)):
        with pytest.raises(UnsupportedError, match=r"loader is a DataLoader prepared by.*use_stateful_dataloader"):
            call({"loader": prepare()})


def test_a_loader_prepared_by_accelerate_resumes_or_is_refused_with_the_remedy(runs):
    run_alone(prepared_loaders, runs)
