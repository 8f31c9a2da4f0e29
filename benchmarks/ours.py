"""ckptd as a contender."""

import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil

import ckptd_client
from benchmarks.contender import Contender, Finish, barrier, files, is_leader
from benchmarks.jobs import Job
from ckptd.connection import control

RUN = "benchmark"
_COMMAND = [sys.executable, "-m", "ckptd"]


def command(*arguments: object) -> str:
    return subprocess.run([*_COMMAND, *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True).stdout


class Daemon:
    """The daemon of a store. Any process can start, find and stop it, so it can outlive a launch."""

    def __init__(self, store: str, note: Path, budget: int | None = None) -> None:
        """`note` records the store, for `stop_all`."""
        self.store, self.budget = store, budget
        self.log = note.with_suffix(".log")
        if is_leader():
            note.with_suffix(".store").write_text(store)

    def find(self) -> psutil.Process | None:
        serving = control.running(self.store)
        return psutil.Process(control.status(serving[0]).pid) if serving else None

    def start(self) -> psutil.Process:
        if found := self.find():
            return found
        budget = ["--budget", f"{self.budget >> 20}MiB"] if self.budget else []
        with self.log.open("ab") as log:
            process = subprocess.Popen([*_COMMAND, "serve", "--store", self.store, *budget], stdout=log, stderr=log)
        deadline = time.monotonic() + 30
        while not (found := self.find()):
            if process.poll() is not None or time.monotonic() > deadline:
                process.kill()
                raise RuntimeError(f"ckptd serve did not start:\n{self.log.read_text()}")
            time.sleep(0.02)
        time.sleep(0.1)  # It listens a moment before it is ready.
        return found

    def stop(self) -> None:
        for address in control.running(self.store):
            control.stop(address, 60)


def stop_all(root: Path) -> None:
    for note in list(root.rglob("*.store")):
        Daemon(note.read_text(), note).stop()
        note.unlink()


class Ckptd(Contender):
    """Default settings. Subclasses vary them, and each has its own store and daemon."""

    name = "ckptd"
    asynchronous = True
    overlap = "optimizer"
    keep_last: int | None = 2
    budget: int | None = None

    def __init__(self, root: Path, job: Job) -> None:
        super().__init__(root, job)
        self.daemon = Daemon(self.store(), self.folder, self.budget)
        if is_leader():
            self.process = self.daemon.start()
        barrier()
        self.client = self._open()

    def store(self) -> str:
        return str(self.folder)

    def _open(self) -> Any:
        return ckptd_client.Client(RUN, store=self.store(), keep_last=self.keep_last, overlap=self.overlap)

    def save(self, step: int) -> Finish:
        return self.client.save(self.job.items(), step=step).wait

    def load(self, step: int) -> None:
        restored = self.client.restore(self.job.items())
        if restored is None or restored.step != step:
            raise RuntimeError(f"ckptd was to resume step {step}, but returned {restored}")

    def before_load(self, *, cold: bool) -> None:
        """Begin a new launch, with the daemon that holds the snapshot or, if `cold`, with a new one."""
        self.client.close()
        barrier()
        if cold and is_leader():
            self.daemon.stop()
            self.process = self.daemon.start()
        barrier()
        self.client = self._open()
        if cold:
            super().before_load(cold=True)

    def discard(self, step: int) -> None:
        """Retention does this."""

    def close(self) -> None:
        self.client.close()


class CkptdOverlapAll(Ckptd):
    name = 'ckptd, overlap="all"'
    overlap = "all"
    resumes = ()


def stored(folder: Path) -> dict[int, int]:
    """The size of each distinct file under `folder`, by inode, so that hard links count once."""
    return {status.st_ino: status.st_size for status in map(Path.stat, files(folder))}
