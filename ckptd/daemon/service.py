"""The gRPC service, and the sessions and launches that its calls act on."""

import dataclasses
import functools
import os
import socket
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import grpc

from ckptd.daemon.holds.keeper import Keeper, Options
from ckptd.daemon.launch import Launch
from ckptd.daemon.memory.pool import slot_size
from ckptd.daemon.memory.spare import Spares
from ckptd.daemon.resources import Resources
from ckptd.daemon.restoring import Restoring
from ckptd.daemon.saving.writer import PartWriter
from ckptd.daemon.session import Session
from ckptd.errors import CkptdError, DaemonError, StoreError, UsageError, printable
from ckptd.format import keys, limits
from ckptd.format.metadata import Metrics, parse
from ckptd.format.shard import HEADER
from ckptd.ipc import daemon_pb2 as pb
from ckptd.repository.retention import Policy
from ckptd.system.threads import Errand, Overdue
from ckptd.version import __version__

_DAEMON = pb.DESCRIPTOR.services_by_name["Daemon"]


class Service:
    """Each method with a capital answers the call of that name in daemon.proto. `Restoring` has the others."""

    def __init__(
        self, resources: Resources, options: Options, *, private: bool, wake_server: Callable[[], None]
    ) -> None:
        self._resources, self._lock, self._pool = resources, resources.lock, resources.pool
        self._private, self._wake_server = private, wake_server
        self._prepared = not private
        self.keeper = Keeper(resources, options, self._moved_on)
        self._restoring = Restoring(resources, self.keeper, self._session, self._member)
        self._spares = Spares()
        self._started = time.monotonic()
        self.sessions: dict[str, Session] = {}
        self._launches: dict[tuple[str, str], Launch] = {}
        self.draining = False
        self.refusing = False
        """No further save may begin."""

    @property
    def at_work(self) -> bool:
        with self._lock:
            if self.refusing:
                self.keeper.end_all()
            launches = self._launches.values()
            return self.keeper.at_work or any(each.saves or each.commits.tidying for each in launches)

    @property
    def progress(self) -> int:
        """Changes whenever any save moves on."""
        with self._lock:
            launches = sum(launch.commits.progress for launch in self._launches.values())
            return self._resources.jobs_finished + self.keeper.progress() + launches

    def add_to(self, server: grpc.Server) -> None:
        handlers = {
            name: _handler(name, getattr(self if hasattr(self, name) else self._restoring, name))
            for name in _DAEMON.methods_by_name
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_DAEMON.full_name, handlers)])

    def attach(self, connection: socket.socket, pid: int, user: int, wish: pb.Attach) -> Session:
        session = Session(connection, pid, user, keys.check_run(wish.run), wish.rank)
        with self._lock:
            self._spares.free(session.run)
            self.keeper.make_way(session.run, opened=False)
            session.arena = self._pool.attach(user, (wish.run, wish.rank), session.wake)
            self.sessions[session.token] = session
        return session

    def detach(self, session: Session) -> None:
        with self._lock:
            del self.sessions[session.token]
            self._restoring.forget(session)
            if session.launch:
                self._launches[session.run, session.launch].leave(session)
                if session.closed and not any(s.launch and s.run == session.run for s in self.sessions.values()):
                    self._resources.activity.closed(session.run)
            self._pool.detach(session.arena)
            if not session.closed:
                self._spares.gather(session.run, session.arena.restore_bytes, self._pool.budget - self._pool.total)

    def Open(self, request: pb.OpenRequest) -> pb.OpenResponse:
        session = self._session(request.session)
        if not (0 < request.parts <= limits.RANKS and request.timeout > 0):
            raise UsageError(f"a job has 1 to {limits.RANKS} ranks, and a timeout above 0")
        policy: Policy = parse(request.policy or b"{}", Policy, "the policy")
        with session.calling:
            if session.launch:
                return pb.OpenResponse(launch=session.launch, found=True)
            if request.launch and not keys.LAUNCH.fullmatch(request.launch):
                raise UsageError(f"{request.launch!r} is not a launch")
            if not (launch := self._find_launch(session, request)):
                return pb.OpenResponse(launch=request.launch, found=False)
            self._join(launch, request, policy)
        return pb.OpenResponse(launch=session.launch, found=True)

    def Reserve(self, request: pb.ReserveRequest) -> pb.ReserveResponse:
        session = self._session(request.session)
        with session.calling:
            with self._lock:
                launch = self._member(request.session)[1]
                begun = request.save <= session.saves or request.save in launch.holds.in_flight
                if self.refusing and not begun:
                    return pb.ReserveResponse(stopping=True)
                writer = self._writer(request.session, request.save, request.hold)
                self._restoring.make_room()
                admitted = True
                if request.first == 0:
                    session.arena.plan = Counter(map(slot_size, request.sizes))
                    admitted = not request.hold or launch.admit(
                        session, request.save, sum(session.arena.plan.elements())
                    )
            slots = writer.reserve(session.arena, request.first, request.sizes) if admitted else []
        with self._lock:
            if admitted and request.sizes and not slots and not self._pool.has_room:
                self.keeper.budget.evict()
            return pb.ReserveResponse(
                slots=[pb.Slot(offset=slot.offset, size=slot.size) for slot in slots],
                live=session.arena.slots,
                top=session.arena.top,
                failed=bool(writer.failure),
                progress=self._resources.jobs_finished + self.keeper.progress(session.run) * request.hold,
            )

    def Stage(self, request: pb.StageRequest) -> pb.StageResponse:
        with self._lock:
            writer = self._writer(request.session, request.save)
            writer.stage(request)
            if request.HasField("contents"):
                self._session(request.session).arena.restore_bytes = request.contents.restore_bytes
            return pb.StageResponse(backlog=writer.jobs > self._resources.store.writers)

    def Abort(self, request: pb.AbortRequest) -> None:
        with self._lock:
            writer = self._writer(request.session, request.save, request.hold or None)
            writer.let_go()
            self._session(request.session).arena.waiting = False
            if not writer.staged:
                writer.fail(request.reason)

    def Poll(self, request: pb.PollRequest) -> pb.PollResponse:
        with self._lock:
            session, launch = self._member(request.session)
            launch.check_stall()
            launch.acknowledge(session, request.unknown_from)
            earlier = [
                other
                for other in self._launches.values()
                if other.run == launch.run and other is not launch and other.may_commit_soon(session.attached)
            ]
            ahead = [other.hold_ahead() for other in earlier]
            return pb.PollResponse(
                outcomes=[
                    session.writers[count].with_bytes(outcome) if count in session.writers else outcome
                    for count, outcome in launch.outcomes.items()
                    if request.unknown_from <= count <= session.saves
                ],
                notices=session.notices_after(request.notices_seen),
                progress=sum(each.commits.progress for each in (launch, *earlier)) + self.keeper.progress(launch.run),
                tidying=launch.commits.tidying,
                settling=bool(earlier),
                hold_ahead=max(ahead, key=keys.order) if ahead and all(ahead) else "",
                parts_here=launch.members.parts_here,
                live=session.arena.slots,
                top=session.arena.top,
            )

    def Report(self, request: pb.ReportRequest) -> None:
        if not keys.ID.fullmatch(request.snapshot):
            raise UsageError(f"{request.snapshot!r} is not a snapshot id")
        with self._lock:
            session, launch = self._member(request.session)
            if request.number > session.reports:
                session.reports = request.number
                launch.report(session, request.snapshot, parse(request.metrics, Metrics, "the metrics"))

    def Warm(self, request: pb.WarmRequest) -> pb.WarmResponse:
        with self._lock:
            arena = self._session(request.session).arena
            arena.plan = Counter(slot_size(size) for size in request.sizes if size <= HEADER + self._pool.largest_shard)
        more = self._pool.warm(arena)
        with self._lock:
            return pb.WarmResponse(
                slots=[pb.Slot(offset=s.offset, size=s.size) for s in self._pool.idle(arena)], more=more
            )

    def Flush(self, request: pb.FlushRequest) -> pb.FlushResponse:
        with self._lock:
            session, launch = self._member(request.session)
            done, failure = launch.holds.tender(launch.terms(session)).flush(min(request.save, session.saves))
        return pb.FlushResponse(done=done or (request.hurried and not self._private), failure=failure)

    def Close(self, request: pb.CloseRequest) -> None:
        self._session(request.session).closed = True

    def Stop(self, request: pb.StopRequest) -> None:
        self.draining = self.refusing = True
        self._wake_server()

    def Status(self, request: pb.StatusRequest | None = None) -> pb.StatusResponse:
        with self._lock:
            return pb.StatusResponse(
                pid=os.getpid(),
                version=__version__,
                store=self._resources.store.url.encode(errors="surrogateescape").decode(errors="replace"),
                private=self._private,
                draining=self.draining,
                uptime_seconds=time.monotonic() - self._started,
                budget_bytes=self._pool.budget,
                slot_bytes=self._pool.total,
                busy_bytes=sum(arena.busy for arena in self._pool.arenas.values()),
                clients=[pb.ClientStatus(run=s.run, rank=s.rank, pid=s.pid) for s in self.sessions.values()],
                saves=[status for launch in self._launches.values() for status in launch.status()],
                runs=self._resources.activity.status(),
                holds=self.keeper.status(),
                held_bytes=self._pool.kept,
                scratch_bytes=self.keeper.scratch_bytes,
                **dataclasses.asdict(self._resources.totals),
            )

    def _find_launch(self, session: Session, request: pb.OpenRequest) -> str | None:
        """Find or begin a launch. A store that is down is named just before the client would blame the daemon."""
        repository = self._resources.repository

        def ask() -> str | None:
            if not (request.launch and self._prepared):
                repository.store.prepare()
                self._prepared = True
            if not request.launch:
                return repository.begin_launch(session.run)
            return request.launch if repository.await_launch(session.run, request.launch, 0) else None

        if not session.opening:
            session.opening = Errand(ask), time.monotonic()
        (answer, began), patience = session.opening, request.timeout - min(request.timeout / 5, 2)
        try:
            launch = answer.result(began + patience - time.monotonic())  # an error stays, for a repeat of the call
        except Overdue:
            raise StoreError(f"the store {printable(repository.store.url)} did not answer for {patience:g} s") from None
        session.opening = None
        return launch

    def _join(self, id: str, request: pb.OpenRequest, policy: Policy) -> None:
        with self._lock:
            session = self._session(request.session)
            for other in self._launches.values():
                other.members.replaced |= other.run == session.run and keys.order(other.id) < keys.order(id)
            if (session.run, id) not in self._launches:
                moved_on = functools.partial(self._moved_on, session.run)
                launch = Launch(self._resources, self.keeper, session.run, id, request.parts, request.timeout, moved_on)
                self._launches[session.run, id] = launch
            launch = self._launches[session.run, id]
            if session.rank in launch.members.sessions:
                raise UsageError(f"rank {session.rank} of this launch is already open")
            session.saves, session.policy = request.saves, policy
            launch.join(session, min(request.parts_here, request.parts))
            self._restoring.expect(session, launch)
            self._resources.activity.opened(session.run)
            if session.rank == 0:
                launch.chores.policy = policy

    def _moved_on(self, run: str) -> None:
        self._launches = {key: launch for key, launch in self._launches.items() if not launch.commits.finished}
        for session in self.sessions.values():
            if session.run == run:
                session.wake()
        self._wake_server()

    def _session(self, token: str) -> Session:
        if session := self.sessions.get(token):
            return session
        raise DaemonError("the daemon does not know this client: one of the two has been restarted")

    def _member(self, token: str) -> tuple[Session, Launch]:
        session = self._session(token)
        if not session.launch:
            raise UsageError("the session has not been opened")
        return session, self._launches[session.run, session.launch]

    def _writer(self, token: str, count: int, hold: bool | None = None) -> PartWriter:
        session, launch = self._member(token)
        if session.rank >= launch.parts:
            raise UsageError(f"rank {session.rank} has no part in this launch's snapshots")
        return launch.writer(session, count, hold)


def _handler(name: str, method: Callable[[Any], Any]) -> Any:
    """None stands for an empty response, and ckptd's errors go to the client by name."""

    def answer(request: Any, context: grpc.ServicerContext) -> Any:
        try:
            return response.SerializeToString() if (response := method(request)) else b""
        except CkptdError as error:
            context.set_trailing_metadata((("ckptd-error", type(error).__name__),))
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error)[:1000])

    return grpc.unary_unary_rpc_method_handler(answer, getattr(pb, f"{name}Request").FromString)
