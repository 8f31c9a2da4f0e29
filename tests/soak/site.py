"""Where a run takes place: its stores, its daemons, and what it has found."""

import contextlib
import logging
import os
import shutil
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ckptd.daemon.server import Settings, serve
from ckptd.ipc.addresses import Address
from support.daemons import listener_pid
from support.jobs import Job, eventually
from support.s3 import Bucket, run_server


class Site:
    def __init__(self, folder: Path, root: str, patience: float) -> None:
        self.folder, self._root, self.patience = folder, root, patience
        self.figures: Counter[str] = Counter()
        self.faults: list[str] = []

    def store(self, name: str) -> str:
        return f"{self._root}/{name}"

    def fault(self, text: str) -> None:
        self.faults.append(text)
        print(f"FAULT: {text}", flush=True)

    def comes_true(self, condition: Callable[[], object]) -> bool:
        deadline = time.monotonic() + self.patience
        while not condition():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.005)
        return True

    def serve(self, store: str, name: str, budget: int) -> tuple[Job, str]:
        """A daemon and its address. It is forked like a rank, since `ckptd serve` takes a second to start."""
        path = self.folder / f"{name}.sock"
        job = Job(_serve, None, Settings(store, Address(str(path)), budget))
        eventually(lambda: listener_pid(path) == job.processes[0].pid)
        return job, f"unix:{path}"

    def daemons(self) -> list[int]:
        """The processes that listen in this site's folder."""
        return sorted(filter(None, map(listener_pid, self.folder.glob("*.sock"))))

    def kill_daemons(self) -> None:
        for pid in self.daemons():
            kill(pid)
        eventually(lambda: not self.daemons())


@contextlib.contextmanager
def open_site(*, s3: bool, patience: float) -> Iterator[Site]:
    """It leaves no process behind, and no file unless there was a fault."""
    folder = Path(tempfile.mkdtemp(prefix="ckptd-soak-", dir="/tmp"))  # TMPDIR may be too long for a socket
    os.environ["CKPTD_RUNTIME_DIR"] = root = str(folder)
    with contextlib.ExitStack() as stack:
        if s3:
            server = stack.enter_context(run_server(folder))
            os.environ["AWS_ENDPOINT_URL"] = server.url
            root = Bucket(server.client()).url
        site = Site(folder, root, patience)
        stack.callback(site.kill_daemons)
        yield site
    if not site.faults:
        shutil.rmtree(folder, ignore_errors=True)  # a daemon that is on its way out removes its own files


def kill(pid: Any) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def _serve(_: int, settings: Settings) -> None:
    logging.basicConfig(filename=f"{settings.address.path}.log")
    serve(settings, lambda: None)
