"""A restart from the store on several nodes, each with a daemon and a rank."""

import contextlib
import shutil
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks import models
from benchmarks.cluster import LINKS, Cluster, open_cluster
from benchmarks.contender import barrier
from benchmarks.jobs import Job
from benchmarks.measure import Settings, now, record, settle, slowest, timed
from benchmarks.ours import RUN, Daemon
from benchmarks.rows import s3
from benchmarks.table import Table
from ckptd_client import Client
from ckptd_client.restore import relay

_NODES = 4
_SENT, _RESTART, _RESTORE = "sent by the store (MB)", "restart (ms)", "of that, restore (ms)"


def nodes_ddp(settings: Settings) -> Table:
    """bytes that the store sends for a restart of DDP on 4 nodes, and the time, with and without passing on"""
    if not shutil.which("minio"):
        return Table(f"DDP on {_NODES} nodes: {s3.NO_MINIO}")
    with open_cluster(settings, _NODES) as cluster:
        return cluster.launch(_restart, settings)


def _restart(cluster: Cluster, settings: Settings) -> Table:
    def sent() -> int:
        """All that has left the store's link, headers included."""
        barrier()
        count = cluster.store.traffic()[1]
        barrier()
        return count

    torch.manual_seed(0)
    # Tiny sizes would not be worth passing on.
    job = Job(DistributedDataParallel(models.flat(4, 1 << 20)) if settings.quick else models.replicated_gpt2(False))
    table = Table(f"DDP on {_NODES} nodes with {LINKS}")
    table.add("ckptd", "state (MB)", job.bytes / 1e6)
    store, expected, least = s3.STORE, job.digests(), relay._LEAST
    with contextlib.ExitStack() as stack:
        stack.callback((daemon := Daemon(store, settings.root / "node")).stop)
        with Client(RUN, store=store) as client:
            client.save(job.items(), step=1)
        for _ in range(settings.rounds):
            # Users have no such option. This process is the row's own.
            for who, relay._LEAST in ("ckptd", least), ("ckptd, were nothing passed on", sys.maxsize):
                daemon.stop()
                job.forget()
                settle()
                before, start = sent(), now()
                with Client(RUN, store=store) as client:
                    record(table, who, _RESTORE, slowest(timed(client.restore, job.items())))
                    record(table, who, _RESTART, slowest(now() - start))
                record(table, who, _SENT, (sent() - before) / 1e6)
                if job.digests() != expected:
                    raise RuntimeError(f"rank {dist.get_rank()} did not resume with what was saved")
    table.at_most("sent by the store / state", table.median("ckptd", _SENT) * 1e6 / job.bytes, 1.1, "x")
    return table
