"""The calling end: another daemon, as one run sees it."""

import socket
import ssl
import threading
from collections.abc import Callable
from typing import TypeVar

from ckptd.daemon.peers import wire
from ckptd.daemon.peers.identity import Card, Identity
from ckptd.daemon.peers.wire import Buffer, Operation, Status
from ckptd.errors import CkptdError, DaemonError, UsageError, printable, rebuild

T = TypeVar("T")


class Peer:
    """Any number of threads may call it, and `wire.STREAMS` of them transfer at once.

    A call raises `DaemonError` if the peer cannot be reached, or does nothing for `timeout` seconds, and otherwise
    what its shelf raised. Every error names the peer. No call uses its buffers after it has ended.
    """

    def __init__(self, identity: Identity, card: Card, run: str, timeout: float) -> None:
        self.card, self.timeout = card, timeout
        self._identity, self._name = identity, wire.server_name(run, identity.certificate)
        self._turns = threading.Semaphore(wire.STREAMS)
        self._lock = threading.Lock()
        self._idle: list[ssl.SSLSocket] = []
        self._busy: set[ssl.SSLSocket] = set()
        self._closed = False
        self._silence: DaemonError | None = None
        """The latest timeout. Calls that were waiting for their turn fail with it, and do not each wait anew."""

    def put(self, name: str, data: Buffer) -> bool:
        """Give it the bytes under that name. False if it had them already, so that none were sent."""

        def finish(connection: ssl.SSLSocket, status: int, length: int) -> bool:
            if status == Status.SEND:
                wire.send(connection, data)
                self._reply(connection)
            return status == Status.SEND

        return self._call(Operation.PUT, name, finish, len(data))

    def get_into(self, name: str, buffer: bytearray | memoryview) -> None:
        """The bytes of that name, which must fill the buffer exactly."""

        def finish(connection: ssl.SSLSocket, status: int, length: int) -> None:
            if length != len(buffer):
                raise ConnectionError(f"it offered {length} bytes in place of {len(buffer)}")
            wire.receive_into(connection, buffer)

        self._call(Operation.GET, name, finish)

    def get(self, name: str, most: int) -> bytearray:
        """All the bytes of that name, which must be no more than `most`."""

        def finish(connection: ssl.SSLSocket, status: int, length: int) -> bytearray:
            if length > most:
                raise ConnectionError(f"it offered {length} bytes, and the limit is {most}")
            return wire.receive(connection, length)

        return self._call(Operation.GET, name, finish)

    def close(self) -> None:
        """Calls that are under way fail at once."""
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().close()
            for connection in self._busy:
                wire.interrupt(connection)

    def _call(
        self, operation: Operation, name: str, finish: Callable[[ssl.SSLSocket, int, int], T], nbytes: int = 0
    ) -> T:
        if len(encoded := name.encode()) > wire.LONGEST_NAME:
            raise UsageError(f"a name for a peer has {len(encoded)} bytes, and the limit is {wire.LONGEST_NAME}")
        request, earlier = wire.REQUEST.pack(operation, len(encoded), nbytes) + encoded, self._silence
        with self._turns:
            if self._silence is not earlier:
                raise DaemonError(str(self._silence))
            while True:
                connection, reused, reusable = None, False, False
                try:
                    connection, reused = self._take()
                    connection.settimeout(self.timeout)
                    if not reused:
                        connection.connect((self.card.address, self.card.port))
                        wire.tune(connection)
                    wire.send(connection, request)
                    status, length = self._reply(connection, may_ask=operation == Operation.PUT)
                    reused = False
                    result, reusable = finish(connection, status, length), True
                    return result
                except CkptdError:
                    reusable = True
                    raise
                except TimeoutError as error:
                    self._silence = DaemonError(f"the daemon on {self.card} did not answer for {self.timeout:g} s")
                    raise DaemonError(str(self._silence)) from error
                except OSError as error:
                    if not reused:  # else it may only have hung up on an idle connection
                        raise DaemonError(f"the daemon on {self.card} {_describe(error)}") from error
                finally:
                    if connection:
                        self._give_back(connection, reusable)

    def _take(self) -> tuple[ssl.SSLSocket, bool]:
        with self._lock:
            if self._closed:
                raise ConnectionAbortedError("the connection was closed")
            if reused := bool(self._idle):
                connection = self._idle.pop()
            else:
                context = self._identity.context(self.card.certificate, server=False)
                plain = socket.socket(socket.AF_INET6 if ":" in self.card.address else socket.AF_INET)
                connection = context.wrap_socket(plain, server_hostname=self._name)
            self._busy.add(connection)
            return connection, reused

    def _give_back(self, connection: ssl.SSLSocket, reusable: bool) -> None:
        with self._lock:
            self._busy.remove(connection)
            if reusable and not self._closed:
                self._idle.append(connection)
            else:
                connection.close()

    def _reply(self, connection: ssl.SSLSocket, *, may_ask: bool = False) -> tuple[int, int]:
        status, length = wire.REPLY.unpack(wire.receive(connection, wire.REPLY.size))
        if status == Status.FAILED and length <= wire.LONGEST_ERROR:
            kind, _, text = wire.receive(connection, length).decode(errors="replace").partition(" ")
            raise rebuild(kind, f"the daemon on {self.card} says: {printable(text)}")
        if status != Status.DONE and not (may_ask and status == Status.SEND):
            raise ConnectionError("its answer makes no sense")
        return status, length


def _describe(error: OSError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return "is gone, and another has its address"
    if isinstance(error, ssl.SSLError) and "ACCESS_DENIED" in str(error):
        return "does not serve this run to this daemon"
    return f"cannot be reached: {error.strerror or error}"
