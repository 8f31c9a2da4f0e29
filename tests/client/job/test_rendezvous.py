"""The ranks need nothing but their rendezvous store to agree."""

import os
import random
import threading

import pytest
import torch.distributed as dist

from ckptd import RankError
from ckptd_client import Client
from support.jobs import PATIENCE, run_ranks
from support.rendezvous import tcp_store
from support.simulated_ranks import on_threads


def without_a_gloo_network(rank, store):
    """As where only NCCL is set up: the job has its store, here in rank 0's process, and gloo cannot connect."""
    meeting = tcp_store()
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    dist.barrier()  # or a rank could drop the group while another is still connecting to it
    dist.destroy_process_group()
    dist.Backend.register_backend(
        "none", lambda store, *place, **_: dist.ProcessGroup(store, *place[:2]), devices="cuda"
    )
    dist.init_process_group("none", store=meeting, rank=rank, world_size=3)
    large = random.Random(rank).randbytes(5 << 20)  # together, more than the store takes in one value
    with Client("run", store=store) as client:
        client.save({"large": large}, step=1)
        assert not client.should_stop()
        client.restore(state := {"large": None})
    assert state["large"] == large


def test_agreement_needs_only_the_rendezvous_store_which_may_end_with_rank_0(store):
    run_ranks(without_a_gloo_network, 3, store)


def test_every_rank_has_every_answer_and_equal_ones_are_one_object():
    large = random.Random(0).randbytes(9 << 20)
    rounds = [[[7]] * 4, [[0], [1], [1], [1]], [[0], [1], [0], [1]], [[0], [1], [2], [3]], [[large], [0], [large], [1]]]

    def work(ranks, _):
        for said in rounds:
            answers = ranks.together(lambda: said[ranks.rank], "meet")  # noqa: B023
            assert answers == said
            assert len(answers.distinct) == len(set(map(id, answers))) == len(set(map(tuple, said)))

    on_threads(work, 4, dist.HashStore())


def test_what_a_rank_receives_and_what_stays_in_the_store_do_not_grow_with_the_ranks():
    def work(ranks, store):
        ranks.gather(None, "meet")
        store.received = 0
        ranks.gather("same" * 100, "meet")
        ranks.gather("" if ranks.rank else "launch", "meet")
        return store.received

    stores = {size: dist.HashStore() for size in (4, 64)}
    few, many = (max(on_threads(work, size, store)) for size, store in stores.items())
    assert many < 2 * few
    assert stores[4].num_keys() == stores[64].num_keys()


def test_only_the_ranks_that_stay_away_are_named():
    def work(ranks, _):
        if ranks.rank != 2:
            with pytest.raises(RankError, match=r"^rank 2 did not meet"):
                ranks.gather(ranks.rank, "meet")

    on_threads(work, 4, dist.HashStore())


def test_a_rank_that_comes_and_gives_up_while_the_absent_are_counted_is_not_named():
    counted, given_up = threading.Event(), threading.Event()

    def work(ranks, store):
        def slowly(keys):
            found = store.store.multi_get(keys)
            counted.set()
            assert given_up.wait(PATIENCE)
            return found

        if ranks.rank == 0:
            store.multi_get = slowly
        if ranks.rank == 2:
            assert counted.wait(PATIENCE)
        if ranks.rank != 1:
            with pytest.raises(RankError, match=r"^rank 1 did not meet"):
                ranks.gather(None, "meet")
            given_up.set()

    on_threads(work, 3, dist.HashStore())
