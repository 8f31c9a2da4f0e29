"""What one rank has read, the others fetch from the rendezvous store."""

import contextlib
import random
import threading

import pytest
import torch.distributed as dist

from ckptd.system.threads import Worker
from ckptd_client.job.ranks import Ranks
from ckptd_client.job.sharing import Sharing
from support.simulated_ranks import on_threads

OBJECTS = {f"parts/{n}": b"%d" % n * 500 for n in range(1000)} | {"empty": b""}
UNPOSTED = {"absent": None, "large": random.Random(0).randbytes(5 << 20)}


def test_each_object_is_read_once_in_few_calls_even_after_its_reader_has_left_and_none_stays():
    meeting, others_left = dist.HashStore(), threading.Barrier(3)
    everything = OBJECTS | UNPOSTED

    def work(ranks, store):
        asked = []

        def read(names):
            asked.extend(names)
            return [everything[name] for name in names]

        with ranks.sharing() as fetch:
            fetch(share := list(everything)[ranks.rank :: 3], read)
            ranks.gather(None, "meet")
            if ranks.rank == 0:
                others_left.wait()
                store.calls.clear()
                store.received = 0
                assert fetch(list(everything), read) == list(everything.values())
                assert asked == [*share, *UNPOSTED] and store.calls.total() < 40 and store.received < 100_000
        if ranks.rank:
            others_left.wait()
        assert fetch(["parts/1"], lambda names: [b"read"]) == [b"read"]
        ranks.gather(None, "meet")

    on_threads(work, 3, meeting)
    on_threads(lambda ranks, _: [ranks.gather(None, "meet") for _ in range(2)], 3, plain := dist.HashStore())
    assert meeting.num_keys() == plain.num_keys()


@pytest.mark.parametrize("frozen", [False, True])
def test_a_lost_or_frozen_store_is_a_miss_and_is_not_asked_again(frozen):
    thaw, calls = threading.Event(), []

    class Store:
        def check(self, keys):
            calls.append(keys)
            if frozen:
                thaw.wait()
            raise dist.DistNetworkError("gone")

    with contextlib.closing(Worker("test")) as cleaner:
        with contextlib.closing(Sharing(Store(), "p", 2, 0.05, cleaner)) as shared:
            for name in "ab":
                assert shared.fetch([name], lambda names: [names[0].encode()]) == [name.encode()]
        thaw.set()
    assert len(calls) <= 1


def test_one_rank_only_reads():
    with Ranks(1, alone=True).sharing() as fetch:
        assert fetch(["a", "b"], lambda names: [b"a", None]) == [b"a", None]
