"""Deadlines for system calls. One on a mount that hangs cannot be interrupted, so another thread makes it.

Unlike an `Errand`, such a call is cheap enough for each read, counts its steps as progress, and stops once left behind.
"""

import os
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ckptd.errors import StoreError, printable

T = TypeVar("T")

_LOOKS = 4
"""The wait is made in pieces, so that a process that was stopped for a while does not blame the mount."""
_IDLE = 0.5
"""Seconds after which a thread with no work ends."""


def bounded(timeout: float | None, doing: str, work: Callable[[], T]) -> T:
    """The result of `work`, which is left behind after `timeout` seconds without progress.

    Bounded calls inside it cost no further thread, and each is progress. None of them begins once it is left behind.
    """
    if call := _current.call:
        return call.step(doing, work)
    if timeout is None or sys.is_finalizing():
        return work()
    call = _Call(doing, work)
    try:
        _idle.pop().put(call)
    except IndexError:
        try:
            threading.Thread(target=_serve, args=(call,), name="ckptd-store", daemon=True).start()
        except RuntimeError:  # the interpreter is exiting
            return work()
    return cast(T, call.wait(timeout))


class _Call:
    def __init__(self, doing: str, work: Callable[[], object]) -> None:
        self._doing, self._work, self._steps, self._abandoned = doing, work, 0, False
        self._outcome: list[tuple[Any, BaseException | None]] = []
        self.running = threading.Lock()
        self.running.acquire()

    def run(self) -> None:
        try:
            self._outcome.append((self._work(), None))
        except BaseException as error:
            self._outcome.append((None, error))
        del self._work  # and with it any view of the caller's memory

    def step(self, doing: str, work: Callable[[], T]) -> T:
        self._doing, self._steps = doing, self._steps + 1
        self._check()
        result = work()
        self._check()
        return result

    def wait(self, timeout: float) -> object:
        seen, looks = 0, 0
        try:
            while not self.running.acquire(timeout=timeout / _LOOKS):
                looks, seen = looks + 1 if seen == self._steps else 0, self._steps
                if looks == _LOOKS:
                    raise StoreError(
                        f"cannot {printable(self._doing)}: the file system did not answer for {timeout:g} s"
                    )
        finally:
            self._abandoned = True
        result, error = self._outcome.pop()
        if error:
            try:
                raise error
            finally:
                del error
        return result

    def _check(self) -> None:
        if self._abandoned:
            raise StoreError(f"nobody waits any more to {printable(self._doing)}")


class _Current(threading.local):
    call: _Call | None = None


_current = _Current()
_idle: list[queue.SimpleQueue[_Call]] = []
"""The inbox of each thread that has no work."""


def _serve(call: _Call) -> None:
    inbox = queue.SimpleQueue[_Call]()
    while True:
        _current.call = call
        call.run()
        _idle.append(inbox)
        call.running.release()
        try:
            call = inbox.get(timeout=_IDLE)
        except queue.Empty:
            try:
                _idle.remove(inbox)
                return
            except ValueError:  # a caller has just taken it
                call = inbox.get()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_idle.clear)
