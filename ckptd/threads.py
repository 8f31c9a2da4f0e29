"""Parallel work that also runs while the interpreter exits, where `concurrent.futures` refuses to."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def run_each(work: Callable[[T], object], inputs: Iterable[T], threads: int) -> None:
    """Call `work` on each input, in this thread and up to `threads - 1` others. All have ended when this does."""
    queue, errors = deque(inputs), list[BaseException]()

    def drain() -> None:
        try:
            while not errors:
                try:
                    one = queue.popleft()
                except IndexError:
                    return
                work(one)
        except BaseException as error:
            errors.append(error)

    helpers = []
    try:
        with contextlib.suppress(RuntimeError):  # no new threads: this one does it all
            for _ in range(min(threads, len(queue)) - 1):
                helper = threading.Thread(target=drain, name="ckptd-worker")
                helper.start()
                helpers.append(helper)
        drain()
    finally:
        queue.clear()
        for helper in helpers:
            helper.join()
    if errors:
        raise errors[0]
