"""An s3fs session that blocking code can share between threads, and that survives forks and rotated credentials."""

import asyncio
import atexit
import contextlib
import os
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from ckptd.errors import StoreError
from ckptd.stores.loop import loop_of, never_finalize
from ckptd.stores.s3.client import ClientMaker
from ckptd.stores.s3.retry import Activity, Fault, classify, describe, error_code
from ckptd.stores.s3.settings import fsspec_options

T = TypeVar("T")

Request = Callable[[Any, Activity], Awaitable[T]]
"""One attempt at an operation, given the S3 client."""

FIRST_CONTACT = 8.0
"""Seconds allowed to an endpoint that has never answered, since that is more likely a mistake than an outage."""

_accepted: set[str] = set()
"""The settings with which a request of this process has succeeded, on any requester."""


class Requester:
    """Runs requests on the one event loop of its process. A forked child needs its own."""

    def __init__(self, timeout: float) -> None:
        self.pid = os.getpid()
        self._timeout = timeout
        self._loop = loop_of(self.pid)
        self._making = threading.Lock()
        self._made: ClientMaker | None = None
        self._lock = asyncio.Lock()
        self._client: Any = None
        self._answered = False
        _open.add(self)

    @property
    def maker(self) -> ClientMaker:
        """The settings are read at the first use."""
        with self._making:
            if self._made is None:
                options = fsspec_options()
                try:
                    self._made = ClientMaker(options)
                except Exception as error:
                    raise StoreError(f"cannot use the S3 settings: {describe(error)}") from error
            return self._made

    def warm(self) -> None:
        """Start making the client. Whatever goes wrong does so again at the first request, which reports it."""
        with contextlib.suppress(StoreError):
            asyncio.run_coroutine_threadsafe(self._make_client(self.maker), self._loop)

    def run(self, what: str, request: Request[T]) -> T:
        """Try `request` until it succeeds, or raise StoreError: 'cannot `what`', and why."""
        future = asyncio.run_coroutine_threadsafe(self._persist(what, self.maker, request), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    def close(self) -> None:
        """Start closing the sockets. This does not wait, so that the garbage collector may call it."""
        if self.pid == os.getpid():
            asyncio.run_coroutine_threadsafe(self._close(), self._loop)

    async def _close(self) -> None:
        async with self._lock:
            if self._client:
                await self._client.close()
        _open.discard(self)

    async def _persist(self, what: str, maker: ClientMaker, request: Request[T]) -> T:
        activity = Activity()
        connected = renewed = False
        while True:
            try:
                async with asyncio.timeout(max(self._timeout, FIRST_CONTACT)):
                    client = await self._connect(maker)
                if not connected:
                    # The clocks start again, so that a slow source of credentials is not blamed on the endpoint.
                    connected, activity = True, Activity()
                try:
                    async with activity.attempt(self._limit):
                        result = await request(client, activity)
                finally:
                    activity.ended()
                _accepted.add(maker.settings)
                return result
            except Exception as error:
                fault = classify(error)
                if fault in (Fault.CREDENTIALS, Fault.REFUSED) and maker.credentials:
                    maker.credentials.forget()
                    if not renewed:
                        renewed = True
                        continue
                # Credentials that once worked may be about to be replaced. Ones that never did are a mistake.
                replaceable = maker.credentials and maker.settings in _accepted
                if not (fault is Fault.PASSING or (fault is Fault.CREDENTIALS and replaceable)):
                    raise StoreError(f"cannot {what}: {describe(error)}") from error
                # The source of the credentials may be the one that answers, as when it throttles a job's start.
                answered = self._answered or fault is Fault.CREDENTIALS or error_code(error)
                limit = self._timeout if answered else self._limit
                if activity.idle >= limit:
                    where = f" from {self._client.meta.endpoint_url}" if self._client else ""
                    lack = "progress" if answered else f"answer{where}"
                    raise StoreError(f"cannot {what}: no {lack} in {limit:g} s: {describe(error)}") from error
            await activity.back_off(limit)

    @property
    def _limit(self) -> float:
        return self._timeout if self._answered else min(self._timeout, FIRST_CONTACT)

    async def _connect(self, maker: ClientMaker) -> Any:
        if maker.credentials:
            await maker.credentials.get_frozen_credentials()
        return await self._make_client(maker)

    async def _make_client(self, maker: ClientMaker) -> Any:
        async with self._lock:
            if self._client is None:
                self._client = await maker.make(self._note_answer)
        return self._client

    def _note_answer(self, **_: object) -> None:
        self._answered = True


_open: set[Requester] = set()


def _abandon() -> None:
    while _open:
        never_finalize(_open.pop())


atexit.register(_abandon)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon)
