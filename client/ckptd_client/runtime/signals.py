"""Holding Python's signal handlers back until ckptd is between two steps.

A handler runs between any two instructions of the main thread. One that raises would cut a save short, and one that
saves would wait for the locks and the work of the call that it interrupted.
"""

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

_ALL = list(signal.Signals)
_Action = ctypes.c_char * 256
"""Room for a `struct sigaction`."""
_sigaction = ctypes.PyDLL(None).sigaction
"""It keeps the GIL. At the end of a save the background threads would take that, and keep training waiting."""
_holds: list["_Hold"] = []


class _Hold:
    def __init__(self, waiting: bool) -> None:
        self.waiting, self.active = waiting, True
        self.handlers: dict[int, Any] = {}
        self._arrived: dict[int, FrameType | None] = {}

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.active and not (number == signal.SIGINT and number in self._arrived):  # a second Ctrl-C goes through
            self._arrived[number] = frame
        else:
            self._arrived.pop(number, None)
            self.handlers[number](number, frame)

    def deliver(self) -> None:
        with contextlib.ExitStack() as handlers:  # each runs, even if an earlier one raises
            while self._arrived:
                number, frame = self._arrived.popitem()
                handlers.callback(self.handlers[number], number, frame)

    def end(self) -> None:
        self.active = False
        _holds.remove(self)
        for number, handler in self.handlers.items():
            if signal.getsignal(number) is self:
                _replace(number, handler)


@contextlib.contextmanager
def held(*, waiting: bool = False) -> Iterator[None]:
    """Handlers run on leaving the outermost block, or if that is only `waiting`, at `let_through`."""
    if threading.current_thread() is not threading.main_thread() or (_holds and _holds[-1].active):
        yield
        return
    hold = _Hold(waiting)
    try:
        _holds.append(hold)
        for number in _ALL:
            if callable(handler := signal.getsignal(number)):
                hold.handlers[number] = handler
                _replace(number, hold)
        yield
    finally:
        try:
            if hold in _holds:
                hold.end()
        finally:
            hold.deliver()


def let_through() -> None:
    """Call with no lock held."""
    if threading.current_thread() is threading.main_thread() and _holds and (hold := _holds[-1]).waiting:
        was, hold.active = hold.active, False
        try:
            hold.deliver()
        finally:
            hold.active = was


def _replace(number: int, handler: Any) -> None:
    """Change only Python's handler, and not the flags or any handler that a C library has put in front of it."""
    action = _Action()
    _sigaction(number, None, action)
    signal.signal(number, handler)
    _sigaction(number, action, None)


def _end_in_child() -> None:
    while _holds:
        _holds[-1].end()


os.register_at_fork(after_in_child=_end_in_child)
