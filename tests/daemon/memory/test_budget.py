"""Slots take only memory that is free, whatever the budget allows."""

import os
import threading
from collections import Counter
from pathlib import Path

import pytest
import torch

from ckptd import DaemonError
from ckptd.daemon.memory import budget, pool
from ckptd.daemon.server import Settings, serve
from ckptd.format.shard import HEADER
from ckptd.ipc.addresses import Address
from ckptd_client import Client, load
from support.daemons import daemon_of
from support.jobs import Job, eventually

MIB = 1 << 20
SLOT = 4 * MIB + HEADER


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        ("0::/job", {"job/memory.max": "max", "job/memory.current": 90 * MIB}, 500),
        ("0::/job", {"job/memory.max": 100 * MIB, "job/memory.current": 90 * MIB}, 10),
        ("0::/job", {"job/memory.high": 80 * MIB, "job/memory.current": 90 * MIB}, 0),
        (
            "0::/job/step",
            {
                "job/step/memory.max": 100 * MIB,
                "job/step/memory.current": 10 * MIB,
                "job/memory.max": 200 * MIB,
                "job/memory.current": 190 * MIB,
                "job/memory.stat": f"file {70 * MIB}\nactive_file {10 * MIB}\ninactive_file {20 * MIB}",
            },
            40,
        ),
        (
            "0::/job",
            {
                "job/memory.max": 100 * MIB,
                "job/memory.current": 100 * MIB,
                "job/memory.stat": f"active_file 0\ninactive_file {MIB}\nshmem {MIB}\nslab_reclaimable {60 * MIB}",
            },
            61,
        ),
        (
            "4:memory:/job",
            {
                "memory/job/memory.limit_in_bytes": 100 * MIB,
                "memory/job/memory.usage_in_bytes": 90 * MIB,
                "memory/job/memory.stat": f"active_file 0\ntotal_active_file {MIB}\ntotal_inactive_file {2 * MIB}",
            },
            13,
        ),
    ],
)
def test_what_is_free_is_the_least_of_the_machine_and_the_cgroups(tmp_path, membership, files, free):
    for name, text in (files | {"cgroup": membership, "meminfo": "MemFree: 1 kB\nMemAvailable: 512000 kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert budget.free_memory(tmp_path / "cgroup", tmp_path, tmp_path / "meminfo") == free * MIB


class Node:
    """A pool under a memory limit, of which others use a part."""

    def __init__(self, monkeypatch, limit, budget, used):
        monkeypatch.setattr(pool, "memory_limit", lambda: limit * MIB)
        monkeypatch.setattr(pool, "free_memory", lambda: (limit - self.used) * MIB - self.pool.total)
        self.used, self.pool = used, pool.Pool(budget * MIB, threading.RLock())
        self.arena = self.pool.attach(0, ("run", 0), lambda _: None)
        self.arena.plan = Counter({SLOT: 100})

    def warmed(self):
        while self.pool.warm(self.arena):
            pass
        return len(self.arena.slots)


@pytest.mark.parametrize(
    ("limit", "budget", "used", "slots"), [(168, 42, 40, 10), (168, 42, 142, 3), (168, 42, 165, 0), (50, 42, 4, 10)]
)
def test_warming_leaves_room_for_the_trainer(monkeypatch, limit, budget, used, slots):
    node = Node(monkeypatch, limit, budget, used)
    assert node.warmed() == slots
    node.pool.detach(node.arena, keep=False)


def test_idle_slots_go_back_when_the_trainer_grows_and_one_is_enough_to_save(monkeypatch):
    node = Node(monkeypatch, 168, 42, 40)
    assert node.warmed() == 10
    for node.used, slots in ((100, 10), (118, 6), (118, 6), (162, 0)):
        node.pool.trim()
        assert len(node.arena.slots) == slots
    (slot,) = node.pool.take(node.arena, [SLOT] * 3)
    assert node.pool.take(node.arena, [SLOT]) == []
    node.pool.give_back(slot)
    node.used = 165
    node.pool.trim()
    with pytest.raises(DaemonError, match=r"needs 4\.0 MiB for a slot, and only 3\.0 MiB"):
        node.pool.take(node.arena, [SLOT])
    node.pool.detach(node.arena, keep=False)


def serve_with_little_free(_, store, path):
    def free():
        held = (os.stat(link) for link in Path("/proc/self/fd").iterdir() if "memfd" in os.path.realpath(link))
        return 24 * MIB - sum(status.st_blocks * 512 for status in held)

    pool.free_memory = free
    serve(Settings(store, Address(path), 1024 * MIB), Path(f"{path}.ready").touch)


def test_a_state_streams_through_what_is_free(store, runtime_dir):
    state = {"weights": torch.randn(16 * MIB)}
    with Job(serve_with_little_free, None, store, str(runtime_dir / "d.sock")):
        eventually((runtime_dir / "d.sock.ready").exists)
        with Client("run", store=store) as client:
            client.restore(state)
            for step in (1, 2):
                client.save(state, step=step).wait()
                assert 0 < daemon_of(store).slot_bytes <= 13 * MIB
    assert torch.equal(load("run", store=store)["weights"], state["weights"])
