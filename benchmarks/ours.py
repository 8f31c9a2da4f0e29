"""ckptd as a contender. It is imported only where it is used, since that is a part of a restart."""

import functools
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.contender import Contender, Finish, files, is_leader
from benchmarks.jobs import Job

RUN = "benchmark"
_COMMAND = [sys.executable, "-m", "ckptd"]


def command(*arguments: object) -> str:
    return subprocess.run([*_COMMAND, *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True).stdout


class Daemon:
    """The daemon of a store. Any process can start, find and stop it, so it can outlive a launch."""

    def __init__(self, store: str, note: Path) -> None:
        """`note` records the store, for `stop_all`."""
        self.store = store
        self.log = note.with_suffix(".log")
        if is_leader():
            note.with_suffix(".store").write_text(store)

    def find(self) -> psutil.Process | None:
        from ckptd.connection import control

        serving = control.running(self.store)
        return psutil.Process(control.status(serving[0]).pid) if serving else None

    def start(self) -> psutil.Process:
        if found := self.find():
            return found
        with self.log.open("ab") as log:
            process = subprocess.Popen([*_COMMAND, "serve", "--store", self.store], stdout=log, stderr=log)
        deadline = time.monotonic() + 30
        while not (found := self.find()):
            if process.poll() is not None or time.monotonic() > deadline:
                process.kill()
                raise RuntimeError(f"ckptd serve did not start:\n{self.log.read_text()}")
            time.sleep(0.02)
        time.sleep(0.1)  # It listens a moment before it is ready.
        return found

    def stop(self) -> None:
        from ckptd.connection import control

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
    has_daemon = True
    resumes = ("warm", "late", "cold")
    overlap = "optimizer"
    keep_last: int | None = 2
    budget: int | None = None

    def __init__(self, root: Path, job: Job) -> None:
        from ckptd_client import Client

        super().__init__(root, job)
        if self.budget:
            os.environ["CKPTD_BUDGET"] = f"{self.budget >> 20}MiB"
        self.daemon = self.daemon_in(root)
        self.client = Client(RUN, store=self.daemon.store, keep_last=self.keep_last, overlap=self.overlap)

    @classmethod
    def daemon_in(cls, root: Path) -> Daemon:
        return Daemon(str(cls.folder_in(root)), cls.folder_in(root))

    @functools.cached_property
    def process(self) -> psutil.Process | None:
        return self.daemon.find() if is_leader() else None

    def save(self, step: int) -> Finish:
        return self.client.save(self.job.items(), step=step).wait

    def load(self, step: int) -> None:
        restored = self.client.restore(self.job.items())
        if restored is None or restored.step != step:
            raise RuntimeError(f"ckptd was to resume step {step}, but returned {restored}")

    @classmethod
    def before_restart(cls, root: Path, *, cold: bool) -> None:
        """A warm restart finds the daemon that holds the snapshot, and a cold one has to start another."""
        if cold:
            cls.daemon_in(root).stop()
            super().before_restart(root, cold=True)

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
