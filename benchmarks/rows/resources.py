"""Memory, the daemon's own costs, and growth with size."""

import contextlib
import dataclasses
import json
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import ckptd_client
from benchmarks import models
from benchmarks.jobs import Job, Shape
from benchmarks.measure import DURABLE, RESTORE, Settings, compare, now, timed
from benchmarks.ours import RUN, Ckptd, Daemon, command, stop_all
from benchmarks.processes import launch
from benchmarks.table import Table

_PEAK = "peak (MB)"


class _Bounded(Ckptd):
    budget = 2 << 30


def _resident(pid: int, *kinds: str) -> float:
    """Megabytes of a process's memory. Slots are `RssShmem`, and the heap and tensors are `RssAnon`."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return sum(int(status[kind].split()[0]) for kind in kinds) * 1024 / 1e6


@contextlib.contextmanager
def _watching(table: Table, contender: Ckptd, phase: str, allowed: float) -> Iterator[None]:
    """Record the trainer's peak beyond the `allowed` megabytes, and the daemon's beyond its budget."""
    trainer, daemon = [], []
    done, pid = threading.Event(), contender.process.pid

    def sample() -> None:
        trainer.append(_resident(os.getpid(), "RssAnon") - allowed)
        excess_slots = max(0, _resident(pid, "RssShmem") - _Bounded.budget / 1e6)
        daemon.append(_resident(pid, "RssAnon", "RssFile") + excess_slots)

    def watch() -> None:
        while not done.wait(0.002):
            sample()

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    sample()
    table.add(f"trainer, {phase}", _PEAK, max(trainer))
    table.add(f"daemon, {phase}", _PEAK, max(daemon))


def memory(settings: Settings) -> Table:
    """the trainer's memory beyond its state and the slots, and the daemon's beyond its budget"""
    table = Table("GPT-2: memory beyond the live state and a budget of 2 GiB")
    table.merge(launch(_memory_to_save, settings, crash=True))
    table.merge(launch(_memory_to_restore, settings, "warm"))
    stop_all(settings.root)
    table.merge(launch(_memory_to_restore, settings, "cold"))
    for who in table.samples:
        bound = 200 if who.startswith("daemon") else 100 if who.endswith("saving") else 256
        table.at_most(who, table.median(who, _PEAK), bound, " MB")
    return table


def _memory_to_save(settings: Settings) -> Table:
    table, job = Table(""), Job(models.GPT2(settings.quick))
    job.change()
    live = _resident(os.getpid(), "RssAnon")
    with _watching(table, contender := _Bounded(settings.root, job), "saving", live):
        for step in settings.steps:
            job.change()
            contender.save(step)()
    return table


def _memory_to_restore(settings: Settings, cache: str) -> Table:
    # No optimizer state is ever made here, since the allocator would keep some of it and so hide the restore's use.
    table, job = Table(""), Job(models.GPT2(settings.quick), filled=False)
    live = _resident(os.getpid(), "RssAnon") + 2 * job.bytes / 1e6
    with (
        contextlib.closing(_Bounded(settings.root, job)) as contender,
        _watching(table, contender, f"restoring {cache}", live),
    ):
        contender.load(settings.steps[-1])
    return table


def daemon(settings: Settings) -> Table:
    """the daemon's start, idle CPU and memory over 1,000 saves; ckptd ls"""
    saves, idle_seconds = (20, 0.5) if settings.quick else (1000, 5)
    table = Table(f"The daemon, and a run of {saves:,} snapshots")
    started = Daemon(str(settings.root / "started"), settings.root / "started")
    for step in settings.steps:
        start = now()
        with ckptd_client.Client(RUN, store=started.store):
            elapsed = now() - start
        started.stop()
        if step > 1:
            table.add("a client starts a daemon", "time (ms)", elapsed)
    table.at_most("a client starts a daemon", table.median("a client starts a daemon", "time (ms)"), 1000, " ms")

    class KeepingAll(Ckptd):
        keep_last = None

    early, late = f"after {saves // 10:,} saves", f"after {saves:,} saves"
    with contextlib.closing(KeepingAll(settings.root, Job(models.flat(16, 1024)))) as contender:
        for step in range(1, saves + 1):
            contender.job.change()
            contender.save(step)()
            if step in (saves // 10, saves):
                when = early if step < saves else late
                table.add(when, "daemon (MB)", _resident(contender.process.pid, "RssAnon"))
                listing = "ls", RUN, "--store", contender.folder, "--json"
                if len(json.loads(command(*listing))) != step:
                    raise RuntimeError(f"ckptd ls does not list {step} snapshots")
                for _ in range(settings.rounds):
                    table.add(when, "ckptd ls (ms)", timed(command, *listing))
        time.sleep(idle_seconds)
        before = sum(contender.process.cpu_times()[:2])
        time.sleep(idle_seconds)
        idle = (sum(contender.process.cpu_times()[:2]) - before) / idle_seconds
    table.at_most("the idle daemon's use of a core", 100 * idle, 0.5, "%")
    table.within("daemon (MB)", early, 1.1, late)
    table.within("ckptd ls (ms)", early, 10, late)
    table.at_most(f"ckptd ls {late}", table.median(late, "ckptd ls (ms)"), 500, " ms")
    return table


def growth(settings: Settings) -> Table:
    """ten times the bytes, and ten times the tensors"""
    scale = 100 if settings.quick else 1
    shapes = {
        "bytes": (50, 250_000 // scale),
        "10x bytes": (50, 2_500_000 // scale),
        "tensors": (500 // scale, 16),
        "10x tensors": (5000 // scale, 16),
    }
    table = Table("Growth, from 150 MB and from 2,000 tensors" if scale == 1 else "Growth")
    for name, shape in shapes.items():
        root = settings.root / name
        root.mkdir()
        own = dataclasses.replace(settings, root=root)
        alone = compare("", own, [Ckptd], Shape(models.flat, shape), cases=["warm"], limits=False)
        table.samples[name] = alone.samples[Ckptd.name]
    for name in "bytes", "tensors":
        for metric in DURABLE, RESTORE:
            table.within(metric, name, 12, f"10x {name}")
    return table
