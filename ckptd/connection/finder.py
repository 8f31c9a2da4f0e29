"""Finding a store's daemon, or starting one."""

import fcntl
import functools
import json
import os
import select
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from ckptd.connection.greeting import Greeting, greet
from ckptd.errors import DaemonError, StoreError, printable, rebuild, some
from ckptd.ipc import addresses
from ckptd.ipc import daemon_pb2 as pb
from ckptd.ipc.addresses import Address
from ckptd.stores import daemon_environment, object_settings
from ckptd.stores.urls import protocol_of

_START_PATIENCE = 60.0
"""A client's timeout may be set shorter than Python takes to start on a busy machine."""
_STARTS = 5
"""A daemon that dies this often before it can be greeted will go on doing so."""


def attach_at(address: Address, wish: pb.Attach, timeout: float, patience: float) -> Greeting:
    """Attach to the daemon at `address`, giving it `patience` seconds to appear."""
    deadline = time.monotonic() + patience
    while not (greeting := greet(address, pb.Hello(attach=wish), timeout)):
        if time.monotonic() > deadline:
            raise DaemonError(f"no daemon is running at {address}; try: ckptd serve --store DIR --address {address}")
        time.sleep(0.05)
    if unmet := _unmet(greeting):
        greeting.close()
        raise StoreError(
            f"the daemon at {address} would not write with this process's S3 settings for {some(unmet)}. "
            "Start it with the same s3_additional_kwargs, or leave out the address"
        )
    return greeting


def attach_for(store: str, wish: pb.Attach, timeout: float, meanwhile: Callable[[], object] = tuple) -> Greeting:
    """Attach to a daemon that serves `store`, which is started if there is none.

    `meanwhile` is called once if it has to be awaited.
    """
    environment, hello = _environment(store), pb.Hello(attach=wish)
    private = addresses.private_address(store, environment)
    for address in (*addresses.served_addresses(store), private):
        if greeting := greet(address, hello, timeout):
            if os.fsdecode(greeting.welcome.store) == store and not _unmet(greeting):
                return greeting
            greeting.close()
    deadline, starts, meanwhile = time.monotonic() + max(timeout, _START_PATIENCE), 0, functools.cache(meanwhile)
    with open(private.path + ".start", "w") as turn:
        while not (greeting := greet(private, hello, timeout)):
            if time.monotonic() > deadline or starts == _STARTS:
                raise DaemonError(f"no daemon came up at {private}; see {private.path}.log")
            try:
                fcntl.flock(turn, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:  # another rank is starting it
                meanwhile()
                time.sleep(0.02)
                continue
            try:
                if greeting := greet(private, hello, timeout):
                    break
                _start(store, private, environment, deadline, meanwhile)
                starts += 1
            finally:
                fcntl.flock(turn, fcntl.LOCK_UN)
    return greeting


def _unmet(greeting: Greeting) -> list[str]:
    asked = object_settings(os.fsdecode(greeting.welcome.store))
    return sorted(each.partition("=")[0] for each in asked.difference(greeting.welcome.object_settings))


def _environment(store: str) -> dict[str, str]:
    """With which a daemon finds the same modules, sockets and store as this process."""
    scratch = os.environ.get("CKPTD_SCRATCH")
    return daemon_environment(store) | {
        **({"CKPTD_SCRATCH": os.path.abspath(os.path.expanduser(scratch))} if scratch else {}),
        "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),
        "CKPTD_RUNTIME_DIR": str(addresses.runtime_folder()),
        "OPENBLAS_NUM_THREADS": "1",
    }


def _start(
    store: str, address: Address, environment: dict[str, str], deadline: float, meanwhile: Callable[[], object]
) -> None:
    # It holds on to neither this process's group nor its output. It keeps the folder only for a URL, whose settings
    # may lead to relative paths in any number of ways: in a profile, say, or in the arguments of a credential_process.
    with (
        open(address.path + ".log", "ab") as log,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "ckptd.daemon", store, address.path],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd=None if protocol_of(store) else "/",
            env=environment,
            start_new_session=True,
        ) as process,
    ):
        assert process.stdout
        meanwhile()
        answer = select.poll()
        answer.register(process.stdout, select.POLLIN)
        said = (
            os.read(process.stdout.fileno(), 65536) if answer.poll(max(deadline - time.monotonic(), 0) * 1000) else b""
        )
    try:
        error = json.loads(said)
    except ValueError:
        last = Path(log.name).read_text(errors="replace").strip().rpartition("\n")[2]
        raise DaemonError(f"the daemon did not start; {log.name} ends with: {printable(last):.300}") from None
    if error:
        raise rebuild(*error)
