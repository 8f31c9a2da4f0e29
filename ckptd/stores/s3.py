"""A store under an S3 prefix.

Every object is one PUT, which S3 makes atomic and durable. So there are no multipart uploads to abandon, and every
request is safe to repeat when its reply is lost.
"""

import base64
import os
import secrets
import weakref
from collections.abc import Collection, Iterator
from typing import Any, TypeVar

import google_crc32c
import numpy as np
from aiohttp.payload import Payload
from botocore.exceptions import ClientError

from ckptd.errors import printable
from ckptd.stores.base import Buffer, Store
from ckptd.stores.s3_link import Link, Request
from ckptd.stores.s3_retry import BadReplyError, Progress, error_code

T = TypeVar("T")

_PIECE = 1 << 20
_DELETE_BATCH = 1000
# If the refusal is not just of copies, the write that follows will report it.
_NOT_REUSABLE = {"AccessDenied", "InvalidObjectState", "NoSuchKey", "NotImplemented", "PreconditionFailed"}


class S3Store(Store):
    # One connection to S3 carries about 80 MB/s, so it takes this many to approach 10 Gbit/s. More and smaller
    # reads within the same memory lose more to the CPU cost of each request than they gain.
    writers = 32
    readers = 12
    read_size = 16 << 20

    def __init__(self, url: str, timeout: float) -> None:
        self.url = url
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._timeout = timeout
        self._link = self._new_link()

    def prepare(self) -> None:
        # Only doing these things shows that they are allowed, and asks for no right beyond the prefix.
        probe = f".probe-{secrets.token_hex(8)}"
        self._run("list", "", lambda client, _: self._page(client, Prefix=self._prefix, MaxKeys=1))
        self._put(probe, b"", "write to", "")
        self.delete([probe])

    def read(self, key: str, limit: int) -> bytes | None:
        async def request(client: Any, progress: Progress) -> bytes | None:
            # Each attempt starts over, since `publish` may have replaced the object.
            if (reply := await self._get(client, key)) is None:
                return None
            data = bytearray()
            async with reply["Body"] as body:
                while len(data) < limit and (piece := await body.read(min(_PIECE, limit - len(data)))):
                    data += piece
                    progress.reached(len(data))
            return bytes(data)

        return self._run("read", key, request)

    def read_into(self, key: str, offset: int, buffer: memoryview) -> int:
        done = 0

        async def request(client: Any, progress: Progress) -> None:
            nonlocal done
            if done == len(view):
                return
            start = offset + done
            if (reply := await self._get(client, key, Range=f"bytes={start}-{offset + len(view) - 1}")) is None:
                return
            async with reply["Body"] as body:
                if not reply.get("ContentRange", "bytes 0-").startswith(f"bytes {start}-"):
                    raise BadReplyError("the server sent another range than the one asked for")
                while done < len(view) and (piece := await body.read(min(_PIECE, len(view) - done))):
                    view[done : done + len(piece)] = piece
                    done += len(piece)
                    progress.reached(done)

        # Releasing the view cuts off a request that is still winding down, as one is after Ctrl-C.
        with buffer.cast("B") as view:
            self._run("read", key, request)
        return done

    def write(self, key: str, data: Buffer) -> str:
        return self._put(key, data, "write", key)

    def publish(self, key: str, data: bytes) -> None:
        self.write(key, data)

    def reuse(self, source: str, stamp: str, key: str) -> str | None:
        async def request(client: Any, _: Progress) -> str | None:
            try:
                # Some servers ignore the condition on a copy, so look first. A HEAD would not say why it failed.
                if (found := await self._get(client, source, Range="bytes=0-0")) is None:
                    return None
                async with found["Body"] as body:
                    await body.read(1)  # frees the connection for the copy
                if found.get("ETag") != stamp:
                    return None
                reply = await client.copy_object(**self._at(key), CopySource=self._at(source), CopySourceIfMatch=stamp)
            except ClientError as error:
                if error_code(error) in _NOT_REUSABLE:
                    return None
                raise
            return _stamp(reply.get("CopyObjectResult", {}))

        return self._run("copy to", key, request)

    def children(self, folder: str) -> list[str]:
        names: set[str] = set()
        for page in self._list(folder, Delimiter="/"):
            keys = [entry["Key"] for entry in page.get("Contents", ())]
            keys += [entry["Prefix"] for entry in page.get("CommonPrefixes", ())]
            names.update(key.removeprefix(self._folder(folder)).removesuffix("/") for key in keys)
        return sorted(names - {""})

    def walk(self, folder: str) -> dict[str, int]:
        return {
            entry["Key"].removeprefix(self._prefix): entry["Size"]
            for page in self._list(folder)
            for entry in page.get("Contents", ())
            if not entry["Key"].endswith("/")  # consoles and sync tools leave these to stand for folders
        }

    def delete(self, keys: Collection[str]) -> None:
        listed = list(keys)
        for start in range(0, len(listed), _DELETE_BATCH):
            self._delete_batch(listed[start : start + _DELETE_BATCH])

    def drop_empty(self, folder: str) -> None:
        """S3 has no folders apart from the keys in them."""

    def _put(self, key: str, data: Buffer, verb: str, subject: str) -> str:
        async def request(client: Any, progress: Progress) -> str:
            body = _Upload(view, progress)
            return _stamp(await client.put_object(**self._at(key), Body=body, ChecksumCRC32C=checksum))

        with memoryview(data).cast("B") as view:
            # google_crc32c refuses a memoryview, but takes an array over the same memory.
            crc = google_crc32c.value(np.frombuffer(view, np.uint8))
            checksum = base64.b64encode(crc.to_bytes(4, "big")).decode()
            return self._run(verb, subject, request)

    async def _get(self, client: Any, key: str, **options: str) -> Any:
        """The reply to a GET, or None if the object, or the range, is known not to exist."""
        try:
            return await client.get_object(**self._at(key), **options)
        except ClientError as error:
            if error_code(error) in ("NoSuchKey", "InvalidRange"):
                return None
            if error_code(error) == "AccessDenied":
                # S3 also says this of an absent key, unless the whole bucket may be listed. A listing can tell.
                page = await self._page(client, Prefix=self._prefix + key, MaxKeys=1)
                if all(entry["Key"] != self._prefix + key for entry in page.get("Contents", ())):
                    return None
            raise

    def _list(self, folder: str, **options: str) -> Iterator[Any]:
        while True:
            page = self._run("list", folder, lambda s3, _: self._page(s3, Prefix=self._folder(folder), **options))
            yield page
            if not page["IsTruncated"]:
                return
            options["ContinuationToken"] = page["NextContinuationToken"]

    async def _page(self, client: Any, **options: object) -> Any:
        page = await client.list_objects_v2(Bucket=self._bucket, **options)
        # botocore reads any empty or foreign 200 reply as a listing of nothing.
        if "IsTruncated" not in page:
            raise BadReplyError("the reply is not an S3 listing")
        return page

    def _delete_batch(self, keys: list[str]) -> None:
        left = [self._prefix + key for key in keys]

        async def request(client: Any, progress: Progress) -> None:
            nonlocal left
            batch = {"Objects": [{"Key": key} for key in left], "Quiet": True}
            reply = await client.delete_objects(Bucket=self._bucket, Delete=batch)
            # The request as a whole succeeds even if every key fails.
            if failed := [entry for entry in reply.get("Errors", ()) if entry.get("Code") != "NoSuchKey"]:
                left = [entry["Key"] for entry in failed]
                progress.reached(len(keys) - len(left))
                cause = {"Code": failed[0].get("Code"), "Message": f"{left[0]}: {failed[0].get('Message')}"}
                raise ClientError({"Error": cause}, "DeleteObjects")

        self._run("delete from", "", request)

    def _at(self, key: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    def _folder(self, folder: str) -> str:
        return f"{self._prefix}{folder}/" if folder else self._prefix

    def _run(self, verb: str, key: str, request: Request[T]) -> T:
        if self._link.pid != os.getpid():
            self._link = self._new_link()
        return self._link.run(printable(f"{verb} {self.url}/{key}".removesuffix("/")), request)

    def _new_link(self) -> Link:
        link = Link(self._timeout)
        weakref.finalize(self, link.close).atexit = False
        return link


class _Upload(Payload):
    """A request body that is sent from the caller's memory piece by piece, and reports how far it has got."""

    def __init__(self, view: memoryview, progress: Progress) -> None:
        super().__init__(view)
        self._size = len(view)
        self._progress = progress

    async def write(self, writer: Any) -> None:
        transport = writer.transport
        try:
            for start in range(0, len(self), _PIECE):
                # A copy, because the transport keeps what it cannot send yet, even after the request has failed.
                await writer.write(bytes(self._value[start : start + _PIECE]))
                self._progress.reached(min(start + _PIECE, len(self)))
        except BaseException:
            if transport:
                transport.abort()  # merely closed, it would wait for ever to flush to a stalled server
            raise

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return str(self._value, encoding, errors)

    # botocore accepts only what looks like a file, and rewinds it to follow a redirect to the bucket's region.

    def __len__(self) -> int:
        return self._size or 0

    def read(self, size: int = -1) -> bytes:
        raise TypeError("an upload is sent, not read")

    def seek(self, position: int) -> None:
        """Every `write` starts from the beginning."""


def _stamp(reply: Any) -> str:
    if "ETag" not in reply:
        raise BadReplyError("the reply does not confirm the write")
    return str(reply["ETag"])
