"""Keeping DataLoader workers alive through a preemption signal, until the trainer has saved."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess

from ckptd.errors import UsageError

_ORPHAN_CHECK_SECONDS = 0.5


def shield_worker(worker_id: int) -> None:
    """A `worker_init_fn` after which the worker ignores SIGUSR1, and any SIGTERM that is not the trainer's own.

    Schedulers signal every process of a job. A worker that died of that would fail the trainer before it could save.
    The worker still ends when the trainer terminates it, or is gone.
    """
    trainer = multiprocessing.parent_process()
    if trainer is None:
        raise UsageError("shield_worker runs in a DataLoader worker: pass it as worker_init_fn, without calling it")
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    # A Python handler is not told who sent the signal, so it is blocked and a thread takes it instead.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=_follow, args=(trainer, os.getppid()), name="ckptd-shield", daemon=True).start()


def _follow(trainer: BaseProcess, parent: int) -> None:
    # `is_alive` watches a pipe that the trainer's other forks may hold open; `getppid` misses a death before we began.
    while trainer.is_alive() and os.getppid() == parent:
        received = signal.sigtimedwait({signal.SIGTERM}, _ORPHAN_CHECK_SECONDS)
        if received is not None and received.si_pid == trainer.pid:
            break
    os._exit(0)  # The trainer's DataLoader takes any other status for a crash.


@contextlib.contextmanager
def shielded_from_birth(start_method: str | None) -> Iterator[None]:
    """Workers started in this block inherit blocked signals, and must go on to call `shield_worker`.

    That covers the time before `worker_init_fn` runs, and the threads that a spawned worker's imports start.
    """
    if start_method == "spawn":
        resource_tracker.ensure_running()  # Starting it later would unblock SIGTERM.
    # A fork server would hand the mask on to processes that are not ours.
    held = () if start_method == "forkserver" else (signal.SIGTERM, signal.SIGUSR1)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, held)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
