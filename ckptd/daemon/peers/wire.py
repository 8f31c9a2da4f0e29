"""What peers say to each other. Every message has a fixed header, and a bound on what follows it.

    put   request, name          ->  SEND          ->  the bytes  ->  DONE;  or DONE at once, if it has them already
    get   request, name          ->  DONE, the bytes

FAILED and a text may take the place of any reply. A connection serves one run, which its handshake names.
"""

import contextlib
import enum
import socket
import ssl
import struct

from ckptd.daemon.peers.identity import fingerprint

Buffer = bytes | bytearray | memoryview

REQUEST = struct.Struct("<BHQ")
"""The operation, the length of the name, and that of the bytes to put."""
REPLY = struct.Struct("<BQ")
"""The status, and the length of what follows."""
LONGEST_NAME = 1024
LONGEST_ERROR = 4096
STREAMS = 8
"""Transfers at once, from one daemon to another, for one run."""

_VERSION = "v1"
_PIECE = 256 << 10
"""A timeout applies to a whole write, so each is small enough to show progress on a slow link."""


class Operation(enum.IntEnum):
    PUT, GET = 1, 2


class Status(enum.IntEnum):
    DONE, SEND, FAILED = 1, 2, 3


def run_label(run: str) -> str:
    return fingerprint(f"{_VERSION} {run}".encode())


def server_name(run: str, certificate: bytes) -> str:
    """What a caller claims to be, so that the handshake can check it against that one certificate."""
    return f"{fingerprint(certificate)}.{run_label(run)}"


def tune(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def send(connection: ssl.SSLSocket, data: Buffer) -> None:
    with memoryview(data) as whole, whole.cast("B") as view:
        sent, nbytes = 0, len(view)
        while sent < nbytes:
            with view[sent : sent + _PIECE] as piece:
                sent += connection.write(piece)


def receive_into(connection: ssl.SSLSocket, into: bytearray | memoryview) -> None:
    with memoryview(into) as whole, whole.cast("B") as view:
        got, nbytes, read = 0, len(view), connection.read
        while got < nbytes:
            # Released at once: in a traceback, a view would keep its owner from unmapping the memory.
            with view[got : got + _PIECE] as rest:
                count: int = read(len(rest), rest)  # type: ignore[assignment]
            if not count:
                raise ConnectionResetError("the connection was closed")
            got += count


def receive(connection: ssl.SSLSocket, nbytes: int) -> bytearray:
    receive_into(connection, data := bytearray(nbytes))
    return data


def interrupt(connection: ssl.SSLSocket) -> None:
    """End another thread's wait. `SSLSocket.shutdown` would also take the encryption from under that thread."""
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)
