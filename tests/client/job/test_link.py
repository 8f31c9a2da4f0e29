"""Daemons that die or freeze under a client, and a close that is cut short."""

import contextlib
import os
import signal
import threading
import time

import psutil
import pytest
import torch

from ckptd import DaemonError, SaveError
from ckptd_client import Client, load
from support.daemons import daemon_of, frozen
from support.jobs import SHORT, await_blocked, eventually, run_ranks
from support.states import assert_same
from support.steps import debris_in, repository_of, resumed_step, state_at, whole_steps


def test_the_next_save_starts_another_daemon_after_a_kill(store):
    with Client("run", store=store, keep_last=5) as client:
        client.save(state_at(1), step=1).wait()
        client.wait()
        first = daemon_of(store).pid
        os.kill(first, signal.SIGKILL)
        with contextlib.suppress(psutil.NoSuchProcess):
            eventually(lambda: (psutil.Process(first).status(), psutil.Process(first).num_threads()) == ("zombie", 1))
        client.save(state_at(2), step=2).wait()
        assert daemon_of(store).pid != first
        assert resumed_step(client) == 2
    assert whole_steps(store) == [1, 2]


def test_saves_in_a_killed_daemon_are_reported_and_the_client_reconnects(s3_url, s3_proxy, serve):
    daemon = serve(s3_url, name="fixed")
    with Client("run", address=daemon.address) as client:
        client.save(state_at(1), step=1).wait()
        client.wait()
        # The commit of step 2 lands, but the daemon is held before it can say so.
        held = s3_proxy.inject("stall", "LIST", ".launches", skip=1)
        landed, lost = (client.save(state_at(step), step=step) for step in (2, 3))
        lost.wait_staged()
        eventually(lambda: held.hits)
        client.report(1, {"loss": 0.5})
        daemon.kill()
        assert landed.wait().step == 2

        serve(s3_url, name="fixed")
        with pytest.raises(SaveError, match=f"step 3 .* the daemon at {daemon.address} went away"):
            client.save(state_at(4), step=4)
    assert repository_of(s3_url).history("run").snapshots[0].metrics == {"loss": 0.5}
    assert (whole_steps(s3_url), debris_in(s3_url)) == ([1, 2, 4], [])


def test_a_frozen_daemon_is_named_within_the_timeout_and_works_once_it_thaws(store, serve):
    daemon = serve(store)
    Client("run", address=daemon.address).close()
    with Client("run", address=daemon.address, timeout=SHORT) as client:
        with frozen(daemon.process.pid):
            with pytest.raises(DaemonError, match=f"the daemon at {daemon.address} did not answer for {SHORT} s"):
                client.save(state_at(1), step=1)
            with pytest.raises(DaemonError, match="did not answer"):
                Client("other", address=daemon.address, timeout=0.2)
        client.save(state_at(2), step=2)
    assert (whole_steps(store), debris_in(store)) == ([2], [])
    eventually(lambda: daemon.status().busy_bytes == 0)


def test_close_does_not_hang_on_a_daemon_that_froze_with_a_save(s3_url, s3_proxy, serve):
    daemon = serve(s3_url)
    Client("run", address=daemon.address).close()
    client = Client("run", address=daemon.address, timeout=SHORT)
    s3_proxy.inject("stall", "PUT", r"c\.0", times=None)
    client.save(state_at(1), step=1).wait_staged()
    with frozen(daemon.process.pid), pytest.raises(SaveError, match=f"step 1 .* {daemon.address} did not answer"):
        client.close()


def interrupted_while_closing(rank, store, interrupted):
    os.environ["CKPTD_BUDGET"] = f"{8 + rank}MiB"  # so that each rank starts a daemon of its own
    client = Client("run", store=store)
    if rank:
        eventually(interrupted.exists)
        time.sleep(1.5)  # for a failure record to take effect, if there were one
        client.save({"own": torch.ones(4)}, step=1).wait()
        return
    client.save({"own": torch.zeros(4)}, step=1).wait_staged()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=lambda: (await_blocked(Client.close), os.kill(os.getpid(), signal.SIGINT))).start()
    with pytest.raises(KeyboardInterrupt):
        client.close()
    interrupted.touch()
    time.sleep(0.5)  # for the watcher thread to see the socket close


def test_an_interrupted_close_leaves_its_staged_part_to_be_committed(store, tmp_path):
    run_ranks(interrupted_while_closing, 2, store, tmp_path / "interrupted")
    assert_same(load("run@1", store=store, rank=0), {"own": torch.zeros(4)})
