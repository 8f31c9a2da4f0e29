"""A framework's checkpoints, without the framework."""

import contextlib

import pytest
import torch.distributed as dist

from ckptd import SaveError
from ckptd_client.integrations.common.checkpoints import Checkpoints
from ckptd_client.integrations.common.pointers import Checkpoint
from support.jobs import run_ranks
from support.steps import repository_of, state_at


def catch_up(rank, store, folder):
    def save(step):
        checkpoints.save(Checkpoint(f"{folder}/{step}"), state_at(step, rank), step=step, epoch=0, metrics={})

    checkpoints = Checkpoints("run", store, None, 600, solo=False)
    save(3 if rank else 4)  # rank 1 makes one save too many
    with pytest.raises(SaveError):
        checkpoints.wait()
    if rank:
        save(4)
    dist.barrier()
    with contextlib.suppress(SaveError):  # that of rank 1's step 4, whose count rank 0 now skips
        save(5)
    with contextlib.suppress(SaveError):
        checkpoints.close(None)


def test_a_pointer_names_its_snapshot_when_rank_0_skips_a_count(store, tmp_path):
    run_ranks(catch_up, 2, store, str(tmp_path))
    (snapshot,) = repository_of(store).history("run").snapshots
    assert (snapshot.step, snapshot.id) == (5, Checkpoint(f"{tmp_path}/5").read().id)
