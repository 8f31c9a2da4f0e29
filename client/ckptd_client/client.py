"""The trainer's handle on a run."""

import atexit
import contextlib
import logging
import multiprocessing.util
import operator
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from types import TracebackType
from typing import Any, Literal, Self, SupportsIndex

import msgspec

from ckptd.errors import CkptdError, UsageError
from ckptd.format import keys
from ckptd.format.keys import Ref
from ckptd.format.metadata import store_metrics
from ckptd.ipc.addresses import Address
from ckptd.repository.commit import Header
from ckptd.repository.retention import Policy
from ckptd.repository.snapshot import Snapshot
from ckptd.stores import Location, store_url
from ckptd_client.job.alignment import Alignment
from ckptd_client.job.link import Link
from ckptd_client.job.pending import PendingSave
from ckptd_client.job.preemption import SignalWatch
from ckptd_client.job.ranks import Ranks
from ckptd_client.job.scores import Scores
from ckptd_client.job.turns import Turns
from ckptd_client.restore.choose import resume
from ckptd_client.restore.match.findings import Options
from ckptd_client.restore.restoration import Restoration, Restored
from ckptd_client.runtime import signals
from ckptd_client.save.saver import Saver
from ckptd_client.save.solo import SoloNames

log = logging.getLogger("ckptd")


class Client:
    """Saves and restores one run. Every rank opens it, after `init_process_group`.

    Args:
        run: The run's name in the store.
        store: A directory or an `s3://` prefix. By default `CKPTD_STORE`, else `./checkpoints`.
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

    _saves_rng = True
    """False for an import, whose process has nothing to do with the training that it stores."""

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
        self.run = keys.check_run(run)
        policy = Policy(keep_last, keep_best, keep_every, best)
        if keep_best and not best:
            raise UsageError("keep_best needs to know what is best: pass best='loss:min', say, or best='acc:max'")
        if overlap not in ("none", "optimizer", "all"):
            raise UsageError(f"overlap must be 'none', 'optimizer' or 'all', not {overlap!r}")
        if not (isinstance(timeout, int | float) and 0 < timeout < 1e8):
            raise UsageError(f"timeout must be a number of seconds above 0, not {timeout!r}")
        address = address or os.environ.get("CKPTD_ADDRESS")
        # With only an address, the store is whichever that daemon serves.
        url = None if address and store is None and not os.environ.get("CKPTD_STORE") else store_url(store, timeout)
        _close_abandoned()

        with contextlib.ExitStack() as undo:
            self._ranks = ranks = Ranks(timeout)
            undo.callback(ranks.close)
            parts = 1 if solo else ranks.size

            def attach() -> tuple[str, bool]:
                daemon = Address.parse(address) if address else None
                self._link = Link(
                    run, url, daemon, ranks.rank, parts, policy, timeout, Alignment(ranks.post, ranks.rank)
                )
                undo.callback(self._link.close, clean=True)
                return run, bool(solo)

            if len(wishes := {tuple(wish) for wish in ranks.together(attach, "open the Client")}) > 1:
                raise UsageError(f"all ranks must open the same run with the same solo, not {sorted(wishes)[:4]}")
            link = self._link
            launch = ranks.together(lambda: "" if ranks.rank else link.open(), "open the Client", slow=True)[0]
            ranks.together(lambda: ranks.rank and link.open(launch), "open the Client", slow=True)
            self._saver = Saver(link, ranks.size, overlap, solo=solo, compress=bool(compress))
            undo.pop_all()
        self._header = Header(lineage=launch, best=best, world_size=ranks.size)
        self._saves_here = ranks.rank < parts
        self._solo = SoloNames(ranks.post, ranks.rank) if parts < ranks.size else None
        self._scores = Scores(link.repository, run, launch, lambda id: _has_failed(link, id))
        self._turns = Turns()
        self._cleanup = contextlib.ExitStack()
        if multiprocessing.parent_process():  # such a child runs no atexit hook
            self._cleanup.callback(multiprocessing.util.Finalize(None, _close_at_exit, exitpriority=0).cancel)
        self._watch: SignalWatch | None = None
        self._stopping = False
        _open[link] = weakref.ref(self), _closer(link, self._saver, ranks, self._turns, self._cleanup)

    def save(
        self,
        state: Mapping[str, Any],
        *,
        step: int,
        epoch: int | None = None,
        metrics: Mapping[str, Any] | None = None,
    ) -> PendingSave:
        """Capture `state` and the RNG streams. The snapshot is written in the background.

        `step` and `epoch` count those that are complete. If an earlier save has failed, this one is still made, and
        then that failure is raised.
        """
        link = self._usable()
        if self._solo:
            self._solo.saving(state)
        if not self._saves_here:
            return link.elsewhere(step)
        with signals.held(), self._turns.taking("save"):
            save = self._usable().begin(step)
            try:
                save.step = _count(step, "step")
                epoch = None if epoch is None else _count(epoch, "epoch")
                header = msgspec.structs.replace(self._header, epoch=epoch, metrics=_metrics(metrics))
                link.alignment.begun(save._count, save.step)
                self._saver.save(state, save, header, rng=self._saves_rng)
            except BaseException as error:
                if not save._captured:  # or an interrupt came too late to stop it
                    self._saver.finish_copy()
                    link.abort(save, error, raised=True)
                raise
            self._scores.saved(keys.snapshot_id(link.launch, save._count), save.step, header.metrics)
        link.raise_failures()
        return save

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
        self._usable()
        with self._turns.taking("restore"):
            link, ranks, options = self._usable(), self._ranks, Options.of(exclude, strict, rng)
            self._saver.finish_copy()
            named = None if ref is None else self._ref(ref)
            saves = max(ranks.gather(link.saves, "call restore"))
            if self._saves_here:
                link.skip_to(saves)
            if solo := self._solo:
                ranks.together(lambda: solo.show("restore", state), "call restore")
                ranks.together(lambda: solo.check("restore"), "call restore")
            restoration = Restoration(link.repository, ranks, (ranks.rank, ranks.size), state, options)
            restored = resume(link, ranks, restoration, named)
            if restored:
                commit = restored.snapshot.commit
                self._header = msgspec.structs.replace(self._header, lineage=commit.lineage, parent=commit.id)
                self._scores.restored(restored.snapshot)
                link.drifted = link.drifted.union(commit.drifted)
            if self._saves_here and not link.saves:
                self._saver.warm(state, restoration.footprint)
            return restored

    def report(self, step: int | str | Snapshot | PendingSave, metrics: Mapping[str, Any]) -> None:
        """Add metrics, such as a validation score, to a snapshot. Rank 0's count.

        Name it by its step, by what `save` returned, by its `Snapshot` or by a ref.
        """
        stored = _metrics(metrics)
        self._usable()
        if self._ranks.rank == 0:
            with signals.held(), self._turns.taking("report"):
                if id := self._scored_snapshot(step, stored):
                    self._usable().report(id, msgspec.json.encode(stored))
                    self._scores.scored(id, stored)

    def should_stop(self) -> bool:
        """Whether any rank has had SIGTERM or SIGUSR1. All ranks call it at the same points, and get the same answer.

        From its first call until `close`, those signals no longer end the process.
        """
        self._usable()
        if not self._watch:
            self._watch = self._cleanup.enter_context(contextlib.closing(SignalWatch()))
        self._stopping = self._stopping or any(self._ranks.gather(self._watch.seen, "call should_stop"))
        return self._stopping

    def wait(self) -> None:
        """Wait for every commit, and raise if a save has failed."""
        link = self._usable()
        link.wait_all()
        link.raise_failures()
        if self._solo:
            self._solo.check("save")

    def close(self) -> None:
        """Wait as `wait` does, and let go of the daemon."""
        try:
            if self._solo:
                self._solo.check("save")
        finally:
            _close(self._link, clean=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
            return
        try:
            _close(self._link, clean=False)
        except CkptdError as failure:  # the user's own exception matters more
            error.add_note(f"ckptd: {failure}")

    def _ref(self, ref: str | SupportsIndex | Snapshot) -> Ref:
        return Ref.within(self.run, ref.removeprefix(f"{self.run}@") if isinstance(ref, str) else ref)

    def _scored_snapshot(self, which: int | str | Snapshot | PendingSave, metrics: Mapping[str, Any]) -> str | None:
        if isinstance(which, PendingSave):
            which = f"{which._link.run}@{keys.snapshot_id(which._link.launch, which._count)}"
        selector = self._ref(which).selector if isinstance(which, str | Snapshot) else _count(which, "step")
        if isinstance(selector, int):
            return self._scores.snapshot_of(selector, metrics, self._header.lineage)
        if keys.ID.fullmatch(selector):
            return selector
        self._link.wait_all()  # or "latest" would be an earlier save than the caller's last
        return self._link.repository.resolve(Ref(self.run, selector)).id

    def _usable(self) -> Link:
        if self._link.process != os.getpid():
            raise UsageError("a Client works only in the process that opened it; open another in this one")
        if self._link not in _open:
            raise UsageError("this Client is closed")
        return self._link


def _count(value: Any, what: str) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and 0 <= operator.index(value) <= 2**53:
            return operator.index(value)
    raise UsageError(f"{what} must be a whole number from 0 up, not {value!r:.100}")


def _has_failed(link: Link, id: str) -> bool:
    return keys.launch_of(id) == link.launch and keys.order(id)[2] in link.failed_counts


def _metrics(metrics: Mapping[str, Any] | None) -> Any:
    return {} if metrics is None else store_metrics(metrics)


_open: dict[Link, tuple[weakref.ref[Client], Callable[[bool], None]]] = {}
"""The clients that have not been closed. Their saves go on, and are awaited at exit, even if nothing refers to them."""


def _closer(
    link: Link, saver: Saver, ranks: Ranks, turns: Turns, cleanup: contextlib.ExitStack
) -> Callable[[bool], None]:
    def close(clean: bool) -> None:
        with turns.taking("close"):  # refused at once, if it is to be
            pass
        waited = False
        try:
            saver.finish_copy()
            link.wait_all()  # a signal handler may still save here
            waited = True
        finally:
            with turns.taking("close"):
                if _open.pop(link, None):
                    with cleanup, contextlib.closing(ranks), contextlib.ExitStack() as ending:
                        ending.callback(link.close, clean=clean)
                        saver.close()
                        if waited and not link.idle:
                            link.wait_all()
        link.raise_failures()

    return close


def _close(link: Link, *, clean: bool) -> None:
    if (entry := _open.get(link)) and link.process == os.getpid():
        entry[1](clean)


def _close_abandoned() -> None:
    """Let go of clients that were dropped while open, as when a notebook cell is run again."""
    for link, (client, _) in list(_open.items()):
        if client() is None and link.idle and not link.has_failures:
            _close(link, clean=True)


@atexit.register
def _close_at_exit() -> None:
    failed = False
    for link in list(_open):
        try:
            _close(link, clean=not hasattr(sys, "last_value"))
        except CkptdError as error:
            print(f"ckptd: {error}", file=sys.stderr)
            failed = True
    if failed:
        # An exit hook has no other way to keep a lost save from passing for success.
        logging.shutdown()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
