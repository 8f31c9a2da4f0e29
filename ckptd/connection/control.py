"""Looking at daemons and stopping them, as an operator does."""

import contextlib
import os
import socket
import time

from ckptd.connection.channel import Channel
from ckptd.errors import DaemonError
from ckptd.ipc import addresses
from ckptd.ipc import daemon_pb2 as pb
from ckptd.ipc.addresses import Address

_ANSWER_PATIENCE = 10.0


def is_running(address: Address) -> bool:
    """Whether something listens at the address. A daemon that was killed leaves its socket behind."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(_ANSWER_PATIENCE)
        try:
            probe.connect(address.path)
        except (FileNotFoundError, ConnectionError):
            return False
        except OSError as error:
            raise DaemonError(f"cannot reach the daemon at {address}: {error}") from error
        return True


def running(store: str) -> list[Address]:
    """This user's daemons for a store, on this node."""
    return [address for address in dict.fromkeys(addresses.known_addresses(store)) if is_running(address)]


def status(address: Address) -> pb.StatusResponse:
    with _channel(address) as channel:
        response: pb.StatusResponse = channel.call("Status")
        return response


def stop(address: Address, timeout: float) -> None:
    """Have a daemon finish its saves, and wait until it has gone."""
    socket_id, lock_id = _identity(address.path), _identity(address.lock)
    with _channel(address) as channel:
        try:
            channel.call("Stop")
        except DaemonError:
            if not is_running(address):
                return
            if _identity(address.path) == socket_id:
                raise
    deadline = time.monotonic() + timeout
    # By the files' identity, since a client may start the next daemon at the same address at once.
    while lock_id and _identity(address.lock) == lock_id:
        if not is_running(address) and _identity(address.path) == socket_id:
            raise DaemonError(f"the daemon at {address} ended before it had finished its saves; see its log")
        if time.monotonic() > deadline:
            raise DaemonError(f"the daemon at {address} is still draining; try: ckptd status")
        time.sleep(0.02)


def _channel(address: Address) -> contextlib.closing[Channel]:
    return contextlib.closing(Channel(address, _ANSWER_PATIENCE, lambda: is_running(address)))


def _identity(path: str) -> tuple[int, int] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_ctime_ns
