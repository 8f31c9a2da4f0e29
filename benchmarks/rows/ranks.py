"""Several ranks on one node, over gloo."""

import dataclasses

from benchmarks import models, peers
from benchmarks.jobs import Shape
from benchmarks.measure import BLOCKED, DURABLE, Settings, names, time_restarts, time_saves
from benchmarks.ours import Ckptd, stop_all, stored
from benchmarks.processes import launch
from benchmarks.table import Table

_FSDP = [Ckptd, peers.Dcp, peers.DcpAsync, peers.DcpStager, peers.DcpProcess]


def ddp(settings: Settings) -> Table:
    """DDP: bytes stored by 2 ranks, each one's share, and the cost of comparing the replicas"""
    table = Table("GPT-2 under DDP")
    for ranks, compared in (1, True), (2, True), (2, False):
        root = settings.root / f"{ranks}-{compared}"
        root.mkdir()
        table.merge(launch(_save_replicas, dataclasses.replace(settings, root=root), ranks, compared, ranks=ranks))
        stop_all(root)
    table.within("stored (MB)", "ckptd on 1", 1.01, "ckptd on 2")
    share = table.median("ckptd on 2", "largest part (MB)") / table.median("ckptd on 2", "stored (MB)")
    table.at_most("the larger rank's share", 100 * share, 51, "%")
    return table


def _save_replicas(settings: Settings, ranks: int, compared: bool) -> Table:
    from ckptd_client.save import copier

    class Counted(Ckptd):
        name = f"ckptd on {ranks}" + ("" if compared else ", were replicas not compared")
        keep_last = None

    if not compared:  # Users have no such option. This process is the row's own.
        copier._hash = lambda tensor: bytes(8)
    table, _ = time_saves("", settings, Counted, Shape(models.replicated_gpt2, (settings.quick,)))
    for snapshot in {part.parent for part in Counted.folder_in(settings.root).glob("*/*/rank-*")}:
        table.add(Counted.name, "stored (MB)", sum(stored(snapshot).values()) / 1e6)
        largest = max(sum(stored(part).values()) for part in snapshot.glob("rank-*"))
        table.add(Counted.name, "largest part (MB)", largest / 1e6)
    return table


def fsdp(settings: Settings) -> Table:
    """FSDP2: save on 2 ranks and restart on 1 and 3, beside DCP"""
    title, shape = "GPT-2 under FSDP2, saved on 2 ranks", Shape(models.sharded_gpt2, (settings.quick,))
    # In this order: a cold restart replaces the daemon that holds the snapshot.
    cases = {f"restart on {ranks}, {case} (ms)": (case, ranks) for case in ("warm", "cold") for ranks in (1, 3)}
    table = Table(title)
    for kind in _FSDP:
        saves, saved = launch(time_saves, title, settings, kind, shape, ranks=2, crash=kind.has_daemon)
        table.merge(saves)
        for metric, (case, ranks) in cases.items() if kind.resumes else ():
            time_restarts(table, settings, kind, shape, saved, case, metric=metric, ranks=ranks)
    for metric in BLOCKED, *cases:
        table.beats(metric, names(_FSDP), 2)
    table.beats(DURABLE, names(_FSDP), 1)
    return table
