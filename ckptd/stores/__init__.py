"""Where snapshots are kept."""

import os

from ckptd.errors import UsageError
from ckptd.stores.base import Store
from ckptd.stores.local import LocalStore

__all__ = ["Location", "Store", "open_store", "store_url"]

Location = str | os.PathLike[str] | None


def store_url(location: Location) -> str:
    """The canonical form of `location`, which defaults to `CKPTD_STORE` and then to `./checkpoints`."""
    text = (os.environ.get("CKPTD_STORE") or "checkpoints") if location is None else os.fspath(location)
    if text.startswith("s3://") and text.removeprefix("s3://").strip("/"):
        return "s3://" + "/".join(filter(None, text.removeprefix("s3://").split("/")))
    text = text.removeprefix("file://")
    # pathlib turns "s3://bucket" into "s3:/bucket", which would quietly become a local folder.
    if not text or "://" in text or text.startswith("s3:") or "\0" in text:
        raise UsageError(f"{text!r} is not a store: give a directory, or a string like 's3://bucket/prefix'")
    return os.path.realpath(os.path.expanduser(text))


def open_store(location: Location, timeout: float = 60.0) -> Store:
    """The store at `location`. Passing faults of a remote one are retried for `timeout` seconds."""
    url = store_url(location)
    if url.startswith("s3://"):
        from ckptd.stores.s3 import S3Store  # s3fs takes half a second to import

        return S3Store(url, timeout)
    return LocalStore(url)
