"""A framework's checkpoints: each is a pointer to a snapshot, and the framework says which go."""

import contextlib
import numbers
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import msgspec

from ckptd.errors import CkptdError, DamageError, UsageError
from ckptd.format import keys, limits
from ckptd.format.metadata import store_metrics
from ckptd.reading.catalog import Catalog
from ckptd.repository.retention import Policy
from ckptd.repository.snapshot import Snapshot
from ckptd.stores import Location
from ckptd_client.integrations.common import holding
from ckptd_client.integrations.common.deleter import Deleter
from ckptd_client.integrations.common.pointers import Checkpoint, Pointer
from ckptd_client.job.pending import PendingSave
from ckptd_client.open_run import OpenRun
from ckptd_client.state.gradients import left_to_caller
from ckptd_client.state.items import processors_in

T = TypeVar("T")


class Checkpoints(contextlib.AbstractContextManager["Checkpoints"]):
    """Every rank opens it. Only rank 0 touches the framework's files."""

    def __init__(
        self,
        run: str,
        store: Location,
        address: str | None,
        timeout: float,
        *,
        solo: bool,
        policy: Policy | None = None,
    ) -> None:
        self.opened = OpenRun(run, store, address, timeout, policy or Policy(), solo=solo)
        self.run, self.repository, self.rank = run, self.opened.link.repository, self.opened.ranks.rank
        self.deleter = Deleter(self.repository, run, lambda: self.lineage)
        self._newest: PendingSave | None = None
        self.job: str | None = None
        """Where jobs share a run, what tells this one from the others. Once it is set, a resume takes its holds."""
        self._has_swept = False

    @property
    def lineage(self) -> str:
        return self.opened.header.lineage

    def from_rank_0(self, work: Callable[[], T], kind: Any) -> T:
        """Collective: the result of `work`, which is of type `kind`, or its error."""
        ranks = self.opened.ranks
        data = ranks.together(
            lambda: b"" if ranks.rank else msgspec.msgpack.encode(work()), "reach the same checkpoint", slow=True
        )[0]
        result: T = msgspec.msgpack.decode(data, type=kind)
        return result

    def save(
        self,
        checkpoint: Checkpoint,
        state: Mapping[str, Any],
        *,
        step: int,
        epoch: int | None,
        metrics: Mapping[str, Any],
        gradients: bool = False,
    ) -> None:
        """Save `state`, and make `checkpoint` point to it. What was there stays until the snapshot has committed.

        Unused `gradients` are stored only if asked for, since the frameworks mostly keep them in their own way.
        """
        with contextlib.nullcontext() if gradients else left_to_caller():
            self._commit(checkpoint, state, step, epoch, dict(_numbers(metrics)))

    def _commit(
        self, checkpoint: Checkpoint, state: Mapping[str, Any], step: int, epoch: int | None, metrics: Any
    ) -> None:
        if self.rank:
            self.opened.save(state, step, epoch, metrics)
            return
        self.deleter.keep(checkpoint)
        old = self._own_pointer(checkpoint)
        replaces = self.deleter.replaced(checkpoint, old) if old else []
        processors = processors_in(state)
        items = [name for name in state if name not in processors]
        pointer = self._pointer(self.opened.link.next_id(step), step, self.lineage, items, replaces)
        # Anything but a pointer of this lineage is something that a resume could not fall back on.
        may_precede = bool(old) or checkpoint.is_link() or not checkpoint.exists()

        def take_over() -> None:
            if checkpoint.is_folder():
                checkpoint.delete()
            checkpoint.write(pointer)

        if may_precede:
            checkpoint.write(pointer)
        try:
            self._newest = self.opened.save(state, step, epoch, metrics)
        except BaseException:
            # The failure may be that of an earlier save, and then this one has been made all the same.
            if self._has_committed(pointer):
                if not may_precede:
                    take_over()
            elif old:
                checkpoint.write(old)
            elif may_precede:
                checkpoint.delete()
            raise
        if not may_precede:
            self._newest.wait()
            take_over()
        if replaces:
            self.deleter.remove(None, replaces, self._newest)
        if self.job is not None and not self._has_swept and "optimizer" in state:
            self._sweep_holds()

    def hold(self, state: Mapping[str, Any], *, step: int, epoch: int | None, gradients: bool = False) -> None:
        """Like `save`, but the snapshot stays with the daemons, and no file stands for it."""
        assert self.job is not None
        with contextlib.nullcontext() if gradients else left_to_caller():
            self.opened.save(state, step, epoch, holding.metrics_of(self.job), commit=False)

    def report(self, metrics: Mapping[str, Any]) -> None:
        """Add metrics to the newest save."""
        if self._newest:
            self.opened.report(self._newest, dict(_numbers(metrics)))

    def _sweep_holds(self) -> None:
        """The end of each earlier launch has committed its last hold, which no framework would ever delete."""
        self._has_swept, snapshots = True, self.repository.history(self.run).snapshots
        if ids := [each.id for each in snapshots if holding.is_hold_of(self.job, each)]:
            self.deleter.remove(None, ids, self._newest)

    def _has_committed(self, pointer: Pointer) -> bool:
        with contextlib.suppress(CkptdError):
            self.opened.link.wait_all()
            return self.repository.is_committed(pointer.run, pointer.id)
        return False

    def remove(self, checkpoint: Checkpoint) -> None:
        """Delete a checkpoint and its snapshot, once the newest save has committed."""
        if not self.deleter.is_going(checkpoint):
            pointer = self._own_pointer(checkpoint)
            self.deleter.remove(checkpoint, [pointer.id, *pointer.replaces] if pointer else [], self._newest)

    def adopt(self, checkpoint: Checkpoint, snapshot: Snapshot) -> None:
        """Make a checkpoint for a snapshot that has lost its own."""
        with contextlib.suppress(DamageError):
            items = Catalog(self.repository, snapshot).items
            checkpoint.write(self._pointer(snapshot.id, snapshot.step, snapshot.lineage, items, []))

    def wait(self) -> None:
        """Wait for every commit and every deletion."""
        self.opened.wait()
        self.deleter.wait()

    def close(self, error: BaseException | None) -> None:
        """`error` is what ended the training, which a failed save must not hide."""
        with contextlib.closing(self.deleter):
            self.opened.close(error)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)

    def await_commit(self, pointer: Pointer) -> None:
        """If this launch is still saving the pointer's snapshot, wait for that. Not collective."""
        link = self.opened.link
        if self.rank == 0:
            self.opened.wait()
        elif keys.launch_of(pointer.id) == link.launch:
            deadline = time.monotonic() + link.timeout
            while not self.repository.is_committed(pointer.run, pointer.id) and time.monotonic() < deadline:
                time.sleep(0.05)

    def _pointer(self, id: str, step: int, lineage: str, items: Iterable[str], replaces: list[str]) -> Pointer:
        store, run = self.repository.store.url, self.run
        return Pointer(store=store, run=run, id=id, step=step, lineage=lineage, items=list(items), replaces=replaces)

    def _own_pointer(self, checkpoint: Checkpoint) -> Pointer | None:
        """The checkpoint's pointer, if its snapshot is this launch's to delete. A link owns nothing."""
        with contextlib.suppress(DamageError):
            pointer = None if checkpoint.is_link() else checkpoint.read()
            if pointer and (pointer.run, pointer.lineage) == (self.run, self.lineage):
                return pointer
        return None


def _numbers(metrics: Mapping[str, Any]) -> Iterator[tuple[str, numbers.Real]]:
    """Frameworks log all sorts of things. Those that a snapshot cannot have as metrics are no reason to lose it."""
    for name, value in list(metrics.items())[: limits.METRICS]:
        with contextlib.suppress(UsageError):
            store_metrics({name: value})
            yield name, value
