"""What the daemon's log and metrics say of each save."""

import json
import re
import time
import urllib.request
from pathlib import Path

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

import ckptd
from ckptd_client import Client
from support.daemons import events, tcp_listeners
from support.jobs import eventually
from support.ports import free_port


def test_each_save_is_one_line_in_the_log_and_counts_in_the_metrics(store, serve):
    port = free_port()
    daemon = serve(store, "--metrics", str(port), "--budget", "64m")
    began = time.time()
    with Client("läuft", address=daemon.address, keep_last=1) as client:
        snapshots = [client.save({"x": torch.ones(5000) * step}, step=step).wait() for step in (1, 2)]
        with pytest.raises(ckptd.UnsupportedError):
            client.save({"x": {'\n{"event": "committed"}\n': object()}}, step=3)
        eventually(lambda: events(daemon, "failed"))
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}") as page:
            families = list(text_string_to_metric_families(page.read().decode()))
    assert [(e["run"], e["id"], e["step"], e["bytes"], e["healthy"]) for e in events(daemon, "committed")] == [
        ("läuft", snapshot.id, snapshot.step, snapshot.bytes, True) for snapshot in snapshots
    ]
    assert [json.loads(line)["level"] for line in daemon.log().splitlines()] == ["info"] * 3 + ["error"]

    metrics = {sample.name: sample.value for family in families for sample in family.samples}
    assert (metrics["ckptd_commits_total"], metrics["ckptd_failures_total"], metrics["ckptd_clients"]) == (2, 1, 1)
    assert metrics["ckptd_written_bytes_total"] > 40000 and metrics["ckptd_saves_in_flight"] == 0
    assert metrics["process_resident_memory_bytes"] > 0
    assert {ip for ip, _ in tcp_listeners(daemon)} == {"127.0.0.1"}
    manual = (Path(__file__).parents[2] / "docs/daemon.md").read_text()
    assert [name for name in metrics if name.startswith("ckptd_") and f"`{name}`" not in manual] == []

    assert {s.labels["run"] for f in families for s in f.samples if s.name.startswith("ckptd_run_")} == {"läuft"}
    assert (metrics["ckptd_run_last_commit_step"], metrics["ckptd_run_closed"]) == (2, 0)
    assert began < metrics["ckptd_run_last_commit_timestamp_seconds"] < time.time()
    assert 0 < metrics["ckptd_run_last_commit_duration_seconds"] < time.time() - began
    assert 0 < metrics["ckptd_run_idle_seconds"] < time.time() - began
    alerted = set(re.findall(r"ckptd_\w+", (Path(__file__).parents[2] / "deploy/alerts.yaml").read_text()))
    assert "ckptd_run_idle_seconds" in alerted and alerted <= metrics.keys()
