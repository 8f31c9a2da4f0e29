"""Deadlines for system calls."""

import threading

import pytest

from ckptd import StoreError
from ckptd.stores import deadline
from support.jobs import PATIENCE


def test_work_that_is_left_behind_makes_no_further_call():
    release, calls, ended = threading.Event(), [], threading.Event()

    def work():
        try:
            deadline.bounded(0.1, "wait", release.wait)
            deadline.bounded(0.1, "delete", lambda: calls.append("delete"))
        finally:
            ended.set()

    with pytest.raises(StoreError, match="did not answer"):
        deadline.bounded(0.1, "work", work)
    release.set()
    assert ended.wait(PATIENCE) and not calls
