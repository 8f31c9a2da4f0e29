"""Parallel work that also runs while the interpreter exits, where `concurrent.futures` refuses to."""

import contextlib
import functools
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar, cast

T = TypeVar("T")


def ranks_here() -> int:
    """How many of the job's ranks share this node, if their launcher says."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


def copy_threads() -> int:
    """This rank's share of the node's cores. More than eight do not copy faster."""
    return min(max(len(os.sched_getaffinity(0)) // ranks_here(), 1), 8)


def run_each(work: Callable[[T], object], inputs: Iterable[T], threads: int, *, brief: bool = False) -> None:
    """Call `work` on each input, in this thread and up to `threads - 1` others. All have ended when this does.

    `brief` work is awaited even through Ctrl-C, so that the caller may free the memory that it uses.
    """
    waiting, errors, helpers = deque(inputs), list[BaseException](), list[threading.Event]()

    def drain() -> None:
        try:
            while not errors:
                try:
                    one = waiting.popleft()
                except IndexError:
                    return
                work(one)
        except BaseException as error:
            errors.append(error)

    def help() -> None:
        helpers.append(ended := threading.Event())
        drain()
        ended.set()

    try:
        with contextlib.suppress(RuntimeError):  # no new threads: this one does it all
            for _ in range(min(threads, len(waiting)) - 1):
                threading.Thread(target=help, name="ckptd-worker").start()
        drain()
    finally:
        waiting.clear()  # so a helper that has yet to sign in will find no work
        while helpers:
            try:
                helpers[0].wait()
                del helpers[0]
            except BaseException as error:
                if not brief:
                    raise
                errors.insert(0, error)
    if errors:
        raise errors[0]


class Worker:
    """A thread that does work in order. Starting a new one would keep the caller waiting for its turn at the GIL."""

    def __init__(self, name: str) -> None:
        self._work: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def submit(self, work: Callable[[], object]) -> None:
        """`work` must not raise."""
        self._work.put(work)

    def join(self) -> None:
        """Wait for all the work that has been submitted."""
        done = threading.Event()
        self.submit(done.set)
        done.wait()

    def close(self) -> None:
        self._work.put(None)

    def _run(self) -> None:
        while work := self._work.get():
            work()
            del work  # and with it the tensors that it may hold


class Overdue(RuntimeError):
    """Work has not ended in time. torch's stores raise a `RuntimeError` for any trouble, so one clause catches both."""


class Errand(Generic[T]):
    """Work that may hang where nothing can interrupt it. So a `worker` does it, or else a thread of its own."""

    def __init__(self, work: Callable[[], T], worker: Worker | None = None) -> None:
        self._outcome: tuple[Any, Exception | None] | None = None
        self._ended = queue.SimpleQueue[None]()  # unlike an Event, safe to leave at Ctrl-C
        attempt = functools.partial(self._attempt, work)
        if worker:
            worker.submit(attempt)
            return
        try:
            threading.Thread(target=attempt, name="ckptd-errand", daemon=True).start()
        except RuntimeError:  # the interpreter is exiting
            attempt()

    def result(self, seconds: float, what: str = "the call") -> T:
        """What the work has returned or raised, or `Overdue` after that long. It may be asked again."""
        with contextlib.suppress(queue.Empty):
            self._ended.get(not self._outcome, max(seconds, 0))
        if not self._outcome:
            raise Overdue(f"{what} does not answer")
        result, error = self._outcome
        if error:
            raise error
        return cast(T, result)

    def _attempt(self, work: Callable[[], T]) -> None:
        try:
            self._outcome = work(), None
        except Exception as error:
            self._outcome = None, error
        self._ended.put(None)
