"""Ranks that do not save, fail or stay away give errors that name them."""

import time

import pytest
import torch.distributed as dist

from ckptd import RankError, SaveError, UnsupportedError, UsageError
from ckptd_client import Client
from support.daemons import daemon_of, kept_running
from support.jobs import SHORT, die, eventually, run_ranks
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
    with Client("run", store=store, timeout=SHORT) as client:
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
    with kept_running(store):
        assert run_ranks(disagree, 2, store) == [True, None]
    assert whole_steps(store) == [3]
    assert debris_in(store) == []


def stay_away(rank, address):
    for absent in (1, 0):
        if rank != absent:
            with pytest.raises(RankError, match=f"rank {absent} did not open the Client within 0.5 s"):
                Client("run", address=address, timeout=0.5)
        dist.barrier()
    # What those attempts left in the rendezvous store, as dead workers do under torchrun, misleads no later one.
    for late in (0, 1):
        time.sleep(0.1 * (rank == late))
        with Client("run", address=address) as client:
            client.save(state_at(late, rank), step=late)


def test_a_rank_that_does_not_open_the_client_is_named(store, serve):
    run_ranks(stay_away, 2, serve(store).address)
    assert whole_steps(store) == [0, 1]


def leave_early(rank, store):
    with Client("run", store=store) as client:
        if rank == 0:
            with pytest.raises(RankError, match="rank 1 did not call should_stop"):
                client.should_stop()
    dist.barrier()


def test_a_rank_that_has_closed_its_client_is_not_awaited(store):
    run_ranks(leave_early, 2, store)
