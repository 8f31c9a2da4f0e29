"""Several nodes, each a network namespace with a daemon and a rank. They are made inside the row's own namespace."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks import models
from benchmarks.contender import barrier
from benchmarks.jobs import Job
from benchmarks.measure import Settings, now, record, settle, slowest, timed
from benchmarks.ours import RUN, Daemon
from benchmarks.processes import launch
from benchmarks.rows import ranks, s3
from benchmarks.table import Table
from ckptd_client import Client
from ckptd_client.restore import relay

_NODES, _LINK, _STORE_LINK = 4, 2, 1
"""The rates are in Gbit/s."""
_NETWORK = "10.77.0"
_SENT, _RESTART, _RESTORE = "sent by the store (MB)", "restart (ms)", "of that, restore (ms)"


def nodes_ddp(settings: Settings) -> Table:
    """bytes that the store sends for a restart of DDP on 4 nodes, and the time, with and without passing on"""
    if not shutil.which("minio"):
        return Table(f"DDP on {_NODES} nodes: {s3.NO_MINIO}")
    s3.check_offline()
    with _network() as hosts, s3.minio(settings, host=f"{_NETWORK}.100"):
        return launch(_restart, settings, Path(f"/proc/{os.getpid()}/net/dev"), ranks=_NODES, hosts=hosts)


@contextlib.contextmanager
def _network() -> Iterator[list[list[str]]]:
    """For each node, how to begin a command that runs there. This namespace has the switch and the store."""

    def plug(host: list[str], number: int, name: str, process: int, rate: int) -> None:
        port, cap = f"port{number}", f"root tbf rate {rate}gbit burst 1mb latency 20ms"
        for where, command in (
            ([], f"ip link add {port} up master switch type veth peer name {name} netns {process}"),
            ([], f"tc qdisc add dev {port} {cap}"),
            (host, f"ip address add {_NETWORK}.{number}/24 dev {name}"),
            (host, f"tc qdisc add dev {name} {cap}"),
            (host, f"ip link set {name} up"),
            (host, "ip link set lo up"),
        ):
            subprocess.run([*where, *command.split()], check=True)

    subprocess.run(["ip", "link", "add", "switch", "up", "type", "bridge"], check=True)
    plug([], 100, "store", os.getpid(), _STORE_LINK)
    with contextlib.ExitStack() as stack:
        hosts = []
        for number in range(1, _NODES + 1):
            # The namespace lasts until this process's input is closed, however the row ends.
            command = ["unshare", "--net", "sh", "-c", "echo; cat"]
            keeper = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            assert keeper.stdout and keeper.stdout.readline()
            runtime = f"CKPTD_RUNTIME_DIR={stack.enter_context(tempfile.TemporaryDirectory())}"
            hosts.append(["nsenter", f"--net=/proc/{keeper.pid}/ns/net", "env", "GLOO_SOCKET_IFNAME=eth0", runtime])
            plug(hosts[-1], number, "eth0", keeper.pid, _LINK)
        yield hosts


def _restart(settings: Settings, counters: Path) -> Table:
    def sent() -> int:
        """All that has left the store's link, headers included."""
        barrier()
        count = int(counters.read_text().partition("store:")[2].split()[8])
        barrier()
        return count

    torch.manual_seed(0)
    # Tiny sizes would not be worth passing on.
    job = Job(DistributedDataParallel(models.flat(4, 1 << 20))) if settings.quick else ranks.replicated_gpt2(settings)
    table = Table(f"DDP on {_NODES} nodes with links of {_LINK} Gbit/s, from MinIO behind {_STORE_LINK} Gbit/s")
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
