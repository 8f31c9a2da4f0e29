"""An s3fs session that blocking code can share between threads, and that survives forks and rotated credentials."""

import asyncio
import atexit
import base64
import ctypes
import hashlib
import os
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from aiobotocore.credentials import AioCredentials
from aiobotocore.session import AioSession
from botocore.exceptions import CredentialRetrievalError, NoCredentialsError
from fsspec.asyn import get_loop
from s3fs import S3FileSystem

from ckptd.errors import StoreError
from ckptd.stores.s3_retry import Fault, Progress, classify, describe

T = TypeVar("T")

Request = Callable[[Any, Progress], Awaitable[T]]
"""One attempt at an operation, given the S3 client."""

FIRST_CONTACT = 8.0
"""Seconds allowed to an endpoint that has never answered, since that is more likely a mistake than an outage."""

_CONFIG = {
    # Retries and stalls are handled here, in one place.
    "retries": {"mode": "standard", "total_max_attempts": 1},
    "read_timeout": None,
    # The callers' threads bound the connections; a wait for the pool would look like a stall.
    "max_pool_connections": 256,
    # Uploads bring their own CRC32C and readers verify their own digests, so botocore need not hash anything.
    "request_checksum_calculation": "when_required",
    "response_checksum_validation": "when_required",
    "s3": {"payload_signing_enabled": False},
}


class _Credentials(AioCredentials):  # type: ignore[misc]
    """The standard chain of AWS credentials, which `forget` starts afresh: botocore itself reads a file only once."""

    def __init__(self) -> None:
        super().__init__("", "")
        self._found: Any = None
        self._lock = asyncio.Lock()

    def forget(self) -> None:
        self._found = None

    async def load_credentials(self) -> "_Credentials":
        return self

    async def get_frozen_credentials(self) -> Any:
        async with self._lock:
            found = self._found = self._found or await AioSession().get_credentials()
        if found is None:
            raise NoCredentialsError
        try:
            return await found.get_frozen_credentials()
        except RuntimeError as error:  # botocore's way to say that the source still offers expired ones
            raise CredentialRetrievalError(provider=found.method, error_msg=str(error)) from error


class Link:
    """Runs requests on fsspec's event loop. It belongs to the process that made it."""

    def __init__(self, timeout: float) -> None:
        self.pid = os.getpid()
        self._timeout = timeout
        self._loop = get_loop()
        self._credentials = _Credentials()
        self._lock = asyncio.Lock()
        self._client: Any = None
        self._answered = False
        self._accepted = False
        _open.add(self)

    def run(self, what: str, request: Request[T]) -> T:
        """Try `request` until it succeeds, or raise StoreError: 'cannot `what`', and why."""
        future = asyncio.run_coroutine_threadsafe(self._persist(what, request), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    def close(self) -> None:
        """Start closing the connections. This does not wait, so that the garbage collector may call it."""
        if self.pid == os.getpid():
            asyncio.run_coroutine_threadsafe(self._close(), self._loop)

    async def _close(self) -> None:
        if self._client:
            await self._client.close()
        _open.discard(self)

    async def _persist(self, what: str, request: Request[T]) -> T:
        progress = None
        renewed = False
        while True:
            try:
                async with asyncio.timeout(max(self._timeout, FIRST_CONTACT)):
                    client = await self._connect()
                # The clocks start only now, so that a slow source of credentials is not blamed on the endpoint.
                progress = progress or Progress()
                try:
                    async with progress.attempt(self._limit):
                        result = await request(client, progress)
                finally:
                    progress.ended()
                self._accepted = True
                return result
            except Exception as error:
                progress = progress or Progress()
                fault = classify(error)
                if fault in (Fault.CREDENTIALS, Fault.REFUSED):
                    self._credentials.forget()
                    if not renewed:
                        renewed = True
                        continue
                # Credentials that once worked may be about to be replaced. Ones that never did are a mistake.
                if not (fault is Fault.PASSING or (fault is Fault.CREDENTIALS and self._accepted)):
                    raise StoreError(f"cannot {what}: {describe(error)}") from error
                if progress.idle >= self._limit:
                    where = f" from {self._client.meta.endpoint_url}" if self._client else ""
                    lack = "progress" if self._answered else f"answer{where}"
                    raise StoreError(f"cannot {what}: no {lack} in {self._limit:g} s: {describe(error)}") from error
            await progress.back_off(self._limit)

    @property
    def _limit(self) -> float:
        return self._timeout if self._answered else min(self._timeout, FIRST_CONTACT)

    async def _connect(self) -> Any:
        await self._credentials.get_frozen_credentials()
        async with self._lock:
            if self._client is None:
                session = AioSession()
                session.register_component("credential_provider", self._credentials)
                session.register("before-parse.s3", self._note_answer)
                session.register("before-sign.s3.DeleteObjects", _add_md5)
                session.register("before-sign.s3.PutObject", _send_small_at_once)
                # `asynchronous` keeps s3fs from adding an exit handler, which would block in a forked child.
                files = S3FileSystem(
                    session=session, config_kwargs=_CONFIG, asynchronous=True, skip_instance_cache=True
                )
                # Its file methods glob, cache listings, drop delete errors and copy bodies, so use its client.
                self._client = await files.set_session()
        return self._client

    def _note_answer(self, **_: object) -> None:
        self._answered = True


def _add_md5(request: Any, **_: object) -> None:
    """Many S3-compatible servers refuse a bulk delete without this header, which botocore no longer sends."""
    digest = hashlib.md5(request.body, usedforsecurity=False).digest()
    request.headers["Content-MD5"] = base64.b64encode(digest).decode()


def _send_small_at_once(request: Any, **_: object) -> None:
    """Waiting for '100 Continue' costs a round trip, which only a large body is worth."""
    if len(request.data) < 256 << 10:
        del request.headers["Expect"]


_open: set[Link] = set()


def _abandon() -> None:
    """Keep the open links from ever being finalized, and leave their sockets to the end of the process.

    aiohttp's finalizers print warnings. In a forked child they would also take the parent's sockets out of the epoll
    set that the two share, and the parent would stop hearing from them.
    """
    while _open:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_open.pop()))


atexit.register(_abandon)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon)
