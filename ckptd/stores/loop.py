"""The event loop on which a process makes its requests, and what becomes of its connections at a fork."""

import asyncio
import ctypes
import functools
import threading


@functools.cache
def loop_of(pid: int) -> asyncio.AbstractEventLoop:
    """Not fsspec's, older releases of which hand a forked child the parent's loop, without its thread."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="ckptd-requests", daemon=True).start()
    return loop


def never_finalize(connected: object) -> None:
    """Leave an object's sockets to the end of the process.

    aiohttp's finalizers print warnings. In a forked child they would also take the parent's sockets out of the epoll
    set that the two share, and the parent would stop hearing from them.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(connected))
