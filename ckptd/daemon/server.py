"""The daemon's process: its sockets, its signals, and when it exits."""

import atexit
import contextlib
import logging
import math
import os
import resource
import selectors
import signal
import socket
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import grpc
from google.protobuf.message import DecodeError

from ckptd.daemon import claim
from ckptd.daemon.calls import CallThreads
from ckptd.daemon.holds.keeper import Options
from ckptd.daemon.memory.spare import RESTART_PATIENCE
from ckptd.daemon.readiness import Readiness
from ckptd.daemon.resources import Resources, log_event, structure_log
from ckptd.daemon.service import Service
from ckptd.daemon.session import Session
from ckptd.errors import CkptdError, DaemonError
from ckptd.format import limits
from ckptd.ipc import addresses
from ckptd.ipc import daemon_pb2 as pb
from ckptd.ipc.addresses import PROTOCOL, Address
from ckptd.stores import object_settings, open_store
from ckptd.version import __version__

DRAIN = 60.0

_STORE_PATIENCE = 300.0
_LINGER_AFTER_CLOSE = 3.0
_WAIT_FOR_FIRST_CLIENT = 30.0
_LONGEST_SLEEP = 0.5
"""Seconds between looks at how much memory is free."""


@dataclass(frozen=True)
class Settings:
    store: str
    address: Address
    budget: int
    drain: float | None = None
    """Seconds from SIGTERM to exit, at most. Clients may still begin saves in the first half. By default it is `DRAIN`,
    counted anew whenever a save moves on."""
    group: str | None = None
    metrics: tuple[str, int] | None = None
    private: bool = False
    holds: Options = field(default_factory=Options)


def serve(settings: Settings, ready: Callable[[], None]) -> bool:
    """Run until told to stop. False if saves had to be left unfinished.

    The caller then leaves with `os._exit`, since a writer may be stuck in the store for good.
    """
    structure_log()
    # Each client takes three descriptors, and services often start with room for only 1,024.
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    group = claim.group_id(settings.group) if settings.group else None
    with contextlib.ExitStack() as stack:
        try:
            claim.prepare_folder(settings.address, group)
            # A private daemon is started only when none answers, so the lock's holder is on its way out.
            stack.enter_context(claim.sole_owner(settings.address, wait=settings.private))
            server = _Server(settings, group, stack)
        except (OSError, RuntimeError) as error:
            raise DaemonError(f"cannot serve at {settings.address}: {error}") from error
        about = {"store": settings.store, "address": str(settings.address), "budget": settings.budget}
        log_event("serving", logging.INFO, **about, pid=os.getpid(), version=__version__)
        ready()
        finished = server.run()
        if not finished:
            # Its sockets stay behind as a killed daemon's do, which tells `ckptd stop` that saves were lost.
            atexit.register(stack.pop_all().close)
        return finished


class _Server:
    def __init__(self, settings: Settings, group: int | None, stack: contextlib.ExitStack) -> None:
        self._settings = settings
        # It reads into slots, which a read that had been left behind could overwrite. The clients have the deadlines.
        store = open_store(settings.store, _STORE_PATIENCE, abandon=False)
        if not settings.private:  # that one does it for its first client, under that client's timeout
            store.prepare()
        self._resources = Resources(store, settings.budget)
        self._alarm, self._bell = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._service = Service(self._resources, settings.holds, private=settings.private, wake_server=self._wake)
        self._readiness = Readiness()
        self._object_settings = object_settings(store.url)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._alarm, selectors.EVENT_READ)
        self._signals = 0
        self._lingering = {"": time.monotonic() + _WAIT_FOR_FIRST_CLIENT}
        """Until when a private daemon waits for each run to come back."""
        self._handle_signals()
        if settings.metrics:
            from ckptd.daemon.metrics import serve_metrics

            serve_metrics(settings.metrics, self._service.Status)
        self._service.keeper.adopt()
        self._listen(group, stack)

    def run(self) -> bool:
        service, trimmed, progress = self._service, 0.0, 0
        drain = DRAIN if self._settings.drain is None else self._settings.drain
        deadline = last_call = math.inf
        while True:
            now = time.monotonic()
            if now >= trimmed + _LONGEST_SLEEP:
                trimmed = now
                self._resources.pool.trim()
            if deadline == math.inf and (self._signals or service.draining):
                # A signal often reaches the trainers too, and their last save is still to come.
                deadline, last_call = now + drain, now + drain / 2
                self._begin_drain()
            if deadline < math.inf and self._settings.drain is None and progress != (progress := service.progress):
                deadline = now + drain
            self._lingering = {run: until for run, until in self._lingering.items() if until > now}
            with self._resources.lock:
                service.refusing |= now >= last_call or (service.draining and not service.sessions)
                if self._settings.private and not service.sessions and not self._lingering:
                    service.refusing |= not service.at_work
                at_work = service.at_work
            if (service.refusing and not at_work) or now >= deadline or self._signals > 1:
                at_work |= service.keeper.failed
                service.keeper.close()
                log_event("stopped", logging.ERROR if at_work else logging.INFO, unfinished=at_work)
                return not at_work
            next_time = min(
                t for t in (last_call, deadline, *self._lingering.values(), now + _LONGEST_SLEEP) if t > now
            )
            for key, _ in self._selector.select(next_time - now):
                self._read(key)

    def _handle_signals(self) -> None:
        def count(number: int, frame: object) -> None:
            self._signals += 1

        signal.set_wakeup_fd(self._bell.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGTERM, count)
        signal.signal(signal.SIGINT, count)
        # Schedulers warn of preemption with these, and send them to every process of the job.
        for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())  # a private daemon inherits the trainer's mask

    def _listen(self, group: int | None, stack: contextlib.ExitStack) -> None:
        settings, address = self._settings, self._settings.address
        options = [("grpc.max_receive_message_length", 2 * limits.METADATA_BYTES)]
        server = grpc.server(CallThreads(), options=options)
        self._service.add_to(server)
        self._readiness.add_to(server)
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        umask = os.umask(0o177)
        try:
            server.add_insecure_port(address.grpc)
            server.start()
            self._listener.bind(address.slots)
        finally:
            os.umask(umask)
        stack.callback(lambda: server.stop(0.5).wait(1))
        stack.callback(Path(address.path).unlink, missing_ok=True)  # first, since a dead socket means a crash
        if group is not None:
            for path in (address.path, address.slots):
                os.chown(path, -1, group)
                os.chmod(path, 0o660)
        self._listener.listen(1024)
        self._selector.register(self._listener, selectors.EVENT_READ)
        if not settings.private:
            self._put_up_signpost(stack)

    def _put_up_signpost(self, stack: contextlib.ExitStack) -> None:
        store, address = self._settings.store, self._settings.address
        try:
            if address != addresses.default_address(store):
                link = addresses.signpost(store, address)
                link.unlink(missing_ok=True)
                link.symlink_to(address.path)
                stack.callback(link.unlink, missing_ok=True)
        except (CkptdError, OSError) as error:
            log_event("not_advertised", logging.WARNING, reason=f"clients must be given the address: {error}")

    def _begin_drain(self) -> None:
        self._service.draining = True
        self._readiness.stop_serving()
        self._selector.unregister(self._listener)
        self._listener.close()
        log_event("draining", clients=len(self._service.sessions))

    def _wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._bell.send(b"\0")

    def _read(self, key: selectors.SelectorKey) -> None:
        connection = key.fileobj
        assert isinstance(connection, socket.socket)
        if connection is self._alarm:
            connection.recv(4096)
        elif connection is self._listener:
            try:
                self._selector.register(connection.accept()[0], selectors.EVENT_READ)
            except OSError as error:  # out of descriptors, so the client stays in the queue
                log_event("client_refused", logging.WARNING, reason=str(error))
                time.sleep(1)
        elif key.data or not self._greet(connection):
            # A session sends nothing after its hello, so this is its end.
            self._selector.unregister(connection)
            if key.data:
                self._end(key.data)
            with self._resources.lock:
                connection.close()

    def _greet(self, connection: socket.socket) -> bool:
        """Answer a hello. True if a session has begun."""
        pool, welcome = self._resources.pool, pb.Welcome(protocol=PROTOCOL, version=__version__)
        try:
            hello = pb.Hello.FromString(connection.recv(4096))
            pid, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            with self._resources.lock:
                if hello.protocol == PROTOCOL and hello.HasField("attach"):
                    session = self._service.attach(connection, pid, user, hello.attach)
                    self._selector.modify(connection, selectors.EVENT_READ, session)
                    for run in ("", session.run):
                        self._lingering.pop(run, None)
                    welcome.session, welcome.largest_shard = session.token, pool.shard_for_newcomer()
                    welcome.store, welcome.arena = os.fsencode(self._settings.store), session.arena.id
                    welcome.object_settings.extend(self._object_settings)
                    with contextlib.suppress(OSError):  # it has gone already, which the selector will report
                        socket.send_fds(connection, [welcome.SerializeToString()], [session.arena.descriptor])
                    return True
                arena = pool.arenas.get(hello.arena)
                if hello.protocol == PROTOCOL and arena and arena.user == user:
                    with open(f"/proc/self/fd/{arena.descriptor}", "rb") as readable:
                        socket.send_fds(connection, [welcome.SerializeToString()], [readable.fileno()])
                else:
                    connection.send(welcome.SerializeToString())
        except (ConnectionError, DecodeError):
            pass
        except (OSError, CkptdError) as error:
            log_event("client_refused", logging.WARNING, reason=str(error))
        return False

    def _end(self, session: Session) -> None:
        self._service.detach(session)
        linger = _LINGER_AFTER_CLOSE if session.closed else RESTART_PATIENCE
        self._lingering[session.run] = max(self._lingering.get(session.run, 0), time.monotonic() + linger)
