"""Which failed S3 requests are tried again, and for how long."""

import asyncio
import enum
import random
import re
import time

import aiohttp
from botocore import exceptions as boto
from botocore.parsers import ResponseParserError

from ckptd.errors import printable

# S3, KMS behind it, STS and SSO have many names for being busy, and most of them come with status 400.
_BUSY = re.compile(
    "Throttl|SlowDown|TooManyRequests|(Request|Bandwidth)LimitExceeded|^LimitExceededException|ThroughputExceeded"
    "|Timeout|Unavailable|Internal(Error|Exception|Failure)|OperationAborted|PriorRequestNotComplete|IDPCommunication"
)
_GARBLED = {"BadDigest", "IncompleteBody", "XAmzContentChecksumMismatch"}
_EXPIRED = re.compile("ExpiredToken|InvalidAccessKeyId|InvalidToken|SignatureDoesNotMatch|TokenRefreshRequired")
_LASTING_5XX = {501, 507}  # not implemented, out of space
_CONNECTION = (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError, aiohttp.ClientError)


class BadReplyError(Exception):
    """A reply that reports success but is not what was asked for."""


class Fault(enum.Enum):
    PASSING = enum.auto()
    """Waiting may cure it."""
    CREDENTIALS = enum.auto()
    """They are missing or no longer valid, as they are for a moment during a rotation."""
    REFUSED = enum.auto()
    """The credentials are valid but do not allow this."""
    LASTING = enum.auto()


def error_code(error: BaseException) -> str:
    """S3's name for `error`, such as 'NoSuchKey', or '' if it did not come from the server."""
    return str(error.response.get("Error", {}).get("Code", "")) if isinstance(error, boto.ClientError) else ""


def classify(error: Exception) -> Fault:
    if isinstance(error, boto.ClientError):
        code = error_code(error)
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        if _EXPIRED.match(code):
            return Fault.CREDENTIALS
        busy = _BUSY.search(code) or status in (408, 429) or (status >= 500 and status not in _LASTING_5XX)
        if busy or code in _GARBLED:
            return Fault.PASSING
        return Fault.REFUSED if status == 403 else Fault.LASTING
    if isinstance(error, boto.CredentialRetrievalError | boto.NoCredentialsError):
        return Fault.CREDENTIALS
    passing = isinstance(error, (*_CONNECTION, OSError, ResponseParserError, BadReplyError))
    return Fault.PASSING if passing else Fault.LASTING


def is_outage(error: Exception) -> bool:
    """Whether a source of credentials is busy or out of reach, as opposed to having none to give."""
    return isinstance(error, (*_CONNECTION, boto.ClientError)) and classify(error) is Fault.PASSING


def describe(error: Exception) -> str:
    """The cause, and the next step where there is a usual one."""
    if isinstance(error, boto.NoCredentialsError):
        return "no AWS credentials were found; set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
    if error_code(error) == "NoSuchBucket":
        return "the bucket does not exist (NoSuchBucket); create it, or check its name and AWS_ENDPOINT_URL"
    if isinstance(error, boto.ClientError):
        said = printable(f"{error.response.get('Error', {}).get('Message') or 'refused'} ({error_code(error)})")
        if error.operation_name == "PutObject" and re.search("(?i)checksum|NotImplemented", said):
            return f"{said}; a server that lacks CRC32C needs AWS_REQUEST_CHECKSUM_CALCULATION=when_required"
        return said
    if isinstance(error, TimeoutError):
        return "the request stalled"
    return printable(" ".join(str(error).split()) or type(error).__name__)


class Activity:
    """The clocks of one operation: one that ends a stalled attempt, and one that ends the attempts.

    Any movement holds off the first. Only getting further than every earlier attempt holds off the second, or an
    upload that is always cut at the same place would be tried for ever.
    """

    def __init__(self) -> None:
        self._furthest = 0
        self._advanced = time.monotonic()
        self._failures = 0
        self._stalls = 0
        self._patience = 0.0
        self._timer: asyncio.Timeout | None = None

    @property
    def idle(self) -> float:
        """Seconds since the operation last got further."""
        return time.monotonic() - self._advanced

    def attempt(self, timeout: float) -> asyncio.Timeout:
        """A context for one attempt, which raises TimeoutError if that stalls."""
        # A dead connection is soon given up. The wait then doubles, in case the server or the link is merely slow.
        first = min(timeout / 3, 15.0)
        self._patience = min(first * 2**self._stalls, max(first, timeout - self.idle))
        self._timer = asyncio.timeout(self._patience)
        return self._timer

    def reached(self, position: int) -> None:
        """Note that the attempt has moved the bytes up to `position`."""
        if self._timer and not self._timer.expired():
            self._timer.reschedule(asyncio.get_running_loop().time() + self._patience)
        if position > self._furthest:
            self._furthest, self._advanced, self._failures = position, time.monotonic(), 0

    def ended(self) -> None:
        """Note that the attempt is over, whatever its outcome."""
        if self._timer and self._timer.expired():
            self._stalls = min(self._stalls + 1, 10)
        self._timer = None

    async def back_off(self, timeout: float) -> None:
        self._failures = min(self._failures + 1, 8)
        # Not the global generator: that one is the trainer's, and ranks often seed it alike.
        pause = random.SystemRandom().uniform(0, min(0.05 * 2**self._failures, timeout / 8))
        await asyncio.sleep(min(pause, timeout - self.idle))
