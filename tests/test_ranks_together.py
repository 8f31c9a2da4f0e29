"""Ranks that do not save, fail or stay away give errors that name them, and all ranks stop at the same step."""

import itertools
import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ckptd import RankError, SaveError, UnsupportedError, UsageError
from ckptd_client import Client, Loader
from support.daemons import daemon_of
from support.jobs import Job, die, eventually, run_alone, run_ranks
from support.steps import debris_in, resumed_step, state_at, steps_in, whole_steps


def disagree(rank, store):
    with Client("run", store=store) as client:
        with pytest.raises(SaveError, match="rank 0 saved step 1; rank 1 saved step 2"):
            client.save(state_at(1, rank), step=1 + rank).wait()
        with pytest.raises(UnsupportedError) if rank else pytest.raises(SaveError, match=r"rank 1: .*function"):
            client.save(state_at(2, rank) | {"hook": (lambda: 0) if rank else 0}, step=2).wait()
        assert steps_in(store) == []
        dist.barrier()
        client.save(state_at(3, rank), step=3).wait()
        if rank == 0:
            with pytest.raises(SaveError, match="rank 1 closed its client before it had saved its part"):
                client.save(state_at(4), step=4).wait()

    dist.barrier()
    with Client("run", store=store, timeout=3) as client:
        if rank == 0:
            with pytest.raises(SaveError, match=r"no part came from rank 1\. Every rank must call save.*solo=True"):
                client.save(state_at(5), step=5).wait()
        dist.barrier()

    with pytest.raises(UsageError, match="all ranks must open the same run"):
        Client(f"run-{rank}", store=store)

    with Client("run", store=store) as client:
        assert resumed_step(client, rank=rank) == 3
        if rank == 1:
            eventually(lambda: daemon_of(store).saves)
            die()
        with pytest.raises(SaveError, match="rank 1 exited before it had saved its part"):
            client.save(state_at(6), step=6).wait()
        with pytest.raises(RankError, match="rank 1 did not call restore"):
            client.restore(state_at(0))
    return True


def test_a_rank_that_disagrees_fails_or_never_saves_is_named_and_nothing_is_committed(store):
    assert run_ranks(disagree, 2, store) == [True, None]
    assert whole_steps(store) == [3]
    assert debris_in(store) == []


def stay_away(rank, store):
    for absent in (1, 0):
        if rank != absent:
            with pytest.raises(RankError, match=f"rank {absent} did not open the Client within 0.5 s"):
                Client("run", store=store, timeout=0.5)
        dist.barrier()
    # What those attempts left in the rendezvous store, as dead workers do under torchrun, misleads no later one.
    for late in (0, 1):
        time.sleep(0.1 * (rank == late))
        with Client("run", store=store) as client:
            client.save(state_at(late, rank), step=late)


def test_a_rank_that_does_not_open_the_client_is_named(store):
    run_ranks(stay_away, 2, store)
    assert whole_steps(store) == [0, 1]


def preemptible(rank, store, folder):
    os.setpgid(0, 0)
    loader = Loader(torch.arange(100_000), batch_size=2, num_workers=1)
    with Client("run", store=store) as client:
        resumed = client.restore(state := state_at(0) | {"loader": loader})
        step = resumed.step if resumed else 0
        client.should_stop()
        batches = iter(loader)
        while not client.should_stop():
            assert next(batches)[0] // 4 == step
            step += 1
            Path(folder, f"{rank}.running").touch()
        for batch in itertools.islice(batches, 5):  # more than were prefetched, so the workers have outlived the signal
            assert batch[0] // 4 == step
            step += 1
        client.save(state | state_at(step, rank), step=step)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    return step


def test_a_signal_to_one_rank_or_to_every_process_ends_in_a_commit_of_one_step(tmp_path, store):
    def to_one_rank(job):
        os.kill(job.processes[1].pid, signal.SIGUSR1)

    def to_everything(job):
        os.kill(daemon_of(store).pid, signal.SIGTERM)
        for process in job.processes:
            os.killpg(process.pid, signal.SIGTERM)

    stops = []
    for send in (to_one_rank, to_everything):
        (folder := tmp_path / send.__name__).mkdir()
        with Job(preemptible, 2, store, folder) as job:
            eventually(lambda: len(list(folder.glob("*.running"))) == 2)
            send(job)
            first, second = job.results()
        assert first == second > max(stops, default=0)
        stops.append(first)
    assert whole_steps(store) == stops


def handle_signals(rank, store):
    heard = []
    signal.signal(signal.SIGUSR1, lambda *_: heard.append("mine"))
    with Client("run", store=store) as client:
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        assert not client.should_stop()
        signal.raise_signal(signal.SIGUSR1)
        assert client.should_stop() and client.should_stop()
        if (child := os.fork()) == 0:
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
    signal.raise_signal(signal.SIGUSR1)
    return heard


def test_signals_are_handled_only_once_asked_for_and_the_users_handler_still_runs(store):
    assert run_alone(handle_signals, store) == ["mine", "mine"]
