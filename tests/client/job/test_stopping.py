"""`should_stop` waits for no rank until a signal has come, and then turns true at one call on all of them."""

import contextlib
import itertools
import signal
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ckptd import RankError
from ckptd_client import Client
from ckptd_client.job import errands, stopping
from ckptd_client.job.ranks import Ranks
from ckptd_client.job.stopping import Stopping
from ckptd_client.runtime import _torch
from support.jobs import PATIENCE, die, eventually, run_ranks
from support.rendezvous import tcp_store
from support.simulated_ranks import on_threads
from support.steps import state_at


@contextlib.contextmanager
def asking():
    with contextlib.closing(Ranks(PATIENCE)) as ranks, contextlib.closing(Stopping(ranks)) as stop:
        assert not stop.ask()
        yield stop


def first_true(ask, step=lambda: None):
    """Counted from the next call, as 1."""
    for call in itertools.count(1):
        if ask():
            assert ask()
            return call
        step()


def stop_in_turn(rank, store):
    stops = []
    for signalled in ([0], [2], [0, 1, 2]):  # rank 0 is far ahead, and in a collective when the others hear
        with Client("run", store=store) as client:
            assert not client.should_stop()
            assert client.restore(state_at(0)) is None
            made = 0 if rank else 1000
            assert not any(client.should_stop() for _ in range(made))
            dist.barrier()
            if rank in signalled:
                signal.raise_signal(signal.SIGTERM)
            if rank:
                eventually(client._stopping._decided.is_set)
            dist.barrier()
            stops.append(made + first_true(client.should_stop))
    with Client("run", store=store) as client:
        client.should_stop()
        if rank == 1:
            signal.raise_signal(signal.SIGUSR1)
        stops.append(first_true(client.should_stop, lambda: dist.all_reduce(torch.ones(1))))
    return stops


def test_ranks_stop_at_one_call_however_far_apart_and_between_collectives(store):
    first, *others = run_ranks(stop_in_turn, 3, store)
    assert others == [first, first] and first[:3] == [1001] * 3


def wait_in_the_store(rank):
    """As NCCL does at a group's first collective, which keeps every other thread off that connection."""
    meeting = tcp_store()
    _torch.rendezvous_store = lambda: dist.PrefixStore("job", meeting)
    with asking() as stop:
        if rank:
            assert not stop.ask()
            meeting.set("waiting", "")
            meeting.wait(["second call"])
        else:
            meeting.wait(["waiting"])
            signal.raise_signal(signal.SIGTERM)
            assert not stop.ask()
            meeting.set("second call", "")
        assert stop.ask()
    dist.barrier()


def test_a_rank_that_waits_in_the_rendezvous_store_still_answers():
    run_ranks(wait_in_the_store, 2)


def finish_or_die(rank):
    with asking() as stop:
        if rank:
            assert not any(stop.ask() for _ in range(5))
        else:
            dist.barrier()
            signal.raise_signal(signal.SIGTERM)
            assert not any(stop.ask() for _ in range(5))  # as rank 1 was told
            with pytest.raises(RankError, match="rank 1 did not call should_stop"):
                stop.ask()
    if rank:
        dist.barrier()
    with asking() as stop:
        if rank:
            die()
        with pytest.raises(RuntimeError):
            dist.barrier()
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(RankError, match="rank 1 did not call should_stop"):
            first_true(stop.ask)
    return True


def test_a_rank_that_has_finished_or_died_is_not_awaited():
    assert run_ranks(finish_or_die, 2) == [True, None]


@pytest.mark.parametrize("frozen", [False, True])
def test_calls_do_not_use_the_store_and_only_a_signal_makes_its_loss_an_error(monkeypatch, frozen):
    thaw = threading.Event()

    def fail(*_):
        if frozen:
            thaw.wait()
        raise dist.DistNetworkError("gone")

    monkeypatch.setattr(stopping, "SignalWatch", lambda notify: mock.Mock(seen=False))
    monkeypatch.setattr(stopping.Rendezvous, "first_word", fail)

    def work(ranks, store):
        with contextlib.closing(Stopping(ranks)) as stop:
            assert not stop.ask()
            before, ranks.timeout = store.calls.total(), 0.01
            assert not any(stop.ask() for _ in range(1000)) and store.calls.total() == before
            stop._signals.seen = True
            for _ in range(2):
                with pytest.raises(RankError, match=errands.HOST):
                    stop.ask()

    try:
        on_threads(work, 2, dist.HashStore())
    finally:
        thaw.set()
