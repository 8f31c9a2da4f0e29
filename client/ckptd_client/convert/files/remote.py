"""A checkpoint at a URL of fsspec's, as a temporary folder.

Its files are empty until they are asked for, so of a folder with many checkpoints only one is fetched.
"""

import contextlib
import errno
import posixpath
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from ckptd.errors import CkptdError, DamageError, NotFoundError, StoreError, printable

_DEPTH = 2
"""A Trainer's folder has DeepSpeed's, DCP's and the adapters' in it."""
_PATIENCE = 600
_SECRET = re.compile(r"(?<=://)[^/\s]*:[^/\s]*@|\?[^\s'\"]*")
"""A password, or a query such as a signature."""


def public(text: str) -> str:
    return printable(_SECRET.sub("", text))


class Mirror(contextlib.AbstractContextManager["Mirror"]):
    def __init__(self, url: str, stand_for_folder: tuple[str, ...]) -> None:
        """A file whose name ends with one of `stand_for_folder` means the folder that it is in."""
        self._url, self._fetched = url, set[Path]()
        self._temporary = tempfile.TemporaryDirectory(prefix="ckptd-import-", ignore_cleanup_errors=True)
        self._top = self.path = Path(self._temporary.name)
        try:
            with self._reading(""):
                self._files, root = _connect(url)
                is_folder = url.endswith("/") or self._files.info(root)["type"] == "directory"
                place = root.partition("?")[0] if "://" in root else root  # HTTP's paths are whole URLs
                self._root, self._query = place.rstrip("/"), root[len(place) :]
                self._shown = public(url).rstrip("/")
                if not is_folder:
                    self._root, name = posixpath.split(self._root)
                    self._shown = self._shown.removesuffix(f"/{name}")
                    self.path = self._top / name
                    self.path.touch()
                if is_folder or place.endswith(stand_for_folder):
                    self._list(self._top, _DEPTH)
        except BaseException:
            self._temporary.cleanup()
            raise

    def fetch(self, path: Path) -> None:
        """If the file is not there, neither is `path` afterwards."""
        if path in self._fetched or path.is_dir():
            return
        self._fetched.add(path)
        name = path.relative_to(self._top).as_posix()
        with contextlib.suppress(NotFoundError), self._reading(name):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            size = self._files.info(source := self._source(path))["size"]
            self._files.get_file(source, str(path))
            # A server that compresses its replies gives the size of those.
            if size is not None and (got := path.stat().st_size) < size:
                raise DamageError(f"the download of {path} ended after {got} of {size} bytes")

    def reworded(self, text: str) -> str:
        return text.replace(str(self._top), self._shown)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._temporary.cleanup()
        if isinstance(error, CkptdError):
            error.args = (self.reworded(str(error)),)

    def _source(self, path: Path, end: str = "") -> str:
        parts = path.relative_to(self._top).parts
        return posixpath.join(self._root, *parts) + end + self._query

    def _list(self, folder: Path, depth: int) -> None:
        """Not with `find`, which passes errors off as absence."""
        for entry in self._files.ls(self._source(folder, "/" * ("://" in self._root)), detail=True):
            path = PurePosixPath(entry["name"].lstrip("/"))
            here = PurePosixPath(self._source(folder).partition("?")[0].lstrip("/"))
            if path.parent != here or path.name in ("", "..") or "?" in path.name:
                continue
            if entry["type"] != "directory":
                (folder / path.name).touch()
                continue
            (folder / path.name).mkdir(exist_ok=True)
            if depth > 1:
                self._list(folder / path.name, depth - 1)

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        """Without the library's error as the cause, since that may quote a secret."""
        where = printable(f"{self._shown}/{name}") if name else public(self._url)
        try:
            yield
        except CkptdError:
            raise
        except Exception as error:
            cause = error.__cause__ if isinstance(error, FileNotFoundError) and "://" in str(error) else None
            # fsspec calls any failure of HTTP a missing file.
            if isinstance(error, FileNotFoundError) and (cause is None or getattr(cause, "status", 0) == 404):
                raise NotFoundError(f"there is no file or folder {where}") from None
            full = getattr(error, "errno", None) == errno.ENOSPC
            raise StoreError(
                f"cannot fetch {where}: {public(str(cause or error)):.500} ({type(cause or error).__name__})"
                + "; set TMPDIR to a folder with more room" * full
            ) from None


def _connect(url: str) -> tuple[Any, str]:
    import aiohttp  # these are slow to import
    import fsspec

    from ckptd.stores.s3.settings import fsspec_options

    options: dict[str, Any] = fsspec_options() if url.startswith(("s3://", "s3a://")) else {}
    if url.startswith(("http://", "https://")):  # by default, a whole download may take only five minutes
        options["client_kwargs"] = {"timeout": aiohttp.ClientTimeout(sock_connect=60, sock_read=_PATIENCE)}
    found: tuple[Any, str] = fsspec.core.url_to_fs(url, **options, skip_instance_cache=True)
    return found
