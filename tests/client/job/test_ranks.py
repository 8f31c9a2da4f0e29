"""Ranks that do not save, fail or stay away give errors that name them, and all ranks stop at the same step."""

import contextlib
import itertools
import os
import random
import signal
import socket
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


def fall_out_of_step(rank, store, first):
    def save(step):
        with contextlib.suppress(SaveError):
            client.save(state_at(step, rank), step=step)

    with Client("run", store=store, timeout=60) as client:
        with pytest.raises(RankError, match="rank 0 came to call restore, and rank 1 came to call should_stop"):
            client.should_stop() if rank else client.restore(state_at(0))
        assert not client.should_stop()

        # One save too many, which a restore finds at once.
        if rank == 0:
            extra = client.save(state_at(1), step=1)
        assert client.restore(state_at(0)) is None
        if rank == 0:
            with pytest.raises(SaveError, match="out of step, since another had made a save that rank 1 had not"):
                extra.wait()
        client.save(state_at(2, rank), step=2).wait()

        # And one that only the failures show, with either rank in the lead.
        if rank == 0:
            save(3)
        for step in range(4, 10):
            for turn in (first, 1 - first):
                if rank == turn:
                    save(step)
                dist.barrier()
            if rank == 1:
                with contextlib.suppress(SaveError):
                    client.wait()
            dist.barrier()
        with contextlib.suppress(SaveError):
            client.wait()


@pytest.mark.parametrize("first", [0, 1])
def test_ranks_that_fall_out_of_step_are_told_so_and_meet_again(store, first):
    run_ranks(fall_out_of_step, 2, store, first)
    steps = whole_steps(store)
    assert steps[0] == 2 and steps[-3:] == [7, 8, 9] and 3 not in steps


def without_a_gloo_network(rank, store, port):
    """As where only NCCL is set up: the job has its store, here in rank 0's process, and gloo cannot connect."""
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    dist.destroy_process_group()
    listener = socket.create_server(("127.0.0.1", port)).detach() if rank == 0 else None
    meeting = dist.TCPStore(
        "127.0.0.1", port, 3, rank == 0, master_listen_fd=listener, use_libuv=torch.__version__ >= "2.11"
    )
    dist.Backend.register_backend(
        "none", lambda store, *place, **_: dist.ProcessGroup(store, *place[:2]), devices="cuda"
    )
    dist.init_process_group("none", store=meeting, rank=rank, world_size=3)
    large = random.Random(rank).randbytes(5 << 20)  # together, more than the store takes in one value
    with Client("run", store=store) as client:
        client.save({"large": large}, step=1)
        assert not client.should_stop()
        client.restore(state := {"large": None})
    assert state["large"] == large


def test_agreement_needs_only_the_rendezvous_store_which_may_end_with_rank_0(store):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    run_ranks(without_a_gloo_network, 3, store, port)


def leave_early(rank, store):
    with Client("run", store=store) as client:
        if rank == 0:
            with pytest.raises(RankError, match="rank 1 did not call should_stop"):
                client.should_stop()
    dist.barrier()


def test_a_rank_that_has_closed_its_client_is_not_awaited(store):
    run_ranks(leave_early, 2, store)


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
