"""Noticing the signals by which schedulers announce preemption."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from ckptd.errors import UsageError
from ckptd_client.runtime import signals  # noqa: F401 (in a forked child, its hook must run before this module's)

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_watches: list["SignalWatch"] = []
_previous: dict[int, Any] = {}
_forking = threading.local()


class SignalWatch:
    """While any watch is open, the signals set `seen` and call `notify`, instead of ending the process."""

    def __init__(self, notify: Callable[[], object] = lambda: None) -> None:
        self.seen, self.notify = False, notify
        if not _previous:
            if threading.current_thread() is not threading.main_thread():
                raise UsageError("should_stop must first be called on the main thread, where Python handles signals")
            _previous.update({number: signal.signal(number, _handle) for number in _SIGNALS})
        _watches.append(self)

    def close(self) -> None:
        _watches.remove(self)
        if not _watches and threading.current_thread() is threading.main_thread():
            _put_back()


def _handle(number: int, frame: FrameType | None) -> None:
    for watch in _watches:
        watch.seen = True
        watch.notify()
    if callable(previous := _previous.get(number)):
        previous(number, frame)
    elif not _watches and previous == signal.SIG_DFL:
        _put_back()
        signal.raise_signal(number)


def _put_back() -> None:
    while _previous:
        number, handler = _previous.popitem()
        if signal.getsignal(number) is _handle:
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _before_fork() -> None:
    """Python forgets the signals that a child catches while it starts. Blocked, they wait for the old handlers."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS) if _previous else None


def _after_fork() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    """A forked worker must still end when its parent terminates it."""
    _watches.clear()
    _put_back()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
