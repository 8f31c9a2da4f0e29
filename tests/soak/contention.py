"""Four jobs on one daemon whose budget holds none of their states whole.

No job may stop until every one has made its saves, so the quick ones compete to the end. Now and then a job is
frozen, perhaps with slots in hand, and the others must carry on without it.
"""

import contextlib
import os
import random
import time
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist

from ckptd.connection import control
from ckptd.ipc.addresses import Address
from ckptd_client import Client
from support.daemons import frozen
from support.jobs import Job
from tests.soak.journal import Journal
from tests.soak.site import Site
from tests.soak.trainee import DEFERRED, Trainee

_BUDGET = 2 << 20
_JOBS = {"large": (None, DEFERRED), "small": (None, 420), "pair": (2, DEFERRED), "trio": (3, 500)}
"""The world size and width of each."""


def train(rank: int, run: str, address: str, width: int, journal: Journal, stop: Path, seed: float) -> None:
    rng, trainee, step = random.Random(seed), Trainee(width, own=True), 0
    with Client(run, address=address, keep_last=2) as client:
        while not _on_any_rank(stop.exists()):
            step += 1
            trainee.set((0, step))
            pending = client.save(trainee.state, step=step)
            if rng.random() < 0.1:
                pending.wait()
                trainee.set((0, 0))
                began = time.monotonic()
                client.restore(trainee.state)
                journal.write("restored", seconds=time.monotonic() - began)
                assert trainee.holds((0, step))
            if rank == 0:
                journal.write("saved", run=run)
        trainee.set((0, 0))
        client.restore(trainee.state)
        assert trainee.holds((0, step))


def _on_any_rank(condition: bool) -> bool:
    votes = torch.tensor(int(condition))
    if dist.is_initialized():
        dist.all_reduce(votes)
    return bool(votes)


def _resident_slots(pid: int) -> int:
    """What the kernel says that the daemon's shared memory takes."""
    blocks = {}  # by inode, since the daemon opens an arena a second time to lend it to a reader
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "ckptd-slots" in os.readlink(link):
                status = link.stat()
                blocks[status.st_ino] = status.st_blocks
    return 512 * sum(blocks.values())


def run(site: Site, rng: random.Random, count: int) -> None:
    journal, stop, figures = Journal(site.folder / "journal"), site.folder / "stop", site.figures
    daemon, address = site.serve(site.store("shared"), "shared", _BUDGET)
    with daemon, contextlib.ExitStack() as stack:
        jobs = {
            name: stack.enter_context(Job(train, size, name, address, width, journal, stop, rng.random()))
            for name, (size, width) in _JOBS.items()
        }

        def saves() -> Counter[str]:
            return Counter(entry["run"] for entry in journal.read("saved"))

        def each_saves(names: set[str], more: int) -> bool:
            before = saves()

            def reached() -> bool:
                # One sum of many files can count a slot both before and after it has moved, but not twice running.
                resident = min(_resident_slots(daemon.processes[0].pid) for _ in range(3))
                figures["most bytes in slots"] = max(figures["most bytes in slots"], resident)
                time.sleep(0.03)
                now = saves()
                return all(now[name] >= before[name] + more for name in names)

            if not (done := site.comes_true(reached)):
                site.fault(f"not all of {names} moved on from {before}:\n{control.status(Address.parse(address))}")
            return done

        while min(saves()[name] for name in jobs) < count and each_saves(set(jobs), min(count, 5)):
            sleeper = rng.choice(sorted(jobs))
            with frozen(rng.choice(jobs[sleeper].processes).pid):
                figures["freezes"] += 1
                if not each_saves(set(jobs) - {sleeper}, 2):
                    break
        stop.touch()
        for name, job in jobs.items():
            try:
                job.results()
            except AssertionError as error:
                site.fault(f"{name}: {error}")
        site.comes_true(lambda: not control.status(Address.parse(address)).clients)
        status = control.status(Address.parse(address))
        figures["longest restore in seconds"] = round(max([0, *(e["seconds"] for e in journal.read("restored"))]))
        if figures["longest restore in seconds"] > site.patience / 2:
            site.fault(f"a restore was starved for {figures['longest restore in seconds']} s")
        figures.update({"budget": _BUDGET, "commits": status.commits})
        figures.update({f"saves of {name!r}": number for name, number in sorted(saves().items())})
        if status.failures or status.busy_bytes or status.commits != saves().total():
            site.fault(f"{saves().total()} saves were made, and the daemon says:\n{status}")
        if figures["most bytes in slots"] > _BUDGET:
            site.fault(f"slots took {figures['most bytes in slots']} bytes")
