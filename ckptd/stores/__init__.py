"""Places that keep objects under keys. They know nothing of snapshots.

It may import `system`.
"""

import os
import re
from urllib.parse import unquote

from ckptd.errors import UsageError
from ckptd.stores import urls
from ckptd.stores.base import Store
from ckptd.stores.deadline import bounded
from ckptd.stores.local import LocalStore

__all__ = ["Location", "Store", "open_store", "store_url"]

Location = str | os.PathLike[str] | None


_FILE_URI = re.compile(r"file:(?://(?:localhost)?(?=/)|(?!//))(?P<path>/.*)", re.IGNORECASE | re.DOTALL)


def store_url(location: Location, timeout: float = 60.0) -> str:
    """The canonical form of `location`, which defaults to `CKPTD_STORE` and then to `./checkpoints`."""
    text = (os.environ.get("CKPTD_STORE") or "checkpoints") if location is None else os.fspath(location)
    if uri := _FILE_URI.fullmatch(text):
        text = unquote(uri["path"], errors="surrogateescape")
    elif text.lower().startswith("file:"):
        raise UsageError(f"{text!r} is not a store: a file URI holds an absolute path, like 'file:///data/checkpoints'")
    elif urls.looks_like_url(text):
        return urls.canonical(text)
    if not text or "\0" in text:
        raise UsageError(f"{text!r} is not a store: give a directory, or a string like 's3://bucket/prefix'")
    return bounded(timeout, f"find {text}", lambda: os.path.realpath(os.path.expanduser(text)))


def open_store(location: Location, timeout: float = 60.0, *, abandon: bool = True) -> Store:
    """The store at `location`. A call to it fails after `timeout` seconds without progress.

    A system call that hangs can only be left behind, and may take effect later. Without `abandon`, it is waited for.
    """
    url = store_url(location, timeout)
    if url.startswith("s3://"):
        from ckptd.stores.s3.store import S3Store  # s3fs takes half a second to import

        return S3Store(url, timeout)
    if urls.protocol_of(url):
        from ckptd.stores.generic.store import GenericStore

        return GenericStore(url, timeout)
    return LocalStore(url, timeout if abandon else None)


def daemon_environment(url: str) -> dict[str, str]:
    """This process's variables, spelled so that they say by themselves how a store is reached."""
    if url.startswith("s3://"):
        from ckptd.stores.s3 import settings  # fsspec is slow to import

        return settings.daemon_environment()
    if urls.protocol_of(url):
        from ckptd.stores.generic.connections import Connections

        return Connections(url).daemon_environment()
    return dict(os.environ)


def object_settings(url: str) -> set[str]:
    """What this process's settings ask of the objects of a store."""
    if not url.startswith("s3://"):
        return set()
    from ckptd.stores.s3 import settings  # fsspec is slow to import

    return settings.object_settings()
