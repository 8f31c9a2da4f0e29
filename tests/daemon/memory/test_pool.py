"""Slots stay within the budget and what is free, whatever slow ranks, kills and forks do."""

import os
import random
import resource
import threading
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from ckptd import DaemonError
from ckptd.daemon.memory import pool
from ckptd.daemon.server import Settings, serve
from ckptd.format.shard import HEADER
from ckptd.ipc.addresses import Address
from ckptd_client import Client, load
from ckptd_client.save.copier import Copier
from support.daemons import daemon_of, descriptors_of
from support.jobs import PATIENCE, Job, die, eventually, run_alone, run_ranks
from support.states import assert_same, frozen_copy, train, trained


@pytest.mark.parametrize("overlap", ["none", "optimizer", "all"])
def test_a_state_larger_than_the_budget_streams_through_it(store, monkeypatch, overlap):
    monkeypatch.setenv("CKPTD_BUDGET", "4MiB")
    state = trained(width=1200) | {"strided": torch.randn(1500, 1500).t()}
    with Client("run", store=store, overlap=overlap) as client:
        for step in 1, 2:
            train(state["model"], state["optimizer"])
            expected = frozen_copy(state)
            pending = client.save(state, step=step)
        train(state["model"], state["optimizer"])
        assert pending.wait().bytes > 6 * daemon_of(store).slot_bytes
        fresh = trained(1, width=1200, steps=0) | {"strided": None}
        assert client.restore(fresh).step == 2
    assert_same(frozen_copy(fresh), expected)


def killed_once_staged(rank, store):
    state = trained(width=1024)
    Client("run", store=store).save(state, step=5).wait_staged()
    die()


def test_a_trainer_that_is_killed_after_staging_gets_its_commit(store):
    run_alone(killed_once_staged, store)
    eventually(lambda: daemon_of(store).commits)
    assert_same(load("run@5", store=store), frozen_copy(trained(width=1024)))


def killed_while_copying(rank, store):
    copy, calls = Copier.copy, []
    Copier.copy = lambda *args: die() if len(calls) == 3 else calls.append(copy(*args))
    Client("run", store=store).save({"weights": torch.ones(8 << 20)}, step=1)


def test_trainers_that_are_killed_while_copying_leak_nothing_and_commit_nothing(store, monkeypatch):
    monkeypatch.setenv("CKPTD_BUDGET", "16MiB")
    descriptors = []
    for failures in range(1, 6):
        run_alone(killed_while_copying, store)
        eventually(lambda: (s := daemon_of(store)).failures == failures and not s.busy_bytes)  # noqa: B023
        descriptors.append(sum("memfd" in path for path in descriptors_of(daemon_of(store).pid).values()))
    assert descriptors == [1] * 5
    with Client("run", store=store) as client:
        assert client.restore({}) is None
        assert client.save({"weights": torch.ones(8 << 20)}, step=1).wait().step == 1


def with_few_descriptors(rank, store):
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    state = {"tensors": {f"t{index}": torch.full((3,), index) for index in range(5000)}}
    with Client("run", store=store) as client:
        client.save(state, step=1)
        back = {"tensors": None}
        client.restore(back)
    assert_same(back, state)


def test_thousands_of_tensors_take_few_descriptors_and_few_files(store):
    run_alone(with_few_descriptors, store)
    (snapshot,) = Path(store, "run").glob("0*")
    assert sum(path.is_file() for path in snapshot.rglob("*")) == 4


def saving_while_reducing(rank, store, steps):
    pauses, total = random.Random(rank), torch.zeros(1)
    state = {"weights": torch.zeros(1 << 20), "own": torch.zeros(10)}
    client = Client("run", store=store)
    for step in range(steps):
        dist.all_reduce(total)
        for tensor in state.values():
            tensor.fill_(step)
        time.sleep(pauses.random() * 0.02 * rank)
        pending = client.save(state, step=step)
        dist.all_reduce(total)
    dist.destroy_process_group()
    assert pending.wait().step == steps - 1
    client.close()


def test_each_snapshot_holds_one_step_when_ranks_outrun_a_small_budget(store, monkeypatch):
    monkeypatch.setenv("CKPTD_BUDGET", "6MiB")
    run_ranks(saving_while_reducing, 2, store, 15)
    for step in range(15):
        saved = load(f"run@{step}", store=store)
        assert {float(value) for tensor in saved.values() for value in tensor.unique()} == {step}


def leaving_a_child_behind(rank, store, note):
    Client("run", store=store).save(trained(), step=1).wait()
    if not os.fork():
        Path(note).write_text(str(os.getpid()))  # now that its fork handlers have run
        time.sleep(2 * PATIENCE)
        os._exit(0)
    die()


def test_a_child_neither_hides_its_parents_death_nor_holds_its_slots(store, tmp_path):
    with Job(leaving_a_child_behind, None, store, tmp_path / "child"):
        child = psutil.Process(
            int(eventually(lambda: (tmp_path / "child").exists() and (tmp_path / "child").read_text()))
        )
        try:
            eventually(lambda: not daemon_of(store).clients)
            held = descriptors_of(child.pid).values()
            assert "ckptd-slots" not in Path(f"/proc/{child.pid}/maps").read_text() + "".join(held)
        finally:
            child.kill()


def test_slots_are_warm_before_the_first_save(store):
    state = trained(width=1024, steps=0)
    with Client("run", store=store) as client:
        assert client.restore(state) is None
        eventually(lambda: (status := daemon_of(store)).slot_bytes > 12 << 20 and not status.busy_bytes)
        warm = daemon_of(store).slot_bytes
        train(state["model"], state["optimizer"])
        client.save(state, step=1).wait()
        assert daemon_of(store).slot_bytes == warm


MIB = 1 << 20
SLOT = 4 * MIB + HEADER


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
        held = (os.fstat(number) for number, path in descriptors_of(os.getpid()).items() if "memfd" in path)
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
