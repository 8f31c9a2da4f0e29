"""Calling the rendezvous store from a thread of its own: a call to a frozen one has no deadline, and ignores Ctrl-C."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from ckptd.errors import RankError
from ckptd.system.threads import Errand, Worker

T = TypeVar("T")

BRIEF = 5.0
"""Seconds for a call that the job can do without."""
HOST = "rank 0, whose node holds the rendezvous store,"


def absent(who: object, doing: str, timeout: float) -> RankError:
    return RankError(f"{who} did not {doing} within {timeout:g} s, or has exited")


def connect_again(store: Any, timeout: float) -> Any:
    """Of torch's stores, only a `TCPStore` lets one thread's wait keep out the calls of the others."""
    from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]  # not in every build

    inner = store
    while isinstance(inner, PrefixStore):
        inner = inner.underlying_store
    if isinstance(inner, TCPStore):
        # Only a server uses libuv, but a build without it refuses a client too.
        return TCPStore(inner.host, inner.port, timeout=timedelta(seconds=timeout), use_libuv=False)
    return store


def on_worker(worker: Worker, seconds: float, work: Callable[[], T]) -> T:
    """Raises `RuntimeError` after `seconds`, as the store itself does for any trouble."""
    return Errand(work, worker).result(seconds, "the rendezvous store")
