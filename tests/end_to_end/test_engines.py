"""Any engine's snapshot in any other, on another number of ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor.debug import CommDebugMode

from support.engines import ENGINES, start
from support.jobs import die, run_ranks
from support.states import assert_same

TABLES = [
    pytest.param([name for name in ENGINES if "ZeRO" not in name], id="torch"),
    pytest.param(list(ENGINES), id="all", marks=pytest.mark.engines),
]


def run_of(engine, engines, kind):
    return f"{kind}-{len(engines)}-{engines.index(engine)}"


def save_under_each(rank, runs, engines):
    found = {}
    for engine in engines:
        job = start(engine, 0)
        job.train(range(3))
        with runs.client(run_of(engine, engines, "table")) as client, CommDebugMode() as collectives:
            client.save(job.state, step=3)
        assert collectives.get_total_counts() == 0
        found[engine] = job.contents(), job.train(range(3, 6))
    return found


def restore_under_each(rank, runs, engines, expected):
    for saved, (contents, losses) in expected.items():
        for engine in engines:
            job = start(engine, 1)
            notes = runs.restore(job.state, run_of(saved, engines, "table"))
            assert all("RNG" in note or "buffers" in note or "settings" in note for note in notes.splitlines()), notes
            assert_same(job.contents(), contents, f"{saved} into {engine}")
            found = job.train(range(3, 6))
            # On gloo, the FSDP2 of torch 2.7 sums the gradients where it should average them.
            steps = 1 if torch.__version__ < "2.8" and "FSDP2" in (saved, engine) else 3
            assert found[:steps] == pytest.approx(losses[:steps], rel=1e-4), f"{saved} into {engine}"
            assert getattr(job.model, "global_steps", 6) == 6


@pytest.mark.parametrize("engines", TABLES)
def test_every_snapshot_restores_under_every_engine_on_another_number_of_ranks(runs, engines):
    run_ranks(restore_under_each, 2, runs, engines, run_ranks(save_under_each, 3, runs, engines)[0])


def train_and_die(rank, runs, engines):
    clients = []
    for engine in engines:
        job = start(engine, 0)
        job.train(range(3))
        clients.append(runs.client(run_of(engine, engines, "killed")))
        pending = clients[-1].save(job.state, step=3)
        job.train([3])
        pending.wait_staged()
    dist.barrier()
    die()


def resume(rank, runs, engines):
    for engine in engines:
        unbroken, resumed = start(engine, 0), start(engine, 1)
        losses = unbroken.train(range(6))
        assert "exact" not in runs.restore(resumed.state, run_of(engine, engines, "killed"))
        assert resumed.train(range(3, 6)) == losses[3:], engine
        assert_same(resumed.contents(), unbroken.contents(), engine)
        # A rollback, in a job that has state, and gathered copies from an evaluation.
        with torch.no_grad():
            resumed.model(torch.zeros(1, 1, dtype=torch.long))
        runs.restore(resumed.state, run_of(engine, engines, "killed"))
        assert resumed.train(range(3, 6)) == losses[3:], engine


@pytest.mark.parametrize("engines", TABLES)
def test_a_killed_job_equals_one_that_never_stopped(runs, engines):
    run_ranks(train_and_die, 2, runs, engines)
    run_ranks(resume, 2, runs, engines)
