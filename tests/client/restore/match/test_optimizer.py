"""Optimizers, schedulers and scalers go on as if they had never stopped."""

import copy
import itertools

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedules
from torch.optim.swa_utils import SWALR, AveragedModel, get_ema_multi_avg_fn

from ckptd.errors import MismatchError
from support.jobs import run_alone
from support.states import assert_same, frozen_copy, make_model, train, trained

pytestmark = pytest.mark.filterwarnings("ignore")


def assert_resumes(runs, build, advance, stops=(0, 3), after=3):
    """Returns the last restore's notes."""
    for stop in stops:
        straight, resumed = build(0), build(1)
        for _ in range(stop):
            advance(straight)
        run = runs.save(straight)
        expected = [advance(straight) for _ in range(after)]
        notes = runs.restore(resumed, run)
        runs.save(resumed)
        assert_same([advance(resumed) for _ in range(after)], expected)
        assert_same(frozen_copy(resumed), frozen_copy(straight))
    return notes


def step(state):
    model, optimizer = state["model"], state["optimizer"]
    batch = torch.randint(9, (4,))

    def closure():
        optimizer.zero_grad()
        (loss := model(batch).square().mean()).backward()
        return loss

    optimizer.step(closure)


STOCK = [kind for kind in vars(optim).values() if isinstance(kind, type) and optim.Optimizer in kind.__mro__[1:]]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in STOCK),
        (optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (optim.SGD, {"momentum": 0.9, "sparse": True}),
        (optim.Adagrad, {"sparse": True}),
        (optim.RMSprop, {"momentum": 0.9, "centered": True}),
        (optim.Adam, {"amsgrad": True, "foreach": True}),
        (optim.AdamW, {"fused": True, "lr": torch.tensor(0.01)}),
        (optim.LBFGS, {"line_search_fn": "strong_wolfe", "max_iter": 2}),
    ],
)
def test_every_stock_optimizer(runs, kind, options):
    def build(seed):
        torch.manual_seed(seed)
        settings = copy.deepcopy(options)
        sparse = settings.pop("sparse", kind is optim.SparseAdam)
        layers = [] if sparse else [nn.Linear(5, 3, bias=kind.__name__ != "Muon")]
        model = nn.Sequential(nn.Embedding(9, 5, sparse=sparse), *layers)
        return {"model": model, "optimizer": kind(model.parameters(), **settings)}

    assert assert_resumes(runs, build, step) == ""


def warm_then_cosine(optimizer):
    phases = [schedules.LinearLR(optimizer, 0.1, total_iters=4), schedules.CosineAnnealingLR(optimizer, 20)]
    return schedules.SequentialLR(optimizer, phases, [4])


SCHEDULERS = {
    "LambdaLR": lambda o: schedules.LambdaLR(o, lambda step: 0.9**step),
    "MultiplicativeLR": lambda o: schedules.MultiplicativeLR(o, lambda _: 0.9),
    "StepLR": lambda o: schedules.StepLR(o, 3),
    "MultiStepLR": lambda o: schedules.MultiStepLR(o, [6, 6, 9]),
    "ConstantLR": schedules.ConstantLR,
    "LinearLR": schedules.LinearLR,
    "ExponentialLR": lambda o: schedules.ExponentialLR(o, 0.9),
    "SequentialLR": warm_then_cosine,
    "PolynomialLR": lambda o: schedules.PolynomialLR(o, 30),
    "CosineAnnealingLR": lambda o: schedules.CosineAnnealingLR(o, 20),
    "ChainedScheduler": lambda o: schedules.ChainedScheduler([schedules.ConstantLR(o), schedules.StepLR(o, 3)]),
    "ReduceLROnPlateau": lambda o: schedules.ReduceLROnPlateau(o, patience=2),
    "CyclicLR": lambda o: schedules.CyclicLR(o, 0.01, 0.1, 4, mode="triangular2"),
    "CosineAnnealingWarmRestarts": lambda o: schedules.CosineAnnealingWarmRestarts(o, 3, 2),
    "OneCycleLR": lambda o: schedules.OneCycleLR(o, 0.1, 60),
    "SWALR": lambda o: SWALR(o, 0.01),
}


def scheduled(name, lr=0.1):
    model = nn.Linear(2, 2)
    optimizer = optim.SGD([{"params": model.weight}, {"params": model.bias, "lr": lr / 2}], lr, momentum=0.9)
    return {"scheduler": SCHEDULERS[name](optimizer), "optimizer": optimizer, "model": model}


def next_rates(state):
    state["optimizer"].step()
    state["scheduler"].step(*[1.0] * isinstance(state["scheduler"], schedules.ReduceLROnPlateau))
    return [(float(group["lr"]), group["momentum"]) for group in state["optimizer"].param_groups]


@pytest.mark.parametrize("name", [*sorted(set(schedules.__all__) - {"LRScheduler"}), "SWALR"])
def test_every_stock_scheduler(runs, name):
    stops = (0, 3, 4, 5) if name == "SequentialLR" else (0, 5)
    notes = assert_resumes(runs, lambda _: scheduled(name), next_rates, stops, after=50)
    assert bool(notes) == (name == "ReduceLROnPlateau")  # it has no initial_lr, so its rate looks like a setting


def test_a_learning_rate_that_is_a_tensor(runs):
    assert_resumes(runs, lambda _: scheduled("SequentialLR", torch.tensor(0.1)), next_rates, (0, 3, 5), after=9)


def test_saved_settings_win_unless_they_are_excluded(runs):
    saved = scheduled("SequentialLR")
    saved["model"](torch.ones(2)).sum().backward()
    next_rates(saved)
    run = runs.save(saved)
    assert "initial_lr 0.5 -> 0.1" in runs.restore(scheduled("SequentialLR", 0.5), run)
    assert "without its optimizer" in runs.restore({"scheduler": scheduled("SequentialLR")["scheduler"]}, run)
    with pytest.raises(MismatchError, match="StepLR here, but was saved as a SequentialLR"):
        runs.restore(scheduled("StepLR"), run)

    live = scheduled("StepLR", 0.5)
    runs.restore(live, run, exclude=["optimizer/param_groups", "scheduler"])
    assert live["optimizer"].param_groups[0]["lr"] == 0.5
    assert_same(live["optimizer"].state_dict()["state"], saved["optimizer"].state_dict()["state"])


def test_a_scheduler_that_holds_another_restores_it_in_place(runs):
    saved, live = scheduled("LinearLR"), scheduled("LinearLR")
    saved["scheduler"].after = schedules.StepLR(saved["optimizer"], 3)
    live["scheduler"].after = after = schedules.StepLR(live["optimizer"], 9)
    runs.carry(saved, live)
    assert live["scheduler"].after is after and (after.step_size, after.optimizer) == (3, live["optimizer"])


def test_no_step_is_taken_and_gradients_are_left_alone(runs):
    fresh, live, calls = trained(steps=0), trained(1), []
    for state in (fresh, live):
        state["optimizer"].register_step_pre_hook(lambda *_: calls.append(1))
    gradients = [parameter.grad.clone() for parameter in live["model"].parameters()]
    runs.carry(fresh, live)
    assert (calls, len(fresh["optimizer"].state), len(live["optimizer"].state)) == ([], 0, 0)
    assert_same([parameter.grad for parameter in live["model"].parameters()], gradients)


def test_absent_state_stays_absent_and_present_stays_present(runs):
    saved, live = trained(steps=0), trained(1)
    saved["model"][3].requires_grad_(False)
    train(*saved.values(), 2)
    for state in (saved, live):
        state["model"][0].requires_grad_(False)
    runs.carry(saved, live)
    assert sorted(live["optimizer"].state_dict()["state"]) == [0, 1, 4, 5]
    for state in (saved, live):
        torch.manual_seed(0)
        train(state["model"].requires_grad_(True), state["optimizer"])
    assert_same(frozen_copy(live), frozen_copy(saved))


class Mixed(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            table = torch.randint(255, (7,), dtype=torch.uint8)
            self.state[parameter] = {"master": torch.randn(parameter.shape), "table": [table], "mode": "fast", "n": 1}
        self.state["steps"] = 3


class MixedWithExtras(Mixed):
    clock = 0

    def step(self):
        super().step()
        self.clock += 1

    def state_dict(self):
        return super().state_dict() | {"clock": self.clock}

    def load_state_dict(self, state):
        self.clock = state["clock"]
        super().load_state_dict(state)


@pytest.mark.parametrize("kind", [Mixed, MixedWithExtras])
def test_state_keeps_its_dtypes(runs, kind):
    saved, live = ({"model": (m := make_model(seed).bfloat16()), "optimizer": kind(m.parameters())} for seed in (0, 1))
    saved["optimizer"].step()
    runs.carry(saved, live)
    assert_same(frozen_copy(live), frozen_copy(saved))


@pytest.mark.parametrize("fused", [True, False])
def test_settings_come_back_but_execution_flags_stay(runs, fused):
    live = trained(1, steps=0, fused=not fused)
    notes = runs.carry(trained(fused=fused, eps=1e-3, betas=(0.5, 0.6)), live)
    group = live["optimizer"].param_groups[0]
    assert (group["eps"], group["betas"], group["fused"]) == (1e-3, (0.5, 0.6), not fused)
    assert "eps 1e-08 -> 0.001" in notes
    train(*live.values())
    assert_same([state["step"] for state in live["optimizer"].state.values()], [torch.tensor(3.0)] * 6)


def test_a_gan_with_an_average(runs):
    def build(seed):
        maker, critic = make_model(seed), nn.Linear(4, 1)
        ema = AveragedModel(maker, multi_avg_fn=get_ema_multi_avg_fn(0.9))
        optimizers = {"for_maker": optim.Adam(maker.parameters()), "for_critic": optim.RMSprop(critic.parameters())}
        return {"maker": maker, "critic": critic, "ema": ema, **optimizers}

    def advance(state):
        for name in ("for_critic", "for_maker"):
            train(nn.Sequential(state["maker"], state["critic"]), state[name])
        state["ema"].update_parameters(state["maker"])

    assert assert_resumes(runs, build, advance) == ""


def accelerated(rank, runs):
    from accelerate import Accelerator

    def build(seed):
        state = trained(seed, steps=0)
        prepared = Accelerator(cpu=True).prepare(*state.values(), schedules.StepLR(state["optimizer"], 2))
        return dict(zip(["model", "optimizer", "scheduler"], prepared, strict=True))

    def advance(state):
        train(state["model"], state["optimizer"])
        state["scheduler"].step()

    assert assert_resumes(runs, build, advance) == ""
    advance(saved := build(0))
    live = trained(1)
    runs.carry(saved, live := live | {"scheduler": schedules.StepLR(live["optimizer"], 2)})
    assert_same(frozen_copy(live), frozen_copy(saved))


def test_objects_wrapped_by_accelerate(runs):
    run_alone(accelerated, runs)


@pytest.mark.parametrize(("was", "now"), list(itertools.product([True, False, None], [True, False])))
def test_a_change_of_precision_is_noted(runs, was, now):
    saved = {} if was is None else {"scaler": torch.amp.GradScaler("cpu", 8.0, enabled=was)}
    live = torch.amp.GradScaler("cpu", 2.0, enabled=now)
    notes = runs.carry(saved | {"count": 1}, {"scaler": live, "count": 0})
    assert live.get_scale() == (8 if was and now else 2 if now else 1)
    assert ("scaler" in notes) == (was != now)
