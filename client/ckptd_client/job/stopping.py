"""Agreeing on the call at which `should_stop` turns true, with no wait at a call until a signal has come.

A thread on each rank looks for a word in the rendezvous store. At the word to stop, it tells the others how many calls
its rank has answered, and the highest count is the last call that is false. Meanwhile its rank's calls are held. That
waits only for those threads, so it cannot deadlock with the collectives of training.
"""

import contextlib
import queue
import threading

from ckptd.errors import RankError
from ckptd_client.job.errands import BRIEF, HOST, absent
from ckptd_client.job.preemption import SignalWatch
from ckptd_client.job.ranks import Ranks
from ckptd_client.job.rendezvous import Rendezvous

_DOING = "call should_stop"
_STOP = "stop"
"""The other word is that of a rank which closes first: its number, and its count of calls."""
_PAUSE = 0.05
_PAUSE_PER_RANK = 100e-6
"""So the store has 10,000 looks a second at most."""


class Stopping:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike an Event, safe in a signal handler
        self._signals = SignalWatch(lambda: self._wake.put(None))
        self._thread: threading.Thread | None = None
        self._counting = threading.RLock()
        self._calls = 0
        self._held = self._closing = False
        self._decided = threading.Event()
        self._last = 0
        """The last call that is false. Those after it are true, or raise the error."""
        self._error: RankError | None = None

    def ask(self) -> bool:
        if self._ranks.size == 1:
            return self._signals.seen
        if not self._thread:
            self._begin()
        with self._counting:
            if not (self._held or self._signals.seen):
                self._calls += 1
                return False
        timeout = self._ranks.timeout
        if not self._decided.wait(timeout + min(timeout, BRIEF) + 2):  # the exchange's own errors come sooner
            self._decide(self._calls, absent(HOST, _DOING, timeout))
        self._calls += 1
        if self._error and self._calls > self._last:
            raise self._error
        return self._calls > self._last

    def close(self) -> None:
        with contextlib.closing(self._signals):
            self._closing = True
            self._wake.put(None)
            if self._thread:
                self._thread.join(min(self._ranks.timeout, BRIEF))

    def _begin(self) -> None:
        """The ranks meet once, so that one which never asks is named now, and not when time is short."""
        aside = self._ranks.aside(_DOING)
        try:
            self._ranks.gather(None, _DOING)
        except BaseException:
            aside.close()
            raise
        self._thread = threading.Thread(target=self._watch, args=(aside,), name="ckptd-stopping", daemon=True)
        self._thread.start()

    def _decide(self, last: int, error: RankError | None = None) -> None:
        with self._counting:
            if not self._decided.is_set():
                self._last, self._error = last, error
                self._decided.set()

    # On the thread

    def _watch(self, aside: Rendezvous) -> None:
        timeout = self._ranks.timeout
        with contextlib.closing(aside):
            try:
                word = self._await_word(aside)
            except RuntimeError:
                # Rank 0 may have finished and taken the store with it, so only a signal makes this an error.
                self._decide(0, absent(HOST, _DOING, timeout))
                return
            with self._counting:
                self._held, calls = True, self._calls
            if word != _STOP:
                rank, last = word.split()
                self._decide(int(last), absent(f"rank {rank}", _DOING, timeout))
                return
            try:
                self._decide(max(int(count) for count, _ in aside.exchange(b"%d" % calls, _DOING)))
            except RankError as error:
                self._decide(calls, error)

    def _await_word(self, aside: Rendezvous) -> str:
        while True:
            offer = _STOP if self._signals.seen else f"{self._ranks.rank} {self._calls}" if self._closing else ""
            if word := aside.first_word(offer):
                return word
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=max(_PAUSE, self._ranks.size * _PAUSE_PER_RANK))
