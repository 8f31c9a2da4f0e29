"""Calls on one client that overlap."""

import threading

import pytest
import torch

import ckptd
from ckptd import UsageError
from ckptd_client import Client, load
from support.states import Calling, assert_same, frozen_copy, trained
from support.steps import steps_in


def test_a_call_from_inside_another_is_refused_by_name(store):
    with Client("run", store=store) as client:
        client.save({"hook": Calling(int)}, step=1)
        for inner, call in {"save": lambda: client.save({}, step=9), "close": client.close}.items():
            with pytest.raises(UsageError, match=f"{inner} was called in the middle of save"):
                client.save({"hook": Calling(call)}, step=2)
            with pytest.raises(ckptd.MismatchError, match=f"{inner} was called in the middle of restore"):
                client.restore({"hook": Calling(call)})
        client.save({}, step=3)
    assert steps_in(store) == [1, 3]


def test_saves_from_several_threads_run_one_after_the_other(store):
    def save(first):
        for step in range(first, 24, 4):
            client.save(state | {"step": torch.full((1 << 18,), step)}, step=step).wait()

    state = trained(width=512)
    with Client("run", store=store) as client:
        threads = [threading.Thread(target=save, args=(first,)) for first in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    for step in range(24):
        assert_same(load(f"run@{step}", store=store), frozen_copy(state) | {"step": torch.full((1 << 18,), step)})
