"""Agreement between the ranks of a job."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import msgspec
import torch.distributed as dist

from ckptd.errors import CkptdError, RankError, name_ranks, rebuild
from ckptd.repository.parts import Fetch
from ckptd_client.job.rendezvous import Rendezvous
from ckptd_client.runtime import _torch

T = TypeVar("T")


def my_place() -> tuple[int, int]:
    """This process's rank, and the world size."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


class Ranks:
    """Its methods are collective. With `alone`, this process is a job by itself."""

    def __init__(self, timeout: float, *, alone: bool = False) -> None:
        self.rank, self.size = (0, 1) if alone else my_place()
        self.timeout = timeout
        self._rendezvous = (
            Rendezvous(_torch.rendezvous_store(), self.rank, self.size, timeout) if self.size > 1 else None
        )

    def gather(self, value: Any, doing: str) -> list[Any]:
        """Every rank's plain data. `doing` completes the error for a rank that stays away: 'rank 1 did not ...'."""
        if not self._rendezvous:
            return [value]
        everyone = self._rendezvous.exchange(msgspec.msgpack.encode((doing, value)), doing)
        said = [msgspec.msgpack.decode(data) for data in everyone]
        if any(theirs != doing for theirs, _ in said):
            errands = defaultdict(list)
            for rank, (theirs, _) in enumerate(said):
                errands[theirs].append(rank)
            listed = ", and ".join(f"{name_ranks(ranks)} came to {errand}" for errand, ranks in errands.items())
            raise RankError(f"the ranks are out of step: {listed}. Every rank must make the same calls in one order")
        return [each for _, each in said]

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
                thread.join(self.timeout / 4)
                while not all(self.gather(bool(outcome), doing)):
                    thread.join(self.timeout / 4)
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

    @contextlib.contextmanager
    def sharing(self) -> Iterator[Fetch]:
        """Yields `fetch(names, read)`, which reads only what no rank has fetched yet, on any thread.

        Every rank enters, but none waits for another.
        """
        if not self._rendezvous:
            yield lambda names, read: read(names)
            return
        with contextlib.closing(self._rendezvous.sharing()) as shared:
            yield shared.fetch

    def post(self, topic: str, words: str) -> list[str]:
        """All that any rank has said on a topic. Not collective."""
        return self._rendezvous.post(topic, words) if self._rendezvous else []

    def close(self) -> None:
        """Not collective."""
        if self._rendezvous:
            self._rendezvous.close()
