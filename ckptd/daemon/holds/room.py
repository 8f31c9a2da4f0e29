"""Where the shards of holds stay: in the slots that they came in, or on the node's own disk."""

import contextlib
import fcntl
import itertools
import os
import secrets
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ckptd.daemon.memory.pool import Slot
from ckptd.daemon.resources import Resources, yield_to_training
from ckptd.errors import CkptdError, DamageError, UsageError, printable
from ckptd.format.shard import HEADER, digest
from ckptd.stores.local import LocalStore
from ckptd.system.memory import aligned_buffer


@dataclass(eq=False)
class Shard:
    """Its chunks, without an index. Holds in which it is unchanged share it."""

    digests: Sequence[str]
    chunk_bytes: int
    slot: Slot | None = None
    file: str = ""
    users: int = 0
    damaged: bool = False

    @property
    def nbytes(self) -> int:
        return len(self.digests) * self.chunk_bytes


def name_of(digests: Sequence[str]) -> str:
    return digest("".join(digests).encode())


def digests_in(data: memoryview, chunk_bytes: int) -> list[str]:
    return [digest(data[start : start + chunk_bytes]) for start in range(0, len(data), chunk_bytes)]


class Room:
    def __init__(self, resources: Resources, scratch: str | None) -> None:
        self._lock, self._pool = resources.lock, resources.pool
        self.scratch = _claim_folder(scratch, resources.store.url) if scratch else None
        self.scratch_bytes = 0
        self.workers = ThreadPoolExecutor(4, "ckptd-holder", yield_to_training)
        """Not the store's writers, which may all be waiting for it."""
        self._reading = threading.Semaphore(8)
        """Bounds the shards that have been read from the disk, which lie outside the budget."""

    def spill(self, folder: str, data: memoryview) -> str:
        """Write a shard to the disk, and return its key. That is a new one, since an equal shard may be going."""
        assert self.scratch
        self.scratch.write(file := f"{folder}/{secrets.token_hex(8)}", data)
        return file

    def use(self, shard: Shard) -> None:
        with self._lock:
            if not shard.users and shard.slot:
                self._pool.keep(shard.slot)
            elif not shard.users:
                self.scratch_bytes += shard.nbytes
            shard.users += 1

    def release(self, shard: Shard) -> None:
        with self._lock:
            shard.users -= 1
            if not shard.users and shard.slot:
                self._pool.release(shard.slot)
            elif not shard.users:
                self.scratch_bytes -= shard.nbytes
                self.delete(shard.file)

    def delete(self, file: str) -> None:
        def delete() -> None:
            assert self.scratch
            with contextlib.suppress(CkptdError):  # the next daemon clears up
                self.scratch.delete([file])

        self.workers.submit(delete)

    @contextlib.contextmanager
    def lend(self, shard: Shard, first: int, stop: int, *, verify: bool = True) -> Iterator[memoryview]:
        """Some chunks of a shard, for which the caller has called `use`."""
        start, end = first * shard.chunk_bytes, stop * shard.chunk_bytes
        with contextlib.ExitStack() as stack:
            stack.callback(self.release, shard)
            if shard.slot:
                data = stack.enter_context(shard.slot.view[HEADER + start : HEADER + end])
            else:
                assert self.scratch
                stack.enter_context(self._reading)
                data = aligned_buffer(end - start)
                with contextlib.suppress(CkptdError):  # a disk that fails has lost it, which the digests show
                    self.scratch.read_into(shard.file, start, data)
            if verify and digests_in(data, shard.chunk_bytes) != list(shard.digests[first:stop]):
                shard.damaged = True
                raise DamageError(f"a held shard in {'memory' if shard.slot else 'scratch'} does not match its digest")
            yield data


def _claim_folder(scratch: str, store: str) -> LocalStore:
    """The first of the store's folders that no live daemon has. So a daemon gets what the one before it has left."""
    try:
        os.makedirs(scratch, exist_ok=True)
        for number in itertools.count():
            folder = os.path.join(
                os.path.realpath(scratch), f"{digest(os.fsencode(store))[:12]}-{os.geteuid()}-{number}"
            )
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder, 0o700)
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            if (status := os.fstat(descriptor)).st_uid != os.geteuid() or status.st_mode & 0o022:
                raise UsageError(f"{printable(folder)} belongs to another user, or lets others write")
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # for as long as the process lives
                break
            os.close(descriptor)
    except OSError as error:
        raise UsageError(f"cannot use {printable(scratch)} as scratch: {error.strerror}") from error
    return LocalStore(folder)
