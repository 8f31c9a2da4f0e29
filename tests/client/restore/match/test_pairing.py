"""Which saved state and settings go with each of a live optimizer's parameters."""

import types

import pytest
import torch
from torch import nn, optim

from ckptd.errors import MismatchError
from support.states import assert_same, make_model, trained

pytestmark = pytest.mark.filterwarnings("ignore")


def moments(state, parameters):
    return [(each.detach().clone(), state["optimizer"].state[each]) for each in parameters]


class Loss:
    def __init__(self, temperature):
        self.temperature = temperature

    def state_dict(self):
        return {"temperature": self.temperature}

    def load_state_dict(self, state):
        self.temperature.data.copy_(state["temperature"])


@pytest.mark.parametrize(
    "hold", [None, lambda p: p, lambda p: {"a": [p]}, lambda p: types.SimpleNamespace(p=p), Loss], ids=range(5)
)
def test_state_follows_names_and_parameters_outside_any_module_come_back(runs, hold):
    def build(order, steps):
        model, temperature = nn.ModuleDict({name: nn.Linear(3, 3) for name in order}), nn.Parameter(torch.rand(()))
        optimizer = optim.Adam([*model.parameters(), temperature][:: 1 if steps else -1])
        for _ in range(steps):
            (model.b(model.a(torch.randn(3))) * temperature).sum().backward()
            optimizer.step()
        state = {"model": model, "optimizer": optimizer} | ({"loss": hold(temperature)} if hold else {})
        return state, [model.a.weight, model.b.weight, temperature]

    (saved, theirs), (live, mine) = build("ab", 2), build("ba", 0)
    notes = runs.carry(saved, live)
    assert_same(moments(live, mine), moments(saved, theirs))
    assert notes or hold
    assert "position" in notes or not notes


def test_a_new_layer_never_inherits_the_state_of_a_nameless_parameter(runs):
    saved, live = trained(), trained(1, steps=0)
    saved["optimizer"].add_param_group({"params": (bias := nn.Parameter(torch.ones(4)))})
    bias.grad = torch.ones(4)
    saved["optimizer"].step()
    live["model"].gain = nn.Parameter(torch.zeros(4))
    live["optimizer"].add_param_group({"params": live["model"].gain})
    runs.carry(saved, live, strict=False)
    assert live["model"].gain not in live["optimizer"].state


def test_an_optimizer_by_itself_is_matched_by_position_and_shape(runs):
    run, live = runs.save(saved := trained()), trained(1)
    assert "matched by position" in runs.restore({"optimizer": live["optimizer"]}, run)
    assert_same(live["optimizer"].state_dict(), saved["optimizer"].state_dict())
    with pytest.raises(MismatchError, match=r"exp_avg was saved with shape \(16, 8\)"):
        runs.restore({"optimizer": trained(width=3)["optimizer"]}, run)


def test_settings_follow_their_parameters_into_other_groups(runs):
    def grouped(*groups):
        model = make_model()
        groups = [{"params": [p for i in layers for p in model[i].parameters()], "lr": lr} for layers, lr in groups]
        return {"model": model, "optimizer": optim.Adam(groups)}

    run = runs.save(grouped(([0, 3], 0.1), ([4], 0.2)))
    runs.restore(live := grouped(([4], 1), ([3], 1), ([0], 1)), run)
    assert [group["lr"] for group in live["optimizer"].param_groups] == [0.2, 0.1, 0.1]
    with pytest.raises(MismatchError, match="several groups with different settings"):
        runs.restore(grouped(([0, 3, 4], 1)), run)
