"""A rank that has made a save which the others did not."""

import contextlib

import pytest
import torch.distributed as dist

from ckptd import RankError, SaveError
from ckptd_client import Client
from support.jobs import run_ranks
from support.steps import state_at, whole_steps


def fall_out_of_step(rank, store, first):
    def save(step):
        with contextlib.suppress(SaveError):
            client.save(state_at(step, rank), step=step)

    with Client("run", store=store) as client:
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
