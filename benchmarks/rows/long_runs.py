"""What a job pays at every commit and every step, however long it has run."""

import sys
import threading
import time
from pathlib import Path

import msgspec
import torch.distributed as dist

from benchmarks.measure import Settings
from benchmarks.processes import launch
from benchmarks.table import Table
from ckptd.connection import control
from ckptd.daemon.chores import Chores
from ckptd.format import keys
from ckptd.format.metadata import seal
from ckptd.repository import Repository
from ckptd.repository.retention import Policy
from ckptd_client import Client

_POLICIES = {"no keep_*": Policy(), "keep_last and keep_every": Policy(keep_last=2, keep_every=10)}


def history(settings: Settings) -> Table:
    """a commit and the tidying after it, in a run of 100 snapshots and of 10,000"""
    table, (short, long) = (
        Table("A commit and its tidying, on a store in memory"),
        (100, 200 if settings.quick else 10_000),
    )
    for name, policy in _POLICIES.items():
        for snapshots in short, long:
            _count_commits(table, f"{name}, {snapshots}", policy, snapshots)
        for which in "first", "later":
            table.within("requests", f"{name}, {short}: {which}", 1.05, f"{name}, {long}: {which}")
        table.within("read (kB)", f"{name}, {short}: first", 1.05, f"{name}, {long}: first")
    return table


def _count_commits(table: Table, name: str, policy: Policy, snapshots: int) -> None:
    """An earlier launch has left the run, and a later client has it open too."""
    sys.path.append(str(Path(__file__).parents[2] / "tests"))
    from support.memory import MemoryStore, commit, new_launch, write_part

    def tidy(chores: Chores) -> None:
        chores.committed()
        while chore := chores.due(1):
            chores.do(chore)

    def chores_of(launch: str) -> Chores:
        chores = Chores(repository, "run", launch, threading.Condition(), sys.exit, tuple)
        chores.policy, chores.lineage = policy, "line"
        return chores

    repository = Repository(store := MemoryStore())
    first = commit(earlier := new_launch(repository), 1, 10)
    for count in range(2, snapshots):
        old = msgspec.structs.replace(first, id=earlier.id(count), step=10 * count)
        store.write(keys.commit_key("run", old.id), seal(old, group=True))
    commit(earlier, snapshots, 10 * snapshots)
    tidy(chores_of(earlier.launch))
    saves, _ = new_launch(repository), new_launch(repository)
    chores = chores_of(saves.launch)
    for count in range(1, 7):
        part, began = write_part(saves, count, count), time.process_time()
        store.requests.clear()
        store.bytes_read = 0
        commit(saves, count, count, part)
        tidy(chores)
        if count in (1, 6):
            who = f"{name}: {'first' if count == 1 else 'later'}"
            table.add(who, "requests", store.requests.total())
            table.add(who, "of them, listings", store.requests["LIST"])
            table.add(who, "read (kB)", store.bytes_read / 1e3)
            table.add(who, "CPU (ms)", 1e3 * (time.process_time() - began))


def should_stop(settings: Settings) -> Table:
    """a call of should_stop on 2 ranks"""
    try:
        table = launch(_time_calls, settings, ranks=2)
    finally:
        for address in control.running(str(settings.root / "store")):
            control.stop(address, 30)
    table.at_most("a call, on average", table.median("ckptd", "later calls (µs)"), 200, " µs")
    return table


def _time_calls(settings: Settings) -> Table:
    table = Table("should_stop on 2 ranks, with a pause of 1 ms between calls")
    with Client("run", store=settings.root / "store") as client:
        seconds = []
        for _ in range(100 if settings.quick else 3000):
            began = time.perf_counter()
            client.should_stop()
            seconds.append(time.perf_counter() - began)
            time.sleep(0.001)
        dist.barrier()
    table.add("ckptd", "the first call (ms)", 1e3 * seconds[0])
    table.add("ckptd", "later calls (µs)", 1e6 * sum(seconds[1:]) / len(seconds[1:]))
    return table
