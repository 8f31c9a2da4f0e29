"""Who passes chunks to whom, in jobs of 8 ranks a node."""

from ckptd_client.restore.relay import _hash
from ckptd_client.restore.rings import Need, ring_of

MB = 1 << 20


def chunks(name, count, size=4 * MB):
    return {_hash((name, index)): size for index in range(count)}


def needs_of(ranks, need):
    return {rank: Need.of(rank // 8, need(rank)) for rank in range(ranks)}


def test_replicas_go_together_in_spite_of_what_each_needs_alone():
    needs = needs_of(32, lambda rank: chunks("model", 40) | chunks(rank, 5) | chunks(("rng", rank), 100, 4096))
    assert {tuple(ring_of(rank, needs)) for rank in needs} == {tuple(range(32))}


def test_each_shard_of_hsdp_has_its_ring_though_all_need_a_few_chunks():
    needs = needs_of(64, lambda rank: chunks(rank % 16, 50) | chunks("steps", 2))
    assert all(ring_of(rank, needs) == list(range(rank % 16, 64, 16)) for rank in needs)


def test_there_is_no_ring_for_shards_or_within_one_node():
    for needs in needs_of(32, lambda r: chunks(r, 20) | chunks("steps", 2)), needs_of(32, lambda r: chunks(r // 8, 20)):
        assert not any(ring_of(rank, needs) for rank in needs)
    assert ring_of(99, needs_of(32, lambda _: chunks("model", 20))) == []


def test_the_ranks_of_a_node_are_neighbours_however_they_are_numbered():
    needs = {rank: Need.of(rank % 2, chunks("model", 20)) for rank in range(6)}
    assert ring_of(3, needs) == [0, 2, 4, 1, 3, 5]


def test_a_huge_job_is_cut_into_even_rings_of_whole_nodes():
    sample = Need.of(0, chunks("model", 20_000)).sample
    assert len(sample) == 12
    for ranks, size in (8192, 256), (33 * 8, 17 * 8):
        needs = {rank: Need(rank // 8, 20_000, sample) for rank in range(ranks)}
        assert ring_of(0, needs) == ring_of(size - 1, needs) == list(range(size))
        assert ring_of(size, needs) == list(range(size, min(2 * size, ranks)))
