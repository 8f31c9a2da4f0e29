"""Parallel work that also runs while the interpreter exits, where `concurrent.futures` refuses to."""

import contextlib
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def run_each(work: Callable[[T], object], inputs: Iterable[T], threads: int) -> None:
    """Call `work` on each input, in this thread and up to `threads - 1` others. All have ended when this does."""
    waiting, errors = deque(inputs), list[BaseException]()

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

    helpers = []
    try:
        with contextlib.suppress(RuntimeError):  # no new threads: this one does it all
            for _ in range(min(threads, len(waiting)) - 1):
                helper = threading.Thread(target=drain, name="ckptd-worker")
                helper.start()
                helpers.append(helper)
        drain()
    finally:
        waiting.clear()
        for helper in helpers:
            helper.join()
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
