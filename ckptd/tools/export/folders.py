"""A folder of files that readers find whole or not at all, on a disk or at a URL."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import TracebackType
from typing import Protocol, Self

from ckptd.errors import StoreError, UsageError, printable, some
from ckptd.tools.export.output import Output

_DRAFT = ".ckptd-export-"
_Names = Callable[[str], bool]


class Folder(Protocol):
    def claim(self, is_ours: _Names, opens: _Names) -> None:
        """Only a folder that holds nothing but `is_ours` is replaced. Without the files of `opens`, none loads."""

    def writing(self, name: str) -> contextlib.AbstractContextManager[Path]:
        """Where to write a file. Those that readers open first come last."""

    def publish(self) -> None: ...


class LocalFolder(Output):
    def claim(self, is_ours: _Names, opens: _Names) -> None:
        def holds_only_ours(folder: Path) -> bool:
            paths = (Path(within, name) for within, _, names in os.walk(folder) for name in names)
            return folder.is_dir() and all(is_ours(path.relative_to(folder).as_posix()) for path in paths)

        self.claim_folder(holds_only_ours)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        path = self.draft / self.target.name / name
        path.parent.mkdir(parents=True, exist_ok=True)
        yield path

    def publish(self) -> None:
        self.publish_folder()


class RemoteFolder:
    """Each file is written to a local disk and then sent. Where it could be seen half-written, or would take the place
    of an earlier export's, it is sent to a hidden folder, and moved once all are there."""

    def __init__(self, url: str, *, force: bool) -> None:
        from ckptd.stores.generic.uploads import Uploads  # fsspec is slow to import

        self._files, self._force = Uploads(url), force
        self.paths: list[Path | str] = [self._files.url]
        self.bytes = 0
        self._in_the_way: Callable[[], list[str]] = list
        self._draft = ""
        self._names: list[str] = []
        self._debris: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        with contextlib.suppress(StoreError):  # it may be down, and has been waited for once
            self._files.delete(self._debris[::-1], patience=5.0)
        if isinstance(error, OSError):
            cause = f"{error.strerror or error}; TMPDIR needs room for one file"
            raise StoreError(f"cannot draft the files for {printable(self._files.url)}: {cause}") from error

    def claim(self, is_ours: _Names, opens: _Names) -> None:
        def in_the_way() -> list[str]:
            found = [name for name in self._files.names() if name not in self._debris]
            old, url = [name for name in found if not name.startswith(_DRAFT)], printable(self._files.url)
            if foreign := [name for name in old if not is_ours(name)]:
                raise UsageError(
                    f"{url} exists and is not just an earlier export, so even --force does not replace it: it has "
                    f"{some(foreign, 3) or 'no folder'}. Choose another name, or remove it yourself"
                )
            if old and not self._force:
                raise UsageError(f"{url} already exists; choose another name, or replace it with --force")
            return sorted(old, key=lambda name: not opens(name))

        self._in_the_way = in_the_way
        if in_the_way() or not self._files.is_bucket:
            self._draft = f"{_DRAFT}{secrets.token_hex(4)}/"

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="ckptd-export-") as folder:
            yield (path := Path(folder, "file"))
            self._names.append(name)
            self._debris.append(self._draft + name)
            self._files.send(path, self._draft + name)
            self.bytes += path.stat().st_size

    def publish(self) -> None:
        if self._draft:
            self._files.delete(self._in_the_way())
            for name in self._names:
                self._debris.append(name)
                self._files.move(self._draft + name, name)
        self._debris = []
