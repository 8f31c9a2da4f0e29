from collections import deque

import numpy as np
import pytest
import torch

from ckptd.errors import MismatchError, UsageError
from ckptd_client import PerRank
from support.jobs import run_ranks
from support.states import assert_same


class Meter:
    def __init__(self, total=0.0):
        self.total = torch.tensor(total)

    def state_dict(self):
        return {"total": self.total, "unit": "nats"}

    def load_state_dict(self, state):
        self.total = state["total"]


class Tally(dict):
    def __setitem__(self, *_):
        raise AssertionError("a snapshot made the merge run a class's code")

    __eq__ = __setitem__


def own_values(rank):
    return {
        "tally": Tally(seen=rank, unused=Tally()),
        "loss": 1.0 + rank,
        "seen": {"tokens": 10 + rank, "by_class": torch.tensor([rank, 1]), "time": np.float32(rank), "name": "train"},
        "hits": torch.tensor(rank) if rank else 0,
        "recent": deque([rank] * rank, 5),
        "nested": {"epoch": 4, "loss": torch.tensor(float(rank)), "meters": [Meter(2.0 * rank)]},
        "meter": Meter(float(rank)),
    }


def wrapped(merge):
    state = own_values(9)
    nested = {"epoch": 0, "loss": PerRank(None, merge), "meters": [PerRank(Meter(18.0), merge)]}
    return {name: PerRank(state[name], merge) for name in ("loss", "seen", "meter")} | {"nested": nested}


def unwrapped(state):
    nested = state["nested"]
    values = [state["loss"].value, state["seen"].value, state["meter"].value.total]
    return [*values, nested["epoch"], nested["loss"].value, nested["meters"][0].value.total]


def expected(loss, tokens, by_class, time, meter):
    seen = {"tokens": tokens, "by_class": torch.tensor(by_class), "time": np.float32(time), "name": "train"}
    return [loss, seen, torch.tensor(meter), 4, torch.tensor(meter), torch.tensor(2 * meter)]


def on_three(rank, runs):
    runs.save(own_values(rank), "bare")
    runs.restore(state := wrapped("sum"), "bare")
    runs.save(state, "wrapped")
    runs.restore(state := wrapped("reset"), "wrapped")
    assert_same(unwrapped(state), expected(1.0 + rank, 10 + rank, [rank, 1], rank, float(rank)))


def on_two(rank, runs):
    runs.restore(state := wrapped("share"), "bare")
    assert_same(unwrapped(state), expected(3.0, 17 - rank, [2 - rank, 2 - rank], 1.5, 1.5))


@pytest.fixture(scope="module")
def saved(runs):
    run_ranks(on_three, 3, runs)


@pytest.mark.parametrize("run", ["bare", "wrapped"])
def test_each_merge_whether_or_not_the_save_knew_of_it(runs, saved, run):
    for merge, values in {
        "first": expected(1.0, 10, [0, 1], 0, 0.0),
        "mean": expected(2.0, 11, [1, 1], 1, 1.0),
        "sum": expected(6.0, 33, [3, 3], 3, 3.0),
        (lambda each: each[-1]): expected(3.0, 12, [2, 1], 2, 2.0),
        "reset": [*expected(10.0, 19, [9, 1], 9, 9.0)[:4], None, torch.tensor(18.0)],
    }.items():
        state = wrapped(merge)
        assert "loss was saved on 3 ranks" in runs.restore(state, run)
        assert_same(unwrapped(state), values)


def test_a_rank_that_still_has_its_first_zero_does_not_change_the_type(runs, saved):
    runs.restore(state := {"hits": PerRank(0, "mean")}, "bare")
    assert_same(state["hits"].value, torch.tensor(1))


def test_a_subclass_is_merged_without_its_methods(runs, saved):
    runs.restore(state := {"tally": PerRank(None, "sum")}, "bare")
    tally = state["tally"].value
    assert type(tally) is type(tally["unused"]) is Tally and tally["seen"] == 3


def test_shares_add_up_to_the_sum(runs, saved):
    run_ranks(on_two, 2, runs)


def test_errors_name_the_value_and_the_way_out_and_change_nothing(runs, saved):
    with pytest.raises(MismatchError, match=r"different values of loss.*PerRank\(value, merge="):
        runs.restore({"loss": 0.0}, "bare")
    for merge, message in (
        ("mean", "values of recent differ in more"),
        (lambda _: 1 / 0, "recent raised ZeroDivision"),
    ):
        state = {"meter": PerRank(Meter(7.0), "sum"), "recent": PerRank(None, merge)}
        with pytest.raises(MismatchError, match=message):
            runs.restore(state, "bare")
        assert state["meter"].value.total == 7
    with pytest.raises(UsageError, match="merge is one of"):
        PerRank(0, "average")
