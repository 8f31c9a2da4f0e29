"""`serve`, `status` and `stop`."""

import json
import os
import signal
import socket
import subprocess
import sys
import urllib.request

import pytest
import torch

from ckptd.connection import channel, control
from ckptd_client import Client
from support.cli import ckptd
from support.daemons import frozen
from support.jobs import Job, eventually


def test_serve_takes_flags_over_variables_and_reports_when_it_is_ready(store, runtime_dir):
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
    settings = {"NOTIFY_SOCKET": f"{runtime_dir}/notify", "CKPTD_BUDGET": "4MiB", "CKPTD_METRICS": str(port)}
    command = [sys.executable, "-m", "ckptd", "serve", "--budget", "8MiB"]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(settings["NOTIFY_SOCKET"])
        manager.settimeout(60)
        daemon = subprocess.Popen(command, env=os.environ | settings | {"CKPTD_STORE": store}, stderr=subprocess.PIPE)
        assert manager.recv(100) == b"READY=1"
    (status,) = ckptd("status", "--json", store=store).json
    assert (status["pid"], status["store"], status["budget_bytes"]) == (daemon.pid, store, 8 << 20)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}") as page:
        assert b"ckptd_budget_bytes" in page.read()
    assert status["address"] in ckptd("stop", store=store).out
    assert [json.loads(line)["event"] for line in daemon.communicate()[1].splitlines()][-1] == "stopped"
    assert daemon.returncode == 0
    ckptd("status", "--address", status["address"], code=5)
    assert "no daemon" in ckptd("stop", store=store).err


@pytest.mark.parametrize(
    "words", ["--budget lots", "--drain soon", "--metrics 70000", "--metrics ::1", "--address localhost:80"]
)
def test_serve_refuses_a_bad_setting(words, store):
    assert words.split()[1] in ckptd("serve", *words.split(), store=store, code=2).err


def _rank_one_lags(rank, store):
    with Client("job", store=store) as client:
        if rank == 0:
            client.save({"x": torch.ones(4)}, step=7)
        signal.pause()


def test_status_shows_clients_and_the_ranks_that_a_save_awaits(store, serve, monkeypatch):
    daemon = serve(store)
    with Job(_rank_one_lags, 2, store) as job:
        eventually(lambda: [list(save.awaited) for save in daemon.status().saves] == [[1]])
        monkeypatch.setenv("CKPTD_ADDRESS", daemon.address)
        (status,) = ckptd("status", "--json").json
        assert sorted(client["pid"] for client in status["clients"]) == sorted(p.pid for p in job.processes)
        assert (status["saves"][0]["step"], status["saves"][0]["awaited"]) == (7, [1])
        text = ckptd("status").out
        assert "job, ranks 0-1" in text and "step 7" in text and "awaiting rank 1" in text
        ckptd("status", store=f"{store}-other", code=5)


def test_watch_gives_throughput_outlives_the_daemon_and_ends_on_ctrl_c(store, serve):
    daemon = serve(store)
    command = [sys.executable, "-m", "ckptd", "status", "--store", store, "--watch", "--json", "--interval", "50ms"]
    # A test runner that was started in the background ignores SIGINT, and its children would too.
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    watcher = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    signal.signal(signal.SIGINT, usual)
    try:
        reports = map(json.loads, watcher.stdout)
        assert next(reports)[0]["commits"] == 0
        with Client("job", store=store) as client:
            client.save({"x": torch.ones(1000)}, step=1)
        assert next(report for report in reports if report[0]["written_bytes"])[0]["written_bytes_per_second"] > 0
        daemon.kill()
        assert [] in reports
        watcher.send_signal(signal.SIGINT)
        assert b"Traceback" not in watcher.communicate()[1] and watcher.returncode == 130
    finally:
        watcher.kill()


@pytest.mark.parametrize("command", ["status", "stop"])
def test_a_frozen_daemon_is_said_not_to_answer(store, serve, monkeypatch, command):
    monkeypatch.setattr(channel, "_FIRST_ATTEMPT", 0.1)
    monkeypatch.setattr(control, "_ANSWER_PATIENCE", 0.5)
    daemon = serve(store)
    with frozen(daemon.process.pid):
        assert "did not answer for 0.5 s" in ckptd(command, "--address", daemon.address, code=5).err
