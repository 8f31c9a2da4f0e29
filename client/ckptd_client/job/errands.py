"""Calling the rendezvous store from a thread of its own: a call to a frozen one has no deadline, and ignores Ctrl-C."""

import queue
from collections.abc import Callable
from typing import Any, TypeVar

from ckptd.system.threads import Worker

T = TypeVar("T")


def on_worker(worker: Worker, seconds: float, work: Callable[[], T]) -> T:
    """Raises `RuntimeError` after `seconds`, as the store itself does for any trouble."""
    outcome: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()

    def attempt() -> None:
        try:
            outcome.put((work(), None))
        except Exception as error:
            outcome.put((None, error))

    worker.submit(attempt)
    try:
        result, error = outcome.get(timeout=seconds)
    except queue.Empty:
        raise RuntimeError("the rendezvous store does not answer") from None
    if error:
        raise error
    return result  # type: ignore[no-any-return]
