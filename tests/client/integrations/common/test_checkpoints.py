"""A framework's checkpoints, without the framework."""

import contextlib
import re

import pytest
import torch.distributed as dist

from ckptd import SaveError
from ckptd.repository.leasing import Holder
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


def ids_in(deleter):
    """The snapshots that it remembers, other than through its reader of the history."""
    held = {name: value for name, value in vars(deleter).items() if name != "_history"}
    return set(re.findall(r"\d{4}-[0-9a-f]{8}-\d{6}", repr(held)))


def test_neither_a_pointer_nor_the_deleter_remembers_what_is_gone(store, tmp_path):
    def save(name, step):
        checkpoints.save(file := Checkpoint(f"{tmp_path}/{name}"), state_at(step), step=step, epoch=0, metrics={})
        return file

    with Checkpoints("run", store, None, 600, solo=False) as checkpoints:
        repository, ids = checkpoints.repository, [save("last", 1).read().id]
        with Holder(repository.store, "run") as holder:
            holder.cover("at", ids)
            for step in range(2, 6):
                ids.append((pointer := save("last", step).read()).id)
                checkpoints.wait()
        assert pointer.replaces == [ids[3], ids[0]] and ids_in(checkpoints.deleter) == {ids[0]}
        assert len(checkpoints.deleter._due) == 1
        for step in 6, 7:
            other = save("other", step)
        last = save("last", 8)
        checkpoints.remove(other)
        checkpoints.wait()
        assert repository.ids("run") == [last.read().id]
        assert not ids_in(checkpoints.deleter) and list(checkpoints.deleter._replaced) == [last]
