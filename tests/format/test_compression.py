"""Compressed snapshots."""

from torch.nn.parallel import DistributedDataParallel

from ckptd import DamageError
from ckptd_client import Client, load, load_into
from support.jobs import run_ranks
from support.states import assert_same, frozen_copy, trained
from support.steps import only_snapshot


def restore_replicas(rank, store):
    state = trained(1, width=1024, steps=0)
    with Client("run", store=store) as client:
        client.restore(state | {"model": DistributedDataParallel(state["model"])})
    return frozen_copy(state)


def test_a_compressed_snapshot_is_smaller_and_restores_from_anywhere(store, serve):
    daemon = serve(store)
    state = trained(width=1024)
    expected = frozen_copy(state)
    with Client("run", store=store, compress=True) as client:
        snapshot = client.save(state, step=1).wait()
    assert snapshot.bytes < 0.9 * 3 * sum(parameter.nbytes for parameter in state["model"].parameters())
    assert_same(load("run", store=store), expected)
    for source in "memory", "store":
        assert_same(run_ranks(restore_replicas, 2, store), [expected] * 2, source)
        fetched = daemon.status().fetched_bytes
        assert fetched == 0 if source == "memory" else 0.99 * snapshot.bytes < fetched <= snapshot.bytes
        daemon.kill()
        daemon = serve(store)


def test_damage_to_a_compressed_shard_never_gives_wrong_data(store):
    state = trained(width=64)
    with Client("run", store=store, compress=True) as client:
        client.save(state, step=1)
    (shard,) = only_snapshot(store).glob("*/float32/c.*")
    good, caught = shard.read_bytes(), 0
    offsets = [*range(4096, 4096 + 40), *range(4200, len(good), 997)]
    for bad in [good[:-1], *(good[:at] + bytes([good[at] ^ 0x40]) + good[at + 1 :] for at in offsets)]:
        shard.write_bytes(bad)
        fresh = trained(1, width=64, steps=0)
        try:
            load_into(fresh, "run", store=store)
        except DamageError:
            caught += 1
        else:  # a bit that the decoder ignores
            assert_same(frozen_copy(fresh), frozen_copy(state))
    assert caught > 0.9 * len(offsets)
