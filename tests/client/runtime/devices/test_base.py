"""The real save and restore on a stand-in GPU whose work is done late, and that each of their waits is needed."""

import ctypes
import functools
import os
import threading
from pathlib import Path

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from ckptd import CkptdError, SaveError
from ckptd_client import Client, Loader, load, load_into
from ckptd_client.save import capture, copier, schedule
from support.daemons import stop_daemons
from support.jobs import PATIENCE, eventually, run_ranks
from support.states import assert_same, frozen_copy, make_model, train, trained


@pytest.fixture(autouse=True)
def small_jobs(monkeypatch):
    monkeypatch.setattr(schedule, "_JOB_BYTES", 1 << 20)


def kernel_filling(state, value):
    """It holds addresses and no references, as a queued kernel does."""
    moments = [each for entry in state["optimizer"].state.values() for each in entry.values() if each.ndim]
    places = [(each.data_ptr(), each.nbytes) for each in (*state["model"].parameters(), *moments)]
    return lambda: [ctypes.memset(address, value, nbytes) for address, nbytes in places]


def save_between_steps(gpu, store, overlap="optimizer"):
    """Each save comes while a step is still queued, and the next step starts as early as it can."""
    state, twin, expected = trained(width=1280), trained(width=1280), []
    with Client("run", store=store, overlap=overlap) as client:
        for step in range(2):
            gpu.launch(kernel_filling(state, 1 + step))
            kernel_filling(twin, 1 + step)()
            expected.append(frozen_copy(twin))
            pending = client.save(state, step=step)
            if overlap != "all":
                gpu.finish_training()
                state["model"][3].weight.data.zero_()
            state["optimizer"].zero_grad()
            state["optimizer"].step()
            gpu.launch(kernel_filling(state, 9))
            gpu.finish_training()
            pending.wait()
    for step, each in enumerate(expected):
        assert_same(load(f"run@{step}", store=store), each)
    gpu.assert_at_rest()


def restore_over_a_queued_step(gpu, store, source="memory"):
    saved, live = trained(width=1536), trained(1, width=1536)
    with Client("run", store=store) as client:
        client.save(saved, step=1).wait()
        gpu.launch(kernel_filling(live, 9))
        gpu.most_in_flight = 0
        if source == "memory":
            client.restore(live)
    if source == "store":
        stop_daemons(store)
        load_into(live, "run", store=store)
    gpu.finish_training()
    assert_same(frozen_copy(live), frozen_copy(saved))
    assert gpu.most_in_flight > 1, "each copy was awaited before the next was read"
    gpu.assert_at_rest()


@pytest.mark.parametrize("overlap", ["none", "optimizer", "all"])
def test_a_save_comes_after_the_queued_step_and_before_the_next(gpu, store, overlap):
    save_between_steps(gpu, store, overlap)


@pytest.mark.parametrize("source", ["memory", "store"])
def test_a_restore_comes_after_the_queued_step_and_has_arrived_on_return(gpu, store, source):
    restore_over_a_queued_step(gpu, store, source)


WAITS = {
    "Copier.__init__": save_between_steps,
    "Copier.finish": functools.partial(save_between_steps, overlap="none"),
    "Capture._land": functools.partial(save_between_steps, overlap="all"),
    "Uploads.run": restore_over_a_queued_step,
    "_PinnedBuffers.borrow": restore_over_a_queued_step,
    "_PinnedBuffers.close": restore_over_a_queued_step,
}


@pytest.mark.parametrize("waiter", WAITS)
def test_without_any_one_wait_the_bytes_are_wrong(gpu, store, waiter):
    gpu.ignored = waiter
    with pytest.raises(AssertionError, match="differs"):
        WAITS[waiter](gpu, store)


def test_there_is_no_other_wait(gpu, tmp_path):
    for number, scenario in enumerate(set(WAITS.values())):
        scenario(gpu, str(tmp_path / str(number)))
    assert gpu.waiters == WAITS.keys()


def test_deferred_copies_are_queued_several_at_a_time(gpu, store, monkeypatch):
    def late(self, drain=capture.Capture._drain):
        go.wait(PATIENCE)
        drain(self)

    state, go = trained(width=1280), threading.Event()
    monkeypatch.setattr(capture.Capture, "_drain", late)
    with Client("run", store=store, overlap="all") as client:
        pending = client.save(state, step=1)
        gpu.most_in_flight = 0
        go.set()
        pending.wait()
    assert gpu.most_in_flight == capture._AHEAD


def test_a_state_that_outgrows_the_budget_streams_through_pinned_slots(gpu, store, monkeypatch):
    monkeypatch.setenv("CKPTD_BUDGET", "8MiB")
    save_between_steps(gpu, store)


def test_odd_tensors_go_both_ways(gpu, store):
    def tensors(fill):
        wide, plain = fill(1500, 1000), fill(300, 300, dtype=torch.complex64)
        views = {
            "turned": wide.t(),
            "narrow": fill(99, 99).bfloat16()[::3, 5:],
            "conj": plain.conj(),
            "scalar": fill(()),
        }
        return torch.nn.ParameterDict({name: torch.nn.Parameter(each) for name, each in views.items()})

    saved = {"model": tensors(torch.rand), "cast": torch.nn.Linear(9, 9), "sparse": torch.eye(3).to_sparse()}
    live = {"model": tensors(torch.zeros), "cast": torch.nn.Linear(9, 9).double(), "sparse": None}
    with Client("run", store=store) as client:
        client.save(saved, step=1)
        client.restore(live)
    saved["cast"].double()
    assert_same(frozen_copy(live), frozen_copy(saved))
    gpu.assert_at_rest()


@pytest.mark.parametrize("failing", [2, 12])
def test_no_copy_outlives_a_save_that_fails(gpu, store, monkeypatch, failing):
    def copy(*arguments, real=copier.Copier.copy):
        calls.append(None)
        if len(calls) == failing:
            raise RuntimeError("CUDA error")
        return real(*arguments)

    state, calls = trained(width=1280), []
    monkeypatch.setattr(copier.Copier, "copy", copy)
    with Client("run", store=store) as client:
        with pytest.raises((RuntimeError, SaveError), match="CUDA error"):
            client.save(state, step=1).wait()
        assert not gpu.in_flight
        client.save(state, step=2)
    assert_same(load("run", store=store), frozen_copy(state))


def test_no_copy_outlives_a_restore_that_fails(gpu, store):
    with Client("run", store=store) as client:
        client.save(trained(width=1536), step=1)
    os.truncate(max(Path(store).rglob("float32/c.*")), 5000)
    with pytest.raises(CkptdError, match="cut short"):
        load_into(trained(width=1536), "run", store=store)
    gpu.assert_at_rest()


def test_an_idle_client_unpins_the_slots_that_another_has_taken(gpu, store, monkeypatch):
    monkeypatch.setenv("CKPTD_BUDGET", "16MiB")
    state = {"weights": torch.ones(3 << 20)}
    with Client("idle", store=store) as idle, Client("busy", store=store) as busy:
        for client in idle, busy:
            client.restore(state)
            for step in range(3):
                client.save(state, step=step).wait()
        eventually(lambda: 0 < sum(gpu.pinned.values()) <= 16 << 20)


def under_another_default_device(rank, store):
    data, model = torch.arange(8), DistributedDataParallel(make_model(width=1024))
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    train(model, state["optimizer"])
    expected = frozen_copy(state)
    torch.set_default_device("meta")  # which, like "cuda", is not the CPU, and here holds no values
    for workers in (0, 1):
        assert [batch.tolist() for batch in Loader(data, 2, num_workers=workers)] == [
            [rank, 2 + rank],
            [4 + rank, 6 + rank],
        ]
    with Client("run", store=store) as client:
        client.save(state | {"loader": Loader(data, 2)}, step=1)
        state["optimizer"].state.clear()
        client.restore(state)
        assert not client.should_stop()
    torch.set_default_device("cpu")
    assert_same(frozen_copy(state), expected)


def test_nothing_is_made_on_the_default_device(store):
    run_ranks(under_another_default_device, 2, store)
