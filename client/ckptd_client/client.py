"""The trainer's handle on a run."""

import contextlib
import os
from collections.abc import Iterable, Mapping, MutableMapping
from types import TracebackType
from typing import Any, Literal, Self, SupportsIndex

from ckptd.errors import UsageError
from ckptd.repository.retention import Policy
from ckptd.repository.snapshot import Snapshot
from ckptd.stores import Location
from ckptd_client.job.pending import PendingSave
from ckptd_client.job.stopping import Stopping
from ckptd_client.open_run import OpenRun, is_failure
from ckptd_client.restore.match.findings import Options
from ckptd_client.restore.restoration import Restored


class Client:
    """Saves and restores one run. Every rank opens it, after `init_process_group`.

    Args:
        run: The run's name in the store.
        store: A directory, or a URL like `s3://bucket/prefix`. By default `CKPTD_STORE`, else `./checkpoints`.
        address: A daemon's `unix:PATH`. By default `CKPTD_ADDRESS`, else a daemon for the store is found or started.
        keep_last: Keep this many of the newest snapshots. With no `keep_*`, no snapshot is ever deleted.
        keep_best: Keep this many of the best.
        keep_every: Keep the steps that are a multiple of this.
        best: What is best, like `"loss:min"` or `"acc:max"`.
        overlap: What `save` may copy after it has returned: `"none"`, `"optimizer"` state, or `"all"`, which also
            defers parameters and is only for loops in which nothing but an optimizer step writes to them.
        solo: Rank 0 saves alone. Every rank still opens the client and restores.
        compress: Compress the shards without loss. It costs the daemon CPU time, and pays only on a slow link.
        timeout: Seconds without progress after which any wait fails.
    """

    def __init__(
        self,
        run: str,
        *,
        store: Location = None,
        address: str | os.PathLike[str] | None = None,
        keep_last: int | None = None,
        keep_best: int | None = None,
        keep_every: int | None = None,
        best: str | None = None,
        overlap: Literal["none", "optimizer", "all"] = "optimizer",
        solo: bool = False,
        compress: bool = False,
        timeout: float = 600.0,
    ) -> None:
        policy = Policy(keep_last, keep_best, keep_every, best)
        if keep_best and not best:
            raise UsageError("keep_best needs to know what is best: pass best='loss:min', say, or best='acc:max'")
        if overlap not in ("none", "optimizer", "all"):
            raise UsageError(f"overlap must be 'none', 'optimizer' or 'all', not {overlap!r}")
        self._open = OpenRun(run, store, address, timeout, policy, overlap, solo=solo, compress=compress)
        self.run = self._open.run
        self._stopping: Stopping | None = None

    def save(
        self,
        state: Mapping[str, Any],
        *,
        step: int,
        epoch: int | None = None,
        metrics: Mapping[str, Any] | None = None,
        commit: bool = True,
    ) -> PendingSave:
        """Capture `state` and the RNG streams. The snapshot is written in the background.

        `step` and `epoch` count those that are complete. If an earlier save has failed, this one is still made, and
        then that failure is raised.

        With `commit=False` it is a hold, which stays with the daemons of this node and a partner, and is cheap enough
        for every step. `restore` takes it like any other, and the newest is committed when the job ends.
        """
        return self._open.save(state, step, epoch, metrics, commit=commit)

    def restore(
        self,
        state: MutableMapping[str, Any],
        ref: str | SupportsIndex | Snapshot | None = None,
        *,
        exclude: str | Iterable[str] = (),
        strict: bool = True,
        rng: bool = True,
    ) -> Restored | None:
        """Resume this run: fill the objects in `state`, and replace its plain entries.

        Without a `ref` this takes the newest snapshot that is whole and healthy, and returns None only if the run
        has none at all. `exclude` takes globs such as `"model/head.*"`. With `strict=False`, missing and unexpected
        names become notes.
        """
        return self._open.restore(state, ref, Options.of(exclude, strict, rng))

    def report(self, step: int | str | Snapshot | PendingSave, metrics: Mapping[str, Any]) -> None:
        """Add metrics, such as a validation score, to a snapshot. Rank 0's count.

        Name it by its step, by what `save` returned, by its `Snapshot` or by a ref.
        """
        self._open.report(step, metrics)

    def should_stop(self) -> bool:
        """Whether any rank has had SIGTERM or SIGUSR1. All ranks call it at the same points, and get the same answer.

        Only the first call waits for the other ranks, so the answer may turn true a call after the signal. From that
        first call until `close`, the signals no longer end the process.
        """
        self._open.lifetime.check()
        if not self._stopping:
            self._stopping = self._open.lifetime.cleanup.enter_context(contextlib.closing(Stopping(self._open.ranks)))
        return self._stopping.ask()

    def wait(self) -> None:
        """Wait for every commit and hold, and raise if a save has failed."""
        self._open.wait()

    def close(self) -> None:
        """Wait as `wait` does, commit the newest hold unless a newer save was committed, and let go of the daemon."""
        self._open.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if error is not None and is_failure(error):
            self._open.close(error)
        else:
            self.close()
