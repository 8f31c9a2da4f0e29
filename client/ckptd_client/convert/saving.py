"""Around the save of an import: keeping it out of the runs that jobs train in, adding what is no item, and telling
its progress.

An import is a launch. Its commit would make every later save of a running job fail, and would be what the next job
resumes from. No store can tell whether a job is still alive, so each import marks its launch, and by default a run
takes imports only while all its launches are marked.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec
import torch

from ckptd.errors import CkptdError, UsageError
from ckptd.format import keys
from ckptd.format.pretrained import Pretrained
from ckptd.format.values import Encoder
from ckptd.repository import Repository
from ckptd_client.save.walk.leaves import VALUE, Leaf
from ckptd_client.save.walk.walker import Walked

_POLL = 0.5


class Extras(NamedTuple):
    """What a snapshot has beside its items."""

    streams: list[dict[str, Any]]
    """The RNG streams of each rank."""
    documents: dict[str, Pretrained]
    """Those that publish the item `model`."""

    def amend(self, walked: Walked) -> None:
        # This process's own streams are not the training's.
        streams = self.streams[0] | ({"ranks": self.streams} if self.streams[1:] else {}) if self.streams else None
        walked.rng = msgspec.json.encode(Encoder().encode(streams, "the RNG state"))
        documents = {f"/pretrained/{name}": document for name, document in self.documents.items()}
        for name, document in documents.items():
            data = torch.frombuffer(bytearray(msgspec.json.encode(document)), dtype=torch.uint8)
            walked.leaves.append(Leaf(name, data.dtype, data.shape, VALUE, data.device, None))
            walked.tensors.append(data)
        if documents:
            walked.items["model"] = msgspec.structs.replace(walked.items["model"], pretrained=tuple(documents))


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
