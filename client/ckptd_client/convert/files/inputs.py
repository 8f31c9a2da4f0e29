"""What one import has read so far, and how its files are opened."""

import contextlib
import mmap
import os
import resource
import stat
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from ckptd.errors import DamageError, NotFoundError, StoreError, UsageError, printable, some
from ckptd.system import globs
from ckptd_client.convert.files.remote import Mirror
from ckptd_client.convert.files.scratch import Scratch


@dataclass
class Inputs:
    path: Path
    exclude: list[str]
    notes: list[str] = field(default_factory=list)
    mirror: Mirror | None = None
    """If `path` stands for a URL."""
    scratch: Scratch = field(default_factory=Scratch)
    _opened: dict[Path, os.stat_result] = field(default_factory=dict)
    _excluded: list[str] = field(default_factory=list)

    @property
    def bytes(self) -> int:
        return sum(status.st_size for status in self._opened.values())

    def exists(self, path: Path) -> bool:
        """Afterwards, a file of a URL is at hand."""
        if self.mirror:
            self.mirror.fetch(path)
        return os.path.exists(path)

    def size(self, path: Path) -> int:
        return path.stat().st_size if self.exists(path) else 0

    def map(self, path: Path) -> memoryview:
        """A file's bytes, which take no memory that the kernel cannot have back."""
        if self.mirror:
            self.mirror.fetch(path)
        if len(self._opened) == 16:  # each rank may have written files, and each mapping holds a descriptor
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        try:
            if not stat.S_ISREG(os.stat(path).st_mode):
                raise UsageError(f"{shown(path)} is not a regular file")
            with open(path, "rb") as file:
                self._opened[path] = os.fstat(file.fileno())
                if not self._opened[path].st_size:
                    raise DamageError(f"{shown(path)} is empty; its save or its download did not finish")
                data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        except (FileNotFoundError, NotADirectoryError):
            raise NotFoundError(f"there is no file {shown(path)}") from None
        except OSError as error:
            raise StoreError(f"cannot read {shown(path)}: {error.strerror}") from error
        if data[:32].tobytes().startswith(b"version https://git-lfs"):
            raise UsageError(f"{shown(path)} is a Git LFS pointer, not the file itself; fetch it with: git lfs pull")
        return data

    def rewritten(self) -> list[Path]:
        """The files that have been written to since they were opened. One that was replaced is still whole."""
        changed = []
        for path, before in self._opened.items():
            with contextlib.suppress(OSError):
                now = os.stat(path)
                touched = now.st_size != before.st_size or now.st_mtime_ns != before.st_mtime_ns
                if touched and now.st_ino == before.st_ino:
                    changed.append(path)
        return changed

    def excludes(self, path: str) -> bool:
        """Not by what holds it: "train/loss" may be one key of a file, beside "train"."""
        matched = any(globs.matches(pattern, path, below=False) for pattern in self.exclude)
        self._excluded += [path] * matched
        return matched

    def note_exclusions(self) -> None:
        for pattern in self.exclude:
            if not any(globs.matches(pattern, path, below=False) for path in self._excluded):
                raise UsageError(f"--exclude {pattern!r} matches nothing in {shown(self.path)}")
        if self._excluded:
            self.notes.append(f"excluded: {some(dict.fromkeys(self._excluded))}")


def beside(inputs: Inputs, listing: Path, name: str) -> Path:
    """A file that an index or DCP's metadata names. It may be a link, as in Hugging Face's cache."""
    relative = PurePosixPath(name)
    if relative.is_absolute() or ".." in relative.parts or "\0" in name:
        raise DamageError(f"{shown(listing)} names a file outside its folder: {name!r:.200}")
    if not inputs.exists(listing.parent / relative):
        raise DamageError(f"{shown(listing)} names {name!r:.200}, which is missing from its folder")
    return listing.parent / relative


def shown(path: Path) -> str:
    return printable(str(path))
