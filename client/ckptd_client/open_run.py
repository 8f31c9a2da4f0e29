"""A run as one rank has it open. `Client`, the frameworks' checkpoints and imports all save and restore through it."""

import contextlib
import operator
import os
import time
from collections.abc import Mapping, MutableMapping
from typing import Any, SupportsIndex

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
from ckptd_client.job.lifetime import Lifetime, settle_earlier
from ckptd_client.job.link import Link
from ckptd_client.job.pending import PendingSave, save_of
from ckptd_client.job.ranks import Ranks
from ckptd_client.job.scores import Scores
from ckptd_client.restore.choose import resume
from ckptd_client.restore.match.findings import Options
from ckptd_client.restore.restoration import Restoration, Restored
from ckptd_client.runtime import loans, signals
from ckptd_client.runtime.gc_pause import collection_paused
from ckptd_client.save.saver import Amend, Saver
from ckptd_client.save.solo import SoloNames


class OpenRun(contextlib.AbstractContextManager["OpenRun"]):
    """`Client` documents the arguments and the calls."""

    @collection_paused()  # a store's libraries make a great many objects as they load
    def __init__(
        self,
        run: str,
        store: Location,
        address: str | os.PathLike[str] | None = None,
        timeout: float = 600.0,
        policy: Policy = Policy(),  # noqa: B008 (it is frozen)
        overlap: str = "optimizer",
        *,
        solo: bool = False,
        compress: bool = False,
    ) -> None:
        self.run = keys.check_run(run)
        if not (isinstance(timeout, int | float) and 0 < timeout < 1e8):
            raise UsageError(f"timeout must be a number of seconds above 0, not {timeout!r}")
        address = address or os.environ.get("CKPTD_ADDRESS")
        # With only an address, the store is whichever that daemon serves.
        url = None if address and store is None and not os.environ.get("CKPTD_STORE") else store_url(store, timeout)
        settle_earlier(run)

        with contextlib.ExitStack() as undo:
            self.ranks = ranks = Ranks(timeout)
            undo.callback(ranks.close)
            parts = 1 if solo else ranks.size

            def attach() -> tuple[str, bool]:
                self.link = Link(run, url, Address.parse(address) if address else None, ranks, parts, policy)
                undo.callback(self.link.close, clean=True)
                return run, bool(solo)

            if len(wishes := {tuple(wish) for wish in ranks.together(attach, "open the Client").distinct}) > 1:
                raise UsageError(f"all ranks must open the same run with the same solo, not {sorted(wishes)[:4]}")
            link = self.link
            launch = ranks.together(lambda: "" if ranks.rank else link.open(), "open the Client", slow=True)[0]
            ranks.together(lambda: ranks.rank and link.open(launch), "open the Client", slow=True)
            self._saver = Saver(link, ranks.size, overlap, solo=solo, compress=bool(compress))
            undo.pop_all()
        self.header = Header(lineage=launch, best=policy.best, world_size=ranks.size)
        """What the next save starts from."""
        self._saves_here = ranks.rank < parts
        self._solo = SoloNames(ranks.post, ranks.rank) if parts < ranks.size else None
        self._scores = Scores(link.repository, run, link.saves.failed_ids)
        self.lifetime = Lifetime(self, link, ranks, self._saver.finish_copy, self._saver.close)

    def save(
        self,
        state: Mapping[str, Any],
        step: int,
        epoch: int | None,
        metrics: Any,
        *,
        amend: Amend | None = None,
        commit: bool = True,
    ) -> PendingSave:
        self.lifetime.check()
        link, began = self.link, time.perf_counter()
        if self._solo:
            self._solo.saving(state)
        if not self._saves_here:
            return PendingSave(link.elsewhere(step), link.wait_for)
        with signals.held(), self.lifetime.turn("save"):
            save = link.begin(step)
            try:
                save.hold = not _truth(commit, "commit")
                save.step = _whole_number(step, "step")
                epoch = None if epoch is None else _whole_number(epoch, "epoch")
                header = msgspec.structs.replace(self.header, epoch=epoch, metrics=_stored_metrics(metrics))
                link.saves.alignment.begun(save.count, save.step)
                self._saver.save(state, save, header, amend)
            except BaseException as error:
                if not save.captured:  # or an interrupt came too late to stop it
                    self._saver.finish_copy()
                    link.abort(save, error, raised=True)
                raise
            self._scores.saved(save.id, save.step, header.metrics, hold=save.hold)
            save.blocked_seconds += time.perf_counter() - began
        link.saves.raise_failures()
        return PendingSave(save, link.wait_for)

    def restore(
        self, state: MutableMapping[str, Any], ref: str | SupportsIndex | Snapshot | None, options: Options
    ) -> Restored | None:
        self.lifetime.check()
        with self.lifetime.turn("restore"):
            link, ranks = self.link, self.ranks
            self._saver.finish_copy()
            named = None if ref is None else self._ref(ref)
            count = max(ranks.gather(link.saves.count, "call restore").distinct)
            if self._saves_here:
                link.skip_to(count)
            if solo := self._solo:
                ranks.together(lambda: solo.show("restore", state), "call restore")
                ranks.together(lambda: solo.check("restore"), "call restore")
            restoration = Restoration(link.repository, ranks, (ranks.rank, ranks.size), state, options)
            if restored := resume(link, ranks, restoration, named):
                commit = restored.snapshot.commit
                self.header = msgspec.structs.replace(self.header, lineage=commit.lineage, parent=commit.id)
                self._scores.restored(restored.snapshot)
                link.saves.drifted = link.saves.drifted.union(commit.drifted)
            if self._saves_here and not link.saves.count:
                self._saver.warm(state, restoration.footprint)
            return restored

    def report(self, which: int | str | Snapshot | PendingSave, metrics: Mapping[str, Any]) -> None:
        stored = _stored_metrics(metrics)
        self.lifetime.check()
        if self.ranks.rank == 0:
            with signals.held(), self.lifetime.turn("report"):
                if id := self._scored_snapshot(which, stored):
                    self.link.report(id, msgspec.json.encode(stored))
                    self._scores.scored(id, stored)

    def wait(self) -> None:
        self.lifetime.check()
        self.link.wait_all()
        loans.settle_own()
        self.link.saves.raise_failures()
        if self._solo:
            self._solo.check("save")

    def close(self, error: BaseException | None = None) -> None:
        """`error` is what ended the training. It matters more than a failed save."""
        if error is not None and is_failure(error):
            try:
                self.lifetime.close(clean=False)
            except CkptdError as failure:
                error.add_note(f"ckptd: {failure}")
            return
        try:
            if self._solo:
                self._solo.check("save")
        finally:
            self.lifetime.close(clean=True)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)

    def _ref(self, ref: str | SupportsIndex | Snapshot) -> Ref:
        return Ref.within(self.run, ref.removeprefix(f"{self.run}@") if isinstance(ref, str) else ref)

    def _scored_snapshot(self, which: int | str | Snapshot | PendingSave, metrics: Mapping[str, Any]) -> str | None:
        if isinstance(which, PendingSave):
            which = f"{save_of(which).run}@{save_of(which).id}"
        selector = self._ref(which).selector if isinstance(which, str | Snapshot) else _whole_number(which, "step")
        if isinstance(selector, int):
            return self._scores.snapshot_of(selector, metrics, self.header.lineage)
        if keys.ID.fullmatch(selector):
            return selector
        self.link.wait_all()  # or "latest" would be an earlier save than the caller's last
        return self.link.repository.resolve(Ref(self.run, selector)).id


def is_failure(error: BaseException) -> bool:
    return not isinstance(error, SystemExit) or bool(error.code)


def _whole_number(value: Any, what: str) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and 0 <= operator.index(value) <= 2**53:
            return operator.index(value)
    raise UsageError(f"{what} must be a whole number from 0 up, not {value!r:.100}")


def _truth(value: Any, what: str) -> bool:
    """None or a string would be a slip that decides whether anything reaches the store."""
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if value in (0, 1):
            return bool(value)
    raise UsageError(f"{what} must be True or False, not {value!r:.100}")


def _stored_metrics(metrics: Mapping[str, Any] | None) -> Any:
    return {} if metrics is None else store_metrics(metrics)
