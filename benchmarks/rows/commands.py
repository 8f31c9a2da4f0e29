"""The command line and the readers that need no daemon, with Python's start-up included in each command."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch

import ckptd
import ckptd_client
from benchmarks import floors, models
from benchmarks.jobs import Job
from benchmarks.limits import Disk
from benchmarks.measure import Settings, settle, timed
from benchmarks.ours import RUN, Daemon, command, stop_all
from benchmarks.table import Table

_SMALL, _LARGE = "6 MB (ms)", "GPT-2 with AdamW (ms)"
_READ, _WRITE = "the disk alone, reading", "the disk alone, reading and writing"
_VERIFY_EACH, _VERIFY_BOTH = "verify of both, one after the other", "verify of both, in one command"
_AVERAGE, _VERIFY_FIVE = "average of 5, weights only", "verify of 5, weights only"
_BARE_AVERAGE, _FIVE_AND_ONE = "bare code that averages their shards", "the disk alone, reading 5 while it writes 1"
_BARE_DIFF = "bare code that compares their shards"
_MEMORY = "average of 5: peak memory with its daemon, in MB"
_EXPORT, _CONVERT = "export, .pt", "torch.load, torch.save and fsync"
_TOUCH, _BARE_LOAD = "touching as much new memory", "bare code that reads and hashes into new memory"
_COLD = "torch.load, from the disk"
_STATEMENTS = {
    "load": "from ckptd_client import load; kept = load({run!r}, store={store!r})",
    _BARE_LOAD: "from benchmarks import floors; kept = floors.load({store!r} + '/' + {run!r})",
    _COLD: "kept = torch.load({file!r})",
    "torch.load": "kept = torch.load({file!r})",  # which the last has brought into the page cache
    _TOUCH: "import numpy; kept = torch.from_numpy(numpy.empty({size}, 'u1')).fill_(1)",  # NumPy asks for huge pages
}
_TIMED = """
import os, time, torch
time.sleep(1)  # a hypervisor may take back the last process's memory, and so must for all
start = time.perf_counter()
{}
print((time.perf_counter() - start) * 1000, flush=True)
os._exit(0)
"""
_BARE = """
import os, sys
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as the commands have it
from benchmarks import floors
getattr(floors, sys.argv[1])(*sys.argv[2:])
"""
_CONVERTS = """
import os, sys, torch
with open(sys.argv[2], "wb") as file:
    torch.save(torch.load(sys.argv[1]), file)
    file.flush()
    os.fsync(file.fileno())
"""


def commands(settings: Settings) -> Table:
    """most commands, and open_zarr, on a small and a large snapshot"""
    table = Table("Commands")
    for metric, model in (_SMALL, models.flat(16, 32768)), (_LARGE, models.GPT2(settings.quick)):
        root, job = settings.root / metric.split()[0], Job(model)
        root.mkdir()
        disk = Disk(root, job.bytes)
        for step in settings.steps:
            _record(table, step, _turn(root, job, disk), metric)
    table.within(_LARGE, _READ, 2, "verify")
    table.within(_LARGE, _WRITE, 2, "cp")
    table.within(_LARGE, _WRITE, 2, "export, safetensors")
    return table


def torch_files(settings: Settings) -> Table:
    """load beside torch.load, and a .pt out and in, each in a new process"""
    table, job, store = Table("torch's files"), Job(models.GPT2(settings.quick)), str(settings.root / "store")
    file, out = str(settings.root / "peer.pt"), settings.root / "out.pt"
    _save(store, RUN, job, job.items(), 1)
    torch.save({"model": job.model.state_dict(), "optimizer": job.optimizer.state_dict()}, file)
    for step in settings.steps:
        figures = {}
        settle()
        with open(file, "rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        for who, statement in _STATEMENTS.items():
            settle()
            figures[who] = float(
                _python(_TIMED.format(statement.format(run=RUN, store=store, file=file, size=job.bytes)))
            )
        figures[_EXPORT] = _command(store, "export", RUN, out)
        out.unlink()
        settle()
        figures[_CONVERT] = timed(_python, _CONVERTS, file, out)
        out.unlink()
        figures["import, .pt"] = _command(store, "import", file, f"imported-{step}")
        _daemon(store).stop()
        shutil.rmtree(Path(store, f"imported-{step}"))
        _record(table, step, figures)
    table.beats(_LARGE, ["torch.load"], 2, "load")
    table.within(_LARGE, _CONVERT, 1.25, _EXPORT)
    return table


def arithmetic(settings: Settings) -> Table:
    """diff and average, beside verifying what they read"""
    table, job, store = Table("diff and average"), Job(models.GPT2(settings.quick)), str(settings.root / "store")
    _save(store, RUN, job, job.items(), 2)
    _save(store, "five", job, {"model": job.model}, 5)
    five, out = f"{store}/five", str(settings.root / "out")
    both, line = (f"{RUN}@1", f"{RUN}@2"), ("average", "five", "--last", 5)
    for step in settings.steps:
        figures = {
            _VERIFY_EACH: sum(_command(store, "verify", ref) for ref in both),
            _VERIFY_BOTH: _command(store, "verify", *both),
            "diff": _command(store, "diff", *both),
            _BARE_DIFF: timed(_python, _BARE, "diff", f"{store}/{RUN}"),
            _VERIFY_FIVE: _command(store, "verify", "five"),
            _AVERAGE: _command(store, *line),  # which starts a daemon
        }
        _daemon(store).stop()
        figures[_MEMORY] = _peak_megabytes(store, *line)
        shutil.rmtree(Path(store, "five-average"))
        for who, bare in {
            _BARE_AVERAGE: lambda: _python(_BARE, "average", five, out),
            _FIVE_AND_ONE: lambda: floors.average(five, out, compute=False),
        }.items():
            settle()
            figures[who] = timed(bare)
            shutil.rmtree(out)
        _record(table, step, figures)
    table.within(_LARGE, _VERIFY_EACH, 1.5, "diff")
    table.within(_LARGE, _VERIFY_FIVE, 1.5, _AVERAGE)
    table.at_most(_MEMORY, table.median(_MEMORY, _LARGE), 1000, " MB")
    return table


def _record(table: Table, step: int, figures: dict[str, float], metric: str = _LARGE) -> None:
    for who, value in figures.items() if step > 1 else ():
        table.add(who, metric, value)


def _daemon(store: str) -> Daemon:
    return Daemon(store, Path(store))


def _save(store: str, run: str, job: Job, state: dict[str, object], count: int, *, stop: bool = True) -> None:
    """Save steps from 1 on."""
    _daemon(store).start()
    with ckptd_client.Client(run, store=store) as client:
        for step in range(1, count + 1):
            job.change()
            client.save(state, step=step).wait()
    if stop:
        _daemon(store).stop()


def _command(store: str, *words: object) -> float:
    settle()
    return timed(command, *words, "--store", store)


def _python(script: str, *arguments: str | Path) -> str:
    return subprocess.check_output([sys.executable, "-c", script, *arguments], text=True)


def _turn(root: Path, job: Job, disk: Disk) -> dict[str, float]:
    work = root / "work"
    work.mkdir()
    store, first = str(work / "store"), f"{RUN}@1"
    _save(store, RUN, job, {"model": job.tensors()}, 2, stop=False)
    lines = {
        "status": ["status"],
        "stop": ["stop"],
        "ls": ["ls", RUN],
        "show": ["show", first],
        "verify": ["verify", first],
        "tag": ["tag", first, "kept"],
        "untag": ["untag", f"{RUN}@kept"],
        "cp": ["cp", first, "--to", work / "copy"],
        "export, safetensors": ["export", first, work / "out.safetensors"],
        "export, Zarr": ["export", first, work / "out.zarr"],
        "prune": ["prune", RUN, "--keep-last", 1],
        "rm": ["rm", f"{RUN}@2", "--yes"],
    }
    name = next(iter(job.trainable))
    figures = {"open_zarr, and a slice": timed(lambda: ckptd.open_zarr(RUN, store=store)[f"model/{name}"][:4])}
    figures |= {who: _command(store, *line) for who, line in lines.items()}
    stop_all(work)
    shutil.rmtree(work)
    disk.clear()
    settle()
    written, figures[_READ] = timed(disk.write), timed(disk.read)
    return figures | {_WRITE: written + figures[_READ]}


def _peak_megabytes(store: str, *words: object) -> float:
    _daemon(store).start()  # as a child, so that it is counted
    with ThreadPoolExecutor(1) as pool:
        running, peak = pool.submit(_command, store, *words), 0
        while not running.done():
            with contextlib.suppress(psutil.Error):
                ours = [each for each in psutil.Process().children() if store in each.cmdline()]
                peak = max(peak, sum(each.memory_full_info().pss for each in ours))
            time.sleep(0.02)
        running.result()
    _daemon(store).stop()
    return peak / 1e6
