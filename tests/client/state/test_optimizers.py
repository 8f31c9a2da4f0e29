"""Optimizers that wrap another, or lay out their state_dict in their own way."""

import pytest
import torch
from torch import optim
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from ckptd.errors import MismatchError
from support.jobs import run_ranks
from support.layouts import mesh, whole
from support.states import assert_same, make_model, train, trained

pytestmark = pytest.mark.filterwarnings("ignore")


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
