"""What ckptd needs from a place that keeps objects."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from ckptd.system.threads import run_each

T = TypeVar("T")
U = TypeVar("U")

Buffer = bytes | memoryview


class Store(ABC):
    """Objects under keys, which are '/'-separated, relative, and never patterns.

    Methods block and may be called from many threads. A store that fails or refuses raises `StoreError`; it never
    passes that off as an absent object or an empty listing.
    """

    url: str
    """The canonical location: an absolute path, or a URL such as `s3://bucket/prefix`."""
    is_bucket: bool = False
    """Whether folders are only the keys in them, so that it can be written to without `prepare`."""
    writers: int
    """How many concurrent writes keep this kind of store busy."""
    readers: int
    """How many concurrent reads do."""
    read_size: int
    """The most bytes worth asking for in one `read_into`: a multiple of the largest chunk."""
    share_size: int = 16 << 20
    """The same for the daemon, which reads for several ranks at the price of two calls from each."""

    def warm(self) -> None:  # noqa: B027
        """Begin what the first call would have to do before its request. This neither waits nor raises."""

    @abstractmethod
    def prepare(self) -> None:
        """Make the store ready for writing, or raise the reason that it cannot be."""

    @abstractmethod
    def read(self, key: str, limit: int) -> bytes | None:
        """The object's first `limit` bytes, or all of a shorter one. None if it does not exist."""

    @abstractmethod
    def read_into(self, key: str, offset: int, buffer: memoryview) -> int:
        """Fill `buffer` from `offset` on, and return the count: less if the object ends first, 0 if it is absent.

        If it raises, `buffer` must be dropped, and its memory not reused: a read that hung may yet write to it.
        """

    def each(self, read: Callable[[T], U], inputs: Sequence[T]) -> list[U]:
        """Make many small reads: at once, since each is a round trip."""
        found: dict[int, U] = {}
        run_each(lambda index: found.setdefault(index, read(inputs[index])), range(len(inputs)), self.readers)
        return [found[index] for index in range(len(inputs))]

    def batch(self) -> contextlib.AbstractContextManager["Store"]:
        """This store, for many calls of `read_into` that need not see what is deleted or replaced meanwhile."""
        return contextlib.nullcontext(self)

    @abstractmethod
    def write(self, key: str, data: Buffer) -> str:
        """Write a new object and return a stamp for `reuse`.

        It may be seen half-written, and is sure to be durable only after a `publish` in a folder that holds it.
        """

    @abstractmethod
    def publish(self, key: str, data: Buffer) -> None:
        """Make an object appear whole and durably, never before the earlier writes to its folder and subfolders."""

    def secure(self, key: str) -> None:  # noqa: B027
        """Make durable a published object that can be seen, though its writer may have died in `publish`."""

    @abstractmethod
    def reuse(self, source: str, stamp: str, key: str) -> str | None:
        """Like `write`, with the bytes of `source` but without sending them again.

        None, with nothing written, if `source` is gone, no longer has `stamp`, or cannot be shared.
        """

    @abstractmethod
    def children(self, folder: str) -> list[str]:
        """The names of the objects and folders directly in `folder`, which is '' for the top."""

    def some_children(self, folder: str, *, prefix: str = "", after: str = "") -> list[str]:
        """Those that begin with `prefix` and sort behind `after`. Some stores can list just these."""
        return [name for name in self.children(folder) if name > after and name.startswith(prefix)]

    @abstractmethod
    def walk(self, folder: str) -> dict[str, int]:
        """The key and size of each object below `folder`."""

    @abstractmethod
    def delete(self, keys: Collection[str]) -> None:
        """Remove objects durably. Absent ones are no error."""

    @abstractmethod
    def drop_empty(self, folder: str) -> None:
        """Remove `folder` and the folders below it, as far as they hold no object."""
