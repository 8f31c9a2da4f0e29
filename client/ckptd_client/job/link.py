"""A rank's link to its daemon, or to the next if that one is lost: the calls, the news, and every wait for it."""

import contextlib
import functools
import logging
import os
import threading
import time
from collections.abc import Callable
from numbers import Integral

import msgspec

from ckptd.connection import finder
from ckptd.connection.attachment import Attachment
from ckptd.errors import CkptdError, DaemonError, StoreError, UsageError
from ckptd.format import keys
from ckptd.format.metadata import Commit, parse
from ckptd.ipc import daemon_pb2 as pb
from ckptd.ipc.addresses import Address
from ckptd.repository.retention import Policy
from ckptd.repository.snapshot import Snapshot
from ckptd.system.threads import Worker
from ckptd_client.job.alignment import Alignment, out_of_step
from ckptd_client.job.meanwhile import Meanwhile
from ckptd_client.job.orphans import Orphans
from ckptd_client.job.ranks import Ranks
from ckptd_client.job.saves import Save, Saves
from ckptd_client.runtime import signals

log = logging.getLogger("ckptd")

_MARKER_PATIENCE = 65.0
"""Seconds for which a mount may go on saying that a new file is missing."""
_FIRST_CONNECT_PATIENCE = 5.0
_SIGNAL_DELAY = 0.05


class Link:
    def __init__(
        self, run: str, store: str | None, address: Address | None, ranks: Ranks, parts: int, policy: Policy
    ) -> None:
        self.run, self.rank, self.parts, self.timeout = run, ranks.rank, parts, ranks.timeout
        self._store, self._address, self._policy = store, address, policy
        self.saves = Saves(Alignment(ranks.post, ranks.rank))
        self.process = os.getpid()
        self.launch = ""
        self.chosen: tuple[pb.Offer, Snapshot | None] | None = None
        """The hold that a restore has in hand, and its commit if it has one by now."""
        self._closed = False
        self._notices = self._reports = self._decided_at = 0
        self._progress: object = None
        self._lost: dict[int, bool] = {}
        """The saves that the next daemon must hear were given up, by count, and whether each was a hold."""
        self._parts_here = 0
        self._unwritten: dict[int, tuple[str, bytes]] = {}
        """The late metrics that are not yet known to be in the store, by number."""
        with contextlib.closing(Meanwhile(run, ranks.size, self.timeout)) as meanwhile:
            self._attach(min(self.timeout, _FIRST_CONNECT_PATIENCE), meanwhile.begin)
        self.repository = meanwhile.repository(store or self.attachment.store)
        self.copier, self.courier = Worker("ckptd-copy"), Worker("ckptd-stage")
        """The threads that go on with a save after its call, and so may be using the attachment's slots."""

    def open(self, launch: str = "", saves: int = 0) -> str:
        """Join a launch, or begin one."""
        patience = 0 if "://" in self.attachment.store else min(self.timeout, _MARKER_PATIENCE)
        deadline, policy = time.monotonic() + patience, msgspec.json.encode(self._policy)
        request = {"launch": launch, "parts": self.parts, "timeout": self.timeout, "saves": saves}
        while not (
            response := self.attachment.call("Open", policy=policy, parts_here=self._parts_here, **request)
        ).found:
            if time.monotonic() > deadline:
                raise StoreError(
                    f"the store {self.attachment.store} on this node is not the one that rank 0 opened. "
                    "Give every node the same store: a folder on a shared file system, or a URL like s3://bucket/prefix"
                )
            time.sleep(0.2)
        self.launch = str(response.launch)
        self._orphans = Orphans(self.repository, self.run, self.launch, self.timeout)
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

    def connected(self, beginning: Save | None = None) -> Attachment:
        """The attachment, to another daemon if the last one has gone. The save that is `beginning` goes to it."""
        if not self.attachment.is_alive():
            self._lose(self.attachment)
            self._detach()
            self._attach(self.timeout)
            try:
                self.open(self.launch, self.saves.count - bool(beginning))
            except BaseException:
                self._detach()
                raise
        for count in sorted(self._lost):
            self.attachment.call(
                "Abort", save=count, hold=self._lost[count], reason=f"rank {self.rank} lost its daemon"
            )
            del self._lost[count]
        if beginning:
            beginning.attachment = self.attachment
        return self.attachment

    # Saves

    def next_id(self, step: int) -> str:
        """That of the next save's snapshot. Which counts to skip is decided once, since a pointer may now name it."""
        if self._decided_at != self.saves.count:
            while isinstance(step, Integral) and self.saves.alignment.is_taken(self.saves.count + 1, step):
                self.skip_to(self.saves.count + 1)
            self._decided_at = self.saves.count
        return keys.snapshot_id(self.launch, self.saves.count + 1)

    def begin(self, step: int) -> Save:
        """Every call of `save` takes a count, even one that fails, so that the ranks stay in step."""
        return self.saves.add(Save(self.run, self.next_id(step), self.saves.count + 1, step))

    def skip_to(self, last: int) -> None:
        """Give up the counts that other ranks have taken without this one."""
        for count in self.saves.skip_to(last):
            self._tell_abort(count, out_of_step(self.rank))

    def elsewhere(self, step: int) -> Save:
        """What another rank gets for a save which rank 0 makes alone."""
        reason = "with solo=True only rank 0 saves, so only rank 0 can wait for the snapshot"
        return Save(self.run, keys.snapshot_id(self.launch, 0), 0, step, staged=True, outcome=reason, raised=True)

    def withdraw(self, save: Save) -> None:
        """Keep a save for the next daemon, and wait for the end of this one, which is stopping and has not begun it."""
        save.attachment, attachment = None, self.attachment
        with contextlib.suppress(DaemonError):
            self.wait_until(lambda: not attachment.is_alive(), "stopping")
        if attachment.is_alive():
            raise DaemonError(f"the daemon at {attachment.address} takes no saves, and does not stop") from None

    def abort(self, save: Save, error: BaseException, *, raised: bool) -> None:
        """Give up a save whose slots nothing writes to any more. `raised`: the caller is getting the error now."""
        reason = str(error) if isinstance(error, CkptdError) else repr(error)
        save.raised |= raised
        self.saves.settle(save.count, reason)
        # After a daemon has been silent for the whole timeout, the caller should not wait that long again.
        patience = 1.0 if isinstance(error, DaemonError) else None
        self._tell_abort(save.count, f"rank {self.rank}: {reason}", patience, hold=save.hold)

    def report(self, snapshot: str, metrics: bytes) -> None:
        self._reports += 1
        self.connected().call("Report", number=self._reports, snapshot=snapshot, metrics=metrics)
        self._unwritten[self._reports] = snapshot, metrics

    # Waiting

    def wait_for(self, save: Save, done: Callable[[], bool]) -> None:
        if done():
            return
        if os.getpid() != self.process:
            raise UsageError("a save can be awaited only by the process that made it")
        if self._closed:
            raise UsageError(
                f"the Client was closed before the save of step {save.step} had ended; try: ckptd ls {self.run}"
            )
        with signals.held(waiting=True):
            try:
                self.wait_until(done, f"the save of step {save.step}")
            except DaemonError as error:
                self._lose(self.attachment, str(error) if self.attachment.is_alive() else None)

    def wait_for_saves(self) -> None:
        for save in list(self.saves.pending.values()):
            self.wait_for(save, save.done)

    def wait_all(self) -> None:
        """Wait for every outcome, and for the retention that follows."""
        self.wait_for_saves()
        if (self.saves.count or self._reports) and self.attachment.is_alive() and not self._lost:
            with contextlib.suppress(DaemonError), signals.held(waiting=True):
                self.wait_until(lambda: not self.poll().tidying, "late metrics and retention")
        if self._unwritten:
            self._unwritten.clear()
            address = self.attachment.address
            self.saves.errors.append(f"the daemon at {address} was lost, and late metrics may have been too")

    def wait_until(self, done: Callable[[], bool], what: str, progress: Callable[[], object] = tuple) -> None:
        """`done` is asked again whenever the daemon has news. The daemon's own deadline comes first, with a better
        account of who is late, so this one catches only a daemon that is stuck."""
        seen, moved, patience = None, time.monotonic(), self.timeout * 1.5 + 1
        while True:
            wakes = self.saves.wakes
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
        with self.saves.changed:
            seen, unknown_from = self._notices, min(self.saves.pending, default=self.saves.count + 1)
        attachment = attachment or self.attachment
        reports = list(self._unwritten)
        response: pb.PollResponse = attachment.call("Poll", unknown_from=unknown_from, notices_seen=seen)
        self._progress, self._parts_here = response.progress, response.parts_here
        attachment.keep_only(response.live, response.top)
        for number in () if response.tidying else reports:
            self._unwritten.pop(number, None)
        for outcome in response.outcomes:
            result = outcome.failure or parse(outcome.commit, Commit, "the daemon's answer")
            if outcome.HasField("written_bytes") and (save := self.saves.pending.get(outcome.save)):
                save.written_bytes, save.reused_bytes = outcome.written_bytes, outcome.reused_bytes
            self.saves.settle(outcome.save, result, held=outcome.held)
        with self.saves.changed:
            for notice in response.notices[self._notices - seen :]:
                self._notices += 1
                (self.saves.errors.append if notice.error else log.warning)(notice.text)
        return response

    def close(self, *, clean: bool) -> None:
        """A daemon that the client started stays for a restart, unless the end is `clean`."""
        self._closed = True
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
            with self.saves.changed:
                if self.saves.changed.wait_for(lambda: self.saves.wakes != wakes, _SIGNAL_DELAY):
                    return True
        return False

    def _attach(self, patience: float, meanwhile: Callable[[str], object] = str) -> None:
        wish = pb.Attach(run=self.run, rank=self.rank)
        if self._address:
            greeting = finder.attach_at(self._address, wish, self.timeout, patience)
        else:
            assert self._store
            greeting = finder.attach_for(self._store, wish, self.timeout, functools.partial(meanwhile, self._store))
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
            self.saves.wake()
        self._lose(attachment)

    def _lose(self, attachment: Attachment, reason: str | None = None) -> None:
        """Settle the saves of a daemon that has gone or is stuck. The store tells which of them it had committed."""
        with self.saves.changed:
            orphans = [(s.count, s.hold) for s in self.saves.pending.values() if s.attachment is attachment]
        # The daemon goes on with what a closed client had staged.
        for count, hold in () if self._closed else orphans:
            commit = self._orphans.find_commit(count)
            if not commit and count in self.saves.pending:
                self._give_up(count, hold)
            self.saves.settle(count, commit or reason or f"the daemon at {attachment.address} went away")
        self.saves.wake()

    def _tell_abort(self, count: int, reason: str, patience: float | None = None, *, hold: bool = False) -> None:
        with contextlib.suppress(DaemonError):
            if self.attachment.is_alive():
                self.attachment.call("Abort", patience, save=count, hold=hold, reason=reason)
                return
        self._give_up(count, hold)

    def _give_up(self, count: int, hold: bool) -> None:
        """With no daemon to tell, tell the other nodes through the store, and the next daemon when there is one."""
        self._lost[count] = hold
        if self.parts > 1:
            self._orphans.record_failure(count, self.rank)
