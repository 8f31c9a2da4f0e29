"""The hello on a daemon's plain socket, by which its memory is shared."""

import os
import socket
import stat
import struct
from typing import NamedTuple

from google.protobuf.message import DecodeError

from ckptd.errors import DaemonError
from ckptd.ipc import daemon_pb2 as pb
from ckptd.ipc.addresses import PROTOCOL, Address
from ckptd.version import __version__


class Greeting(NamedTuple):
    address: Address
    connection: socket.socket
    welcome: pb.Welcome
    arena: int | None
    """A descriptor."""

    def close(self) -> None:
        if self.arena is not None:
            os.close(self.arena)
        self.connection.close()


def greet(address: Address, hello: pb.Hello, timeout: float) -> Greeting | None:
    """Say hello to the daemon at `address`. None if there is none, or it is on its way out."""
    hello.protocol = PROTOCOL
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    greeting = None
    try:
        connection.settimeout(timeout)
        connection.connect(address.slots)
        _check_peer(connection, address)
        connection.send(hello.SerializeToString())
        data, descriptors, _, _ = socket.recv_fds(connection, 65536, 1)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        if data:
            greeting = Greeting(address, connection, pb.Welcome.FromString(data), next(iter(descriptors), None))
    except (FileNotFoundError, ConnectionError):
        pass
    except TimeoutError:
        raise DaemonError(f"the daemon at {address} did not answer for {timeout:g} s") from None
    except (OSError, DecodeError) as error:
        raise DaemonError(f"cannot reach the daemon at {address}: {error}") from error
    finally:
        if not greeting:
            connection.close()
    if greeting and greeting.welcome.protocol != PROTOCOL:
        greeting.close()
        raise DaemonError(
            f"the daemon at {address} (ckptd {greeting.welcome.version}, protocol {greeting.welcome.protocol}) and "
            f"this client (ckptd {__version__}, protocol {PROTOCOL}) are incompatible; upgrade the older one"
        )
    return greeting


def _check_peer(connection: socket.socket, address: Address) -> None:
    _, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if user not in (0, os.geteuid()) and os.stat(os.path.dirname(address.path)).st_mode & stat.S_IWOTH:
        raise DaemonError(
            f"the daemon at {address} belongs to user {user}, in a folder where anyone could have put it; "
            "a shared daemon's socket needs a folder that only its owner can write to"
        )
