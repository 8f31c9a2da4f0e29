"""`serve`, `status` and `stop`."""

import json
import os
import socket
import subprocess
import sys
import urllib.request

import pytest

from ckptd.connection import channel, control
from support.cli import ckptd
from support.daemons import frozen
from support.ports import free_port


def test_serve_takes_flags_over_variables_and_reports_when_it_is_ready(store, runtime_dir):
    port = free_port()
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


@pytest.mark.parametrize("command", ["status", "stop"])
def test_a_frozen_daemon_is_said_not_to_answer(store, serve, monkeypatch, command):
    monkeypatch.setattr(channel, "_FIRST_ATTEMPT", 0.1)
    monkeypatch.setattr(control, "_ANSWER_PATIENCE", 0.5)
    daemon = serve(store)
    with frozen(daemon.process.pid):
        assert "did not answer for 0.5 s" in ckptd(command, "--address", daemon.address, code=5).err
