"""Optimizers under DDP whose ranks each hold the state of some parameters."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ckptd.errors import UnsupportedError
from support.jobs import run_ranks
from support.states import assert_same, frozen_copy, make_model, train


class Owning(torch.optim.Optimizer):
    """Told its place, and leaving the exchange to its caller. Others' parameters get an empty entry."""

    def __init__(self, parameters, rank, size):
        super().__init__(parameters, {})
        self.rank, self.size = rank, size

    @torch.no_grad()
    def step(self):
        for index, parameter in enumerate(self.param_groups[0]["params"]):
            state = self.state[parameter]
            if self.owner(index) == self.rank:
                parameter -= 0.1 * state.setdefault("momentum", torch.zeros_like(parameter)).lerp_(parameter.grad, 0.5)

    def owner(self, index):
        return index % self.size


class OnTheLastRank(Owning):
    """One rank has all the state, so that only its code shows what it does."""

    def owner(self, index):
        return self.size - 1 + 0 * dist.get_rank()


KINDS = {
    "owning": lambda parameters, rank, size: Owning(parameters, rank, size),
    "last": lambda parameters, rank, size: OnTheLastRank(parameters, rank, size),
    "stock": lambda parameters, rank, size: torch.optim.SGD(parameters[rank::size], 0.1, momentum=0.5),
}


def go_on(rank, runs, run, steps):
    """With gradients that are the same at any world size."""
    size, found = dist.get_world_size(), {}
    for name, make in KINDS.items():
        model = DistributedDataParallel(make_model())
        parameters = list(model.parameters())
        state = {"model": model, "optimizer": (optimizer := make(parameters, rank, size))}
        with runs.client(f"{run}-{name}") as client:
            resumed = client.restore(state, rng=False)
            assert not resumed or resumed.notes == []
            for _ in range(steps):
                for parameter in parameters:
                    parameter.grad = parameter.detach().sin()
                optimizer.step()
                model.zero_grad()
                for index, parameter in enumerate(parameters):
                    dist.broadcast(parameter.detach(), optimizer.owner(index) if name != "stock" else index % size)
            assert client.save(state, step=(resumed.step if resumed else 0) + steps).wait().notes == []
        found[name] = [each.detach() for each in parameters]
    return found


def test_state_follows_its_parameter_through_every_change_of_world_size(runs):
    for size, steps in ((2, 2), (2, 1), (3, 0), (3, 1), (3, 1), (2, 2), (1, 1)):
        resumed = run_ranks(go_on, size, runs, "resumed", steps)
    assert_same(resumed, run_ranks(go_on, 1, runs, "straight", 8))


def shared_or_refused(rank, runs):
    def build(kind, **options):
        net = make_model(width=512)
        if options:
            net.spare = torch.nn.Parameter(torch.ones(1))
        model = DistributedDataParallel(net, **options)
        train(model, optimizer := kind(list(model.parameters())))
        return {"model": model, "optimizer": optimizer}

    for options in ({}, {"find_unused_parameters": True}):
        with runs.client("shared") as client:
            state = build(type("Custom", (torch.optim.Adam,), {}), **options)
            assert client.save(state, step=1).wait().bytes < 4 * state["model"].module[3].weight.nbytes
    state = build(lambda parameters: Owning(parameters, rank, 2))
    with runs.client("solo", solo=True) as client:
        if rank == 0:
            with pytest.raises(UnsupportedError, match=r"a part of its state, and with solo=True"):
                client.save(state, step=1)


def test_replicated_state_is_still_stored_once_and_rank_zero_alone_cannot_save_a_part(runs):
    run_ranks(shared_or_refused, 2, runs)


def split_by_hand(rank, runs):
    """Each rank keeps the state of some parameters, as distributed Muon does."""

    def build(seed):
        model = DistributedDataParallel(make_model(seed))
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    train(*(saved := build(0)).values())
    for parameter in list(saved["model"].parameters())[rank::2]:
        del saved["optimizer"].state[parameter]
    for form in (saved, saved | {"optimizer": saved["optimizer"].state_dict()}):
        runs.save(form, "split")
        runs.restore(live := build(1), "split")
        assert_same(frozen_copy(live), frozen_copy(saved))


def test_optimizer_state_that_is_split_by_hand_under_ddp_is_never_stored_in_part(runs):
    run_ranks(split_by_hand, 2, runs)
