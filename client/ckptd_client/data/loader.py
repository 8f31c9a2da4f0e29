"""A DataLoader whose position is one global sample count, so that it resumes exactly and at any world size."""

import contextlib
import multiprocessing
import operator
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import xxhash
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate, get_worker_info

from ckptd.errors import MismatchError, UsageError, some
from ckptd_client.data.workers import shield_worker, shielded_from_birth

_ORDERING_OPTIONS = frozenset({"sampler", "batch_sampler", "generator", "in_order"})
_SAVED = ("epoch", "position", "seed", "shuffle", "length")


class Loader:
    """Batches of a map-style dataset, shared out among the ranks. Put it in the state, like a model.

    Iterating yields what is left of the current epoch. `batch_size` is per rank, and `seed` must be the same on all
    ranks. `rank` and `world_size` default to the process group's. Other options go to `DataLoader`.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        worker_init_fn: Callable[[int], None] | None = None,
        **options: Any,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise UsageError(
                f"Loader needs a map-style dataset with a length, which {type(dataset).__name__} is not; "
                "for a stream, save torchdata's StatefulDataLoader instead"
            )
        if refused := sorted(_ORDERING_OPTIONS & options.keys()):
            raise UsageError(f"Loader orders the samples itself and takes no {some(refused)}; use shuffle and seed")
        if (rank is None) != (world_size is None):
            raise UsageError("give Loader both rank and world_size, or neither")
        if rank is None or world_size is None:
            rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.dataset = dataset
        self._sampler = sampler = _Sampler(
            length=len(dataset),
            batch_size=_integer("batch_size", batch_size, least=1),
            shuffle=bool(shuffle),
            seed=_integer("seed", seed, least=0),
            drop_last=drop_last,
            rank=_integer("rank", rank, least=0),
            world_size=_integer("world_size", world_size, least=1),
        )
        if rank >= world_size:
            raise UsageError(f"Loader's rank is {rank}, but must be below world_size, which is {world_size}")
        if not len(self):
            raise UsageError(
                f"{sampler.length} samples fill no step of {world_size} x {batch_size}: epochs would be empty"
            )
        batches = _Batches(dataset, collate_fn or default_collate, worker_init_fn)
        self._loader = DataLoader(
            batches,
            batch_size=None,
            sampler=sampler,
            collate_fn=_unchanged,
            worker_init_fn=batches.start_worker,
            generator=torch.Generator(),  # Without one, each new iterator draws a seed from the global generator.
            **options,
        )
        self._turn = 0  # Rises whenever the iterators made so far go out of date.

    @property
    def epoch(self) -> int:
        """How many epochs are complete. An epoch is complete once the loop over it has ended."""
        return self._sampler.epoch

    @property
    def position(self) -> int:
        """How many samples of this epoch all ranks together have been handed. Prefetched ones do not count."""
        return self._sampler.position

    @property
    def exhausted(self) -> bool:
        """Whether this epoch's last batch has been handed out, although the loop over it has not ended."""
        return not self._sampler.step_size(self.position)

    def __len__(self) -> int:
        """The number of batches in a whole epoch, which is the same on every rank."""
        steps, rest = divmod(self._sampler.length, self._sampler.batch_size * self._sampler.world_size)
        return steps + bool(rest and not self._sampler.drop_last)

    def __iter__(self) -> Iterator[Any]:
        sampler = self._sampler
        self._require_length(sampler.length)
        self._turn += 1
        turn = self._turn
        batches = self._start()
        try:
            for batch in batches:
                sampler.position += sampler.step_size(sampler.position)
                yield batch
                if turn != self._turn:
                    raise UsageError("the Loader was restored or iterated anew during this loop; start the loop again")
        finally:
            # Not when the last batch is handed out: a job saved then has yet to do its end-of-epoch work, and does it
            # after resuming. Nor only on exhaustion: `zip` and `islice` drop an iterator without exhausting it.
            if turn == self._turn and self.exhausted:
                sampler.epoch, sampler.position = sampler.epoch + 1, 0

    def state_dict(self) -> dict[str, int]:
        """Plain values, equal on all ranks that have taken the same number of batches."""
        return {name: getattr(self._sampler, name) for name in _SAVED}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Continue from `state`, with its seed. The batch size, world size and workers may all have changed."""
        self.check_state_dict(state)
        for name in ("length", "epoch", "position", "seed"):
            setattr(self._sampler, name, state[name])
        self._turn += 1

    def check_state_dict(self, state: Mapping[str, int]) -> None:
        """Raise if `load_state_dict` would."""
        sampler = self._sampler
        if state.keys() != set(_SAVED) or not all(isinstance(value, int) and value >= 0 for value in state.values()):
            raise MismatchError(f"this is not a Loader's state, which is the numbers {some(_SAVED)}: got {some(state)}")
        self._require_length(state["length"])
        if state["position"] > state["length"]:
            raise MismatchError(
                f"the Loader's saved position {state['position']} is past its {state['length']} samples"
            )
        if state["shuffle"] != sampler.shuffle:
            raise MismatchError(
                f"the Loader was saved with shuffle={state['shuffle']} but has shuffle={sampler.shuffle}; "
                "leave it out of the restore to start the data afresh"
            )

    def _require_length(self, length: int) -> None:
        if len(self.dataset) != length:
            raise MismatchError(
                f"the Loader's position is in a dataset of {length} samples, but the dataset now has "
                f"{len(self.dataset)}; make a new Loader and leave it out of the restore to start the data afresh"
            )

    def _start(self) -> Iterator[Any]:
        context = self._loader.multiprocessing_context or multiprocessing
        shield = (
            shielded_from_birth(context.get_start_method()) if self._loader.num_workers else contextlib.nullcontext()
        )
        # DataLoader draws its seed on the default device, which must be its generator's. Workers cannot use a GPU.
        # A forked worker never leaves the block, so there it would send each of torch's calls through Python.
        with shield, contextlib.nullcontext() if torch.empty(0).is_cpu else torch.device("cpu"):
            return iter(self._loader)


class _Order(NamedTuple):
    """What to fetch for one batch."""

    indices: list[int]
    seed: int


@dataclass
class _Sampler:
    """What it yields depends on these fields alone, never on how they were reached."""

    length: int
    batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool
    rank: int
    world_size: int
    epoch: int = 0
    position: int = 0

    def step_size(self, position: int) -> int:
        """How many samples all ranks together take at `position`: 0 at the epoch's end."""
        left, full = self.length - position, self.batch_size * self.world_size
        if self.drop_last:
            return full if left >= full else 0
        if full < left < full + self.world_size and self.batch_size > 1:
            return left - self.world_size  # Hold a few back, so that the last step has a sample for every rank.
        return min(left, full)

    def __iter__(self) -> Iterator[_Order]:
        seed, epoch, position = self.seed, self.epoch, self.position
        samples = np.arange(self.length)
        if self.shuffle:
            # RandomState, unlike Generator, keeps its stream across NumPy releases.
            np.random.RandomState(_derive(seed, epoch)).shuffle(samples)
        while size := self.step_size(position):
            mine = samples[position + self.rank : position + size : self.world_size].tolist()
            # A rank that sat a step out would hang the others' collectives, so as a last resort it repeats a sample.
            mine = mine or [int(samples[(position + self.rank) % self.length])]
            yield _Order(mine, _derive(seed, epoch, position + self.rank))
            position += size


@dataclass
class _Batches(Dataset[Any]):
    """The user's dataset as whole batches, each fetched and collated under its own seed."""

    dataset: Any
    collate: Callable[[list[Any]], Any]
    worker_init: Callable[[int], None] | None

    def __getitem__(self, order: _Order) -> Any:
        with _seeded(order.seed):
            fetch = getattr(self.dataset, "__getitems__", None)
            return self.collate(fetch(order.indices) if fetch else [self.dataset[index] for index in order.indices])

    def start_worker(self, worker_id: int) -> None:
        shield_worker(worker_id)
        # Users' code expects its own dataset here. The attribute is read-only, but only informs: fetching ignores it.
        object.__setattr__(get_worker_info(), "dataset", self.dataset)
        if self.worker_init:
            self.worker_init(worker_id)


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the global CPU generators for the block, then put them back as they were."""
    before = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    # One seed for all three would correlate them: each is a Mersenne Twister.
    random.seed(seed)
    np.random.seed(_derive(seed, 1))
    torch.default_generator.manual_seed(_derive(seed, 2))  # torch.manual_seed would reseed the GPUs too.
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])
        torch.set_rng_state(before[2])


def _derive(*numbers: int) -> int:
    return xxhash.xxh32_intdigest(repr(numbers).encode())


def _unchanged(batch: Any) -> Any:
    return batch


def _integer(name: str, value: Any, *, least: int) -> int:
    with contextlib.suppress(TypeError):
        if (number := operator.index(value)) >= least:
            return number
    raise UsageError(f"Loader's {name} must be an integer of at least {least}, not {value!r}")
