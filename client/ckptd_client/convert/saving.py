"""Around the save of an import: keeping it out of the runs that jobs train in, and telling its progress.

An import is a launch. Its commit would make every later save of a running job fail, and would be what the next job
resumes from. No store can tell whether a job is still alive, so each import marks its launch, and by default a run
takes imports only while all its launches are marked.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator

from ckptd.errors import CkptdError, UsageError
from ckptd.format import keys
from ckptd.repository import Repository

_POLL = 0.5


def check_no_job(repository: Repository, run: str) -> None:
    if repository.job_launches(run):
        raise UsageError(
            f"a job has used run {run!r}. An import would become its latest snapshot, and if the job is still "
            "training its saves would fail. Import into a new run, or stop the job and pass --force"
        )


def check_order(repository: Repository, run: str, step: int, epoch: int | None) -> None:
    """A shell lists step-1000.pt before step-200.pt, and the job would then resume from the older one."""
    for latest in repository.history(run).snapshots[-1:]:
        if isinstance(step, int) and (step, epoch or 0) < (latest.step, latest.epoch or 0):
            here, there = (
                f"step {s}" + f", epoch {e}" * (e is not None) for s, e in ((step, epoch), (latest.step, latest.epoch))
            )
            raise UsageError(
                f"this checkpoint ({here}) would become the latest of run {run!r}, which is further along ({there}). "
                "Import the oldest first, use another run, or pass --force"
            )


@contextlib.contextmanager
def reporting(repository: Repository, run: str, total: int, progress: Callable[[int, int], object]) -> Iterator[None]:
    """Watch the new snapshot's folder grow."""
    earlier, ended = set(repository.ids(run)), threading.Event()

    def watch() -> None:
        while not ended.wait(_POLL):
            with contextlib.suppress(CkptdError):
                folders = [keys.under(run, id) for id in repository.ids(run) if id not in earlier]
                progress(min(sum(sum(repository.store.walk(folder).values()) for folder in folders), total), total)

    progress(0, total)
    watcher = threading.Thread(target=watch, name="ckptd-progress")
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
    progress(total, total)
