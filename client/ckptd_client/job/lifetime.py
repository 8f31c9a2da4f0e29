"""How long a run stays open: until it is closed, found dropped, or the process exits. Till then, calls take turns."""

import atexit
import contextlib
import logging
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator

from ckptd.errors import CkptdError, UsageError
from ckptd_client.job.holds import commit_last
from ckptd_client.job.link import Link
from ckptd_client.job.ranks import Ranks

_open: dict["Lifetime", weakref.ref[object]] = {}
"""With their owners. Their saves go on, and are awaited at exit, even if nothing refers to the owner."""


class Lifetime:
    def __init__(
        self, owner: object, link: Link, ranks: Ranks, finish_copy: Callable[[], None], stop_saving: Callable[[], None]
    ) -> None:
        self.link, self._ranks, self._finish_copy, self._stop_saving = link, ranks, finish_copy, stop_saving
        self._lock = threading.RLock()
        self._call: str | None = None
        self.cleanup = contextlib.ExitStack()
        """What is closed last."""
        if multiprocessing.parent_process():  # such a child runs no atexit hook
            self.cleanup.callback(multiprocessing.util.Finalize(None, _close_at_exit, exitpriority=0).cancel)
        _open[self] = weakref.ref(owner)

    def check(self) -> None:
        if self.link.process != os.getpid():
            raise UsageError("a Client works only in the process that opened it; open another in this one")
        if self not in _open:
            raise UsageError("this Client is closed")

    @contextlib.contextmanager
    def turn(self, call: str) -> Iterator[None]:
        """Wait for another thread's call, and refuse to run within one of this thread's.

        `check` first, since a forked child may wait for ever.
        """
        with self._lock:
            if self._call:
                raise UsageError(
                    f"{call} was called in the middle of {self._call}, by a signal handler or by the state's own "
                    f"methods, and cannot run until {self._call} has returned"
                )
            if call != "close":
                self.check()  # the turn before this one may have been a close
            try:
                self._call = call
                yield
            finally:
                self._call = None

    def close(self, *, clean: bool) -> None:
        if self not in _open or self.link.process != os.getpid():
            return
        with self.turn("close"):  # if it is to be refused, then before anything is awaited
            pass
        waited = False
        try:
            self._finish_copy()
            self.link.wait_all()  # outside the turn, since a signal handler may still save here
            waited = True
        finally:
            with self.turn("close"):
                if _open.pop(self, None):
                    self._let_go(clean=clean, wait=waited)
        self.link.saves.raise_failures()

    def _let_go(self, *, clean: bool, wait: bool) -> None:
        with self.cleanup, contextlib.closing(self._ranks):
            try:
                self._stop_saving()
                if wait and self.link.saves.pending:
                    self.link.wait_all()
                if wait:
                    commit_last(self.link, clean=clean)
            finally:
                self.link.close(clean=clean and not self.link.saves.last_hold)


def settle_earlier(run: str) -> None:
    """For a notebook cell that is run again: close the clients that were dropped, and overtake no save of the run."""
    for lifetime, owner in list(_open.items()):
        link = lifetime.link
        if owner() is None and link.saves.at_rest:
            lifetime.close(clean=True)
        elif (link.run, link.process) == (run, os.getpid()):
            link.wait_for_saves()


@atexit.register
def _close_at_exit() -> None:
    failed = False
    for lifetime in list(_open):
        try:
            lifetime.close(clean=not hasattr(sys, "last_value"))
        except CkptdError as error:
            print(f"ckptd: {error}", file=sys.stderr)
            failed = True
    if failed:
        # An exit hook has no other way to keep a lost save from passing for success.
        logging.shutdown()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
