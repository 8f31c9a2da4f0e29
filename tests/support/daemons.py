"""Real daemons for tests. Each test has its own folder of sockets, and leaves no daemon behind."""

import contextlib
import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from ckptd.connection import control, finder
from ckptd.ipc import daemon_pb2 as pb
from ckptd.ipc.addresses import Address
from support.jobs import PATIENCE, eventually


def listener_pid(path):
    """The process that listens at a Unix socket, even a stopped one. None if there is none."""
    with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(FileNotFoundError, ConnectionError):
        probe.connect(str(path))
        return struct.unpack("iII", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
    return None


@pytest.fixture(autouse=True)
def runtime_dir(monkeypatch):
    # Not under tmp_path, which is too long for a socket.
    folder = Path(tempfile.mkdtemp(prefix="ckptd-test-", dir="/tmp"))
    monkeypatch.setenv("CKPTD_RUNTIME_DIR", str(folder))
    yield folder
    for pid in filter(None, map(listener_pid, folder.glob("*.sock"))):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    for log in folder.glob("*.log"):
        print(f"--- {log.name}\n{log.read_text()[-5000:]}")
    shutil.rmtree(folder, ignore_errors=True)  # a daemon that is on its way out removes its own files


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "store")


def daemon_of(store):
    """The status of the one daemon that serves a store."""
    (address,) = control.running(store)
    return control.status(address)


def descriptors_of(pid):
    """What each of a process's descriptors leads to, but for those that close meanwhile."""
    found = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found[int(link.name)] = os.readlink(link)
    return found


def kept_running(store):
    """A context in which a store has its private daemon, which otherwise leaves soon after each client."""
    return contextlib.closing(finder.attach_for(store, pb.Attach(run="idle"), PATIENCE))


def stop_daemons(store):
    """Stop a store's daemons, so that the next restore reads from the store and not from their memory."""
    for address in control.running(store):
        control.stop(address, PATIENCE)


@contextlib.contextmanager
def frozen(pid):
    def stopped():
        states = (path.read_text().rpartition(") ")[2][0] for path in Path(f"/proc/{pid}/task").glob("*/stat"))
        with contextlib.suppress(OSError):  # a thread has just ended
            return all(state == "T" for state in states)

    os.kill(pid, signal.SIGSTOP)
    try:
        eventually(stopped)  # the signal goes to one thread, and the others run on until that one has been scheduled
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


class Served:
    """A `ckptd serve` process."""

    def __init__(self, store, path, options):
        self.address, self._log = f"unix:{path}", Path(f"{path}.log")
        command = [sys.executable, "-m", "ckptd", "serve", "--store", str(store), "--address", self.address, *options]
        with self._log.open("ab") as log:
            start = log.tell()
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        eventually(lambda: self.process.poll() is not None or b'"serving"' in self._log.read_bytes()[start:])
        assert self.process.poll() is None, self.log()

    def status(self):
        return control.status(Address.parse(self.address))

    def log(self):
        return self._log.read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def serve(runtime_dir):
    """`serve(store, "--budget", "8MiB")` starts a daemon at an address of its own, or at that of `name`."""
    started = []

    def start(store, *options, name=None):
        started.append(Served(store, runtime_dir / f"{name or len(started)}.sock", options))
        return started[-1]

    yield start
    for daemon in started:
        daemon.kill()


def events(daemon, *names):
    return [entry for entry in map(json.loads, daemon.log().splitlines()) if entry["event"] in names]


def tcp_listeners(daemon):
    return [tuple(each.laddr) for each in psutil.Process(daemon.process.pid).net_connections("inet")]
