"""NaN in weights or optimizer state makes a snapshot unhealthy, however they arrive. NaN elsewhere does not."""

import copy
from collections import OrderedDict

import pytest
import torch
from torch import nn

from ckptd_client import Client
from support.daemons import stop_daemons
from support.jobs import run_ranks
from support.states import make_model, trained
from support.steps import steps_in

NAN = float("nan")


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(torch.ones(3, 3))
        self.register_buffer("unset", torch.full((3,), NAN))


class Average:
    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return {"decay": 0.9, "shadow_params": [each.detach().clone() for each in self.model.parameters()]}


WEIGHTS = {
    "state_dict": lambda model: model.state_dict(),
    "copied": lambda model: {name: value.clone() for name, value in model.state_dict().items()},
    "nested": lambda model: {"checkpoint": {"net": copy.deepcopy(model.state_dict())}},
    "half": lambda model: {name: value.bfloat16() for name, value in model.state_dict().items()},
    "frozen copy": lambda model: copy.deepcopy(model).requires_grad_(False),
    "average": Average,
}


@pytest.mark.parametrize("form", WEIGHTS)
def test_a_diverged_run_keeps_its_last_good_snapshot(runs, form):
    model = make_model(width=1200)
    with runs.client(keep_last=1) as client:
        for step in range(1, 5):
            if step == 3:
                model[3].weight.data[-1, -1] = NAN
            assert client.save({"net": WEIGHTS[form](model)}, step=step).wait().healthy == (step < 3)
    assert steps_in(runs.store, client.run) == [2, 4]


@pytest.mark.parametrize("ready_made", [False, True])
def test_optimizer_state_counts(runs, ready_made):
    state = trained()
    state["optimizer"].state[state["model"][3].weight]["exp_avg_sq"][0, 0] = NAN
    with runs.client() as client:
        snapshot = client.save({"o": state["optimizer"].state_dict()} if ready_made else state, step=1).wait()
    assert [name.rpartition("/")[2] for name in snapshot.commit.nan] == ["exp_avg_sq"]


def test_a_buffer_that_has_always_held_nan_is_let_be_across_restarts_and_a_weight_beside_it_is_not(store):
    def save(client, step):
        return client.save({"net": copy.deepcopy(model.state_dict())}, step=step)

    model = Codebook()
    with Client("run", store=store, keep_last=1) as client:
        assert all(each.wait().healthy for each in [save(client, step) for step in range(3)])
        model.register_buffer("added", torch.full((2,), NAN))
        assert save(client, 3).wait().commit.tolerated_nan == ["net/added", "net/unset"]
    stop_daemons(store)
    for _ in range(2):  # and it diverges again before its first save
        with Client("run", store=store, keep_last=1) as client:
            assert client.restore({"net": model}).step == 3
            model.codes.data[0, 0] = NAN
            assert [save(client, step).wait().commit.nan for step in (4, 5)] == [["net/codes"]] * 2
            client.restore({"net": model}, 3)
            assert save(client, 3).wait().healthy


def test_a_stepped_parameter_is_known_by_its_memory_in_the_first_save(runs):
    model = Codebook()
    optimizer = torch.optim.SGD(model.parameters())
    model.codes.grad = torch.full((3, 3), NAN)
    optimizer.step()
    with runs.client() as client:
        assert client.save({"x": [model.codes.detach()]}, step=1).wait().commit.nan == ["x/0"]


def test_nan_that_is_no_divergence_is_allowed(runs):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model.register_buffer("best", torch.zeros(()))
    optimizer = torch.optim.SGD(model.parameters())
    data = {"loss": torch.zeros(()), "history": OrderedDict(loss=torch.zeros(9)), "replay": torch.zeros(4, 4)}
    with runs.client() as client:
        for step in range(2):
            state = {"live": model, "optimizer": optimizer, "made": copy.deepcopy(model.state_dict()), **data}
            assert client.save(state, step=step).wait().healthy
            model[0].weight.grad = torch.full((2, 2), NAN)
            for tensor in (model[1].running_var, model.best, data["loss"], data["history"]["loss"], data["replay"]):
                tensor.fill_(NAN)


def diverge_on_one_rank(rank, store):
    model = Codebook()
    with Client("run", store=store) as client:
        assert client.save({"net": model.state_dict()}, step=1).wait().healthy
        model.codes.data[0] = NAN if rank else 0
        return client.save({"net": model.state_dict()}, step=2).wait().commit.nan


def test_one_ranks_nan_is_everyones(store):
    assert run_ranks(diverge_on_one_rank, 2, store) == [["net/codes"]] * 2
