"""What `status` prints, once or again and again."""

import json
import signal
import subprocess
import sys

import torch

from ckptd_client import Client
from support.cli import ckptd
from support.jobs import Job, eventually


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
