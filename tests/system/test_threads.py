"""Parallel work that is interrupted, and work that is given up."""

import contextlib
import os
import signal
import threading
import time

import pytest

from ckptd.system.threads import Errand, Overdue, Worker, run_each
from support.jobs import PATIENCE, await_blocked


def test_an_interrupt_waits_for_the_threads_that_are_still_copying():
    both, returned, ended = threading.Barrier(2), threading.Event(), []

    def work(_):
        both.wait(PATIENCE)
        if threading.current_thread() is threading.main_thread():
            returned.set()
        else:
            returned.wait()
            await_blocked(run_each)
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.2)
            ended.append(True)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_each(work, range(2), 2, brief=True)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert ended


@pytest.mark.parametrize("own_thread", [True, False])
def test_an_errand_that_was_overdue_can_be_asked_again_for_its_result_or_error(own_thread):
    with contextlib.closing(Worker("test")) as worker:
        go, worker = threading.Event(), None if own_thread else worker
        errand = Errand(lambda: go.wait() and "done", worker)
        with pytest.raises(Overdue, match="the store does not answer"):
            errand.result(-1, "the store")
        go.set()
        assert errand.result(PATIENCE) == errand.result(0) == "done"
        errand = Errand(lambda: 1 / 0, worker)
        for seconds in PATIENCE, 0:
            with pytest.raises(ZeroDivisionError):
                errand.result(seconds)
