"""The body of a PUT, and the checksum that goes with it."""

import base64
import hashlib
import zlib
from collections.abc import Callable
from typing import Any

import google_crc32c
import numpy as np
from aiohttp.payload import Payload

from ckptd.stores.s3.retry import Activity

PIECE = 1 << 20

CHECKSUMS: dict[str, Callable[[memoryview], bytes]] = {
    # google_crc32c refuses a memoryview, but takes an array over the same memory.
    "CRC32C": lambda view: google_crc32c.value(np.frombuffer(view, np.uint8)).to_bytes(4, "big"),
    "CRC32": lambda view: zlib.crc32(view).to_bytes(4, "big"),
    "SHA1": lambda view: hashlib.sha1(view, usedforsecurity=False).digest(),
    "SHA256": lambda view: hashlib.sha256(view).digest(),
    "MD5": lambda view: hashlib.md5(view, usedforsecurity=False).digest(),
}


def checksum(algorithm: str, view: memoryview) -> dict[str, str]:
    """The argument of `put_object` that has the server check `view`."""
    name = "ContentMD5" if algorithm == "MD5" else f"Checksum{algorithm}"
    return {name: base64.b64encode(CHECKSUMS[algorithm](view)).decode()}


class Upload(Payload):
    """A request body that is sent from the caller's memory piece by piece, and reports how far it has got."""

    def __init__(self, view: memoryview, activity: Activity) -> None:
        super().__init__(view)
        self._size = len(view)
        self._activity = activity
        self._position = 0

    async def write(self, writer: Any) -> None:
        transport = writer.transport
        try:
            for start in range(0, len(self), PIECE):
                # A copy, because the transport keeps what it cannot send yet, even after the request has failed.
                await writer.write(bytes(self._value[start : start + PIECE]))
                self._activity.reached(min(start + PIECE, len(self)))
        except BaseException:
            if transport:
                transport.abort()  # merely closed, it would wait for ever to flush to a stalled server
            raise

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return str(self._value, encoding, errors)

    # botocore accepts only what looks like a file, and reads it where it is told to sign payloads. That has no bearing
    # on `write`, which always starts from the beginning.

    def __len__(self) -> int:
        return self._size or 0

    def read(self, size: int = -1) -> bytes:
        piece = bytes(self._value[self._position : None if size < 0 else self._position + size])
        self._position += len(piece)
        return piece

    def seek(self, position: int) -> None:
        self._position = position

    def tell(self) -> int:
        return self._position
