"""One save, from a walked state to a staged part: what is copied in the call, and what after it."""

import contextlib
import logging
import queue
import threading
import time
from collections import deque

from ckptd.errors import SaveError, some
from ckptd.ipc import daemon_pb2 as pb
from ckptd.ipc.slots import Mapping
from ckptd.system.threads import copy_threads, run_each
from ckptd_client.job.link import Link
from ckptd_client.job.saves import Save
from ckptd_client.runtime import _torch, devices, loans, signals
from ckptd_client.runtime.devices.base import Wait
from ckptd_client.save.copier import Copier
from ckptd_client.save.gate import Gate
from ckptd_client.save.schedule import NO_SHARD, Job, Schedule
from ckptd_client.save.walk.walker import Walked

log = logging.getLogger("ckptd")

_NOTICEABLE_WAIT = 5.0
_BACKLOG_PAUSE = 0.03
"""Seconds to let slots gather while the daemon has enough to write. Each call takes the GIL from training."""
_AHEAD = 4
"""Deferred jobs to keep queued on a GPU: enough to keep it busy, and few enough to let training's own copies by."""


class DaemonStopping(Exception):
    """The daemon is exiting, and has not begun this save."""


class AlreadyFailed(Exception):
    """The save has already failed, for a reason that the daemon will give."""


class Capture:
    def __init__(self, link: Link, save: Save, walked: Walked, schedule: Schedule, contents: pb.Contents) -> None:
        self._link, self._save, self._walked, self._schedule = link, save, walked, schedule
        self._plan = plan = schedule.plan
        self._attachment = link.attachment
        self._contents: pb.Contents | None = contents
        # Deferred parameters are held by an alias, which outlives an assignment to their `.data`.
        watched = {leaf: walked.tensors[leaf] for leaf in schedule.deferred - walked.deferrable.leaves}
        self._watched = [(plan.leaves[leaf].name, each, _torch.version(each)) for leaf, each in watched.items()]
        for leaf, tensor in watched.items():
            walked.tensors[leaf] = tensor.detach()
        self._copier = Copier(walked.tensors, walked.devices)
        self._gpu = devices.first_gpu(walked.devices)
        self._slots: list[Mapping] = []
        self._gates: list[Gate] = []
        self._loan: loans.Loan | None = None
        self._jobs: deque[Job] = deque()
        self._jobs_left: dict[int, int] = {}
        self._counting = threading.Lock()
        self._filled: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self._copied = threading.Event()
        self._error: BaseException | None = None
        self.streamed = False
        """Whether there were too few slots to hold the whole part at once."""
        self.undeferred_bytes = 0
        """What was copied in the call only for that reason."""

    def run(self) -> None:
        """Return once nothing that training does can change the snapshot."""
        plan, schedule, first = self._plan, self._schedule, 0
        # Never wait for a slot while holding one, and never defer bytes that have no slot yet.
        while self._reserve(wait=len(self._slots) == first) < len(plan.shards):
            self._copy_now(schedule.now[first] + schedule.later[first])
            self._stage([first])
            first, self.streamed = first + 1, True
        now, later = ([job for jobs in each[first:] for job in jobs] for each in (schedule.now, schedule.later))
        now, later = schedule.fingerprints_now + now, later + schedule.fingerprints_later
        self._jobs_left = {shard: len(schedule.later[shard]) for shard in range(first, len(plan.shards))}
        self._jobs_left[NO_SHARD] = len(schedule.fingerprints_later)
        self._copy_now(now)
        for shard in [shard for shard, left in self._jobs_left.items() if not left]:
            del self._jobs_left[shard]
            self._filled.put(shard)
        self._jobs += later
        self.undeferred_bytes = sum(schedule.later_bytes[:first])
        self._save.deferred_bytes = sum(schedule.later_bytes[first:])
        if not later:
            return self._end_copy()
        try:
            self._lend()
            self._gates = [Gate(optimizer, self.hold_up) for optimizer in self._walked.deferrable.gated]
        except BaseException:  # or a gate would later copy into slots that have gone to another save
            self.finish_copy()
            raise

    def start(self) -> None:
        """Go on in the background. The copy has its own thread, so that a slow daemon cannot hold up a gate."""
        if self._jobs:
            self._link.copier.submit(self._drain)
        self._link.courier.submit(self._hand_over)
        self._save.captured = True  # not by a call, at which an interrupt could come

    def finish_copy(self) -> None:
        """Help with the deferred copy, and wait for its end."""
        if not self._copied.is_set():
            with signals.held():
                self._drain()
                self._copied.wait()

    def hold_up(self) -> None:
        """The same for training, whose wait counts against the save."""
        if not self._copied.is_set():
            began = time.perf_counter()
            self.finish_copy()
            self._save.blocked_seconds += time.perf_counter() - began

    def _lend(self) -> None:
        """Before the gates, at which another thread could end the copy while this still needs its tensors."""
        deferrable, tensors = self._walked.deferrable, self._walked.tensors
        if not deferrable.borrowed:
            return
        wholes = {id(each): each for each in (_torch.viewed(tensors[leaf]) for leaf in deferrable.borrowed)}
        for leaf in deferrable.borrowed:
            tensors[leaf] = loans.unowned(tensors[leaf])
        self._loan = loans.Loan(self.hold_up)
        self._loan.take(wholes.values())

    def _reserve(self, *, wait: bool) -> int:
        """Take more slots, and return how many there have been in all."""
        began, response = time.monotonic(), pb.ReserveResponse()
        warned = False
        self._attachment.place_near(self._gpu)

        def answered() -> bool:
            nonlocal response, warned
            first = len(self._slots)
            response = self._attachment.call(
                "Reserve", save=self._save.count, first=first, sizes=self._plan.sizes[first:], hold=self._save.hold
            )
            if not warned and time.monotonic() > began + _NOTICEABLE_WAIT:
                warned = True
                log.warning("the save of step %d waits for earlier writes to free the daemon's budget", self._save.step)
            return bool(response.slots or response.failed or response.stopping or not wait or not self._plan.sizes)

        self._link.wait_until(answered, "freeing a slot", lambda: response.progress)
        if response.stopping or response.failed:
            raise DaemonStopping if response.stopping else AlreadyFailed
        self._attachment.keep_only(response.live, response.top)
        self._slots += [self._attachment.map(slot, self._gpu) for slot in response.slots]
        return len(self._slots)

    def _start(self, job: Job) -> list[Wait]:
        if job.shard == NO_SHARD:
            return self._copier.fingerprint(move.leaf for move in job.moves)
        return self._copier.copy(job.moves, self._slots[job.shard])

    def _copy_now(self, jobs: list[Job]) -> None:
        try:
            # A GPU's copies are only queued, which more threads would slow down.
            heavy = sum(job.heavy and self._walked.tensors[job.moves[0].leaf].is_cpu for job in jobs)
            # The small ones come last, so that all threads are busy to the end.
            run_each(self._start, sorted(jobs, key=lambda job: -job.nbytes), min(heavy, copy_threads()), brief=True)
        finally:
            self._copier.finish()

    def _drain(self) -> None:
        """Do deferred jobs until none is left. Several threads may."""
        taken, waits = deque[Job](), deque[list[Wait]]()  # oldest first; a job has its waits once it has started
        try:
            while True:
                try:
                    taken.append(self._jobs.popleft())
                except IndexError:
                    break
                waits.append(self._start(taken[-1]))
                while waits and (not waits[0] or len(waits) >= _AHEAD):  # with no waits it is done already
                    self._land(taken, waits)
            while waits:
                self._land(taken, waits)
        except Exception as error:
            self._error = error
            with contextlib.suppress(Exception):
                self._copier.finish()
            for job in taken:
                self._count_done(job.shard)
            self._link.copier.submit(self._drain)
        except BaseException:  # a second Ctrl-C at a gate. The gate stays, and the background does these jobs again.
            self._jobs += taken
            self._link.copier.submit(self._drain)
            raise

    def _land(self, taken: deque[Job], waits: deque[list[Wait]]) -> None:
        for wait in waits.popleft():
            wait()
        self._count_done(taken.popleft().shard)

    def _count_done(self, shard: int) -> None:
        with self._counting:
            self._jobs_left[shard] -= 1
            if not self._jobs_left[shard]:
                del self._jobs_left[shard]
                self._filled.put(shard)
                if not self._jobs_left:
                    self._end_copy()

    def _end_copy(self) -> None:
        try:
            if written := [name for name, tensor, version in self._watched if _torch.version(tensor) != version]:
                raise SaveError(
                    f"{some(written)} changed outside an optimizer step while it was being copied; "
                    "this loop cannot use overlap='all'"
                )
        except Exception as error:
            self._error = error
        finally:
            self._watched.clear()
            self._walked.tensors.clear()
            while self._gates:
                self._gates.pop().lift()
            if self._loan:
                self._loan.end()
            self._loan = None
            self._walked.deferrable.gated.clear()
            self._walked.optimizers.clear()
            self._copied.set()
            self._filled.put(None)

    def _hand_over(self) -> None:
        try:
            last = False
            while not last:
                batch = [self._filled.get()]
                while not self._filled.empty():
                    batch.append(self._filled.get())
                if self._error:
                    raise self._error
                last = batch[-1] is None
                shards = [shard for shard in batch if shard is not None and shard != NO_SHARD]
                if (shards or last) and self._stage(shards, last=last).backlog:
                    self._copied.wait(_BACKLOG_PAUSE)
            self._link.saves.staged(self._save)
        except BaseException as error:
            self._copied.wait()
            self._link.abort(self._save, error, raised=False)

    def _stage(self, shards: list[int], *, last: bool = False) -> pb.StageResponse:
        fingerprints = (self._copier.fingerprints[leaf] for leaf in self._plan.sampled)
        closing = pb.Closing(fingerprints=b"".join(fingerprints)) if last else None
        response: pb.StageResponse = self._attachment.call(
            "Stage", save=self._save.count, contents=self._contents, filled=shards, closing=closing
        )
        self._contents = None
        return response
