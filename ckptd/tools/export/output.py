"""Where an export goes. It is drafted in a hidden folder beside its target, synced, and then moved into place."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Self

from ckptd.errors import StoreError, UsageError, some
from ckptd.stores.files import sync
from ckptd.system.threads import run_each

_SYNCS = 16


class Output:
    """A writer claims its names, fills `draft`, and publishes. Any OSError on the way becomes a StoreError."""

    def __init__(self, target: Path, *, force: bool) -> None:
        self.target, self._folder, self._force = target, target.parent, force
        self.paths: list[Path] = []
        self.bytes = 0
        self._draft: Path | None = None
        self._in_the_way: Callable[[], list[Path]] = list

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if self._draft:
            shutil.rmtree(self._draft, ignore_errors=True)
        if isinstance(error, OSError):
            raise StoreError(f"cannot write {some([self.target])}: {error.strerror or error}") from error

    @property
    def draft(self) -> Path:
        if not self._draft:
            missing = [folder for folder in (self._folder, *self._folder.parents) if not folder.exists()]
            self._folder.mkdir(parents=True, exist_ok=True)
            for folder in missing:
                sync(str(folder.parent))
            self._draft = Path(tempfile.mkdtemp(prefix=".ckptd-export-", dir=self._folder))
        return self._draft

    def claim_files(self, names: list[str], pattern: re.Pattern[str] | None = None) -> None:
        """The files that the export takes the place of. Those in `names` are what readers open first."""

        def in_the_way() -> list[Path]:
            listed = sorted(os.listdir(self._folder)) if pattern and self._folder.is_dir() else []
            paths = [
                self._folder / name
                for name in (*names, *(each for each in listed if pattern and pattern.fullmatch(each)))
            ]
            paths = [path for path in paths if os.path.lexists(path)]
            if odd := [path for path in paths if path.exists() and not path.is_file()]:
                raise UsageError(f"{some(odd, 1)} exists and is not a file, so it is never replaced")
            return self._forced(paths)

        self._in_the_way = in_the_way
        in_the_way()

    def claim_folder(self, is_ours: Callable[[Path], bool]) -> None:
        """The folder that the export takes the place of, if that is empty or `is_ours`."""
        if self.target.is_symlink():  # the folder that it leads to may be on a larger disk
            self.target = Path(os.path.realpath(self.target))
            self._folder = self.target.parent

        def in_the_way() -> list[Path]:
            if not os.path.lexists(self.target) or (self.target.is_dir() and not os.listdir(self.target)):
                return []
            if not is_ours(self.target):
                raise UsageError(
                    f"{some([self.target])} exists and is not just an earlier export, so even --force does not "
                    "replace it; choose another name, or remove it yourself"
                )
            return self._forced([self.target])

        self._in_the_way = in_the_way
        in_the_way()

    def publish_files(self, names: list[str]) -> None:
        """The last name comes last: until it is there, readers find no export, and never a mix of two."""
        self._sync_draft()
        old = self._in_the_way()
        self.paths = [self._folder / name for name in names]
        if old == self.paths and len(names) == 1:
            os.replace(self.draft / names[0], old[0])
            sync(str(self._folder))
        else:
            self._swap(old, names)

    def publish_folder(self) -> None:
        self._sync_draft()
        self.paths = [self.target]
        self._swap(self._in_the_way(), [self.target.name])

    def _forced(self, paths: list[Path]) -> list[Path]:
        if paths and not self._force:
            raise UsageError(f"{some(paths, 1)} already exists; choose another name, or replace it with --force")
        return paths

    def _sync_draft(self) -> None:
        found = [(folder, [os.path.join(folder, name) for name in names]) for folder, _, names in os.walk(self.draft)]
        run_each(sync, [path for folder, files in found for path in (*files, folder)], _SYNCS)
        self.bytes = sum(os.path.getsize(path) for _, files in found for path in files)

    def _swap(self, old: list[Path], names: list[str]) -> None:
        """What is replaced is only moved aside, so that a failure on the way can put it back."""
        aside = Path(tempfile.mkdtemp(prefix=".ckptd-replaced-", dir=self._folder))
        moves = [(path, aside / path.name) for path in old]
        moves += [(self.draft / name, self._folder / name) for name in names]
        with contextlib.ExitStack() as undo:
            undo.callback(os.rmdir, aside)
            for position, (source, target) in enumerate(moves, 1):
                os.rename(source, target)
                undo.callback(os.rename, target, source)
                if position in (len(old), len(moves) - 1, len(moves)):
                    sync(str(self._folder))
            undo.pop_all()
        shutil.rmtree(aside, ignore_errors=True)
