"""Real processes for tests: the ranks of a gloo job, or one trainer by itself.

They are forked from a server that has already imported torch, so each takes milliseconds to start.
"""

import faulthandler
import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import sys
import tempfile
import threading
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

PATIENCE = 300
"""Seconds for a wait that must not run out. It is below a client's timeout, so that waiting one out is a failure."""
SHORT = 8
"""A timeout that one wait is meant to use up, and that the others must meet on a busy machine. Start daemons first."""

PRELOADED = [
    "psutil",
    "pytest",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "ckptd.cli",
    "ckptd.connection.control",
    "ckptd.tools.verify",
    "ckptd_client.client",
    "ckptd_client.load",
    "ckptd_client.restore.choose",
    "ckptd_client.save.saver",
]
"""What nearly every rank would import for itself."""

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(PRELOADED)


class Job:
    """Runs `function(rank, *args)` in `world_size` new processes. With `None`, in one that has no process group.

    `function` must be at the top level of a module. Use the job as a context manager, which kills what is left.
    `places` has a function for each process to call first.
    """

    def __init__(self, function, world_size, *args, places=None):
        self._folder = tempfile.TemporaryDirectory()
        work = pickle.dumps((function, args))
        self.processes = [
            _context.Process(target=_main, args=(work, rank, world_size, self._folder.name, dict(os.environ), place))
            for rank, place in enumerate(places or [None] * (world_size or 1))
        ]
        for process in self.processes:
            process.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()
        self._folder.cleanup()

    def output(self, rank=0):
        """What a rank has written to its standard output and error."""
        return Path(self._folder.name, f"{rank}.log").read_text(errors="replace")

    def results(self, timeout=PATIENCE):
        """What each rank returned, or None for one that was killed. An exception on any rank fails the test."""
        deadline = time.monotonic() + timeout
        while any(process.is_alive() for process in self.processes):
            failed = any(Path(self._folder.name).glob("*.failed"))
            if failed or time.monotonic() > deadline:
                break
            multiprocessing.connection.wait([p.sentinel for p in self.processes if p.is_alive()], 0.2)
        logs = "\n".join(f"--- rank {rank}\n{self.output(rank)}" for rank in range(len(self.processes)))
        assert not any(Path(self._folder.name).glob("*.failed")), logs
        assert not any(process.is_alive() for process in self.processes), f"the job hung\n{logs}"
        assert all(process.exitcode in (0, -9) for process in self.processes), f"a rank crashed\n{logs}"
        paths = [Path(self._folder.name, f"{rank}.result") for rank in range(len(self.processes))]
        return [pickle.loads(path.read_bytes()) if path.exists() else None for path in paths]


def run_ranks(function, world_size, *args):
    with Job(function, world_size, *args) as job:
        return job.results()


def run_alone(function, *args):
    return run_ranks(function, None, *args)[0]


def die():
    """End this process as an out-of-memory kill would."""
    os.kill(os.getpid(), 9)


def eventually(condition):
    """The first true result of `condition()`."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


def await_blocked(function):
    """Return once the main thread is waiting for another, somewhere inside `function`."""

    def blocked():
        innermost = sys._current_frames()[threading.main_thread().ident]
        stack = [frame.f_code for frame, _ in traceback.walk_stack(innermost)]
        return stack[0] is threading.Condition.wait.__code__ and function.__code__ in stack

    eventually(blocked)


def _main(work, rank, world_size, folder, environment, place):
    gc.freeze()  # or each full collection goes through all that was imported, and copies its pages
    os.environ.clear()
    os.environ.update(environment)
    log = os.open(f"{folder}/{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable()
    faulthandler.dump_traceback_later(PATIENCE - 10)
    multiprocessing.set_start_method("fork", force=True)  # for DataLoader workers, as in a plain script
    try:
        if place:
            place()
        if world_size:
            rendezvous = f"file://{folder}/rendezvous"
            dist.init_process_group("gloo", rendezvous, timedelta(seconds=PATIENCE - 30), world_size, rank)
        function, args = pickle.loads(work)
        Path(folder, f"{rank}.result").write_bytes(pickle.dumps(function(rank, *args)))
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        Path(folder, f"{rank}.failed").touch()
