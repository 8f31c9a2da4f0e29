"""States whose every value tells the step that they were saved at, so that a wrong or mixed restore shows."""

import functools
import os
from pathlib import Path

import pytest
import torch
from torch import nn

from ckptd.reading.catalog import Catalog
from ckptd.reading.reader import Reading
from ckptd.repository import Repository
from ckptd.stores import open_store
from ckptd.tools.verify import verify
from ckptd_client import Client
from support.daemons import stop_daemons
from support.states import assert_same, frozen_copy


def state_at(step, rank=0, *, nan=False):
    model = nn.Linear(16, 4)
    model.weight.data.fill_(step)
    model.bias.data.fill_(float("nan") if nan else -step)
    model.register_buffer("mask", torch.full((4,), float("-inf")))
    return {"model": model, "own": torch.arange(5) + 1000 * step + rank, "zeros": torch.zeros(8, dtype=torch.uint8)}


def assert_at(state, step, rank=0):
    assert_same(frozen_copy(state), frozen_copy(state_at(step, rank)))


def resumed_step(client, ref=None, rank=0):
    """The step that a restore gives, checked against what it put in the state. None for a fresh start."""
    restored = client.restore(state := state_at(-1), ref)
    assert_at(state, restored.step if restored else -1, rank if restored else 0)
    return restored and restored.step


def repository_of(store):
    return _repository(store, os.environ["AWS_ENDPOINT_URL"])


@functools.lru_cache(2)  # an S3 client is slow to make
def _repository(store, endpoint):
    return Repository(open_store(store))


def assert_whole(repository, snapshot):
    """Every chunk in the store is as it was committed, and each rank's part is of the snapshot's step."""
    assert [verdict.damage for verdict in verify(repository, [snapshot])] == [[]]
    reading = Reading(catalog := Catalog(repository, snapshot))
    own = [reading.add_array(catalog.source_in("own", part.rank)) for part in catalog.parts]
    reading.run()
    assert [array[0] for array in own] == [1000 * snapshot.step + rank for rank in range(len(own))]


def steps_in(store, run="run"):
    """The steps of the listed snapshots, oldest first."""
    history = repository_of(store).history(run)
    assert not history.damaged
    return [snapshot.step for snapshot in history.snapshots]


def whole_steps(store, run="run"):
    """Like `steps_in`, having read every snapshot from the store and found it exact."""
    for snapshot in repository_of(store).history(run).snapshots:
        assert_whole(repository_of(store), snapshot)
    return steps_in(store, run)


def debris_in(store, run="run"):
    return repository_of(store).history(run).uncommitted


def files_below(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def folders(store):
    """Those of two snapshots, of steps 1 and 2, which no daemon has in memory."""
    with Client("run", store=store) as client:
        ids = [client.save(state_at(step), step=step).wait().id for step in (1, 2)]
    stop_daemons(store)
    return [Path(store, "run", id) for id in ids]


def only_snapshot(store):
    (folder,) = Path(store, "run").glob("0*")
    return folder
