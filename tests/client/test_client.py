"""Trainers that exit, are killed or interrupted, or leave a client open."""

import errno
import gc
import inspect
import itertools
import os
import subprocess
import sys
import threading

import psutil
import pytest
import torch

import ckptd
import ckptd_client
from ckptd import SaveError
from ckptd_client import Client, load
from support.daemons import daemon_of
from support.disk import Disk
from support.jobs import PATIENCE, Job, die, eventually, run_alone
from support.states import assert_same, frozen_copy, train, trained
from support.steps import debris_in, resumed_step, state_at, steps_in, whole_steps

SCRIPT = """
import sys, torch
from ckptd_client import Client

weight = torch.nn.Parameter(torch.ones(1 << 20))
weight.grad = torch.ones(1 << 20)
optimizer = torch.optim.AdamW([weight])
optimizer.step()
for run, address in zip(["good", "bad"], sys.argv[1:]):
    Client(run, address=address).save({"weight": weight, "optimizer": optimizer}, step=1)
"""


def test_a_script_that_ends_without_close_gets_its_commit_or_exits_with_1(tmp_path, store, serve):
    good, disk = serve(store).address, Disk(tmp_path / "disk")
    with disk.daemon(str(tmp_path / "full")) as bad, disk.failing(errno.ENOSPC, ["write"]):
        ended = subprocess.run([sys.executable, "-c", SCRIPT, good, bad], capture_output=True, text=True)
    assert ended.returncode == 1, ended.stderr
    assert "of run 'bad' was not committed" in ended.stderr and "No space left on device" in ended.stderr
    assert "'good'" not in ended.stderr
    assert load("good", store=store)["optimizer"]["state"]
    assert steps_in(str(tmp_path / "full"), "bad") == []


def save_and_return(rank, address):
    Client("run", address=address).save(trained(width=768), step=1)


def test_a_forked_worker_that_ends_without_close_is_no_different(tmp_path, store):
    disk = Disk(tmp_path / "disk")
    with disk.daemon(store) as address:
        run_alone(save_and_return, address)
        assert steps_in(store) == [1]
        with disk.failing(errno.ENOSPC, ["write"]), Job(save_and_return, None, address) as job:
            job.processes[0].join(PATIENCE)
            assert job.processes[0].exitcode == 1
            assert "No space left on device" in job.output()


def test_a_failed_save_is_raised_once_and_never_hides_the_users_own_error(tmp_path):
    store, disk = f"{tmp_path}/not UTF-8 \udcff", Disk(tmp_path / "disk")
    with disk.daemon(store) as address:
        with Client("run", address=address) as client:
            with disk.failing(errno.ENOSPC, ["write"]):
                eventually(client.save(state_at(1), step=1).done)
            with pytest.raises(SaveError, match=r"step 1 .*No space left"):
                client.save(state_at(2), step=2)
        assert whole_steps(store) == [2]

        with disk.failing(errno.ENOSPC, ["write"]):
            with pytest.raises(SaveError, match="step 3"), Client("run", address=address) as client:
                client.save(state_at(3), step=3)
            with pytest.raises(ZeroDivisionError) as raised, Client("run", address=address) as client:
                client.save(state_at(4), step=4)
                raise ZeroDivisionError
        assert "step 4" in raised.value.__notes__[0]


def stage_and_die(rank, store, step):
    Client("run", store=store).save(state_at(step), step=step).wait_staged()
    die()


def test_a_restart_waits_for_the_save_that_a_killed_trainer_had_staged(s3_url, s3_proxy):
    stall = s3_proxy.inject("stall", "PUT", r"int64/c\.0", times=None)
    run_alone(stage_and_die, s3_url, 7)
    eventually(lambda: stall.hits)
    with Client("run", store=s3_url) as client:
        assert steps_in(s3_url) == []
        threading.Timer(0.3, s3_proxy.heal).start()
        assert resumed_step(client) == 7


class Interrupter:
    """A profile hook that raises KeyboardInterrupt on the `at`-th entry to one of ckptd's functions, which is one of
    the places where Python handles a signal."""

    roots = tuple(os.path.dirname(package.__file__) for package in (ckptd, ckptd_client))

    def __init__(self, at):
        self.at, self.seen = at, set()

    def __call__(self, frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(self.roots):
            self.seen.add((frame.f_code, frame.f_back.f_code, frame.f_back.f_lineno))
            # Python drops an exception that is raised in a generator which is being discarded.
            if len(self.seen) > self.at and not frame.f_code.co_flags & inspect.CO_GENERATOR:
                raise KeyboardInterrupt


def test_ctrl_c_anywhere_in_save_leaves_the_client_and_the_optimizer_usable(store, serve):
    daemon, state, expected = serve(store), trained(width=768), {}
    with Client("run", address=daemon.address, keep_last=2) as client:
        client.save(state, step=0).wait()
        for point in itertools.count():
            expected = {2 * point + 1: frozen_copy(state)}
            sys.setprofile(Interrupter(point))
            try:
                client.save(state, step=2 * point + 1)
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.setprofile(None)
            train(state["model"], state["optimizer"])
            client.wait()
            eventually(lambda: daemon.status().busy_bytes == 0)  # slots that are being warmed count too
            if steps_in(store)[-1] in expected:
                check_saved(store, expected[2 * point + 1])
        client.wait()
        check_saved(store, expected[2 * point + 1])
    assert point > 40
    assert debris_in(store) == []


def check_saved(store, expected):
    state = trained(width=768, steps=0)
    ckptd_client.load_into(state, "run", store=store)
    assert_same(frozen_copy(state), expected)


def test_a_notebook_cell_that_left_a_client_open_can_be_run_again(store, serve):
    serve(store)
    state = trained(width=768)
    for run in range(6):
        client = Client("run", store=store, keep_last=1)
        resumed = client.restore(state)
        assert (resumed.step if resumed else 0) == run
        train(state["model"], state["optimizer"])
        client.save(state, step=run + 1)
    client.close()
    assert steps_in(store) == [6]
    Client("run", store=store).close()
    eventually(lambda: not daemon_of(store).clients)


def save_often(rank, store):
    def measure():
        client.wait()
        processes = psutil.Process(), psutil.Process(daemon_of(store).pid)
        return [(each.memory_info().rss - each.memory_info().shared, each.num_fds()) for each in processes]

    gc.disable()
    state, handles, usage = trained(width=512), [], []
    with Client("run", store=store, keep_last=2) as client:
        for step in range(200):
            state["fresh"] = torch.full((1 << 18,), step)
            handles.append(client.save(state, step=step))
            if step in (49, 199):
                usage.append(measure())
        return usage, daemon_of(store).slot_bytes, handles[-1].wait().bytes


def test_memory_and_descriptors_stay_flat_with_the_collector_off_and_the_handles_kept(store):
    (warm, last), slot_bytes, snapshot_bytes = run_alone(save_often, store)
    for (memory, descriptors), (memory_later, descriptors_later) in zip(warm, last, strict=True):
        assert memory_later - memory < 8 * snapshot_bytes, "150 saves must not leave a copy each"
        assert descriptors_later <= descriptors + 8
    assert slot_bytes <= 4.1 * snapshot_bytes
