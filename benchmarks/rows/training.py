"""What a training loop feels: its first save, the time that it loses, and the bytes that it writes."""

import contextlib
import ctypes
import functools
import statistics
from collections.abc import Callable
from concurrent import futures

import torch

from benchmarks import models, peers
from benchmarks.contender import Contender, Finish
from benchmarks.jobs import Job
from benchmarks.limits import Disk
from benchmarks.measure import (
    BLOCKED,
    DISK,
    Settings,
    describe,
    finishing,
    names,
    now,
    settle,
    time_save,
    timed,
)
from benchmarks.ours import Ckptd, CkptdOverlapAll, stop_all, stored
from benchmarks.processes import CORES, launch
from benchmarks.table import Table

_TOKENS = 64
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def _train_step(contender: Contender) -> None:
    contender.job.backward(_TOKENS)
    with contender.guard():
        contender.job.optimizer.step()


def first(settings: Settings) -> Table:
    """the first save of a launch, after a resume and three steps"""
    kinds = [Ckptd, peers.Safetensors, peers.DcpAsync, peers.DcpStager, peers.TorchSnapshot]
    table = Table("GPT-2: the first save of a launch")
    for step in settings.steps:  # The warm-up leaves the checkpoints that the first round resumes.
        for kind in kinds:
            figures = launch(_first_save, settings, kind, step)
            stop_all(settings.root)
            for metric, value in figures.items() if step > 1 else ():
                table.add(kind.name, metric, value)
    table.beats(BLOCKED, names(kinds), 2)
    return table


def _first_save(settings: Settings, kind: type[Contender], step: int) -> dict[str, float]:
    with contextlib.closing(kind(settings.root, Job(models.GPT2(settings.quick), filled=step == 1))) as contender:
        if step > 1:
            contender.load(step - 1)
            contender.discard(step - 1)
        for _ in range(3):
            _train_step(contender)
        contender.job.optimizer.zero_grad()
        return time_save(contender, step)


class Bounded(Ckptd):
    budget = 3 << 30  # Two daemons at their default, and the peers' buffers, would not fit in memory.


class BoundedAll(CkptdOverlapAll, Bounded):
    pass


def loop(settings: Settings) -> Table:
    """training time lost per save in a real loop, with a core to spare and without"""
    kinds = [Bounded, BoundedAll, peers.DcpStager, peers.DcpProcess, peers.TorchSnapshot, peers.TorchCheckpointing]
    return launch(_loop, settings, kinds, ranks=int(any(kind.needs_group for kind in kinds)))


def _loop(settings: Settings, kinds: list[type[Contender]]) -> Table:
    # Keep freed memory, as a GPU's allocator does. Faulting in new gradients would make the steps vary by a tenth.
    ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)
    # They take turns in one process, since the steps' own time drifts.
    # ckptd's job is not the peers', which keep references to its tensors.
    ours, theirs = (Job(models.GPT2(settings.quick)) for _ in range(2))
    with contextlib.ExitStack() as stack:
        opening = (kind(settings.root, ours if issubclass(kind, Ckptd) else theirs) for kind in kinds)
        contenders = [stack.enter_context(contextlib.closing(each)) for each in opening]
        table = Table(describe(f"GPT-2 in training, {_TOKENS} tokens a step", contenders[0].job))
        step, disk = 0, Disk(settings.root, contenders[0].job.bytes)
        for case, threads in ("a core to spare", max(1, CORES - 1)), ("all cores busy", CORES):
            torch.set_num_threads(threads)
            for turn in settings.steps:
                step, turns = step + 1, {}
                for contender in contenders:
                    contender.discard(step - 1)
                    turns[contender.name] = _time_lost(contender, functools.partial(contender.save, step))
                disk.clear()
                turns[DISK] = _time_lost(contenders[0], lambda: disk.write)
                for who, (usual, lost) in turns.items() if turn > 1 else ():
                    table.add(who, f"lost, {case} (ms)", lost)
                    table.add(who, f"a step, {case} (ms)", usual)
            table.beats(f"lost, {case} (ms)", [peers.TorchCheckpointing.name], 2, CkptdOverlapAll.name)
    return table


def _time_lost(contender: Contender, save: Callable[[], Finish]) -> tuple[float, float]:
    """The time of a usual step, and how much longer the steps take from a save until it is durable."""
    settle()
    _train_step(contender)
    usual = [timed(_train_step, contender)]
    with futures.ThreadPoolExecutor(1) as pool:
        start, steps = now(), 0
        durable = finishing(pool, save())
        while not steps or not durable.done():
            _train_step(contender)
            steps += 1
        elapsed = now() - start
        durable.result()
    usual.append(timed(_train_step, contender))
    return statistics.mean(usual), elapsed - steps * statistics.mean(usual)


def lora(settings: Settings) -> Table:
    """bytes written when 98% of the weights are frozen"""

    class KeepingAll(Ckptd):
        keep_last = None  # No file is deleted, so no inode is used twice.

    with contextlib.closing(KeepingAll(settings.root, Job(models.lora(settings.quick)))) as contender:
        table = Table(describe("GPT-2 with LoRA", contender.job))
        before = 0
        for step in range(1, settings.rounds + 3):
            contender.job.change()
            figures = time_save(contender, step)
            total = sum(stored(contender.folder).values())
            figures["written (MB)"], before = (total - before) / 1e6, total
            for metric, value in figures.items():
                table.add(f"save {step}" if step < 3 else "later saves", metric, value)
    most = max(table.samples["later saves"]["written (MB)"]) * 1e6
    table.at_most("the most written by a later save, of the state", 100 * most / contender.job.bytes, 10, "%")
    return table
