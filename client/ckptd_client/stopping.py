"""Noticing the signals by which schedulers announce preemption."""

import os
import signal
import threading
from types import FrameType
from typing import Any

from ckptd.errors import UsageError

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_watches: list["SignalWatch"] = []
_previous: dict[int, Any] = {}


class SignalWatch:
    """While any watch is open, the signals set `seen` instead of ending the process."""

    def __init__(self) -> None:
        self.seen = False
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


# A forked worker must still end when its parent terminates it.
os.register_at_fork(after_in_child=_put_back)
