"""Agreement between the ranks of a job, over a gloo group that training never uses."""

import contextlib
import secrets
import struct
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist

from ckptd.errors import CkptdError, RankError, name_ranks, rebuild
from ckptd_client import _torch

T = TypeVar("T")

_INLINE = 120


def my_place() -> tuple[int, int]:
    """This process's rank, and the world size."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


class Ranks:
    """Its methods are collective. With `alone`, this process is a job by itself."""

    def __init__(self, timeout: float, *, alone: bool = False) -> None:
        self.rank, self.size = (0, 1) if alone else my_place()
        self._timeout, self._round = timeout, 0
        self._group: Any = None
        self._broken: RankError | None = None
        if self.size > 1:
            self._store, self._prefix = _torch.rendezvous_store(), f"ckptd/{secrets.token_hex(8)}"
            if self.rank:
                self._learn_prefix()
            with self._attending("open the Client"):
                if not self.rank:
                    self._tell_prefix()
                meeting = dist.PrefixStore(f"{self._prefix}/gloo", self._store)  # type: ignore[attr-defined]
                self._group = dist.ProcessGroupGloo(meeting, self.rank, self.size, timedelta(seconds=timeout))

    def gather(self, value: Any, doing: str) -> list[Any]:
        """Every rank's plain data. `doing` completes the error for a rank that stays away: 'rank 1 did not ...'."""
        if self.size == 1:
            return [value]
        data = msgspec.msgpack.encode(value)
        with self._attending(doing):
            heads = self._all_gather(struct.pack("<Q", len(data)) + data[:_INLINE], 8 + _INLINE)
            lengths = [struct.unpack_from("<Q", head)[0] for head in heads]
            bodies = self._all_gather(data, max(lengths)) if max(lengths) > _INLINE else [head[8:] for head in heads]
        return [msgspec.msgpack.decode(body[:length]) for body, length in zip(bodies, lengths, strict=True)]

    def together(self, work: Callable[[], T], doing: str, *, slow: bool = False) -> list[T]:
        """Every rank's result of `work`, or on every rank the error of one.

        `slow` work runs on another thread, so that a rank which is still busy is not taken for a lost one.
        """
        if self.size == 1:
            return [work()]
        outcome: list[Any] = []

        def attempt() -> None:
            try:
                outcome.append((work(), None))
            except Exception as error:
                outcome.append((None, error))

        if slow:
            thread = threading.Thread(target=attempt, name="ckptd-restore")
            thread.start()
            try:
                thread.join(self._timeout / 4)
                while not all(self.gather(bool(outcome), doing)):
                    thread.join(self._timeout / 4)
            finally:
                thread.join()
        else:
            attempt()
        result, error = outcome[0]
        said = error and (type(error).__name__, str(error) if isinstance(error, CkptdError) else repr(error))
        outcomes = self.gather((result, said), doing)
        failures = [(rank, failure[0], failure[1]) for rank, (_, failure) in enumerate(outcomes) if failure]
        if not failures:
            return [each for each, _ in outcomes]
        # Damage is passed over, so all ranks must see the same kind of error, and any other kind comes first.
        rank, kind, message = min(failures, key=lambda failure: failure[1] == "DamageError")
        if error and (type(error).__name__ == kind or not isinstance(error, CkptdError)):
            raise error
        rebuilt = rebuild(kind, f"rank {rank}: {message}")
        raise RankError(str(rebuilt)) if type(rebuilt) is CkptdError else rebuilt

    def close(self) -> None:
        """Not collective."""
        self._group = None

    def _learn_prefix(self) -> None:
        """torchrun keeps its store across restarts, so any fixed key may hold a dead worker's address or round.

        Each rank therefore asks a question of its own, and rank 0 answers with a prefix that is new.
        """
        question = self._prefix
        try:
            self._store.set(f"ckptd/questions/{self.rank}", question)
            self._store.wait([question], timedelta(seconds=self._timeout))
            self._prefix = self._store.get(question).decode()
        except RuntimeError as error:
            raise RankError(f"rank 0 did not open the Client within {self._timeout:g} s, or has exited") from error

    def _tell_prefix(self) -> None:
        deadline, untold = time.monotonic() + self._timeout, list(range(1, self.size))
        while untold := [rank for rank in untold if not self._store.check([f"{self._prefix}/{rank}"])]:
            if time.monotonic() > deadline:
                raise RuntimeError("timed out")
            for key in (f"ckptd/questions/{rank}" for rank in untold):
                if self._store.check([key]) and not self._store.check([question := self._store.get(key).decode()]):
                    self._store.set(question, self._prefix)
            time.sleep(0.005)

    def _all_gather(self, data: bytes, width: int) -> list[memoryview]:
        mine = torch.frombuffer(bytearray(data.ljust(width, b"\0")), dtype=torch.uint8)
        everyone = torch.empty((self.size, width), dtype=torch.uint8, device="cpu")
        self._group.allgather([list(everyone)], [mine]).wait()
        return [row.data for row in everyone.numpy()]

    @contextlib.contextmanager
    def _attending(self, doing: str) -> Iterator[None]:
        """gloo does not say who was missing, so each rank signs in at the rendezvous store first."""
        if self._broken:
            raise self._broken
        self._round += 1
        try:
            self._store.set(f"{self._prefix}/{self.rank}", str(self._round))
            yield
        except (RuntimeError, ValueError) as error:
            self._broken = RankError(f"{self._absent()} did not {doing} within {self._timeout:g} s, or has exited")
            raise self._broken from error

    def _absent(self) -> str:
        keys = [f"{self._prefix}/{rank}" for rank in range(self.size)]
        try:
            rounds = [int(self._store.get(key)) if self._store.check([key]) else 0 for key in keys]
        except RuntimeError:
            return "rank 0, whose node holds the rendezvous store,"
        absent = [rank for rank, round in enumerate(rounds) if round not in (self._round, self._round + 1)]
        return name_ranks(absent) if absent else "another rank"
