"""A store under an S3 prefix.

Every object is one PUT, which S3 makes atomic and durable. So there are no multipart uploads to abandon, and every
request is safe to repeat when its reply is lost.
"""

import asyncio
import os
import re
import secrets
import weakref
from collections.abc import Collection, Iterator
from typing import Any, TypeVar

from botocore.exceptions import ClientError

from ckptd.errors import StoreError, printable
from ckptd.stores.base import Buffer, Store
from ckptd.stores.s3.requester import Request, Requester
from ckptd.stores.s3.retry import Activity, BadReplyError, Fault, classify, error_code
from ckptd.stores.s3.upload import PIECE, Upload, checksum

T = TypeVar("T")

# An access point stands where a bucket does, though its name may have slashes.
_ARN = re.compile(r"arn:aws[\w-]*:s3[\w-]*:[\w-]*:[0-9]{12}:(outpost[/:][\w-]+[/:])?(accesspoint|bucket)[/:][^/]+")
_DELETE_BATCH = 1000
_DELETES_AT_ONCE = 16
# If the refusal is not just of copies, the write that follows will report it.
_NOT_REUSABLE = {"AccessDenied", "InvalidObjectState", "NoSuchKey", "NotImplemented", "PreconditionFailed"}


class S3Store(Store):
    is_bucket = True
    # One connection to S3 carries about 80 MB/s, so it takes this many to approach 10 Gbit/s. More and smaller
    # reads within the same memory lose more to the CPU cost of each request than they gain.
    writers = 32
    readers = 12
    read_size = 16 << 20

    def __init__(self, url: str, timeout: float) -> None:
        self.url = url
        path = url.removeprefix("s3://")
        self._bucket = arn[0] if (arn := _ARN.match(path)) else path.partition("/")[0]
        prefix = path[len(self._bucket) + 1 :]
        self._prefix = f"{prefix}/" if prefix else ""
        self._timeout = timeout
        self._deletes_in_bulk = True
        self._requester = self._new_requester()

    def warm(self) -> None:
        self._own_requester().warm()

    def prepare(self) -> None:
        # Only doing these things shows that they are allowed, and asks for no right beyond the prefix.
        folder = f".probe-{secrets.token_hex(8)}"
        probe = f"{folder}/probe"
        self._run("list", "", lambda client, _: self._page(client, Prefix=self._prefix, MaxKeys=1))
        self._put(probe, b"probe", "write to", "")
        try:
            # With KMS, reading takes a right of its own, which would otherwise be missed only at the restore.
            page = self._run("list", "", lambda client, _: self._page(client, Prefix=self._folder(folder)))
            if self.read(probe, 6) != b"probe" or not page.get("Contents"):
                raise StoreError(f"cannot use {printable(self.url)}: the server does not show what was just written")
        finally:
            self.delete([probe])

    def read(self, key: str, limit: int) -> bytes | None:
        async def request(client: Any, activity: Activity) -> bytes | None:
            # Each attempt starts over, since `publish` may have replaced the object.
            if (reply := await self._get(client, key)) is None:
                return None
            data = bytearray()
            async with (body := reply["Body"]):
                while len(data) < limit and (piece := await body.read(min(PIECE, limit - len(data)))):
                    data += piece
                    activity.reached(len(data))
            return bytes(data)

        return self._run("read", key, request)

    def read_into(self, key: str, offset: int, buffer: memoryview) -> int:
        done = 0

        async def request(client: Any, activity: Activity) -> None:
            nonlocal done
            if done == len(view):
                return
            start = offset + done
            if (reply := await self._get(client, key, Range=f"bytes={start}-{offset + len(view) - 1}")) is None:
                return
            async with (body := reply["Body"]):
                if not reply.get("ContentRange", "bytes 0-").startswith(f"bytes {start}-"):
                    raise BadReplyError("the server sent another range than the one asked for")
                while done < len(view) and (piece := await body.read(min(PIECE, len(view) - done))):
                    view[done : done + len(piece)] = piece
                    done += len(piece)
                    activity.reached(done)

        # Releasing the view cuts off a request that is still winding down, as one is after Ctrl-C.
        with buffer.cast("B") as view:
            self._run("read", key, request)
        return done

    def write(self, key: str, data: Buffer) -> str:
        return self._put(key, data, "write", key)

    def publish(self, key: str, data: Buffer) -> None:
        self.write(key, data)

    def reuse(self, source: str, stamp: str, key: str) -> str | None:
        async def request(client: Any, _: Activity) -> str | None:
            try:
                # Some servers ignore the condition on a copy, so look first. A HEAD would not say why it failed.
                if (found := await self._get(client, source, Range="bytes=0-0")) is None:
                    return None
                async with (body := found["Body"]):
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
        return self.some_children(folder)

    def some_children(self, folder: str, *, prefix: str = "", after: str = "") -> list[str]:
        names: set[str] = set()
        narrower = {"Prefix": self._folder(folder) + prefix}
        narrower |= {"StartAfter": self._folder(folder) + after} if after else {}
        # A directory bucket (S3 Express) lists only whole folders.
        for page in self._list(folder, Delimiter="/", **({} if self._bucket.endswith("--x-s3") else narrower)):
            keys = [entry["Key"] for entry in page.get("Contents", ())]
            keys += [entry["Prefix"] for entry in page.get("CommonPrefixes", ())]
            names.update(key.removeprefix(self._folder(folder)).removesuffix("/") for key in keys)
        return sorted(name for name in names if name > after and name.startswith(prefix))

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
        async def request(client: Any, activity: Activity) -> str:
            return _stamp(await client.put_object(**self._at(key), Body=Upload(view, activity), **check))

        with memoryview(data).cast("B") as view:
            check = checksum(self._own_requester().maker.checksum, view)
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
        options.setdefault("Prefix", self._folder(folder))
        while True:
            page = self._run("list", folder, lambda s3, _: self._page(s3, **options))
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
        left = {self._prefix + key for key in keys}

        async def in_bulk(client: Any, activity: Activity) -> bool:
            batch = {"Objects": [{"Key": key} for key in sorted(left)], "Quiet": True}
            try:
                reply = await client.delete_objects(Bucket=self._bucket, Delete=batch)
            except ClientError as error:
                # Servers that lack it say so in many ways. If the refusal is of more, a single delete will report it.
                if classify(error) in (Fault.LASTING, Fault.REFUSED):
                    return False
                raise
            # The request as a whole succeeds even if every key fails.
            if failed := [entry for entry in reply.get("Errors", ()) if entry.get("Code") != "NoSuchKey"]:
                left.intersection_update(entry["Key"] for entry in failed)
                activity.reached(len(keys) - len(left))
                cause = {"Code": failed[0].get("Code"), "Message": f"{failed[0]['Key']}: {failed[0].get('Message')}"}
                raise ClientError({"Error": cause}, "DeleteObjects")
            return True

        async def singly(client: Any, activity: Activity, key: str) -> None:
            try:
                await client.delete_object(Bucket=self._bucket, Key=key)
            except ClientError as error:
                if error_code(error) != "NoSuchKey":
                    raise
            left.remove(key)
            activity.reached(len(keys) - len(left))

        async def request(client: Any, activity: Activity) -> None:
            if self._deletes_in_bulk and await in_bulk(client, activity):
                return
            while some := sorted(left)[:_DELETES_AT_ONCE]:
                outcomes = await asyncio.gather(
                    *(singly(client, activity, key) for key in some), return_exceptions=True
                )
                for error in filter(None, outcomes):
                    raise error
                self._deletes_in_bulk = False

        self._run("delete from", "", request)

    def _at(self, key: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    def _folder(self, folder: str) -> str:
        return f"{self._prefix}{folder}/" if folder else self._prefix

    def _run(self, verb: str, key: str, request: Request[T]) -> T:
        return self._own_requester().run(printable(f"{verb} {self.url}/{key}".removesuffix("/")), request)

    def _own_requester(self) -> Requester:
        if self._requester.pid != os.getpid():
            self._requester = self._new_requester()
        return self._requester

    def _new_requester(self) -> Requester:
        requester = Requester(self._timeout)
        weakref.finalize(self, requester.close).atexit = False
        return requester


def _stamp(reply: Any) -> str:
    if "ETag" not in reply:
        raise BadReplyError("the reply does not confirm the write")
    return str(reply["ETag"])
