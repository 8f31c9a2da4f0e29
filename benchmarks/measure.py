"""Timing saves and restarts. Each contender has processes of its own."""

import gc
import os
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.contender import Contender, Finish, barrier, is_leader
from benchmarks.jobs import Digests, Job, Shape
from benchmarks.limits import Disk, Memory
from benchmarks.ours import Ckptd, stop_all
from benchmarks.processes import launch
from benchmarks.restart import ColdFloor, Floor, restart
from benchmarks.table import Table

BLOCKED, DURABLE, CPU = "blocked (ms)", "durable (ms)", "daemon CPU (ms)"
WARM, LATE, COLD = "restart, warm (ms)", "restart, late (ms)", "restart, cold (ms)"
RESTORE = "of a warm one, restore (ms)"
DISK, MEMCPY, WEIGHTS = "the disk alone", "memcpy alone", "a copy of the weights alone"
_BARE_SAVE = "a copy, a hash and the disk"
FORWARD_AND_BACKWARD_SECONDS = 0.25
_LATE_SECONDS = 10
"""By then, a hypervisor may have taken back the memory that the crash freed."""
Kinds = Sequence[type[Contender]]
Saved = tuple[int, Digests]
"""The last step, and what its checkpoint has to hold."""


@dataclass(frozen=True)
class Settings:
    root: Path
    quick: bool
    rounds: int

    @property
    def steps(self) -> range:
        """The first is the warm-up."""
        return range(1, self.rounds + 2)


def settle() -> None:
    """Leave nothing of one turn for the next to pay for."""
    gc.collect()
    os.sync()
    barrier()


def now() -> float:
    """In milliseconds."""
    return time.perf_counter() * 1000


def timed(function: Callable[..., object], *arguments: object) -> float:
    start = now()
    function(*arguments)
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()
    return now() - start


def slowest(value: float) -> float:
    """The most that any rank took."""
    tensor = torch.tensor(value)
    if dist.is_initialized():
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return float(tensor)


def finishing(pool: futures.Executor, finish: Finish) -> futures.Future[float]:
    """The time at which a save becomes durable, taken while training goes on."""
    return pool.submit(lambda: (finish(), now())[1])


def daemon_cpu(contender: Contender) -> float | None:
    process = getattr(contender, "process", None)
    return process and sum(process.cpu_times()[:2]) * 1000


def time_save(contender: Contender, step: int, expected: Digests | None = None) -> dict[str, float]:
    """Save once, and record in `expected` what the checkpoint has to hold."""

    def optimizer_step() -> None:
        with contender.guard():
            contender.job.small_step()

    usual_step = min(timed(optimizer_step) for _ in range(3))
    if expected is not None:
        expected.update(contender.job.digests())
    cpu = daemon_cpu(contender)
    with futures.ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()  # Starts the thread.
        settle()
        start = now()
        finish = contender.save(step)
        in_call = now() - start
        durable = finishing(pool, finish)
        unfinished = futures.wait([durable], FORWARD_AND_BACKWARD_SECONDS).not_done
        # Even if the save is over, since on another rank it may not be, and the ranks' steps must stay equal.
        stepping = timed(optimizer_step) if contender.asynchronous else 0
        delay = max(0, stepping - usual_step) if unfinished else 0
        end = durable.result()
    figures = {BLOCKED: slowest(in_call + delay), DURABLE: slowest(end - start)}
    if cpu is not None and (after := daemon_cpu(contender)) is not None:
        figures[CPU] = after - cpu
    return figures


def record(table: Table, who: str, metric: str, value: float) -> None:
    """Also in the log, so that a row that is cut short leaves its samples."""
    table.add(who, metric, value)
    if is_leader():
        print(f"{who}: {metric} {value:.1f}", file=sys.stderr)


def time_saves(
    title: str, settings: Settings, kind: type[Contender], shape: Shape, limits: bool = False, race: bool = False
) -> tuple[Table, Saved]:
    """With `limits`, the disk and memcpy have a turn in each round. With `race`, find out if it is safe unaided."""
    contender, expected = kind(settings.root, job := shape()), Digests()
    table, last = Table(describe(title, job)), settings.steps[-1]
    disk, memory = (Disk(settings.root, job.bytes), Memory(job.bytes)) if limits else (None, None)
    weights = sum(each.nbytes for each in job.model.state_dict().values() if each.is_cpu) if limits else 0
    for step in settings.steps:
        contender.discard(step - 1)
        job.change()
        turns = {kind.name: time_save(contender, step, expected if step == last else None)}
        if disk and memory:
            disk.clear()
            settle()
            turns |= {_BARE_SAVE: {DURABLE: timed(disk.save, memory.source)}}
            disk.clear()
            settle()
            turns |= {DISK: {DURABLE: timed(disk.write)}, MEMCPY: {BLOCKED: timed(memory.copy)}}
            turns |= {WEIGHTS: {BLOCKED: timed(memory.copy, weights)}} if weights else {}
        for who, figures in turns.items() if step > 1 else ():
            for metric, value in figures.items():
                record(table, who, metric, value)
    if not kind.resumes:  # Its restart is not timed, but its checkpoint must be right all the same.
        job.forget()
        contender.load(last)
        check(kind, job.digests(), expected)
    if race and kind.asynchronous and kind.safe_unaided:
        if not survives_training(contender, last := last + 1):
            if issubclass(kind, Ckptd):
                raise RuntimeError(f"training changed the snapshot of {kind.name}")
            table.unsafe.append(kind.name)
        if kind.resumes:
            time_save(contender, last := last + 1, expected)
    barrier()
    contender.leave()
    return table, (last, expected)


def check(kind: type[Contender], found: Digests, expected: Digests) -> None:
    if found != expected:
        raise RuntimeError(f"{kind.name} did not resume with what it had saved")


def survives_training(contender: Contender, step: int) -> bool:
    """Whether a checkpoint holds the state at its call, though all of that changes as soon as the call returns."""
    contender.discard(step - 1)
    contender.job.change()
    expected, finish = contender.job.digests(), contender.save(step)
    contender.job.change()
    finish()
    contender.job.forget()
    contender.load(step)
    return contender.job.digests() == expected


def time_restarts(
    table: Table,
    settings: Settings,
    kind: type[Contender],
    shape: Shape,
    saved: Saved,
    case: str,
    *,
    metric: str | None = None,
    ranks: int = 0,
    disk: Disk | None = None,
) -> None:
    """Each round follows the end of the contender's own last process. `case` is "warm", "late" or "cold"."""
    metric = metric or {"warm": WARM, "late": LATE, "cold": COLD}[case]
    for _ in range(settings.rounds):
        time.sleep(_LATE_SECONDS if case == "late" and not settings.quick else 0)
        kind.before_restart(settings.root, cold=case == "cold")
        arguments = kind, settings.root, shape, saved[0]
        taken, restoring, found = launch(restart, *arguments, ranks=ranks, crash=kind.has_daemon)
        if not issubclass(kind, Floor):
            check(kind, found, saved[1])
        record(table, kind.name, metric, taken)
        if kind.has_daemon and metric == WARM:
            record(table, kind.name, RESTORE, restoring)
    if disk:
        stop_all(settings.root)
        for _ in range(settings.rounds):
            record(table, DISK, metric, timed(disk.read))


def compare(
    title: str,
    settings: Settings,
    kinds: Kinds,
    shape: Shape,
    *,
    cases: Sequence[str] = ("warm", "cold"),
    limits: bool = True,
    race: bool = False,
) -> Table:
    """Save and restart one job with each contender. With `limits`, the machine's own are taken beside the first."""
    table = Table(title)
    for kind in kinds:
        beside = limits and kind is kinds[0]
        saves, saved = launch(
            time_saves, title, settings, kind, shape, beside, race, ranks=int(kind.needs_group), crash=kind.has_daemon
        )
        table.title = saves.title
        table.merge(saves)
        for case in cases:
            if case in kind.resumes:
                disk = Disk(settings.root) if beside and case == "cold" else None
                time_restarts(table, settings, kind, shape, saved, case, disk=disk)
        stop_all(settings.root)
        shutil.rmtree(kind.folder_in(settings.root))
    for case, floor in ("warm", Floor), ("cold", ColdFloor):
        if limits and case in cases and shape.device == "cpu":
            time_restarts(table, settings, floor, shape, saved, case)
    return table


def describe(title: str, job: Job) -> str:
    return f"{title} ({job.bytes / 1e6:,.1f} MB, {job.count:,} tensors)"


def names(kinds: Kinds, having: str | None = None) -> list[str]:
    """The peers among `kinds`, or those of them for which the attribute `having` is true."""
    return [kind.name for kind in kinds if not issubclass(kind, Ckptd) and (not having or getattr(kind, having))]
