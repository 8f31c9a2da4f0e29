"""Calls on one client that overlap run one after the other, or are refused where that would never end."""

import contextlib
import threading
from collections.abc import Iterator

from ckptd.errors import UsageError


class Turns:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._call: str | None = None

    def check(self, call: str) -> None:
        """Wait for another thread's call, and refuse to run within one of this thread's."""
        with self._lock:
            if self._call:
                raise UsageError(
                    f"{call} was called in the middle of {self._call}, by a signal handler or by the state's own "
                    f"methods, and cannot run until {self._call} has returned"
                )

    @contextlib.contextmanager
    def taking(self, call: str) -> Iterator[None]:
        with self._lock:
            self.check(call)
            try:
                self._call = call
                yield
            finally:
                self._call = None
