"""Restored optimizer state has the strides and views that it had."""

import pytest
import torch
from torch import nn, optim

from support.states import assert_same, frozen_copy, make_model, train

pytestmark = pytest.mark.filterwarnings("ignore")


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
