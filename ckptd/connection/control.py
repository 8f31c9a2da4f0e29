"""Looking at daemons and stopping them, as an operator does."""

import contextlib
import os
import socket
import time

from ckptd import addresses
from ckptd.addresses import Address
from ckptd.connection.channel import Channel
from ckptd.errors import DaemonError
from ckptd.v1 import daemon_pb2 as pb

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
    with contextlib.closing(Channel(address, _ANSWER_PATIENCE)) as channel:
        response: pb.StatusResponse = channel.call("Status", pb.StatusRequest())
        return response


def stop(address: Address, timeout: float) -> None:
    """Have a daemon finish its saves, and wait until it has gone."""
    with contextlib.closing(Channel(address, _ANSWER_PATIENCE)) as channel:
        try:
            daemon = channel.call("Status", pb.StatusRequest())
            identity = os.stat(address.path)
            channel.call("Stop", pb.StopRequest())
        except (DaemonError, FileNotFoundError):
            if is_running(address):
                raise
            return
    deadline = time.monotonic() + timeout
    # By the socket's identity, since a client may start the next daemon at the same address at once.
    with contextlib.suppress(FileNotFoundError):
        while os.stat(address.path).st_ctime_ns == identity.st_ctime_ns:
            if time.monotonic() > deadline:
                raise DaemonError(f"the daemon at {address} (pid {daemon.pid}) is still draining; try: ckptd status")
            time.sleep(0.01)
