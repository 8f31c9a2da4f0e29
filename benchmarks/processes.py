"""Calling a function in new processes: for a clean start, for several ranks, or without a network."""

import atexit
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

CORES = len(os.sched_getaffinity(0))
_Result = TypeVar("_Result")
_LOOPBACK_ONLY = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def launch(
    function: Callable[..., _Result],
    *arguments: Any,
    ranks: int = 0,
    offline: bool = False,
    hosts: Sequence[Sequence[str]] = (),
    crash: bool = False,
) -> _Result:
    """What `function` returns in a new process, or in the first of `ranks` processes that form a gloo group.

    `hosts` has what to put before each rank's command. With `crash`, the processes end without any clean-up.
    """
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(pickle.dumps((function, arguments, crash)))
        command = [*(_LOOPBACK_ONLY if offline else []), sys.executable, "-m", __name__, folder, str(ranks)]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
        environment["OMP_NUM_THREADS"] = str(max(1, CORES // (ranks or 1)))
        processes = [
            subprocess.Popen([*host, *command, str(rank)], env=environment, stdout=sys.stderr)
            for rank, host in enumerate(hosts or [()] * (ranks or 1))
        ]
        return _result(function, folder, processes, subprocess.Popen.poll, subprocess.Popen.wait)


def forked(
    function: Callable[..., _Result], *arguments: Any, ranks: int, preload: list[str], crash: bool = False
) -> _Result:
    """As `launch`, but the ranks are forked from a process that has done nothing but import these modules."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS=str(max(1, CORES // ranks)))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(preload)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(pickle.dumps((function, arguments, crash)))
        processes = [context.Process(target=_serve, args=(Path(folder), ranks, rank)) for rank in range(ranks)]
        for process in processes:
            process.start()
        return _result(function, folder, processes, lambda process: process.exitcode, lambda process: process.join())


def _result(
    function: Callable[..., _Result],
    folder: str,
    processes: Sequence[Any],
    code_of: Callable[[Any], int | None],
    reap: Callable[[Any], object],
) -> _Result:
    try:
        while None in (codes := list(map(code_of, processes))) and not any(codes):
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
            reap(process)
    if any(codes):
        raise ChildProcessError(f"{function.__name__} failed: its processes ended with {codes}")
    result: _Result = pickle.loads(Path(folder, "result").read_bytes())
    return result


def _serve(folder: Path, ranks: int, rank: int) -> None:
    import torch
    import torch.distributed as dist

    torch.manual_seed(rank)
    function, arguments, crash = pickle.loads((folder / "call").read_bytes())
    if ranks:
        dist.init_process_group("gloo", init_method=(folder / "group").as_uri(), rank=rank, world_size=ranks)
    result = function(*arguments)
    if rank == 0:
        (folder / "result").write_bytes(pickle.dumps(result))
    if ranks:
        dist.barrier()
    if crash:
        os._exit(0)
    if ranks:
        dist.destroy_process_group()


def _end(served: threading.Event) -> None:
    """The last exit hook. A thread of gloo's that frees a tensor while Python takes itself down aborts the process."""
    if served.is_set():
        sys.stdout.flush()
        os._exit(0)


if __name__ == "__main__":
    atexit.register(_end, served := threading.Event())
    _serve(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
    served.set()
