"""Calls to a file system: their deadlines, their retries, and their errors."""

import functools
import math
import os
import random
import time
from typing import Any

import aiohttp

from ckptd.errors import StoreError, printable
from ckptd.stores.deadline import bounded
from ckptd.stores.generic.connections import Connections

_PASSING = (ConnectionError, EOFError, TimeoutError, aiohttp.ClientConnectionError, aiohttp.ClientPayloadError)
_BUSY = (408, 429, 500, 502, 503, 504)
_RAISE: Any = object()


class _LibraryError(Exception):
    """Stands for the library's error as the cause of a refusal. That one may hold a secret, and tracebacks show it."""


def is_refusal(error: StoreError) -> bool:
    """Whether the store has answered, as opposed to having been waited for in vain."""
    return isinstance(error.__cause__, _LibraryError)


class Requester:
    def __init__(self, url: str, timeout: float, *, is_bucket: bool, is_flat: bool) -> None:
        self.connections = Connections(url)
        self._url, self._timeout, self._is_bucket, self._is_flat = url, timeout, is_bucket, is_flat
        self._answered = False

    def path(self, key: str) -> str:
        return f"{self.connections.root}/{key}" if key else self.connections.root or "/"

    def where(self, key: str) -> str:
        return printable(f"{self._url}/{key}".removesuffix("/"))

    def call(
        self,
        verb: str,
        key: str,
        method: str,
        *args: object,
        absent: Any = _RAISE,
        patience: float = math.inf,
        pieces: int = 1,
        source: str | None = None,
        **options: object,
    ) -> Any:
        """Call `method` with the path of `key`, and again while it fails in a way that may pass.

        Progress within a request cannot be seen, so one that carries several `pieces` has the time for each.
        `source` is a local file, whose path goes first.
        """
        doing, patience = f"{verb} {self.where(key)}", min(patience, self._timeout)
        deadline, pause = time.monotonic() + patience, 0.1
        while True:
            left = max(deadline - time.monotonic(), patience / 10) + (pieces - 1) * patience
            result, error = self._try(left, method, *filter(None, [source]), self.path(key), *args, **options)
            if error is None:
                self._answered = True
                return result
            if self._is_absence(error):
                self._check_bucket()
                if absent is not _RAISE:
                    return absent
            cause = self.connections.describe(error)
            if not _may_pass(error):
                raise StoreError(f"cannot {doing}: {cause}") from _LibraryError(cause)
            if time.monotonic() >= deadline:
                raise StoreError(f"cannot {doing}: no progress in {patience:g} s: {cause}")
            if not self._answered:  # more likely a mistake than an outage
                raise StoreError(f"cannot {doing}: {cause}")
            # Not the global generator: that one is the trainer's, and ranks often seed it alike.
            time.sleep(random.SystemRandom().uniform(0, pause := min(2 * pause, patience / 8)))

    def _try(self, timeout: float, method: str, *args: object, **options: object) -> tuple[Any, Exception | None]:
        request = functools.partial(self.connections.call, method, timeout, *args, **options)
        try:
            return bounded(timeout, method, request), None
        except (StoreError, TimeoutError):
            return None, TimeoutError("the request stalled")
        except Exception as error:
            return None, error

    def _is_absence(self, error: Exception | None) -> bool:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            return False
        # No object there has an absolute path. A file of credentials, which is read again for each token, does.
        return not (self._is_flat and os.path.isabs(error.filename or ""))

    def _check_bucket(self) -> None:
        """Libraries report a missing bucket as a missing object. A refusal is no news: rights may end at a prefix."""
        if self._is_bucket and not self._answered:
            bucket = self.connections.root.partition("/")[0]
            # The top of a bucket may hold millions of objects.
            look = ("find", self.path(".probe")) if self._is_flat else ("ls", bucket)
            _, error = self._try(self._timeout, *look)
            if self._is_absence(error):
                raise StoreError(
                    f"cannot use {self.where('')}: {bucket!r} does not exist; create it, or check its name"
                )
            if error and _may_pass(error):
                raise StoreError(f"cannot use {self.where('')}: {self.connections.describe(error)}")
        self._answered = True


def _may_pass(error: BaseException | None) -> bool:
    if error is None:
        return False
    status = getattr(error, "status_code", None) or getattr(error, "code", None)
    return isinstance(error, _PASSING) or status in _BUSY or _may_pass(error.__cause__)
