"""Passing bytes between the ranks through the job's rendezvous store.

Every job has one, whatever its backend and network. A process group of ckptd's own would need connections between the
nodes that a cluster set up for NCCL alone may not allow.
"""

import contextlib
import hashlib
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
from ckptd_client.job.errands import BRIEF, HOST, absent, connect_again, on_worker
from ckptd_client.job.sharing import Sharing

T = TypeVar("T")
Groups = list[tuple[T, list[int]]]
"""Each thing that was said, and by which ranks. The commonest is first, and lists none: it stands for all the rest."""

_PIECE = 4 << 20
"""torch's store refuses a value above 8 MiB."""
_COMPRESSED = 1 << 20
_HEAD = struct.Struct("<Q")
_LOOK_AROUND = 0.25
"""Seconds between looks for a rank that has exited."""
_PAUSE_PER_RANK = 20e-6
_PULSE = "ckptd/opening"


class _Absent(Exception):
    pass


class Rendezvous:
    """The store is used on a thread of its own: a call to a frozen one has no deadline, and ignores Ctrl-C."""

    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        self._prefix, self._round = f"ckptd/{secrets.token_hex(8)}", 0
        self._neighbours: dict[int, int] = {}
        """The process of each rank on this machine."""
        self._stale: list[str] = []
        """Keys to delete once the next round has ended."""
        self._broken: RankError | None = None
        self._closed = self._deaf = False
        self._sharings = 0
        self._worker = Worker("ckptd-ranks")

    def open(self) -> None:
        try:
            self._attend(self._open, "open the Client", 2 * self._timeout)
        except BaseException:
            self.close()
            raise

    def aside(self, doing: str) -> "Rendezvous":
        """The same ranks with rounds of their own, and a connection on which no wait of training's holds them up."""
        store = self._attend(lambda: connect_again(self._store, self._timeout), doing, self._timeout)
        other = Rendezvous(store, self._rank, self._size, self._timeout)
        other._prefix, other._neighbours = self._key("aside"), self._neighbours
        return other

    def exchange(self, data: bytes, doing: str) -> Groups[bytes]:
        """Every rank's `data`. `doing` completes the error for a rank that stays away."""
        return self._attend(lambda: self._exchange(data), doing, self._timeout)

    def first_word(self, offer: str) -> str:
        """The first that any rank has offered, if any has. Not collective, and with no deadline."""
        key = self._key("first")
        return str(self._store.compare_set(key, "", offer).decode()) if offer else self._peek(key)

    def post(self, topic: str, words: str) -> list[str]:
        """Add to what has been said on a topic, and return it all, or nothing if the store is lost. Not collective."""

        def work() -> list[str]:
            self._store.append(key := self._key(f"topics/{topic}"), f"{words} ")
            return list(self._store.get(key).decode().split())

        if not (self._broken or self._closed or self._deaf):
            try:
                return on_worker(self._worker, min(self._timeout, BRIEF), work)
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
                on_worker(self._worker, min(self._timeout, BRIEF) + 1, self._leave)
            self._worker.close()

    def _attend(self, work: Callable[[], T], doing: str, patience: float) -> T:
        if not self._broken:
            try:
                result, self._deaf = on_worker(self._worker, patience + min(patience, BRIEF) + 1, work), False
                return result
            except (_Absent, RuntimeError) as error:
                self._broken = absent(error if isinstance(error, _Absent) else HOST, doing, self._timeout)
                self._broken.__cause__ = error
        raise self._broken

    # On the worker's thread

    def _open(self) -> None:
        """torchrun keeps its store across restarts, so any fixed key may hold a dead worker's words.

        Rank 0 therefore keeps changing the key that holds its new prefix, and a rank believes only a change.
        """
        if self._rank:
            before = self._peek(_PULSE)

            def alive() -> bool:
                self._prefix = (now := self._peek(_PULSE)).partition(" ")[0]
                return now != before and not self._store.check([self._key("1/all")])

            if not self._poll(alive, self._timeout):
                raise _Absent("rank 0")
        self._store.append(
            here := self._key(f"machines/{_digest(_machine().encode())}"), f"{self._rank}:{os.getpid()} "
        )
        self._exchange(b"", pulse=not self._rank)
        self._neighbours = {int(r): int(pid) for r, pid in (each.split(":") for each in self._peek(here).split())}

    def _exchange(self, data: bytes, *, pulse: bool = False) -> Groups[bytes]:
        """Only the first rank to say a thing sends it, and the last rank to arrive puts it all together."""
        store, self._round = self._store, self._round + 1
        now, digest, mine = self._round, _digest(data), list[str]()
        store.append(who := self._key(f"{now}/who/{digest}"), f"{self._rank} ")
        if store.add(count := self._key(f"{now}/count/{digest}"), 1) == 1:
            mine += [who, count, *self._write(f"{now}/said/{digest}", data)]
            store.append(self._key(f"{now}/digests"), f"{digest} ")
        if store.add(self._key("arrived"), 1) == now * self._size:
            groups = self._groups()
            mine += [self._key(f"{now}/digests"), *self._write(f"{now}/all", msgspec.msgpack.encode(groups))]
        else:
            self._await_round(pulse)
            groups = msgspec.msgpack.decode(self._read([f"{now}/all"])[0])
        stale, self._stale = self._stale, mine
        with contextlib.suppress(RuntimeError):  # rank 0 may take the store with it as soon as it has this count
            for key in stale:
                store.delete_key(key)
            store.add(self._key("read"), 1)
        return groups

    def _groups(self) -> Groups[bytes]:
        digests = self._peek(self._key(f"{self._round}/digests")).split()
        counts = self._each("count", digests)
        digests.insert(0, digests.pop(counts.index(max(counts))))
        said = self._read([f"{self._round}/said/{digest}" for digest in digests])
        return list(zip(said, [[], *self._each("who", digests[1:])], strict=True))

    def _each(self, what: str, digests: list[str]) -> list[list[int]]:
        keys = [self._key(f"{self._round}/{what}/{digest}") for digest in digests]
        return [list(map(int, value.split())) for value in self._store.multi_get(keys)] if keys else []

    def _await_round(self, pulse: bool) -> None:
        looked = time.monotonic()

        def ended() -> bool:
            if pulse:
                self._store.set(_PULSE, f"{self._prefix} {time.monotonic_ns()}")
            return bool(self._store.check([self._key(f"{self._round}/all")]))

        def hopeless() -> bool:
            nonlocal looked
            if time.monotonic() < looked + _LOOK_AROUND:
                return False
            looked = time.monotonic()
            return bool(self._gone())

        self._poll(lambda: ended() or hopeless(), self._timeout)
        if not ended():
            gone = self._gone()  # first, or a rank could come and give up in between, and be blamed
            came = self._each("who", self._peek(self._key(f"{self._round}/digests")).split())
            late = set(range(self._size)).difference(*came)
            self._store.append(self._key("gone"), f"{self._rank} ")
            raise _Absent(name_ranks(sorted(late & gone or late or gone)) if late or gone else "another rank")

    def _gone(self) -> set[int]:
        """The ranks that have left, or that one on their machine has seen to be dead."""
        gone = set(map(int, self._peek(self._key("gone")).split()))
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
        deadline = time.monotonic() + min(self._timeout, BRIEF)
        while not (self._rank or self._broken) and self._store.add(self._key("read"), 0) < self._round * self._size:
            if time.monotonic() > deadline:
                return
            time.sleep(0.005)

    def _poll(self, done: Callable[[], bool], seconds: float) -> bool:
        """The store's own wait would keep training's calls to it waiting too. Pauses add a tenth at most."""
        began, longest = time.monotonic(), min(0.01 + self._size * 5 * _PAUSE_PER_RANK, 0.05)
        while not done():
            if (waited := time.monotonic() - began) > seconds or self._closed:
                return False
            time.sleep(max(min(waited / 10, longest), self._size * _PAUSE_PER_RANK))
        return True

    def _write(self, name: str, data: bytes) -> list[str]:
        """Returns its keys. A small value follows its head. A large one is compressed, and its head comes last."""
        keys: list[str] = []
        if len(data) >= _COMPRESSED:
            packed, data = bytes(_zstd().encode(data)), b""
            for start in range(0, len(packed), _PIECE):
                keys.append(self._key(f"{name}/{len(keys)}"))
                self._store.set(keys[-1], packed[start : start + _PIECE])
        self._store.set(self._key(name), _HEAD.pack(len(keys)) + data)
        return [*keys, self._key(name)]

    def _read(self, names: list[str]) -> list[bytes]:
        found = []
        for name, value in zip(names, self._store.multi_get(list(map(self._key, names))), strict=True):
            (count,) = _HEAD.unpack_from(value)
            pieces = b"".join(self._store.get(self._key(f"{name}/{index}")) for index in range(count))
            found.append(bytes(_zstd().decode(pieces) if count else value[_HEAD.size :]))
        return found

    def _peek(self, key: str) -> str:
        """The store's `get` would wait for a key that is absent."""
        return str(self._store.get(key).decode()) if self._store.check([key]) else ""

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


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
