"""The threads that answer gRPC's calls."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

_MOST = 512


class CallThreads(ThreadPoolExecutor):
    """Starts a thread only when none is idle. From Python 3.12 on, the stock pool loses count and keeps growing."""

    def __init__(self) -> None:
        super().__init__(_MOST)
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._idle, self._room = threading.Semaphore(0), threading.Semaphore(_MOST)

    def submit(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = Future[Any]()
        self._calls.put((future, lambda: call(*args, **kwargs)))
        if not self._idle.acquire(blocking=False) and self._room.acquire(blocking=False):
            threading.Thread(target=self._serve, name="ckptd-call", daemon=True).start()
        return future

    def _serve(self) -> None:
        while True:
            _settle(*self._calls.get())
            self._idle.release()


def _settle(future: Future[Any], call: Callable[[], Any]) -> None:
    try:
        result = call()
    except Exception as error:
        future.set_exception(error)
    else:
        future.set_result(result)
