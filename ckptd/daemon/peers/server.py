"""The listening end: put and get, for the daemons that a run trusts."""

import contextlib
import ipaddress
import socket
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from ckptd.daemon.peers import wire
from ckptd.daemon.peers.identity import Card, Identity
from ckptd.daemon.peers.trust import Cards, Trust
from ckptd.daemon.peers.wire import Operation, Status
from ckptd.daemon.resources import explain
from ckptd.errors import CkptdError, DaemonError, UsageError

HANDSHAKES = 64
"""Callers at once that have yet to prove who they are. One more ends the oldest, so that silent ones block no one."""
_CONNECTIONS = 4 * wire.STREAMS
"""For one daemon and run. Again the oldest gives way, since its caller may have left it on a cut link."""


class Shelf(Protocol):
    """What one run's peers may reach. It is called from many threads, and names are untrusted text.

    A `CkptdError` that it raises is raised again by the caller's `Peer`. A call may be repeated.
    """

    def put(self, name: str, nbytes: int) -> AbstractContextManager[memoryview | None]:
        """Room for exactly `nbytes`, or None if they are here already. It raises to refuse, before any is read.

        If the block ends with an error, then the bytes did not all come.
        """

    def get(self, name: str) -> AbstractContextManager[memoryview]:
        """All the bytes of that name, which stay as they are until the block ends."""


@dataclass(frozen=True, eq=False)
class _Run:
    trust: Trust
    shelf: Shelf


@dataclass
class _Caller:
    id: str = ""
    run: _Run | None = None
    certificate: bytes | None = None
    proven: bool = False


class Server:
    def __init__(self, identity: Identity, address: str, port: int = 0, *, patience: float = 60) -> None:
        """Listen at once. `patience` is the seconds for which a caller may be silent."""
        parsed = ipaddress.ip_address(address)
        if parsed.is_unspecified:
            raise UsageError("peers are served at one address, never at all of them")
        family = socket.AF_INET6 if parsed.version == 6 else socket.AF_INET
        try:
            self._listener = socket.create_server((address, port), family=family, backlog=1024)
        except (OSError, OverflowError) as error:
            raise DaemonError(f"cannot listen for peers at {address}, port {port}: {error}") from error
        self.card = Card(socket.gethostname(), address, self._listener.getsockname()[1], identity.certificate)
        self._identity, self._patience = identity, patience
        self._context = identity.context(None, server=True)
        self._context.sni_callback = self._on_hello  # type: ignore[assignment]
        self._runs: dict[str, _Run] = {}
        self._lock = threading.Lock()
        self._callers: dict[ssl.SSLSocket, _Caller] = {}
        """The oldest first."""
        self._handshakes = threading.Semaphore(HANDSHAKES)
        self._closed = False
        self._acceptor = threading.Thread(target=self._accept, name="ckptd-peers", daemon=True)
        self._acceptor.start()

    def serve(self, run: str, cards: Cards, shelf: Shelf) -> None:
        """Open `shelf` to the daemons that `cards` gives. It is asked again when an unknown one calls."""
        self.withdraw(run)
        self._runs[wire.run_label(run)] = _Run(Trust(cards), shelf)

    def refresh(self, run: str) -> None:
        """Ask for the run's cards now, and hang up on the daemons that are no longer among them."""
        if served := self._runs.get(wire.run_label(run)):
            served.trust.refresh()
            self._hang_up(lambda caller: caller.run is served and caller.proven and caller.id not in served.trust)

    def withdraw(self, run: str) -> None:
        if served := self._runs.pop(wire.run_label(run), None):
            self._hang_up(lambda caller: caller.run is served)

    def close(self) -> None:
        self._closed = True
        self._runs.clear()
        with contextlib.suppress(OSError):  # closed already
            self._listener.shutdown(socket.SHUT_RDWR)
        self._hang_up(lambda caller: True)
        self._handshakes.release()
        self._acceptor.join()
        self._listener.close()

    def _hang_up(self, chosen: Callable[[_Caller], bool], keep: int = 0) -> None:
        with self._lock:
            connections = [connection for connection, caller in self._callers.items() if chosen(caller)]
            for connection in connections[: -keep or None]:
                wire.interrupt(connection)

    def _accept(self) -> None:
        while not self._closed:
            try:
                plain = self._listener.accept()[0]
            except OSError:  # closed, or out of descriptors
                time.sleep(0 if self._closed else 0.1)
                continue
            self._hang_up(lambda caller: not caller.proven, keep=HANDSHAKES - 1)
            self._handshakes.acquire()
            try:
                with plain:
                    plain.settimeout(self._patience)
                    connection = self._context.wrap_socket(plain, server_side=True, do_handshake_on_connect=False)
            except OSError:  # it has hung up already
                self._handshakes.release()
                continue
            with self._lock:
                self._callers[connection] = _Caller()
            try:
                threading.Thread(target=self._attend, args=[connection], name="ckptd-peer", daemon=True).start()
            except RuntimeError:  # there are no more threads
                self._handshakes.release()
                self._forget(connection)

    def _on_hello(self, connection: ssl.SSLSocket, name: str | None, context: ssl.SSLContext) -> int | None:
        caller = self._callers[connection]
        caller.id, _, label = (name or "").partition(".")
        caller.run = self._runs.get(label)
        caller.certificate = caller.run.trust.find(caller.id, self._patience) if caller.run else None
        if caller.certificate:
            with contextlib.suppress(OSError):  # that card holds no certificate
                connection.context = self._identity.context(caller.certificate, server=True)
                return None
        return ssl.ALERT_DESCRIPTION_ACCESS_DENIED

    def _attend(self, connection: ssl.SSLSocket) -> None:
        caller = self._callers[connection]
        try:
            try:
                wire.tune(connection)
                connection.do_handshake()
                caller.proven = connection.getpeercert(binary_form=True) == caller.certificate
            finally:
                self._handshakes.release()
            if caller.proven and (run := caller.run):
                self._hang_up(lambda other: other == caller, keep=_CONNECTIONS)
                while run in list(self._runs.values()):
                    request = wire.REQUEST.unpack(wire.receive(connection, wire.REQUEST.size))
                    if caller.id not in run.trust or not _answer(connection, run.shelf, *request):
                        break
        except OSError:
            pass  # the caller reports it, and a stranger must not be able to fill the log
        finally:
            self._forget(connection)

    def _forget(self, connection: ssl.SSLSocket) -> None:
        with self._lock:
            del self._callers[connection]
            connection.close()


def _answer(connection: ssl.SSLSocket, shelf: Shelf, operation: int, name_length: int, nbytes: int) -> bool:
    """Carry out one request. False if the connection can take no more."""
    if operation not in list(Operation) or name_length > wire.LONGEST_NAME:
        return False
    encoded, under_way = wire.receive(connection, name_length), False
    try:
        name = encoded.decode()
    except UnicodeError:
        return False
    try:
        if operation == Operation.GET:
            with shelf.get(name) as data:
                under_way = True
                wire.send(connection, wire.REPLY.pack(Status.DONE, len(data)))
                wire.send(connection, data)
            return True
        with shelf.put(name, nbytes) as room:
            if room is not None:
                assert len(room) == nbytes
                under_way = True
                wire.send(connection, wire.REPLY.pack(Status.SEND, 0))
                wire.receive_into(connection, room)
                under_way = False
    except Exception as error:
        if under_way:
            return False
        kind = type(error) if isinstance(error, CkptdError) else DaemonError
        text = f"{kind.__name__} {explain(error)}".encode(errors="replace")[: wire.LONGEST_ERROR]
        wire.send(connection, wire.REPLY.pack(Status.FAILED, len(text)) + text)
    else:
        wire.send(connection, wire.REPLY.pack(Status.DONE, 0))
    return True
