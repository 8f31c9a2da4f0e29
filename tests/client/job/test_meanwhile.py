"""A client that has to start its daemon gets memory ready for the restore, and keeps none of it."""

import re
import time
from pathlib import Path

import pytest
import torch

from ckptd.connection import finder
from ckptd.system.spare import STEP
from ckptd_client import Client
from ckptd_client.job import meanwhile
from support.daemons import stop_daemons
from support.jobs import eventually

STATE_BYTES = 40 << 20


def lazily_free():
    return int(re.search(r"LazyFree: +(\d+)", Path("/proc/self/smaps_rollup").read_text())[1]) << 10


@pytest.mark.parametrize(("free", "touched"), [(1 << 30, 2 * STEP), (6 * STEP, STEP)])
def test_memory_is_touched_while_the_daemon_starts_and_is_freed_after(store, monkeypatch, free, touched):
    monkeypatch.setattr(meanwhile, "free_memory", lambda: free)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with Client("run", store=store) as client:
        client.save({"ones": torch.ones(STATE_BYTES // 4)}, step=1)
    stop_daemons(store)
    before = lazily_free()

    def slow_start(*arguments, start=finder._start):
        start(*arguments)
        eventually(lambda: lazily_free() - before > touched - STEP // 2)
        time.sleep(0.1)
        assert lazily_free() - before < touched + STEP // 2

    monkeypatch.setattr(finder, "_start", slow_start)
    with Client("run", store=store) as client:
        eventually(lambda: lazily_free() <= before)
        assert client.restore(state := {"ones": None}).step == 1
    assert state["ones"].equal(torch.ones(STATE_BYTES // 4))


def test_a_damaged_commit_does_not_keep_the_client_from_opening(store):
    with Client("run", store=store) as client:
        client.save({"value": 1}, step=1)
        newest = client.save({"value": 2}, step=2).wait()
    stop_daemons(store)
    Path(store, "run", newest.id, "zarr.json").write_text("{")
    with Client("run", store=store) as client:
        assert client.restore({"value": None}).step == 1
