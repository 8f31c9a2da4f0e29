"""A rank's place in a launch: its daemon, the saves that it has in flight there, and every wait on them."""

import contextlib
import functools
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable
from numbers import Integral

import msgspec

from ckptd.connection import finder
from ckptd.connection.attachment import Attachment
from ckptd.errors import CkptdError, DaemonError, SaveError, StoreError, UsageError
from ckptd.format.metadata import Commit, parse
from ckptd.ipc import daemon_pb2 as pb
from ckptd.ipc.addresses import Address
from ckptd.repository import Repository
from ckptd.repository.commit import StoredSaves
from ckptd.repository.retention import Policy
from ckptd.repository.snapshot import Snapshot
from ckptd.stores import open_store
from ckptd.system.threads import Worker, within
from ckptd_client.job.alignment import Alignment, out_of_step
from ckptd_client.job.pending import PendingSave
from ckptd_client.runtime import signals

log = logging.getLogger("ckptd")

_MARKER_PATIENCE = 65.0
"""Seconds for which a mount may go on saying that a new file is missing."""
_FIRST_CONNECT_PATIENCE = 5.0
_SIGNAL_DELAY = 0.05

_links: "weakref.WeakSet[Link]" = weakref.WeakSet()


class Link:
    def __init__(
        self,
        run: str,
        store: str | None,
        address: Address | None,
        rank: int,
        parts: int,
        policy: Policy,
        timeout: float,
        alignment: Alignment,
    ) -> None:
        self.run, self.rank, self.parts, self.timeout = run, rank, parts, timeout
        self._store, self._address, self._policy = store, address, policy
        self.alignment = alignment
        self.failed_counts: set[int] = set()
        self.process = os.getpid()
        self.launch = ""
        self.saves = 0
        self.closed = False
        self.has_snapshot = False
        """The job has committed or restored one, so it is past its fresh start."""
        self.drifted: frozenset[str] = frozenset()
        self._changed = threading.Condition()
        self._wakes = self._notices = self._reports = 0
        self._progress: object = None
        self._pending: dict[int, PendingSave] = {}
        self._failed: list[PendingSave] = []
        self._errors: list[str] = []
        self._lost: set[int] = set()
        self._unwritten: dict[int, tuple[str, bytes]] = {}
        """The late metrics that are not yet known to be in the store, by number."""
        # A notebook cell that is run again must not overtake the saves of the client that it left open.
        for earlier in [link for link in _links if (link.run, link.process) == (run, self.process)]:
            earlier._wait_for_saves()
        self._attach(min(timeout, _FIRST_CONNECT_PATIENCE))
        self.repository = Repository(open_store(store or self.attachment.store, timeout))
        self.copier, self.courier = Worker("ckptd-copy"), Worker("ckptd-stage")
        """The threads that go on with a save after its call, and so may be using the attachment's slots."""
        _links.add(self)

    def open(self, launch: str = "", saves: int = 0) -> str:
        """Join a launch, or begin one."""
        patience = 0 if self.attachment.store.startswith("s3://") else min(self.timeout, _MARKER_PATIENCE)
        deadline, policy = time.monotonic() + patience, msgspec.json.encode(self._policy)
        request = {"launch": launch, "parts": self.parts, "timeout": self.timeout, "saves": saves}
        while not (response := self.attachment.call("Open", policy=policy, **request)).found:
            if time.monotonic() > deadline:
                raise StoreError(
                    f"the store {self.attachment.store} on this node is not the one that rank 0 opened. "
                    "Give every node the same store: a folder on a shared file system, or an s3:// prefix"
                )
            time.sleep(0.2)
        self.launch = str(response.launch)
        self.check_store()
        for number, (snapshot, metrics) in sorted(self._unwritten.items()):  # the last daemon may have lost them
            self.attachment.call("Report", number=number, snapshot=snapshot, metrics=metrics)
        threading.Thread(target=self._watch, args=(self.attachment,), name="ckptd-watcher", daemon=True).start()
        return self.launch

    def check_store(self) -> None:
        """Without this, some other store, or a vanished one, would look like a run that has no snapshot."""
        if not self.repository.await_launch(self.run, self.launch, min(self.timeout, 1.0)):
            raise StoreError(
                f"this process does not find the run {self.run!r} in {self.repository.store.url}, though the daemon at "
                f"{self.attachment.address} has opened it in {self.attachment.store}. Both must see the same store"
            )

    def connected(self, *, beginning: bool = False) -> Attachment:
        """The attachment, to another daemon if the last one has gone. `beginning`: the newest save is for that one."""
        if not self.attachment.is_alive():
            self._lose(self.attachment)
            self._detach()
            self._attach(self.timeout)
            try:
                self.open(self.launch, self.saves - beginning)
            except BaseException:
                self._detach()
                raise
        for count in sorted(self._lost):
            self.attachment.call("Abort", save=count, reason=f"rank {self.rank} lost its daemon")
            self._lost.remove(count)
        return self.attachment

    # Saves

    def begin(self, step: int) -> PendingSave:
        """Every call of `save` takes a count, even one that fails, so that the ranks stay in step."""
        while isinstance(step, Integral) and self.alignment.is_taken(self.saves + 1, step):
            self.skip_to(self.saves + 1)
        with self._changed:
            self.saves += 1
            self._pending[self.saves] = PendingSave(self, self.saves, step)
            return self._pending[self.saves]

    def skip_to(self, saves: int) -> None:
        """Give up the counts that other ranks have taken without this one."""
        with self._changed:
            skipped, self.saves = range(self.saves + 1, saves + 1), max(self.saves, saves)
        for count in skipped:
            try:
                self.attachment.call("Abort", save=count, reason=out_of_step(self.rank))
            except DaemonError:
                self._give_up(count)

    def elsewhere(self, step: int) -> PendingSave:
        """The handle that a rank gets for a save which rank 0 makes alone."""
        save = PendingSave(self, 0, step)
        save._staged = save._raised = True
        save._outcome = "with solo=True only rank 0 saves, so only rank 0 can wait for the snapshot"
        return save

    def staged(self, save: PendingSave) -> None:
        with self._changed:
            save._staged = True
            self._wake()

    def abort(self, save: PendingSave, error: BaseException, *, raised: bool) -> None:
        """Give up a save whose slots nothing writes to any more. `raised`: the caller is getting the error now."""
        reason = str(error) if isinstance(error, CkptdError) else repr(error)
        save._raised |= raised
        self._settle(save._count, reason)
        try:
            if not self.attachment.is_alive():
                raise DaemonError(reason)
            # After a daemon has been silent for the whole timeout, the caller should not wait that long again.
            patience = 1.0 if isinstance(error, DaemonError) else None
            self.attachment.call("Abort", patience, save=save._count, reason=f"rank {self.rank}: {reason}")
        except DaemonError:
            self._give_up(save._count)

    def report(self, snapshot: str, metrics: bytes) -> None:
        self._reports += 1
        self.connected().call("Report", number=self._reports, snapshot=snapshot, metrics=metrics)
        self._unwritten[self._reports] = snapshot, metrics

    @property
    def has_failures(self) -> bool:
        return bool(self._errors) or not all(save._raised for save in self._failed)

    def raise_failures(self) -> None:
        if not (self._failed or self._errors):
            return
        with signals.held(), self._changed:
            failed, self._failed = [save for save in self._failed if not save._raised], []
            errors, self._errors = [save._failure() for save in failed] + self._errors, []
        if errors:
            raise SaveError("; ".join(errors[:3]) + (f"; and {len(errors) - 3} more" if len(errors) > 3 else ""))

    # Waiting

    @property
    def idle(self) -> bool:
        return not self._pending

    def wait_for(self, save: PendingSave, done: Callable[[], bool]) -> None:
        if done():
            return
        if os.getpid() != self.process:
            raise UsageError("a save can be awaited only by the process that made it")
        if self.closed:
            raise UsageError(
                f"the Client was closed before the save of step {save.step} had ended; try: ckptd ls {self.run}"
            )
        with signals.held(waiting=True):
            try:
                self.wait_until(done, f"the save of step {save.step}")
            except DaemonError as error:
                self._lose(self.attachment, str(error) if self.attachment.is_alive() else None)

    def wait_all(self) -> None:
        """Wait for every outcome, and for the retention that follows."""
        self._wait_for_saves()
        if (self.saves or self._reports) and self.attachment.is_alive() and not self._lost:
            with contextlib.suppress(DaemonError), signals.held(waiting=True):
                self.wait_until(lambda: not self.poll().tidying, "late metrics and retention")
        if self._unwritten:
            self._unwritten.clear()
            self._errors.append(f"the daemon at {self.attachment.address} was lost, and late metrics may have been too")

    def wait_until(self, done: Callable[[], bool], what: str, progress: Callable[[], object] = tuple) -> None:
        """`done` is asked again whenever the daemon has news. The daemon's own deadline comes first, with a better
        account of who is late, so this one catches only a daemon that is stuck."""
        seen, moved, patience = None, time.monotonic(), self.timeout * 1.5 + 1
        while True:
            wakes = self._wakes
            if done():
                return
            if not self._sleep(wakes):
                self.poll()
            if seen != (seen := (self._progress, progress())):
                moved = time.monotonic()
            elif time.monotonic() > moved + patience:
                raise DaemonError(
                    f"the daemon at {self.attachment.address} made no progress on {what} in {patience:g} s"
                )

    def poll(self, attachment: Attachment | None = None) -> pb.PollResponse:
        with self._changed:
            seen, unknown_from = self._notices, min(self._pending, default=self.saves + 1)
        attachment = attachment or self.attachment
        reports = list(self._unwritten)
        response: pb.PollResponse = attachment.call("Poll", unknown_from=unknown_from, notices_seen=seen)
        self._progress = response.progress
        attachment.keep_only(response.live, response.top)
        for number in () if response.tidying else reports:
            self._unwritten.pop(number, None)
        for outcome in response.outcomes:
            self._settle(outcome.save, outcome.failure or parse(outcome.commit, Commit, "the daemon's answer"))
        with self._changed:
            for notice in response.notices[self._notices - seen :]:
                self._notices += 1
                (self._errors.append if notice.error else log.warning)(notice.text)
        return response

    def close(self, *, clean: bool) -> None:
        """A daemon that the client started stays for a restart, unless the end is `clean`."""
        _links.discard(self)
        self.closed = True
        with contextlib.suppress(CkptdError):
            if clean and self.attachment.is_alive():
                self.attachment.call("Close", 1.0)
        self._detach()
        self.copier.close()
        self.courier.close()

    def _sleep(self, wakes: int) -> bool:
        """Whether there is news within a second. Signal handlers run here, where no lock is held."""
        deadline = time.monotonic() + min(1, self.timeout / 4)
        while time.monotonic() < deadline:
            signals.let_through()
            with self._changed:
                if self._changed.wait_for(lambda: self._wakes != wakes, _SIGNAL_DELAY):
                    return True
        return False

    def _wait_for_saves(self) -> None:
        for save in list(self._pending.values()):
            self.wait_for(save, save.done)

    def _attach(self, patience: float) -> None:
        wish = pb.Attach(run=self.run, rank=self.rank)
        if self._address:
            greeting = finder.attach_at(self._address, wish, self.timeout, patience)
        else:
            assert self._store
            greeting = finder.attach_for(self._store, wish, self.timeout)
        self.attachment, self._notices = Attachment(greeting, self.timeout), 0

    def _detach(self) -> None:
        self.attachment.end_calls()
        self.copier.join()
        self.courier.join()
        self.attachment.close()

    def _watch(self, attachment: Attachment) -> None:
        while b"" not in (heard := attachment.listen()):
            if b"P" in heard:
                with contextlib.suppress(CkptdError):  # whoever waits will meet the same error
                    self.poll(attachment)
            with self._changed:
                self._wake()
        self._lose(attachment)

    def _lose(self, attachment: Attachment, reason: str | None = None) -> None:
        """Settle the saves of a daemon that has gone or is stuck. The store tells which of them it had committed."""
        with self._changed:
            orphans = [save._count for save in self._pending.values() if save._attachment is attachment]
        # The daemon goes on with what a closed client had staged.
        for count in () if self.closed else orphans:
            # Whatever holds the daemon up may be the store, and would hold this up too.
            commit = within(self.timeout, functools.partial(self._find_commit, count))
            if not commit and count in self._pending:
                self._give_up(count)
            self._settle(count, commit or reason or f"the daemon at {attachment.address} went away")
        with self._changed:
            self._wake()

    def _find_commit(self, count: int) -> Commit | None:
        with contextlib.suppress(CkptdError):
            return StoredSaves(self.repository, self.run, self.launch).find(count)
        return None

    def _give_up(self, count: int) -> None:
        """With no daemon to tell, tell the other nodes through the store, and the next daemon when there is one."""

        def record() -> None:
            with contextlib.suppress(CkptdError):
                ledger = StoredSaves(self.repository, self.run, self.launch)
                ledger.record_failure(count, self.rank, f"rank {self.rank} lost its daemon")

        self._lost.add(count)
        if self.parts > 1:
            within(self.timeout, record)

    def _settle(self, count: int, outcome: Commit | str) -> None:
        if not isinstance(outcome, str):
            self.alignment.committed(count)
        elif count in self._pending:
            outcome = self.alignment.failed(count) or outcome
        with self._changed:
            if (save := self._pending.pop(count, None)) is None:
                return
            if isinstance(outcome, str):
                save._outcome = outcome
                self.failed_counts.add(count)
                self._failed.append(save)
                if not save._raised:
                    log.error("%s", save._failure())
            else:
                save._outcome = snapshot = Snapshot(self.run, outcome)
                save._staged = self.has_snapshot = True
                news = bool(outcome.nan) or not self.drifted.issuperset(outcome.drifted)
                for note in snapshot.notes if news else ():
                    log.warning("step %d of run %r: %s", save.step, self.run, note)
                self.drifted = self.drifted.union(outcome.drifted)
            self._wake()

    def _wake(self) -> None:
        self._wakes += 1
        self._changed.notify_all()
