"""What the benchmark asks of a checkpointer."""

import contextlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

import torch.distributed as dist

from benchmarks.jobs import Job

Finish = Callable[[], object]


class Contender:
    """A checkpointer that keeps one folder for each step."""

    name: ClassVar[str]
    asynchronous: ClassVar[bool] = False
    safe_unaided: ClassVar[bool] = True
    """False if the training loop has to take a lock for it."""
    resumes: ClassVar[tuple[str, ...]] = ("warm", "cold")
    """The cases of a restart. Empty if it is another way to save for a reader that is measured already."""
    needs_group: ClassVar[bool] = False
    """A process group, even alone."""
    has_daemon: ClassVar[bool] = False
    """Then its job's processes end as in a crash."""

    def __init__(self, root: Path, job: Job) -> None:
        """The library is imported here or later, since that is a part of a restart."""
        self.job, self.folder = job, self.folder_in(root)
        self.folder.mkdir(exist_ok=True)

    @classmethod
    def folder_in(cls, root: Path) -> Path:
        return root / cls.__name__.lower()

    def save(self, step: int) -> Finish:
        """Return when training may go on, with a function that returns when the checkpoint is durable."""
        raise NotImplementedError

    def load(self, step: int) -> None:
        raise NotImplementedError

    def guard(self) -> contextlib.AbstractContextManager[object]:
        """What an optimizer step has to run under."""
        return contextlib.nullcontext()

    @classmethod
    def before_restart(cls, root: Path, *, cold: bool) -> None:
        """Put the files in the page cache, or take them out."""
        for path in files(cls.folder_in(root)):
            with path.open("rb", buffering=0) as file:
                if cold:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                while not cold and file.read(1 << 20):
                    pass

    def path(self, step: int) -> Path:
        return self.folder / str(step)

    def discard(self, step: int) -> None:
        if is_leader() and self.path(step).exists():
            shutil.rmtree(self.path(step))

    def sync(self, step: int) -> None:
        """Make a checkpoint as durable as ckptd's: its files, and the folders that name them."""
        for path in *self.path(step).rglob("*"), self.path(step), self.folder:
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)

    def synced_after(self, wait: Finish, step: int) -> Finish:
        def finish() -> None:
            wait()
            self.sync(step)

        return finish

    def close(self) -> None:
        pass

    def leave(self) -> None:
        if not self.has_daemon:
            self.close()


def files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def is_leader() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def barrier() -> None:
    if dist.is_initialized():
        dist.barrier()
