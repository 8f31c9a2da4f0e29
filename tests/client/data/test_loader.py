"""`Loader` resumes exactly, and at any world size."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import ChainDataset, DistributedSampler, Subset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from ckptd.errors import MismatchError, UsageError
from ckptd_client.data.loader import Loader


def draw():
    return torch.rand(()).item(), np.random.rand(), random.random()


def seed_all(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


class Augmented:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return index, *draw()


def train(loader, epochs=3):
    """What a training loop does, in order, each with the state that a save right after it would hold."""
    events = []
    for epoch in range(loader.epoch, epochs):
        for batch in loader:
            events.append((batch, loader.state_dict()))
        events.append((f"end of epoch {epoch}", loader.state_dict()))
    return events


def ranks(length, batch_size, world_size, state=None, **options):
    loaders = [
        Loader(range(length), batch_size, shuffle=True, rank=rank, world_size=world_size, collate_fn=list, **options)
        for rank in range(world_size)
    ]
    for loader in loaders if state else ():
        loader.load_state_dict(state)
    return loaders


def finish_epoch(loaders):
    """Each step's samples over all ranks, with the state after it."""
    steps = []
    for batches in zip(*loaders, strict=True):
        assert all(batches)
        states = [loader.state_dict() for loader in loaders]
        assert states == states[:1] * len(loaders)
        steps.append((batches, states[0]))
    return steps


def samples(steps):
    return [sample for batches, _ in steps for batch in batches for sample in batch]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_resumes_exactly_after_every_step_and_epoch(workers, drop_last):
    def make(**options):
        return Loader(Augmented(), 4, shuffle=True, drop_last=drop_last, collate_fn=list, **options)

    straight = train(make(seed=7, num_workers=2 - workers))
    assert len(straight) == 3 * (len(make()) + 1)
    # With persistent workers, this one loader also has to forget what it prefetched before each restore.
    resumed = make(num_workers=workers, persistent_workers=bool(workers))
    for stop, (_, state) in enumerate(straight):
        seed_all(stop)
        next(iter(resumed))
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        assert train(resumed) == straight[stop + 1 :]


def test_order_and_augmentation_vary_by_epoch_rank_and_seed():
    runs = [
        train(Loader(Augmented(), 5, shuffle=True, seed=seed, rank=rank, world_size=2, collate_fn=list))
        for seed, rank in itertools.product(range(2), range(2))
    ]
    batches = [batch for run in runs for batch, _ in run if isinstance(batch, list)]
    assert len({tuple(sample[0] for sample in batch) for batch in batches}) == 12
    assert len({value for batch in batches for sample in batch for value in sample[1:]}) == 12 * 5 * 3


@pytest.mark.parametrize("workers", [0, 1])
def test_leaves_the_trainers_generators_alone(workers):
    seed_all(1)
    expected = [draw() for _ in range(4)]
    seed_all(1)
    loader = Loader(Augmented(), 5, shuffle=True, num_workers=workers)
    assert [draw() for _ in range(2) for _ in loader] == expected


@pytest.mark.parametrize(("before", "after"), [(2, 1), (2, 3), (3, 2), (1, 4)])
@pytest.mark.parametrize("length", [24, 25, 29])
def test_another_world_size_has_no_repeat_or_gap(length, before, after):
    straight = finish_epoch(ranks(length, 2, before))
    for stop, (_, state) in enumerate(straight, 1):
        seen = samples(straight[:stop] + finish_epoch(ranks(length, 3, after, state)))
        left = length - state["position"]
        assert sorted(seen[:length]) == list(range(length))
        assert len(seen) - length == (after - left if 0 < left < after else 0)


@pytest.mark.parametrize("drop_last", [False, True])
def test_ranks_take_equal_steps_however_the_epoch_ends(drop_last):
    for length, batch_size, world_size in itertools.product(range(12, 25), (1, 2, 3), (1, 3, 4)):
        loaders = ranks(length, batch_size, world_size, drop_last=drop_last)
        steps = finish_epoch(loaders)
        seen = samples(steps)
        assert len(steps) == len(loaders[0])
        assert max(len(batch) for batches, _ in steps for batch in batches) == batch_size
        if drop_last:
            assert len(seen) == len(set(seen)) == length - length % (batch_size * world_size)
        else:
            assert set(seen) == set(range(length))
            assert len(seen) - length == (-length % world_size if batch_size == 1 else 0)


def test_takes_its_rank_from_the_process_group():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=1, world_size=3, store=FakeStore())
    try:
        assert [batch.tolist() for batch in Loader(range(12), 2)] == [[1, 4], [7, 10]]
    finally:
        torch.distributed.destroy_process_group()


def test_an_epoch_ends_without_exhausting_the_iterator():
    first, second = Loader(range(4), 2), Loader(range(4), 2)
    assert [len(list(zip(first, second, strict=False))) for _ in range(3)] == [2, 2, 2]
    assert first.epoch == second.epoch == 3


def test_a_loop_that_a_restore_overtook_raises_and_moves_nothing():
    loader = Loader(range(4), 2)
    start = loader.state_dict()
    with pytest.raises(UsageError, match="start the loop again"):
        for _ in loader:
            loader.load_state_dict(start)
    assert loader.state_dict() == start


def test_keeps_the_hooks_of_dataloader():
    class Batched(Subset):
        def __getitems__(self, indices):
            return [self.offset + index for index in indices]

    def set_offset(worker_id):
        get_worker_info().dataset.offset = 100 * (worker_id + 1)

    loader = Loader(Batched(range(4), range(4)), 2, num_workers=2, worker_init_fn=set_offset)
    assert [batch.tolist() for batch in loader] == [[100, 101], [202, 203]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"length": 12}, "dataset of 12 samples, but the dataset now has 10"),
        ({"shuffle": True}, "saved with shuffle=True"),
        ({"position": 11}, "past its 10 samples"),
        ({"epoch": "1"}, "not a Loader's state"),
        ({"_num_yielded": 1}, "not a Loader's state"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    loader = Loader(range(10), 2)
    before = loader.state_dict()
    with pytest.raises(MismatchError, match=message):
        loader.load_state_dict(before | {"position": 4} | change)
    assert loader.state_dict() == before


def test_a_dataset_that_grows_during_the_run_is_an_error():
    dataset = [0, 1]
    loader = Loader(dataset, 1)
    dataset.append(2)
    with pytest.raises(MismatchError, match="now has 3"):
        list(loader)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": ChainDataset([])}, "map-style"),
        ({"dataset": []}, "empty"),
        ({"batch_size": 5, "drop_last": True}, "empty"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"seed": None}, "seed must be"),
        ({"rank": 1}, "both rank and world_size"),
        ({"rank": 2, "world_size": 2}, "below world_size"),
        ({"sampler": [0], "in_order": False}, "takes no in_order, sampler"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(UsageError, match=message):
        Loader(**{"dataset": range(4), "batch_size": 2} | options)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.filterwarnings("ignore:.set_vital. is deprecated")
def test_the_documented_statefuldataloader_recipe_is_exact(workers):
    def run(state=None):
        sampler = DistributedSampler(range(12), num_replicas=2, rank=1, seed=3)
        loader = StatefulDataLoader(range(12), 2, sampler=sampler, generator=torch.Generator(), num_workers=workers)
        if state:
            loader.load_state_dict(state["loader"])
            torch.set_rng_state(state["rng"])
        events = []
        for epoch in range(state["epoch"] if state else 0, 2):
            sampler.set_epoch(epoch)
            for batch in loader:
                saved = {"loader": loader.state_dict(), "epoch": epoch}
                events.append(((batch.tolist(), torch.rand(()).item()), saved | {"rng": torch.get_rng_state()}))
            saved = {"loader": loader.state_dict(), "epoch": epoch + 1}
            events.append((f"end of epoch {epoch}", saved | {"rng": torch.get_rng_state()}))
        return events

    straight = run()
    for stop, (_, state) in enumerate(straight):
        assert [event for event, _ in run(state)] == [event for event, _ in straight[stop + 1 :]]
