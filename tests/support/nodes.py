"""Jobs of several nodes, each with a daemon and a scratch folder of its own.

A node is a network namespace where the machine allows, with `eth0` for the ranks and `eth1` for the daemons. Otherwise
all are on loopback. Daemons and ranks are forked, so that a node or a launch costs a fraction of a second.
"""

import contextlib
import gc
import json
import os
import shutil
import signal
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from ckptd.connection import control
from ckptd.ipc.addresses import Address
from support import network
from support.daemons import listener_pid
from support.jobs import Job, eventually

PEERS = 1
"""The daemons' link."""

needs_links = pytest.mark.skipif(not network.allowed(), reason="needs network namespaces")


@dataclass(frozen=True)
class Place:
    """What a process needs to be on a node."""

    host: network.Host | None
    environment: dict[str, str]

    def __call__(self):
        gc.freeze()  # or a collection would copy all that the fork shares
        os.environ.update(self.environment)
        if self.host:
            self.host.enter()


class Node:
    def __init__(self, store, folder, host, settings):
        self.store, self.folder, self.host, self.scratch = store, folder, host, folder / "scratch"
        folder.mkdir(mode=0o700)
        environment = {"CKPTD_RUNTIME_DIR": str(folder), "CKPTD_INTERFACE": f"eth{PEERS}" if host else "lo"}
        environment["GLOO_SOCKET_IFNAME"] = "eth0" if host else "lo"
        for name, value in settings.items():
            environment[f"CKPTD_{name.upper()}"] = str(self.scratch if name == "scratch" else value)
        self.place = Place(host, environment)
        self.jobs = []
        """Each `Job` with processes here, and which they are."""

    @property
    def address(self):
        return self.host.address() if self.host else "127.0.0.1"

    @property
    def pid(self):
        """Of its daemon, if it has one."""
        return next(filter(None, map(listener_pid, self.folder.glob("*.sock"))), None)

    def serve(self, prepare=None):
        """Start `ckptd serve`, in a process that first calls `prepare(folder)`. Without it, ranks start a daemon."""
        job = Job(_serve, None, self.store, self.folder, prepare, places=[self.place])
        self.jobs.append((job, job.processes))
        eventually(lambda: self.pid or not job.processes[0].is_alive())
        assert self.pid, self.log()

    def status(self):
        (path,) = (path for path in self.folder.glob("*.sock") if listener_pid(path))
        return control.status(Address(str(path)))

    def log(self):
        return "".join(path.read_text() for path in sorted(self.folder.glob("*.log")))

    def events(self, *names):
        lines = [line for line in self.log().splitlines(keepends=True) if line[0] + line[-2:] == "{}\n"]
        return [entry for entry in map(json.loads, lines) if entry["event"] in names]

    def processes(self):
        found = []
        for pid in filter(None, [self.pid, *(each.pid for _, mine in self.jobs for each in mine if each.is_alive())]):
            with contextlib.suppress(psutil.Error):
                found += [process := psutil.Process(pid), *process.children(recursive=True)]
        return found

    def kill_daemon(self):
        if pid := self.pid:
            os.kill(pid, signal.SIGKILL)
            eventually(lambda: self.pid != pid)


def kill_together(processes):
    """None lives to see another die."""
    for number in signal.SIGSTOP, signal.SIGKILL:
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)


class Cluster(contextlib.AbstractContextManager):
    def __init__(self, store, *, namespaces=True):
        self.store, self.nodes, self._count = store, [], 0
        self._stack = contextlib.ExitStack()
        self.folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="ckptd-", dir="/tmp")))
        self._network = self._stack.enter_context(network.Network(2)) if namespaces and network.allowed() else None

    def __exit__(self, *_):
        with self._stack:
            for node in self.nodes:
                print(f"--- {node.folder.name}\n{node.log()[-3000:]}")
            self.lose(*self.nodes)

    def add(self, count=1, *, served=True, prepare=None, **settings):
        """New nodes. `budget="8MiB"` sets CKPTD_BUDGET there, and `scratch=True` gives each a folder."""
        for _ in range(count):
            self._count += 1
            name = f"node{self._count}"
            host = self._network and self._network.add(name)
            self.nodes.append(Node(self.store, self.folder / name, host, settings))
            if served:
                self.nodes[-1].serve(prepare)
        return self.nodes[len(self.nodes) - count :]

    def lose(self, *nodes, silently=False):
        """End their processes and wipe their disks. If `silently`, no other node is told of a closed connection."""
        processes = [process for node in nodes for process in node.processes()]
        for node in nodes:
            if silently and node.host:
                node.host.cut(PEERS)
        kill_together(processes)
        for node in nodes:
            eventually(lambda node=node: not node.pid)
            for job, mine in node.jobs:
                if mine == job.processes:
                    job.__exit__()
            shutil.rmtree(node.folder)
            if node.host:
                self._network.remove(node.host)
            self.nodes.remove(node)

    def start(self, function, nodes, *args):
        """A `Job` with a rank on each of `nodes`, which may name a node several times."""
        job = self._stack.enter_context(Job(function, len(nodes), *args, places=[node.place for node in nodes]))
        for node, process in zip(nodes, job.processes, strict=True):
            node.jobs.append((job, [process]))
        return job

    def torchrun(self, node, *arguments):
        """One node's `torchrun`. It forks its workers too."""
        job = Job(_torchrun, None, [f"--local-addr={node.address}", *map(str, arguments)], places=[node.place])
        node.jobs.append((job, job.processes))
        return job


@pytest.fixture
def cluster(store):
    with Cluster(store) as made:
        yield made


def _serve(_, store, folder, prepare):
    from ckptd.cli import main

    os.dup2(os.open(folder / "serve.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    if prepare:
        prepare(folder)
    sys.argv = ["ckptd", "serve", "--store", store]
    main()


def _torchrun(_, arguments):
    from torch.distributed.run import main

    # Otherwise workers that restart find the addresses of those that died.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    main(["--start-method=fork", "--run-path", *arguments])
    return True
