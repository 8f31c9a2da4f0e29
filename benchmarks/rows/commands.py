"""The command line and the readers that need no daemon, with Python's start-up included in each command."""

import contextlib
import shutil
import threading
import time
from pathlib import Path

import psutil

import ckptd
import ckptd_client
from benchmarks import models
from benchmarks.jobs import Job
from benchmarks.limits import Disk
from benchmarks.measure import Settings, settle, timed
from benchmarks.ours import RUN, Daemon, command, stop_all
from benchmarks.table import Table

_SMALL, _LARGE = "6 MB (ms)", "GPT-2 with AdamW (ms)"
_READ, _WRITE = "the disk alone, reading", "the disk alone, reading and writing"
_AVERAGE, _READ_FIVE = "average of 5, weights only", "the disk alone, reading 5 sets of weights"
_VERIFY_FIVE = "verify of 5, weights only"
_MEMORY = "average of 5: peak memory with its daemon, in MB"


def commands(settings: Settings) -> Table:
    """each command, load and open_zarr, on a small and a large snapshot"""
    table = Table("Commands")
    for metric, model in (_SMALL, models.flat(16, 32768)), (_LARGE, models.GPT2(settings.quick)):
        root, job = settings.root / metric.split()[0], Job(model)
        root.mkdir()
        disk = Disk(root, job.bytes)
        for step in settings.steps:
            figures = _turn(root, job, disk) | _average(root / "five", job)
            for who, value in figures.items() if step > 1 else ():
                table.add(who, metric, value)
    table.within(_LARGE, _READ, 2, "verify")
    table.within(_LARGE, _WRITE, 2, "cp")
    table.within(_LARGE, _WRITE, 2, "export, safetensors")
    table.within(_LARGE, _VERIFY_FIVE, 1.5, _AVERAGE)
    table.at_most(_MEMORY, table.median(_MEMORY, _LARGE), 1000, " MB")
    return table


def _turn(root: Path, job: Job, disk: Disk) -> dict[str, float]:
    work = root / "work"
    work.mkdir()
    store, first = str(work / "store"), f"{RUN}@1"
    Daemon(store, work / "store").start()
    with ckptd_client.Client(RUN, store=store) as client:
        for step in 1, 2:
            job.change()
            client.save({"model": job.tensors()}, step=step).wait()
    lines = {
        "status": ["status"],
        "stop": ["stop"],
        "ls": ["ls", RUN],
        "show": ["show", first],
        "verify": ["verify", first],
        "diff": ["diff", first, f"{RUN}@2"],
        "tag": ["tag", first, "kept"],
        "untag": ["untag", f"{RUN}@kept"],
        "cp": ["cp", first, "--to", work / "copy"],
        "export, safetensors": ["export", first, work / "out.safetensors"],
        "export, Zarr": ["export", first, work / "out.zarr"],
        "export, .pt": ["export", first, work / "out.pt"],
        "import, .pt": ["import", work / "out.pt", "imported"],
        "prune": ["prune", RUN, "--keep-last", 1],
        "rm": ["rm", "imported@latest", "--yes"],
    }
    figures = {}
    for who, line in lines.items():
        settle()
        figures[who] = timed(command, *line, "--store", store)
    name = next(iter(job.trainable))
    figures["load"] = timed(lambda: ckptd_client.load(RUN, store=store))
    figures["open_zarr, and a slice"] = timed(lambda: ckptd.open_zarr(RUN, store=store)[f"model/{name}"][:4])
    stop_all(work)
    shutil.rmtree(work)
    disk.clear()
    settle()
    written, figures[_READ] = timed(disk.write), timed(disk.read)
    return figures | {_WRITE: written + figures[_READ]}


def _average(work: Path, job: Job) -> dict[str, float]:
    """The time includes the start of a daemon."""
    work.mkdir()
    store = str(work / "store")
    daemon, line = Daemon(store, work / "store"), ["average", RUN, "--last", 5, "--store", store]
    daemon.start()
    with ckptd_client.Client(RUN, store=store) as client:
        for step in range(5):
            job.change()
            size = client.save({"model": job.model}, step=step).wait().bytes
    daemon.stop()
    settle()
    figures = {_VERIFY_FIVE: timed(command, "verify", RUN, "--store", store)}
    settle()
    figures[_AVERAGE] = timed(command, *line)
    daemon.stop()
    daemon.start()  # as a child, so that it is counted
    running, peak = threading.Thread(target=command, args=line), 0
    running.start()
    while running.is_alive():
        with contextlib.suppress(psutil.Error):
            ours = [each for each in psutil.Process().children() if store in each.cmdline()]
            peak = max(peak, sum(each.memory_full_info().pss for each in ours))
        time.sleep(0.02)
    daemon.stop()
    disk = Disk(work, 5 * size)
    disk.write()
    settle()
    figures |= {_READ_FIVE: timed(disk.read), _MEMORY: peak / 1e6}
    shutil.rmtree(work)
    return figures
