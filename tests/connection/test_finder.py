"""The daemon that a client starts by itself."""

import contextlib
import json
import os
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch

import ckptd
from ckptd.connection import control
from ckptd.ipc import addresses
from ckptd_client import Client, load
from support.daemons import daemon_of, descriptors_of
from support.jobs import Job, eventually, run_ranks


def _crash_with_the_whole_group(_, store):
    os.setpgid(0, 0)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    _, inheritable = os.pipe()
    os.set_inheritable(inheritable, True)
    Client("crashed", store=store).save({"x": torch.arange(3)}, step=1).wait_staged()
    os.killpg(0, signal.SIGKILL)


def test_it_is_detached_and_idle_and_lingers_only_after_a_crash(store, tmp_path, runtime_dir):
    with Job(_crash_with_the_whole_group, None, store) as job:
        assert job.results() == [None] and job.output() == ""
    eventually(lambda: daemon_of(store).commits)
    daemon, (address,) = psutil.Process(daemon_of(store).pid), control.running(store)
    assert daemon_of(store).private and load("crashed", store=store)["x"].tolist() == [0, 1, 2]
    assert daemon.cwd() == "/" and os.getsid(daemon.pid) != os.getsid(0)
    opened = descriptors_of(daemon.pid)
    assert [opened[number] for number in range(3)] == ["/dev/null", *[f"{address.path}.log"] * 2]
    assert not any(target.startswith("pipe:") for target in opened.values())
    assert not any("torch" in Path(mapping.path).name for mapping in daemon.memory_maps())

    # Neither another run's clean end nor the time that a second daemon takes to exit makes it leave.
    Client("other", store=store).close()
    with Client("run", store=tmp_path / "clean"):
        second = psutil.Process(daemon_of(str(tmp_path / "clean")).pid)
    began, used = time.monotonic(), sum(daemon.cpu_times())
    eventually(lambda: len(list(runtime_dir.glob("*.lock"))) == 1)
    assert sum(daemon.cpu_times()) - used < 0.05 * (time.monotonic() - began)
    with contextlib.suppress(psutil.NoSuchProcess):
        eventually(lambda: second.status() == psutil.STATUS_ZOMBIE)
    assert daemon_of(store).pid == daemon.pid

    daemon.terminate()
    eventually(lambda: {path.suffix for path in runtime_dir.iterdir()} == {".log", ".start"})


def _open_together(rank, store):
    with Client("run", store=store) as client:
        client.save({"rank": rank}, step=1)
        return daemon_of(store).pid


def test_eight_ranks_that_start_at_once_get_one_daemon(store, runtime_dir):
    pids = set(run_ranks(_open_together, 8, store))
    (log,) = runtime_dir.glob("*.log")
    started = [entry["pid"] for entry in map(json.loads, log.read_text().splitlines()) if entry["event"] == "serving"]
    assert started == list(pids) and len(pids) == 1


def test_its_settings_come_from_the_environment_and_their_errors_reach_the_client(store, monkeypatch):
    usual = addresses.private_address(store)
    monkeypatch.setenv("CKPTD_DRAIN", "soon")
    with pytest.raises(ckptd.UsageError, match="'soon' is not a duration"):
        Client("run", store=store)
    monkeypatch.delenv("CKPTD_DRAIN")
    monkeypatch.setenv("CKPTD_BUDGET", "3m")
    with Client("run", store=store):
        assert daemon_of(store).budget_bytes == 3 << 20 and control.running(store) != [usual]
