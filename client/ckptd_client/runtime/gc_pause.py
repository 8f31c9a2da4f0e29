"""Holding off Python's cycle collector, which work that makes objects for each tensor would set off again and again."""

import contextlib
import gc
import os
from collections.abc import Iterator

_paused = False


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    global _paused
    if not gc.isenabled():
        yield
        return
    try:
        _paused = True
        gc.disable()
        yield
    finally:
        gc.enable()
        _paused = False


def _resume_in_child() -> None:
    """A loader's `state_dict` may start its workers, which would otherwise never collect."""
    if _paused:
        gc.enable()


os.register_at_fork(after_in_child=_resume_in_child)
