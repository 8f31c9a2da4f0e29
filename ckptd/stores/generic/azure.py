"""adlfs, without the habits that would lose a snapshot."""

import asyncio
import contextlib
from typing import Any

from adlfs import AzureBlobFileSystem
from azure.core.exceptions import ResourceNotFoundError


class FileSystem(AzureBlobFileSystem):  # type: ignore[misc]
    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        """adlfs parses even a plain path as a URL, and so ends it at a '#'."""
        return str(super()._strip_protocol(path)) if "://" in path else path

    def split_path(self, path: str, **_: object) -> tuple[str, str, None]:
        """It would also drop whatever follows '?versionid='."""
        container, _slash, blob = self._strip_protocol(path).partition("/")
        return container, blob, None

    async def _ls(self, path: str, **_: object) -> list[dict[str, Any]]:
        """adlfs lists a folder that has a marker, or a blob of the same name, as that blob alone."""
        return await self._list(path, "walk_blobs")

    async def _find(self, path: str, **_: object) -> dict[str, dict[str, Any]]:
        return {entry["name"]: entry for entry in await self._list(path, "list_blobs")}

    async def _list(self, path: str, method: str) -> list[dict[str, Any]]:
        container, _, prefix = f"{path}/".partition("/")
        try:
            async with self.service_client.get_container_client(container) as client:
                listing = getattr(client, method)(name_starts_with=prefix, include=["metadata"])
                blobs = [blob async for blob in listing]
        except ResourceNotFoundError as error:
            raise FileNotFoundError(container) from error
        entries = zip(blobs, await self._details(blobs), strict=True)
        return [entry | {"type": "directory"} if blob.name.endswith("/") else entry for blob, entry in entries]

    async def _rm_file(self, path: str, **_: object) -> None:
        """Older releases have none."""
        async with self.service_client.get_blob_client(*path.split("/", 1)) as blob:
            with contextlib.suppress(ResourceNotFoundError):
                await blob.delete_blob()

    async def _cp_file(self, path1: str, path2: str, **_: object) -> None:
        """adlfs only starts a copy, which may yet fail."""
        await super()._cp_file(path1, path2)
        async with self.service_client.get_blob_client(*path2.split("/", 1)) as blob:
            while (status := (await blob.get_blob_properties()).copy.status) == "pending":
                await asyncio.sleep(0.2)
        if status != "success":
            raise OSError(f"the copy ended as {status}")
