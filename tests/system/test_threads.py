"""Parallel work that is interrupted."""

import os
import signal
import threading
import time

import pytest

from ckptd.system.threads import run_each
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
