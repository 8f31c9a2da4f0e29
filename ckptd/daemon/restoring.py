"""The calls that a restore makes: for chunks in the slots, and for holds."""

import functools
from collections.abc import Callable

from ckptd.daemon.fetcher import Fetcher
from ckptd.daemon.holds.finding import Sources
from ckptd.daemon.holds.keeper import Keeper
from ckptd.daemon.holds.shelf import DOCUMENT
from ckptd.daemon.launch import Launch
from ckptd.daemon.resources import Resources
from ckptd.daemon.session import Session
from ckptd.errors import UsageError
from ckptd.format import keys
from ckptd.format.shard import SHARD
from ckptd.ipc import daemon_pb2 as pb


class Restoring:
    """Each method with a capital answers the call of that name in daemon.proto."""

    def __init__(
        self,
        resources: Resources,
        keeper: Keeper,
        session: Callable[[str], Session],
        member: Callable[[str], tuple[Session, Launch]],
    ) -> None:
        """`session` and `member` look up a client by its token."""
        self._resources, self._lock, self._keeper = resources, resources.lock, keeper
        self._session, self._member = session, member
        self._fetcher = Fetcher(resources)
        self._chosen: dict[Session, Sources] = {}

    def expect(self, session: Session, launch: Launch) -> None:
        """With the lock held, once a session has joined its launch."""
        if launch.expect_restore(session, functools.partial(self._fetcher.fetch_ahead, session)):
            self._fetcher.expect(session)

    def make_room(self) -> None:
        """Any save comes before a restore that may never be made."""
        self._fetcher.expect_none()

    def forget(self, session: Session) -> None:
        self._fetcher.locate(session, ())
        self._chosen.pop(session, None)

    def Locate(self, request: pb.LocateRequest) -> pb.LocateResponse:
        with self._lock:
            self._resources.totals.cached_bytes += request.cached_bytes
            session = self._session(request.session)
            return self._fetcher.locate(session, request.digests, held=session in self._chosen)

    def Fetch(self, request: pb.FetchRequest) -> pb.FetchResponse:
        sources = self._chosen.get(session := self._session(request.session))
        return self._fetcher.fetch(session, request, sources.read_into if sources else None)

    def Release(self, request: pb.ReleaseRequest) -> None:
        self._fetcher.release(self._session(request.session), request.digests)

    def Survey(self, request: pb.SurveyRequest) -> pb.SurveyResponse:
        if not all(map(keys.LAUNCH.fullmatch, request.launches)):
            raise UsageError("those are not launches")
        with self._lock:
            session, launch = self._member(request.session)
            asker = launch.holds.tender(launch.terms(session)) if request.launches else None
        if not request.world_size:
            return pb.SurveyResponse(offers=self._keeper.survey(session.run, asker, request.launches))
        if len(launch.members.sessions) < request.world_size:
            self._keeper.open_to_others(session.run)
        return pb.SurveyResponse()

    def Choose(self, request: pb.ChooseRequest) -> None:
        with self._lock:
            session, launch = self._member(request.session)
            self._chosen.pop(session, None)
            if request.HasField("offer"):
                find = functools.partial(self._keeper.find, session.run)
                self._chosen[session] = Sources(request.offer, find, launch.holds.tender(launch.terms(session)))

    def Read(self, request: pb.ReadRequest) -> pb.ReadResponse:
        sources = self._chosen.get(session := self._session(request.session))
        if not sources or not request.key.startswith(folder := keys.under(session.run, sources.id, "")):
            raise UsageError(f"{request.key!r} is not in the hold that has been chosen")
        if DOCUMENT.fullmatch(request.key.removeprefix(folder)):
            return pb.ReadResponse(data=sources.document(request.key))
        if not keys.is_snapshot_object(request.key) or request.length > SHARD:
            raise UsageError(f"{request.key!r} is not a shard, or the range is too long")
        found = sources.read_into(request.key, request.offset, memoryview(data := bytearray(request.length)))
        return pb.ReadResponse(data=bytes(data) if found else b"")
