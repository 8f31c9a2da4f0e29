import dataclasses
import sys
import weakref
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import StepLR

from ckptd.errors import MismatchError, UnsupportedError, UsageError
from ckptd_client.state import containers
from ckptd_client.state.wrappers import attributes_holding, objects_in
from support.jobs import run_ranks
from support.states import assert_same, frozen_copy, make_model, train, trained, with_adam

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")


@dataclasses.dataclass
class Training:
    model: nn.Module
    optimizers: list
    schedulers: dict
    step: int = 0


class WarmUp:
    """As warm-up schedulers are usually written."""

    def __init__(self, optimizer):
        self.optimizer, self.after, self.steps = optimizer, StepLR(optimizer, 2), 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Counting:
    def __init__(self, optimizer):
        self.inner, self.steps = optimizer, 0

    def state_dict(self):
        return self.inner.state_dict() | {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state.pop("steps")
        self.inner.load_state_dict(state)


class App:
    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer

    def state_dict(self):
        return {"model": self.model.state_dict(), "optim": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optim"])


def training(seed, steps):
    model, optimizer = trained(seed, steps=steps).values()
    scheduler = StepLR(optimizer, 1)
    for _ in range(steps):
        scheduler.step()
    return Training(model, [optimizer], {3: scheduler}, steps)


def states_in(each):
    return frozen_copy({"model": each.model, "optimizer": each.optimizers[0], "scheduler": each.schedulers[3]})


def moments(model, optimizer):
    def whole(tensor):
        return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.detach().clone()

    return [[whole(each) for each in (p, *optimizer.state[p].values())] for p in model.parameters()]


def test_objects_in_containers_are_filled_in_place(runs):
    saved, live = training(0, 2), training(1, 0)
    state, run = {"train": live}, runs.save({"train": saved})
    assert "not restored" not in runs.restore(state, run)
    assert (state["train"].step, state["train"].model, state["train"].optimizers) == (2, live.model, live.optimizers)
    assert_same(states_in(live), states_in(saved))
    loaded = runs.load(run)
    assert list(loaded) == ["train"]
    assert_same(loaded["train"].optimizers[0], saved.optimizers[0].state_dict())
    assert_same(runs.load(run, items="train.model")["train.model"], saved.model.state_dict())


@pytest.mark.parametrize("exclude", ["train/optimizers/0", "train.optimizers.0", "train/optimizers"])
def test_an_object_is_excluded_by_its_path_or_name(runs, exclude):
    saved, live = training(0, 2), training(1, 0)
    runs.carry({"train": saved}, {"train": live}, exclude=exclude)
    assert not live.optimizers[0].state
    assert_same(live.model.state_dict(), saved.model.state_dict())


def test_what_lies_inside_an_object_is_excluded_by_its_path(runs):
    def build(seed, lr):
        model, optimizer = trained(seed).values()
        optimizer.param_groups[0]["lr"] = lr
        return {"all": {"model": model}, "optimizer": Counting(optimizer)}

    saved, live = build(0, 0.5), build(1, 0.25)
    before = moments(live["all"]["model"], live["optimizer"].inner)
    assert "nothing" not in runs.carry(saved, live, exclude=["optimizer/param_groups", "all/model/0.*"])
    theirs, ours = (moments(each["all"]["model"], each["optimizer"].inner) for each in (saved, live))
    kept = len(list(live["all"]["model"][0].parameters()))
    assert_same(ours, before[:kept] + theirs[kept:])
    assert live["optimizer"].inner.param_groups[0]["lr"] == 0.25


def test_a_live_object_is_never_dropped_for_what_was_saved_in_its_place(runs):
    saved, live = trained(0), trained(1)
    before = frozen_copy(live)
    for other, message in ((frozen_copy(saved), "but plain data was"), ({"model": saved["model"]}, "but nothing was")):
        with pytest.raises(MismatchError, match=f"all/optimizer is a AdamW here, {message}"):
            runs.carry({"all": other}, {"all": live})
    assert_same(frozen_copy(live), before)
    state = {"all": live}
    runs.carry({"all": {"model": saved["model"]}}, state, exclude="all/optimizer")
    assert state["all"] == live
    with pytest.raises(UsageError, match="that name is taken"):
        runs.save({"all": saved, "all.model": 1})


@pytest.mark.parametrize("beside", [True, False])
def test_a_scheduler_that_returns_its_dict_keeps_its_live_objects(runs, beside):
    def build(seed, steps):
        model, optimizer = trained(seed, steps=steps).values()
        return {"model": model, "warm": WarmUp(optimizer)} | ({"optimizer": optimizer} if beside else {})

    saved, live = build(0, 2), build(1, 0)
    saved["warm"].after.step()
    saved["warm"].steps, objects = 7, (live["warm"].optimizer, live["warm"].after)
    runs.carry(saved, live)
    assert (live["warm"].optimizer, live["warm"].after, live["warm"].steps, objects[1].last_epoch) == (*objects, 7, 1)
    assert_same(objects[0].state_dict(), saved["warm"].optimizer.state_dict())


def test_an_optimizer_that_is_delegated_to_matches_by_name_and_keeps_its_dtypes(runs):
    model = make_model(0).bfloat16()
    saved = Counting(with_adam(model)["optimizer"])
    for state in saved.inner.state.values():
        state["exp_avg"] = state["exp_avg"].float() + 1e-6
    saved.steps = 5
    run = runs.save({"model": model, "optimizer": saved})
    for wrap in (Counting, lambda optimizer: optimizer):
        other = make_model(1).bfloat16()
        optimizer = torch.optim.Adam(list(other.parameters())[::-1])
        runs.restore({"model": other, "optimizer": (live := wrap(optimizer))}, run)
        assert_same(moments(other, optimizer), moments(model, saved.inner))
        assert getattr(live, "steps", 5) == 5
    assert_same(runs.load(run)["optimizer"], saved.state_dict())


def test_the_wrapper_decides_what_of_its_optimizer_is_loaded(runs):
    class KeepingRate(Counting):
        def load_state_dict(self, state):
            rate = self.inner.param_groups[0]["lr"]
            super().load_state_dict(state)
            self.inner.param_groups[0]["lr"] = rate

    class Fresh(Counting):
        def load_state_dict(self, state):
            self.steps = state["steps"]

    def restored(kind, beside=False):
        model = make_model(1)
        wrapper = kind(torch.optim.AdamW(model.parameters(), lr=0.125))
        runs.restore({"model": model, "wrapper": wrapper} | ({"wrapper.inner": wrapper.inner} if beside else {}), run)
        return wrapper.inner.state_dict()

    model, optimizer = trained().values()
    run, saved = runs.save({"model": model, "wrapper": Counting(optimizer)}), optimizer.state_dict()
    for kind, state in ((KeepingRate, saved["state"]), (Fresh, {})):
        live = restored(kind)
        assert_same([live["state"], live["param_groups"][0]["lr"]], [state, 0.125])
    assert_same(restored(Fresh, beside=True), saved)


def test_a_state_dict_that_the_wrapper_has_changed_is_saved_as_it_is(runs):
    class Halving(Counting):
        def state_dict(self):
            state = super().state_dict()
            state["param_groups"][0]["lr"] /= 2
            return state

    saved, live = (Halving(trained(seed)["optimizer"]) for seed in (0, 1))
    runs.carry({"optimizer": saved}, {"optimizer": live})
    assert live.inner.param_groups[0]["lr"] == saved.inner.param_groups[0]["lr"] / 2


def test_a_data_set_among_an_objects_attributes_is_not_searched():
    wrapper = Counting(trained()["optimizer"])
    wrapper.data = {"train": [{"sample": wrapper.inner}] * 1000}
    assert list(attributes_holding(wrapper)) == [("inner",)]


def test_the_other_attributes_of_an_object_are_never_asked_anything(runs):
    class Settings:
        def __getattr__(self, name):
            raise KeyError(name)

    saved, live = (Counting(trained(seed)["optimizer"]) for seed in (0, 1))
    for each in (saved, live):
        each.settings, each.gone = Settings(), weakref.proxy(Settings())
    runs.carry({"wrapper": saved}, {"wrapper": live})
    assert_same(live.state_dict(), saved.state_dict())


def test_plain_data_is_searched_without_a_call_for_each_member():
    rows = [{"loss": np.float32(index), "seen": (index, [index]), "by": OrderedDict(a=1)} for index in range(1000)]
    rows += [rows] * 50
    model, calls = nn.Identity(), []
    sys.setprofile(lambda frame, *_: calls.append(frame.f_globals.get("__name__")))
    try:
        found = objects_in({"rows": rows, "models": [model]})
    finally:
        sys.setprofile(None)
    assert found == {("models", "0"): model}
    assert 0 < calls.count(containers.__name__) < 1000


def test_a_state_dict_may_be_added_to_that_of_an_optimizer(runs):
    class Both:
        def __init__(self, seed):
            self.first, self.second = (trained(each)["optimizer"] for each in (seed, seed + 2))
            self.scheduler = StepLR(self.first, 1 + seed)

        def state_dict(self):
            return self.first.state_dict() | {"second": self.second.state_dict(), "scheduler": self.scheduler}

        def load_state_dict(self, state):
            self.scheduler = state.pop("scheduler")
            self.second.load_state_dict(state.pop("second"))
            self.first.load_state_dict(state)

    saved, live = Both(0), Both(1)
    expected = saved.state_dict() | {"scheduler": saved.scheduler.state_dict()}
    runs.restore({"both": live}, run := runs.save({"both": saved}))
    assert_same(live.state_dict() | {"scheduler": live.scheduler.state_dict()}, expected)
    assert_same(runs.load(run)["both"], expected)


def test_a_buffer_that_the_wrapper_leaves_out_is_not_restored(runs):
    class Forgetful(App):
        def state_dict(self):
            state = super().state_dict()
            del state["model"]["cache"]
            return state

        def load_state_dict(self, state):
            self.model.load_state_dict(state["model"], strict=False)

    saved, live = (Forgetful(**trained(seed)) for seed in (0, 1))
    for size, each in enumerate((saved, live), 1):
        each.model.register_buffer("cache", torch.zeros(size))
    runs.carry({"app": saved}, {"app": live})
    assert_same(live.state_dict()["model"], saved.state_dict()["model"])
    assert len(live.model.cache) == 2


def test_an_object_is_refused_where_a_restore_would_not_find_it(runs):
    parts = OrderedDict(model=make_model(0))
    parts.favourite = parts["model"]
    with pytest.raises(UnsupportedError, match="cannot save parts/favourite"):
        runs.save({"parts": parts})


def sharded_apps(rank, runs, restoring):
    found = []
    for name, wrap in {"app": App, "list": lambda *both: list(both)}.items():
        model = make_model(restoring)
        model = fully_shard(model) if restoring else DistributedDataParallel(model)
        optimizer = torch.optim.AdamW(model.parameters())
        if restoring:
            runs.restore({"all": wrap(model, optimizer)}, name)
        else:
            train(model, optimizer, 2)
            runs.save({"all": wrap(model, optimizer)}, name)
        found.append(moments(model, optimizer))
        train(model, optimizer)
    return found


def test_wrapped_objects_are_resharded(runs):
    assert_same(run_ranks(sharded_apps, 2, runs, False)[0], run_ranks(sharded_apps, 3, runs, True)[2])
