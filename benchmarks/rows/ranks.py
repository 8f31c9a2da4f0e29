"""Several ranks on one node, over gloo."""

import dataclasses

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from benchmarks import models, peers
from benchmarks.contender import barrier
from benchmarks.jobs import Job
from benchmarks.measure import BLOCKED, DURABLE, Digests, Settings, describe, names, opened, time_resumes, time_saves
from benchmarks.ours import Ckptd, stop_all, stored
from benchmarks.processes import launch
from benchmarks.table import Table
from ckptd_client.save import copier

_FSDP = [Ckptd, peers.Dcp, peers.DcpAsync, peers.DcpStager, peers.DcpProcess]


def replicated_gpt2(settings: Settings) -> Job:
    torch.manual_seed(0)  # Replicas hold the same optimizer state.
    return Job(DistributedDataParallel(models.GPT2(settings.quick)))


def ddp(settings: Settings) -> Table:
    """DDP: bytes stored by 2 ranks, each one's share, and the cost of comparing the replicas"""
    table = Table("GPT-2 under DDP")
    for ranks, compared in (1, True), (2, True), (2, False):
        root = settings.root / f"{ranks}-{compared}"
        root.mkdir()
        table.merge(launch(_save_replicas, dataclasses.replace(settings, root=root), compared, ranks=ranks))
        stop_all(root)
    table.within("stored (MB)", "ckptd on 1", 1.01, "ckptd on 2")
    share = table.median("ckptd on 2", "largest part (MB)") / table.median("ckptd on 2", "stored (MB)")
    table.at_most("the larger rank's share", 100 * share, 51, "%")
    return table


def _save_replicas(settings: Settings, compared: bool) -> Table:
    class Counted(Ckptd):
        name = f"ckptd on {dist.get_world_size()}" + ("" if compared else ", were replicas not compared")
        keep_last = None

    if not compared:  # Users have no such option. This process is the row's own.
        copier._hash = lambda tensor: bytes(8)
    table = Table("")
    with opened(settings, [Counted], lambda: replicated_gpt2(settings)) as contenders:
        time_saves(table, settings, contenders)
    barrier()
    for snapshot in {part.parent for part in contenders[0].folder.glob("*/*/rank-*")}:
        table.add(Counted.name, "stored (MB)", sum(stored(snapshot).values()) / 1e6)
        largest = max(sum(stored(part).values()) for part in snapshot.glob("rank-*"))
        table.add(Counted.name, "largest part (MB)", largest / 1e6)
    return table


def fsdp(settings: Settings) -> Table:
    """FSDP2: save on 2 ranks and resume on 1 and 3, beside DCP"""
    table, expected = launch(_save_shards, settings, ranks=2)
    table.beats(BLOCKED, names(_FSDP), 2)
    table.beats(DURABLE, names(_FSDP), 2)
    for cache in "warm", "cold":  # In this order: a cold resume replaces the daemon that holds the snapshot.
        for ranks in 1, 3:
            metric = f"resume on {ranks}, {cache} (ms)"
            table.merge(launch(_resume_shards, settings, expected, cache, metric, ranks=ranks))
            table.beats(metric, names(_FSDP), 2)
    return table


def _sharded_gpt2(settings: Settings) -> Job:
    model, mesh = models.GPT2(settings.quick), init_device_mesh("cpu", (dist.get_world_size(),))
    for module in *model.blocks, model:
        fully_shard(module, mesh=mesh)
    return Job(model)


def _save_shards(settings: Settings) -> tuple[Table, dict[str, Digests]]:
    with opened(settings, _FSDP, lambda: _sharded_gpt2(settings)) as contenders:
        table = Table(describe("GPT-2 under FSDP2, saved on 2 ranks", contenders[0].job))
        return table, time_saves(table, settings, contenders)


def _resume_shards(settings: Settings, expected: dict[str, Digests], cache: str, metric: str) -> Table:
    table = Table("")
    with opened(settings, [Ckptd, peers.Dcp], lambda: _sharded_gpt2(settings), share=True) as contenders:
        time_resumes(table, settings, contenders, expected, cache, metric=metric)
    return table
