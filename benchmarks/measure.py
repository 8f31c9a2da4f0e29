"""Timing saves and resumes. In each round every contender has one turn, so that all meet the same noise."""

import contextlib
import ctypes
import gc
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.contender import Contender, Finish, barrier, is_leader
from benchmarks.jobs import Job
from benchmarks.limits import Disk, Memory
from benchmarks.ours import Ckptd
from benchmarks.table import Table

BLOCKED, DURABLE, CPU = "blocked (ms)", "durable (ms)", "daemon CPU (ms)"
WARM, COLD = "resume, warm (ms)", "resume, cold (ms)"
DISK, MEMCPY = "the disk alone", "memcpy alone"
FORWARD_AND_BACKWARD_SECONDS = 0.25
Kinds = Sequence[type[Contender]]
Digests = dict[str, int]


@dataclass(frozen=True)
class Settings:
    root: Path
    quick: bool
    rounds: int

    @property
    def steps(self) -> range:
        """The first is the warm-up."""
        return range(1, self.rounds + 2)


@contextlib.contextmanager
def opened(settings: Settings, kinds: Kinds, make: Callable[[], Job], share: bool = False) -> Iterator[list[Contender]]:
    """ckptd gets its own job unless `share`: it would not defer tensors to which a peer had kept a reference."""
    jobs: dict[bool, Job] = {}
    with contextlib.ExitStack() as stack:
        contenders = []
        for kind in kinds:
            ours = issubclass(kind, Ckptd) and not share
            if ours not in jobs:
                jobs[ours] = make()
            contenders.append(stack.enter_context(contextlib.closing(kind(settings.root, jobs[ours]))))
        yield contenders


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


def time_save(contender: Contender, step: int, expected: dict[str, Digests] | None = None) -> dict[str, float]:
    """Save once, and record in `expected` what the checkpoint has to hold."""

    def optimizer_step() -> None:
        with contender.guard():
            contender.job.small_step()

    usual_step = min(timed(optimizer_step) for _ in range(3))
    if expected is not None:
        expected[contender.name] = contender.job.digests()
    cpu = daemon_cpu(contender)
    with futures.ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()  # Starts the thread.
        settle()
        start = now()
        finish = contender.save(step)
        in_call = now() - start
        durable = finishing(pool, finish)
        delay = 0.0
        if futures.wait([durable], FORWARD_AND_BACKWARD_SECONDS).not_done and contender.asynchronous:
            delay = max(0, timed(optimizer_step) - usual_step)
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
    table: Table, settings: Settings, contenders: list[Contender], disk: Disk | None = None
) -> dict[str, Digests]:
    """Returns what each contender's last checkpoint has to hold."""
    memory = Memory(contenders[0].job.bytes) if disk else None
    expected: dict[str, Digests] = {}
    for step in settings.steps:
        turns = {}
        for contender in contenders:
            contender.discard(step - 1)
            contender.job.change()
            turns[contender.name] = time_save(contender, step, expected if step == settings.steps[-1] else None)
        if disk and memory:
            disk.clear()
            settle()
            turns |= {DISK: {DURABLE: timed(disk.write)}, MEMCPY: {BLOCKED: timed(memory.copy)}}
        for who, figures in turns.items() if step > 1 else ():
            for metric, value in figures.items():
                record(table, who, metric, value)
    for contender in contenders:
        if not contender.resumes:  # Its resume is not timed, but its checkpoint must be right all the same.
            contender.job.forget()
            contender.load(settings.steps[-1])
            check(contender, expected[contender.name])
    return expected


def check(contender: Contender, expected: Digests) -> None:
    if contender.job.digests() != expected:
        raise RuntimeError(f"{contender.name} did not resume with what it had saved")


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


def time_resumes(
    table: Table,
    settings: Settings,
    contenders: list[Contender],
    expected: dict[str, Digests],
    cache: str,
    disk: Disk | None = None,
    metric: str | None = None,
) -> None:
    """Resume the last step, with `cache` "warm" or "cold"."""
    metric = metric or {"warm": WARM, "cold": COLD}[cache]
    for step in settings.steps:
        turns = {}
        for contender in contenders:
            if cache in contender.resumes:
                contender.job.forget()
                contender.before_load(cold=cache == "cold")
                settle()
                # A job that has just started has no freed heap, whose pages are already touched, to allocate from.
                ctypes.CDLL(None).malloc_trim(0)
                turns[contender.name] = slowest(timed(contender.load, settings.steps[-1]))
                check(contender, expected[contender.name])
        if disk and cache == "cold":
            turns[DISK] = timed(disk.read)
        for who, value in turns.items() if step > 1 else ():
            record(table, who, metric, value)


def compare(
    title: str,
    settings: Settings,
    kinds: Kinds,
    make: Callable[[], Job],
    *,
    caches: Sequence[str] = ("warm", "cold"),
    limits: bool = True,
    share: bool = False,
    race: bool = False,
) -> Table:
    """Save and resume one job with each contender. With `race`, also find those that are not safe unaided."""
    with opened(settings, kinds, make, share) as contenders:
        job = contenders[0].job
        table = Table(describe(title, job))
        disk = Disk(settings.root, job.bytes) if limits else None
        expected = time_saves(table, settings, contenders, disk)
        for cache in caches:
            time_resumes(table, settings, contenders, expected, cache, disk)
        for contender in contenders if race else ():
            if (
                contender.asynchronous
                and contender.safe_unaided
                and not survives_training(contender, settings.steps.stop)
            ):
                if isinstance(contender, Ckptd):
                    raise RuntimeError(f"training changed the snapshot of {contender.name}")
                table.unsafe.append(contender.name)
    return table


def describe(title: str, job: Job) -> str:
    return f"{title} ({job.bytes / 1e6:,.1f} MB, {job.count:,} tensors)"


def names(kinds: Kinds, having: str | None = None) -> list[str]:
    """The peers among `kinds`, or those of them for which the attribute `having` is true."""
    return [kind.name for kind in kinds if not issubclass(kind, Ckptd) and (not having or getattr(kind, having))]
