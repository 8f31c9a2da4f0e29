"""DeepSpeed and FSDP1 on two ranks, beside each engine's own checkpointing. Each system has processes of its own."""

import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks import engines, peers
from benchmarks.contender import Contender, Finish, barrier
from benchmarks.measure import BLOCKED, FORWARD_AND_BACKWARD_SECONDS, Settings, record, settle, slowest, timed
from benchmarks.ours import Ckptd
from benchmarks.processes import forked
from benchmarks.table import Table

SAME, OTHER = "restart on 2 ranks (ms)", "restart on 3 ranks (ms)"
_PRELOAD = ["torch.distributed.fsdp", "torch._dynamo"]


class _Ours(Ckptd):
    def save(self, step: int) -> Finish:
        return self.client.save(self.job.state, step=step).wait


class _DeepSpeed(Contender):
    name = "DeepSpeed"

    def save(self, step: int) -> Finish:
        self.job.model.save_checkpoint(str(self.folder), str(step))
        return lambda: self.sync(step)


def zero1(settings: Settings) -> Table:
    """DeepSpeed ZeRO-1: blocked, and restarts on 2 and 3 ranks; needs `deepspeed`"""
    return _zero(settings, 1)


def zero2(settings: Settings) -> Table:
    """the same for ZeRO-2"""
    return _zero(settings, 2)


def zero3(settings: Settings) -> Table:
    """the same for ZeRO-3"""
    return _zero(settings, 3)


def fsdp1(settings: Settings) -> Table:
    """FSDP1: blocked, and restarts on 2 and 3 ranks, beside DCP"""
    others = [peers.Dcp, peers.DcpAsync, peers.DcpStager, peers.DcpProcess]
    table = _measure("GPT-2 under FSDP1", settings, None, others)
    for metric, by in (BLOCKED, 3), (SAME, 2), (OTHER, 2):
        table.beats(metric, [each.name for each in others], by)
    return table


def _zero(settings: Settings, stage: int) -> Table:
    if not importlib.util.find_spec("deepspeed"):
        return Table(f"ZeRO-{stage}: skipped, since deepspeed is not installed")
    os.environ["DS_ACCELERATOR"] = "cpu"
    table = _measure(f"GPT-2 under ZeRO-{stage}", settings, stage, [_DeepSpeed])
    for metric, by in (BLOCKED, 5), (SAME, 2), (OTHER, 5):
        table.beats(metric, [_DeepSpeed.name], by)
    return table


def _measure(title: str, settings: Settings, stage: int | None, others: list[type[Contender]]) -> Table:
    table, preload = Table(title), _PRELOAD + ["deepspeed"] * bool(stage)
    for kind in (*others, _Ours):
        run = functools.partial(forked, preload=preload, crash=kind.has_daemon)
        saves, folder, expected = run(_save, settings, stage, kind, ranks=2)
        table.merge(saves)
        for ranks, metric in ((2, SAME), (3, OTHER)) if kind.resumes else ():
            system, extra = "ckptd" if kind is _Ours else engines.OWN, 0.0
            if kind is _DeepSpeed and ranks != 2:
                extra, folder, system = timed(_convert, folder), folder.with_name("universal"), engines.UNIVERSAL
                record(table, kind.name, "of which its converter, run once (ms)", extra)
            for _ in range(settings.rounds):
                taken, found = run(engines.restart, stage, settings.quick, folder, system, ranks=ranks)
                if found != expected:
                    raise RuntimeError(f"{kind.name} did not restart with what it had saved")
                record(table, kind.name, metric, taken + extra)
    return table


def _save(settings: Settings, stage: int | None, kind: Any) -> tuple[Table, Path, int]:
    table, job = Table(""), engines.Trainee(stage, settings.quick)
    job.fill()
    contender = kind(settings.root, job)
    for step in settings.steps:
        barrier()
        contender.discard(step - 1)
        job.change()
        settle()
        start = time.perf_counter()
        finish = contender.save(step)
        blocked = 1000 * (time.perf_counter() - start)
        time.sleep(FORWARD_AND_BACKWARD_SECONDS)
        blocked += timed(lambda: len(job.inner.state))  # as the next step would
        finish()
        if step > 1:
            record(table, kind.name, BLOCKED, slowest(blocked))
    contender.leave()
    return table, contender.folder if kind is _Ours else contender.path(step), job.checksum()


def _convert(folder: Path) -> None:
    shutil.rmtree(target := folder.with_name("universal"), ignore_errors=True)
    script = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", "--inject_missing_state"]
    subprocess.run([*script, "--input_folder", folder, "--output_folder", target], check=True, stdout=sys.stderr)
