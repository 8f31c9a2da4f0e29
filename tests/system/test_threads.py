"""Parallel work that is interrupted."""

import os
import signal
import threading
import time

import pytest

from ckptd.system.threads import run_each


def test_an_interrupt_waits_for_the_threads_that_are_still_copying():
    both, ended = threading.Barrier(2), []

    def work(_):
        both.wait(30)
        if threading.current_thread() is not threading.main_thread():
            time.sleep(0.1)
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
