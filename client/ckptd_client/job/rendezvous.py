"""Passing bytes between the ranks through the job's rendezvous store.

Every job has one, whatever its backend and network. A process group of ckptd's own would need connections between the
nodes that a cluster set up for NCCL alone may not allow.
"""

import contextlib
import os
import secrets
import struct
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ckptd.errors import RankError, name_ranks
from ckptd.system.threads import Worker
from ckptd_client.job.errands import on_worker
from ckptd_client.job.sharing import Sharing

T = TypeVar("T")

_PIECE = 4 << 20
"""torch's store refuses a value above 8 MiB."""
_COMPRESSED = 1 << 20
_HEAD = struct.Struct("<Q")
_LOOK_AROUND = 0.25
"""Seconds between looks for a rank that has exited."""
_PAUSE_PER_RANK = 20e-6
_BRIEF = 5.0
_OPENING = "open the Client"


class _Absent(Exception):
    pass


class Rendezvous:
    """The store is used on a thread of its own: a call to a frozen one has no deadline, and ignores Ctrl-C."""

    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        self._prefix, self._round = f"ckptd/{secrets.token_hex(8)}", 0
        self._neighbours: dict[int, int] = {}
        """The process of each rank on this machine."""
        self._pieces: list[str] = []
        """Keys to delete once the next round has ended."""
        self._broken: RankError | None = None
        self._closed = self._deaf = False
        self._sharings = 0
        self._worker = Worker("ckptd-ranks")
        try:
            self._attend(self._open, _OPENING, 2 * timeout)
        except BaseException:
            self.close()
            raise

    def exchange(self, data: bytes, doing: str) -> list[bytes]:
        """Every rank's `data`. `doing` completes the error for a rank that stays away."""
        return self._attend(lambda: self._exchange(data), doing, self._timeout)

    def post(self, topic: str, words: str) -> list[str]:
        """Add to what has been said on a topic, and return it all, or nothing if the store is lost. Not collective."""

        def work() -> list[str]:
            self._store.append(key := self._key(f"topics/{topic}"), f"{words} ")
            return list(self._store.get(key).decode().split())

        if not (self._broken or self._closed or self._deaf):
            try:
                return on_worker(self._worker, min(self._timeout, _BRIEF), work)
            except RuntimeError:
                self._deaf = True
        return []

    def sharing(self) -> Sharing:
        self._sharings += 1
        return Sharing(self._store, self._key(f"shared/{self._sharings}"), self._size, self._timeout, self._worker)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            with contextlib.suppress(RuntimeError):
                on_worker(self._worker, min(self._timeout, _BRIEF) + 1, self._leave)
            self._worker.close()

    def _attend(self, work: Callable[[], T], doing: str, patience: float) -> T:
        if not self._broken:
            try:
                result, self._deaf = on_worker(self._worker, patience + min(patience, _BRIEF) + 1, work), False
                return result
            except (_Absent, RuntimeError) as error:
                who = error if isinstance(error, _Absent) else "rank 0, whose node holds the rendezvous store,"
                self._broken = RankError(f"{who} did not {doing} within {self._timeout:g} s, or has exited")
                self._broken.__cause__ = error
        raise self._broken

    # On the worker's thread

    def _open(self) -> None:
        """torchrun keeps its store across restarts, so any fixed key may hold a dead worker's words.

        Each rank therefore asks a question of its own, and rank 0 answers with a prefix that is new.
        """
        store = self._store
        if self._rank:
            store.set(f"ckptd/questions/{self._rank}", question := self._prefix)
            if not self._poll(lambda: store.check([question]), self._timeout):
                raise _Absent("rank 0")
            self._prefix = store.get(question).decode()
        else:
            store.multi_set([self._key("round"), self._key("gone")], ["0", " "])
            untold = list(range(1, self._size))

            def tell() -> bool:
                untold[:] = [rank for rank in untold if not store.check([self._key(f"at/{rank}")])]
                for key in (f"ckptd/questions/{rank}" for rank in untold):
                    if store.check([key]) and not store.check([question := store.get(key).decode()]):
                        store.set(question, self._prefix)
                return not untold

            if not self._poll(tell, self._timeout):
                raise _Absent(name_ranks(untold))
        places = [each.decode().rpartition(" ") for each in self._exchange(f"{_machine()} {os.getpid()}".encode())]
        self._neighbours = {r: int(pid) for r, (where, _, pid) in enumerate(places) if where == places[self._rank][0]}

    def _exchange(self, data: bytes) -> list[bytes]:
        """The last rank to arrive puts it all together. The keys are used again, since by then all have read them."""
        store, self._round = self._store, self._round + 1
        self._write(f"said/{self._rank}", data, pieces := list[str]())
        store.set(self._key(f"at/{self._rank}"), str(self._round))
        if store.add(self._key("arrived"), 1) == self._round * self._size:
            everyone = self._read([f"said/{rank}" for rank in range(self._size)])
            self._write("all", msgspec.msgpack.encode(everyone), pieces)
            store.set(self._key("round"), str(self._round))
        else:
            self._await_round()
            everyone = msgspec.msgpack.decode(self._read(["all"])[0])
        stale, self._pieces = self._pieces, pieces
        with contextlib.suppress(RuntimeError):  # rank 0 may take the store with it as soon as it has this count
            for key in stale:
                store.delete_key(key)
            store.add(self._key("read"), 1)
        return everyone

    def _await_round(self) -> None:
        looked = time.monotonic()

        def ended() -> bool:
            return int(self._store.get(self._key("round"))) >= self._round

        def hopeless() -> bool:
            nonlocal looked
            if time.monotonic() < looked + _LOOK_AROUND:
                return False
            looked = time.monotonic()
            return bool(self._gone())

        self._poll(lambda: ended() or hopeless(), self._timeout)
        if not ended():
            keys = [self._key(f"at/{rank}") for rank in range(self._size)]
            late = {
                r
                for r, key in enumerate(keys)
                if not self._store.check([key]) or int(self._store.get(key)) < self._round
            }
            gone = self._gone()
            self._store.append(self._key("gone"), f"{self._rank} ")
            raise _Absent(name_ranks(sorted(late & gone or late or gone)) if late or gone else "another rank")

    def _gone(self) -> set[int]:
        """The ranks that have left, or that one on their machine has seen to be dead."""
        gone = set(map(int, self._store.get(self._key("gone")).split()))
        for rank, process in self._neighbours.items():
            if rank not in gone and not _is_running(process):
                self._store.append(self._key("gone"), f"{rank} ")
                gone.add(rank)
        return gone

    def _leave(self) -> None:
        if not self._round:
            return
        self._store.append(self._key("gone"), f"{self._rank} ")
        # Without torchrun the store lives in rank 0's process, which must not end before all have had the last round.
        deadline = time.monotonic() + min(self._timeout, _BRIEF)
        while not (self._rank or self._broken) and self._store.add(self._key("read"), 0) < self._round * self._size:
            if time.monotonic() > deadline:
                return
            time.sleep(0.005)

    def _poll(self, done: Callable[[], bool], seconds: float) -> bool:
        """The store's own wait would keep training's calls to it waiting too. Pauses add a tenth at most."""
        began = time.monotonic()
        while not done():
            if (waited := time.monotonic() - began) > seconds or self._closed:
                return False
            time.sleep(max(min(waited / 10, 0.05), self._size * _PAUSE_PER_RANK))
        return True

    def _write(self, name: str, data: bytes, pieces: list[str]) -> None:
        """A small value follows its head. A large one is mostly the same from each rank, and compresses well."""
        if len(data) < _COMPRESSED:
            self._store.set(self._key(name), _HEAD.pack(0) + data)
            return
        data = bytes(_zstd().encode(data))
        keys = self._piece_keys(name, -(-len(data) // _PIECE))
        for index, key in enumerate(keys):
            self._store.set(key, data[index * _PIECE : (index + 1) * _PIECE])
        self._store.set(self._key(name), _HEAD.pack(len(keys)))
        pieces += keys

    def _read(self, names: list[str]) -> list[bytes]:
        found = []
        for name, value in zip(names, self._store.multi_get(list(map(self._key, names))), strict=True):
            (count,) = _HEAD.unpack_from(value)
            pieces = b"".join(map(self._store.get, self._piece_keys(name, count)))
            found.append(bytes(_zstd().decode(pieces) if count else value[_HEAD.size :]))
        return found

    def _piece_keys(self, name: str, count: int) -> list[str]:
        return [self._key(f"{name}/{self._round}/{index}") for index in range(count)]

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}"


def _zstd() -> Any:
    from numcodecs import Zstd  # slow to import, and seldom needed

    return Zstd(level=3)


def _machine() -> str:
    """The same for processes that know each other's ids."""
    try:
        if os.readlink("/proc/self") == str(os.getpid()):
            return f"{Path('/proc/sys/kernel/random/boot_id').read_text()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        pass
    return secrets.token_hex(8)


def _is_running(process: int) -> bool:
    try:
        os.kill(process, 0)
        return Path(f"/proc/{process}/stat").read_bytes().rpartition(b") ")[2][:1] != b"Z"
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
