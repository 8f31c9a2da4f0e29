"""Who passes chunks to whom, in jobs of 8 ranks a node."""

import tracemalloc

from ckptd_client.restore.relay import _hash
from ckptd_client.restore.rings import ring_of, sample_of

MB = 1 << 20


def chunks(name, count, size=4 * MB):
    return {_hash((name, index)): size for index in range(count)}


def needs_of(ranks, need):
    return [rank // 8 for rank in range(ranks)], [sample_of(need(rank)) for rank in range(ranks)]


def test_replicas_go_together_in_spite_of_what_each_needs_alone():
    needs = needs_of(32, lambda rank: chunks("model", 40) | chunks(rank, 5) | chunks(("rng", rank), 100, 4096))
    assert {tuple(ring_of(rank, *needs)) for rank in range(32)} == {tuple(range(32))}


def test_each_shard_of_hsdp_has_its_ring_though_all_need_a_few_chunks():
    needs = needs_of(64, lambda rank: chunks(rank % 16, 50) | chunks("steps", 2))
    assert all(ring_of(rank, *needs) == list(range(rank % 16, 64, 16)) for rank in range(64))


def test_there_is_no_ring_for_shards_or_within_one_node():
    for needs in needs_of(32, lambda r: chunks(r, 20) | chunks("steps", 2)), needs_of(32, lambda r: chunks(r // 8, 20)):
        assert not any(ring_of(rank, *needs) for rank in range(32))
    needs = needs_of(32, lambda rank: chunks("model", 20 if rank else 0))
    assert ring_of(0, *needs) == [] and ring_of(1, *needs) == list(range(1, 32))


def test_the_ranks_of_a_node_are_neighbours_however_they_are_numbered():
    assert ring_of(3, [0, 1] * 3, [sample_of(chunks("model", 20))] * 6) == [0, 2, 4, 1, 3, 5]


def test_a_huge_job_is_cut_into_even_rings_of_whole_nodes():
    sample = sample_of(chunks("model", 20_000))
    assert len(sample) == 48
    for ranks, size in (8192, 256), (33 * 8, 17 * 8):
        needs = [rank // 8 for rank in range(ranks)], [sample] * ranks
        assert ring_of(0, *needs) == ring_of(size - 1, *needs) == list(range(size))
        assert ring_of(size, *needs) == list(range(size, min(2 * size, ranks)))


def test_looking_for_a_ring_among_8192_different_samples_takes_under_a_megabyte():
    needs = needs_of(8192, lambda rank: chunks(rank, 12))
    tracemalloc.start()
    try:
        assert ring_of(5, *needs) == []
        assert tracemalloc.get_traced_memory()[1] < MB
    finally:
        tracemalloc.stop()
