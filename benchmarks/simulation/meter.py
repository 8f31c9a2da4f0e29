"""Work in processes of its own, and what it costs there."""

import contextlib
import ctypes
import gc
import multiprocessing
import resource
import time
import tracemalloc
from collections import Counter
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import psutil

T = TypeVar("T")


@contextlib.contextmanager
def forked(work: Callable[[Connection], object]) -> Iterator[Connection]:
    """A line to a copy of this process, which has done none of the work before. Its last word is the result."""
    ours, theirs = multiprocessing.Pipe()
    gc.freeze()  # or the copy's collector would touch, and so copy, every object
    process = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(work(theirs)))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


def apart(work: Callable[..., T], *arguments: Any, **options: Any) -> T:
    with forked(lambda _: work(*arguments, **options)) as line:
        return line.recv()


@contextlib.contextmanager
def metered(cost: Counter[str], *, traced: bool) -> Iterator[None]:
    """Adds the `heap` at its peak if `traced`, which is slow. Otherwise `cpu`, and how far the `resident` peak rose."""
    if traced:
        tracemalloc.start()
    ctypes.CDLL(None).malloc_trim(0)  # or the work would fit unseen into what this process has freed
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
    resident, began = psutil.Process().memory_info().rss, time.process_time()
    yield
    if traced:
        cost["heap"] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    else:
        cost["cpu"] = time.process_time() - began
        cost["resident"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - resident
