"""Many saves, with the memory, descriptors, threads and mappings of the trainer and its daemon watched.

The trainer also reports late metrics, restores, fails a save and opens new clients, as a long job does.
"""

import contextlib
import gc
import os
import random
from pathlib import Path

import psutil

from ckptd import UnsupportedError
from ckptd.stores import open_store
from ckptd.system.memory import libc
from ckptd_client import Client
from support.daemons import daemon_of
from support.jobs import Job
from tests.soak.site import Site
from tests.soak.trainee import DEFERRED, Trainee

_ROUNDS = 10
_SETTLED = 3
"""Rounds after which the allocators and thread pools have what they need."""
_SLACK = {"KiB of heap": 8192, "descriptors": 4, "threads": 8, "mappings": 48, "KiB of slots": 9216, "objects": 0}
"""Growth that is no leak: gRPC's threads come and go, and a second set of slots is made when saves overlap."""


def measure(pid: int) -> dict[str, int]:
    process, status = psutil.Process(pid), Path(f"/proc/{pid}/status").read_text()
    return {
        "KiB of heap": int(status.partition("RssAnon:")[2].split()[0]),
        "descriptors": process.num_fds(),
        "threads": process.num_threads(),
        "mappings": Path(f"/proc/{pid}/maps").read_text().count("\n"),
    }


def train(_: int, store: str, count: int, seed: float) -> list[dict[str, dict[str, int]]]:
    rng, trainee, samples = random.Random(seed), Trainee(DEFERRED), []
    with Client("run", store=store, keep_last=2) as client:
        for step in range(1, count + 1):
            trainee.set((0, step))
            pending = client.save(trainee.state, step=step, metrics={"loss": rng.random()})
            if step % 10 == 0:
                client.report(step, {"score": rng.random()})
            if rng.random() < 0.05:
                pending.wait()
                trainee.set((0, 0))
                with Client("run", store=store) if rng.random() < 0.5 else contextlib.nullcontext(client) as reader:
                    reader.restore(trainee.state)
                assert trainee.holds((0, step))
            if rng.random() < 0.02:
                with contextlib.suppress(UnsupportedError):
                    client.save({"unsupported": object()}, step=step)
            if step * _ROUNDS % count < _ROUNDS:
                client.wait()
                gc.collect()
                libc().malloc_trim(0)  # what the allocator keeps of freed tensors is no leak
                daemon = daemon_of(store)
                objects = [key for key in open_store(store).walk("run") if "/.launches/" not in key]
                samples.append(
                    {
                        "trainer": measure(os.getpid()),
                        "daemon": measure(daemon.pid) | {"KiB of slots": daemon.slot_bytes >> 10},
                        # Late metrics come and go with their snapshots.
                        "store": {"objects": sum("/.metrics/" not in key for key in objects)},
                    }
                )
    return samples


def run(site: Site, rng: random.Random, count: int) -> None:
    with Job(train, None, site.store("leak"), max(count, _ROUNDS), rng.random()) as job:
        (samples,) = job.results(timeout=2 * site.patience + 5 * count)
    site.figures["saves"] = max(count, _ROUNDS)
    for who, kinds in samples[-1].items():
        for kind, last in kinds.items():
            series = [sample[who][kind] for sample in samples]
            print(f"{who}, {kind}: {' '.join(map(str, series))}")
            if last > max(series[:_SETTLED]) + _SLACK[kind]:
                site.fault(f"the {who}'s {kind} grew from {max(series[:_SETTLED])} to {last}")
