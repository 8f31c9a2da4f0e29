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
from ckptd_client.job.rendezvous import Groups, Rendezvous
from ckptd_client.runtime import _torch

T = TypeVar("T")


def my_place() -> tuple[int, int]:
    """This process's rank, and the world size."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


class Answers(list[T]):
    """One for each rank. Equal answers are one object, and a loop over `distinct` does not grow with the ranks."""

    def __init__(self, size: int, groups: Groups[T]) -> None:
        self.distinct = [answer for answer, _ in groups]
        super().__init__(self.distinct[:1])
        self *= size
        for answer, ranks in groups:
            for rank in ranks:
                self[rank] = answer


class Ranks:
    """Its methods are collective. With `alone`, this process is a job by itself."""

    def __init__(self, timeout: float, *, alone: bool = False) -> None:
        self.rank, self.size = (0, 1) if alone else my_place()
        self.timeout = timeout
        self._rendezvous: Rendezvous | None = None
        if self.size > 1:
            self._rendezvous = Rendezvous(_torch.rendezvous_store(), self.rank, self.size, timeout)
            self._rendezvous.open()

    def gather(self, value: Any, doing: str) -> Answers[Any]:
        """Every rank's plain data. `doing` completes the error for a rank that stays away: 'rank 1 did not ...'."""
        return Answers(self.size, self._say(value, doing))

    def together(self, work: Callable[[], T], doing: str, *, slow: bool = False) -> Answers[T]:
        """Every rank's result of `work`, or on every rank the error of one.

        `slow` work runs on another thread, so that a rank which is still busy is not taken for a lost one.
        """
        if self.size == 1:
            return Answers(1, [(work(), [])])
        outcome: list[Any] = []

        def attempt() -> None:
            try:
                outcome.append((work(), None))
            except Exception as error:
                outcome.append((None, error))

        def report() -> tuple[T | None, tuple[str, str] | None] | None:
            """None while the work goes on."""
            for result, error in outcome[:1]:
                said = error and (type(error).__name__, str(error) if isinstance(error, CkptdError) else repr(error))
                return result, said
            return None

        if slow:
            thread = threading.Thread(target=attempt, name="ckptd-restore")
            thread.start()
            try:
                thread.join(self.timeout / 4)
                groups = self._say(report(), doing)
                while not all(said for said, _ in groups):
                    thread.join(self.timeout / 4)
                    groups = self._say(report(), doing)
            finally:
                thread.join()
        else:
            attempt()
            groups = self._say(report(), doing)
        if not any(failure for (_, failure), _ in groups):
            return Answers(self.size, [(each, ranks) for (each, _), ranks in groups])
        error = outcome[0][1]
        outcomes = Answers(self.size, groups)
        failures = [(rank, failure[0], failure[1]) for rank, (_, failure) in enumerate(outcomes) if failure]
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

    def aside(self, doing: str) -> Rendezvous:
        """For a thread that must reach the other ranks whatever this one is doing. Not collective."""
        assert self._rendezvous
        return self._rendezvous.aside(doing)

    def close(self) -> None:
        """Not collective."""
        if self._rendezvous:
            self._rendezvous.close()

    def _say(self, value: Any, doing: str) -> Groups[Any]:
        if not self._rendezvous:
            return [(value, [])]
        groups = self._rendezvous.exchange(msgspec.msgpack.encode((doing, value)), doing)
        said = [(msgspec.msgpack.decode(data), ranks) for data, ranks in groups]
        if any(theirs != doing for (theirs, _), _ in said):
            errands = defaultdict(list)
            for rank, (theirs, _) in enumerate(Answers(self.size, said)):
                errands[theirs].append(rank)
            listed = ", and ".join(f"{name_ranks(ranks)} came to {errand}" for errand, ranks in errands.items())
            raise RankError(f"the ranks are out of step: {listed}. Every rank must make the same calls in one order")
        return [(each, ranks) for (_, each), ranks in said]
