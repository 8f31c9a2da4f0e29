"""Each run's last commit, as `status` gives it."""

import os
import time

from ckptd_client import Client
from support.cli import ckptd
from support.jobs import Job, eventually


def _crashes(_, store):
    Client("job", store=store).save({"x": 1}, step=7).wait()
    os._exit(0)


def test_a_run_is_idle_from_its_last_commit_through_a_crash_and_a_restart_until_it_is_closed(store, serve):
    daemon = serve(store)
    with Job(_crashes, None, store) as job:
        job.processes[0].join()
    eventually(lambda: not daemon.status().clients)
    crashed = time.monotonic()
    with Client("job", store=store) as client, Client("new", store=store):
        least = time.monotonic() - crashed
        old, new = ckptd("status", "--json", store=store).json[0]["runs"]
        assert (old["run"], old["last_commit"]["step"], old["closed"]) == ("job", 7, False)
        assert old["idle_seconds"] > least
        assert (new["run"], new["last_commit"], new["closed"]) == ("new", None, False)
        assert "new, no commit for" in ckptd("status", store=store).out
        saving = time.monotonic()
        snapshot = client.save({"x": 2}, step=8).wait()
        run = daemon.status().runs[0]
        assert run.last_commit.id == snapshot.id and run.idle_seconds < time.monotonic() - saving
    eventually(lambda: all(run.closed for run in daemon.status().runs))
    assert "job, step 8 committed at" in ckptd("status", store=store).out
    reopening = time.monotonic()
    with Client("job", store=store):
        run = daemon.status().runs[0]
        assert not run.closed and run.last_commit.step == 8 and run.idle_seconds < time.monotonic() - reopening
