"""Saving an imported state, and keeping imports out of the runs that jobs train in.

An import is a launch. Its commit would make every later save of a running job fail, and would be what the next job
resumes from. No store can tell whether a job is still alive, so each import marks its launch, and by default a run
takes imports only while all its launches are marked.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ckptd.errors import CkptdError, DamageError, UsageError, some
from ckptd.format import keys
from ckptd.repository import Repository, removal
from ckptd.repository.snapshot import Snapshot
from ckptd.stores import open_store
from ckptd_client.convert.files.inputs import Inputs
from ckptd_client.open_run import OpenRun

_POLL = 0.5


def check_no_job(run: str, url: str) -> None:
    if Repository(open_store(url)).job_launches(run):
        raise UsageError(
            f"a job has used run {run!r}. An import would become its latest snapshot, and if the job is still "
            "training its saves would fail. Import into a new run, or stop the job and pass --force"
        )


def save(
    state: dict[str, Any],
    inputs: Inputs,
    run: str,
    url: str,
    step: int,
    epoch: int | None,
    metrics: dict[str, float],
    *,
    force: bool,
    progress: Callable[[int, int], object] | None,
) -> Snapshot:
    repository = Repository(open_store(url))
    if not force:
        _check_order(repository, run, step, epoch)
    with OpenRun(run, url, overlap="none") as opened:
        repository.mark_import(run, opened.link.launch)
        if not force:  # a job may have started while the file was being read
            check_no_job(run, url)
        with _reporting(repository, run, inputs.bytes, progress) if progress else contextlib.nullcontext():
            pending = opened.save(state, step, epoch, metrics, rng=False)  # this process's are not the training's
            rewritten = inputs.rewritten()  # the tensors have only now been read from the files
            snapshot = pending.wait()
    if rewritten:
        removal.remove(repository, run, snapshot.id)
        raise DamageError(f"{some(rewritten)} changed while it was being imported; import a copy that no job writes to")
    return snapshot


def _check_order(repository: Repository, run: str, step: int, epoch: int | None) -> None:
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
def _reporting(repository: Repository, run: str, total: int, progress: Callable[[int, int], object]) -> Iterator[None]:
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
