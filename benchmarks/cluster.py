"""Nodes and a store on capped links. Each node is a network namespace, and the store is in the row's own."""

import contextlib
import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.measure import Settings
from benchmarks.processes import launch
from benchmarks.rows import s3
from ckptd.connection import control
from ckptd.errors import DaemonError
from ckptd.ipc.addresses import Address
from tests.support.network import Host, Network

LINK, STORE_LINK = 2e9, 1e9
"""In bits a second."""
LINKS = f"links of {LINK / 1e9:g} Gbit/s, and MinIO behind {STORE_LINK / 1e9:g} Gbit/s"
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Cluster:
    store: Host
    nodes: list[Host]
    sockets: Path

    def launch(self, function: Callable[..., _Result], *arguments: Any, crash: bool = False) -> _Result:
        """Call `function(self, *arguments)` in one rank on each node."""
        settings = ["GLOO_SOCKET_IFNAME=eth0", "CKPTD_INTERFACE=eth0"]
        hosts = [
            [*node.command, "env", *settings, f"CKPTD_RUNTIME_DIR={self.sockets}/{node.number}"] for node in self.nodes
        ]
        return launch(function, self, *arguments, ranks=len(hosts), hosts=hosts, crash=crash)

    def kill_daemons(self) -> None:
        for address in map(Address, map(str, self.sockets.glob("*/*.sock"))):
            with contextlib.suppress(DaemonError):  # it has gone, or is dying
                os.kill(control.status(address).pid, signal.SIGKILL)


@contextlib.contextmanager
def open_cluster(settings: Settings, count: int) -> Iterator[Cluster]:
    s3.check_offline()
    with Network() as network, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as sockets:
        cluster = Cluster(network.add(here=True), [network.add() for _ in range(count)], Path(sockets))
        cluster.store.limit(STORE_LINK)
        for node in cluster.nodes:
            node.limit(LINK)
        with s3.minio(settings, host=cluster.store.address()):
            try:
                yield cluster
            finally:
                cluster.kill_daemons()
