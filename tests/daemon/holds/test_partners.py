"""Holds on several nodes. A node is a daemon on loopback."""

import itertools
import os
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor

from ckptd import SaveError
from ckptd.connection import control
from ckptd.daemon.holds.nodes import partners
from ckptd.ipc.addresses import Address
from ckptd_client import Client, load
from support.daemons import events, frozen, tcp_listeners
from support.jobs import PATIENCE, SHORT, Job, die, eventually, run_ranks
from support.layouts import mesh
from support.steps import debris_in, steps_in

ROWS = 3 * 512


def weights(step):
    return (torch.arange(ROWS * 256, dtype=torch.float32) + step).view(ROWS, -1)


def state_at(step):
    def sharded(whole):
        return distribute_tensor(whole, mesh(dist.get_world_size()), [Shard(0)], src_data_rank=None)

    return {"weights": sharded(weights(step)), "frozen": sharded(weights(0).double())}


def status(address):
    return control.status(Address.parse(address))


def kill(*addresses):
    for pid in [status(address).pid for address in addresses]:
        os.kill(pid, 9)


def crash(rank, addresses, store, lost, blocked):
    """Commit step 1 and hold up to 4. Then the `lost` nodes go, and the trainers."""
    client = Client("run", address=addresses[rank])
    for step in 1, 2, 3, 4:
        held = client.save(state_at(step), step=step, commit=step == 1).wait()
    dist.barrier()
    if rank == 0:
        if blocked:
            Path(store, "run", held.id).touch()
        kill(*lost)
    dist.barrier()
    die()


def resume(rank, addresses):
    with Client("run", address=addresses[rank]) as client:
        restored = client.restore(state := state_at(-1))
    assert torch.equal(state["weights"].full_tensor(), weights(restored.step))
    assert torch.equal(state["frozen"].full_tensor(), weights(0).double())
    return restored.step, restored.snapshot.committed, restored.notes


def addresses_of(daemons):
    return [daemon.address for daemon in daemons]


@pytest.mark.parametrize("count", range(2, 10))
def test_partners_are_pairs_on_different_hosts_and_one_ring_of_three(count):
    for hosts in itertools.product("abc", repeat=min(count, 6)):
        hosts = [*hosts, *"defg"][:count]
        keeper = partners(hosts)
        assert sorted(keeper) == list(range(count)) and all(keeper[node] != node for node in range(count))
        assert sum(keeper[keeper[node]] != node for node in range(count)) == 3 * (count % 2)
        if 2 * max(map(hosts.count, hosts)) <= count:
            assert all(hosts[keeper[node]] != hosts[node] for node in range(count)), hosts


def hold_and_close(rank, addresses):
    with Client("run", address=addresses[rank], compress=True, keep_last=1) as client:
        sent = []
        for step in 1, 2, 3, 4:
            client.save(state_at(step), step=step, commit=step == 1).wait()
            dist.barrier()
            sent.append((now := status(addresses[rank])).sent_bytes)
            dist.barrier()
        return sent, [(list(each.ranks), len(each.copies)) for each in now.holds]


def test_each_node_keeps_a_copy_for_another_and_gets_only_what_has_changed(store, serve):
    daemons = [serve(store) for _ in range(3)]
    assert not tcp_listeners(daemons[0])
    part = weights(0).nbytes // 3
    results = run_ranks(hold_and_close, 3, addresses_of(daemons))
    assert results == [([0, 3 * part, 4 * part, 5 * part], [([rank], 1)]) for rank in range(3)]
    assert steps_in(store) == [4] and not debris_in(store)
    assert torch.equal(load("run", store=store)["weights"], weights(4))
    eventually(lambda: not any(tcp_listeners(each) or each.status().held_bytes for each in daemons))
    eventually(lambda: not any(name.startswith("node-") for _, _, names in os.walk(store) for name in names))


@pytest.mark.parametrize("lost", [0, 1])
def test_a_partner_commits_for_a_lost_node(store, serve, lost):
    daemons = [serve(store) for _ in range(2)]
    run_ranks(crash, 4, sorted(addresses_of(daemons) * 2), store, [daemons[lost].address], False)
    eventually(lambda: steps_in(store) == [1, 4])
    assert torch.equal(load("run", store=store)["weights"], weights(4))


def test_a_job_that_lost_a_node_resumes_from_the_others_at_any_size_and_place(store, serve):
    old, new = [serve(store) for _ in range(3)], serve(store)
    run_ranks(crash, 3, addresses_of(old), store, [old[0].address], True)
    for daemons in [new, old[2], old[1]], [old[1], old[1]], [new, new]:
        assert run_ranks(resume, len(daemons), addresses_of(daemons))[0][:2] == (4, False)
    assert steps_in(store) == [1] and new.status().fetched_bytes == 0


def open_and_dawdle(rank, addresses, then):
    """Rank 0's node is new. Returns how many times the size of a part has come to this one meanwhile."""
    part, before = 3 * weights(0).nbytes // 2, status(addresses[rank]).received_bytes
    with Client("run", address=addresses[rank]) as client:
        eventually(lambda: (new := status(addresses[0])).received_bytes >= part and new.busy_bytes >= part)
        dist.barrier()
        if then == "save":
            client.save(state_at(5), step=5).wait()
        elif then == "close":
            client.close()
        else:
            assert client.restore(state := state_at(-1), then).step == (then or 4)
            assert torch.equal(state["weights"].full_tensor(), weights(then or 4))
        eventually(lambda: not status(addresses[rank]).busy_bytes)
        return (status(addresses[rank]).received_bytes - before) / part


@pytest.mark.parametrize(
    "then", [None, *(pytest.param(each, marks=pytest.mark.nodes) for each in (1, "save", "close"))]
)
def test_a_new_node_fetches_its_part_as_the_job_opens_and_frees_it_whatever_follows(store, serve, then):
    """`then` is the ref of a restore, or another call."""
    old = [serve(store) for _ in range(2)]
    run_ranks(crash, 2, addresses_of(old), store, [old[0].address], True)
    assert run_ranks(open_and_dawdle, 2, [serve(store).address, old[1].address], then) == [1, 0]


def test_with_both_partners_lost_it_resumes_from_the_commit_and_says_why(store, serve):
    old, new = [serve(store) for _ in range(4)], serve(store)
    run_ranks(crash, 4, addresses_of(old), store, addresses_of(old[1::2]), False)
    step, committed, notes = run_ranks(resume, 2, [old[0].address, new.address])[0]
    assert (step, committed) == (1, True) and "it was held at step 4, but no node has ranks 1, 3" in notes[0]
    for daemon in old:
        daemon.kill()
    assert "did not answer, so what they held is lost" in run_ranks(resume, 2, [new.address] * 2)[0][2][0]


def test_a_hold_of_one_node_is_restored_on_several(store, serve):
    old, new = serve(store), serve(store)
    run_ranks(crash, 2, [old.address] * 2, store, [], True)
    assert run_ranks(resume, 2, [new.address, old.address])[0][:2] == (4, False)


def with_a_frozen_partner(rank, addresses):
    with Client("run", address=addresses[rank], timeout=SHORT) as client:
        client.save(state_at(1), step=1, commit=False).wait()
        dist.barrier()
        if rank == 0:
            with (
                frozen(status(addresses[1]).pid),
                pytest.raises(SaveError, match=r"not held: .*the daemon on .*127\.0"),
            ):
                client.save(state_at(2), step=2, commit=False).wait()
        dist.barrier()
        if rank == 1:
            with pytest.raises(SaveError):
                client.save(state_at(2), step=2, commit=False).wait()
        client.save(state_at(3), step=3).wait()
        client.save(state_at(4), step=4, commit=False).wait()


def test_a_frozen_partner_fails_the_hold_by_name_and_the_job_goes_on(store, serve):
    run_ranks(with_a_frozen_partner, 2, [serve(store).address for _ in range(2)])
    assert steps_in(store) == [3, 4]


def through_a_drain(rank, addresses, store):
    with Client("run", address=addresses[rank]) as client:
        client.save(state_at(1), step=1, commit=False).wait()
        dist.barrier()
        if rank == 1:
            control.stop(Address.parse(addresses[1]), PATIENCE)
            assert steps_in(store) == [1]
            Path(store, "stopped").touch()
        eventually(Path(store, "started").exists)
        time.sleep(2.5 * rank)  # rank 0's hold waits for the new card, and must not blame the daemon that has gone
        client.save(state_at(2), step=2, commit=False).wait()
        dist.barrier()
        # Rank 0 is a hold ahead, and its copy goes with the daemon that took it.
        if rank == 0:
            pending = client.save(state_at(3), step=3, commit=False)
            eventually(lambda: status(addresses[0]).sent_bytes == 7 * weights(0).nbytes // 2)
            kill(addresses[1])
            Path(store, "killed").touch()
        eventually(Path(store, "restarted").exists)
        with pytest.raises(SaveError, match=r"restarted after it had taken|the daemon on"):
            (client.save(state_at(3), step=3, commit=False) if rank else pending).wait()
        dist.barrier()
        client.save(state_at(4), step=4, commit=False)


def test_a_drain_of_one_node_commits_and_a_new_daemon_joins_in_without_passing_for_the_old(store, serve):
    with Job(through_a_drain, 2, [serve(store, name=name).address for name in "ab"], store) as job:
        for awaited, answer in ("stopped", "started"), ("killed", "restarted"):
            path = Path(store, awaited)
            eventually(lambda path=path: path.exists() or not all(each.is_alive() for each in job.processes))
            serve(store, name="b")
            Path(store, answer).touch()
        job.results()
    assert steps_in(store) == [1, 4]


def disagree(rank, addresses, store):
    own = {f"stage{rank}": {f"{rank}.{n}": torch.zeros(1) for n in range(300)}}  # a table that is sent only once
    with Client("run", address=addresses[rank], timeout=10 * PATIENCE) as client:
        # Before the daemons have met, and after.
        for step, committer in (1, 1), (3, 0), (5, 1):
            with pytest.raises(SaveError, match="the ranks disagree on whether to commit"):
                client.save(state_at(step), step=step, commit=rank == committer).wait()
            client.save(state_at(step + 1) | own, step=step + 1, commit=False).wait()
        poisoned = torch.nn.Linear(1, 1)
        poisoned.bias.data.fill_(torch.nan)
        assert not client.save({"model": poisoned}, step=7).wait().healthy
        assert steps_in(store) == [6, 7]


def test_nodes_that_disagree_on_commit_fail_at_once_and_a_commit_with_nan_comes_after_the_last_hold(store, serve):
    run_ranks(disagree, 2, [serve(store).address for _ in range(2)], store)
    assert torch.equal(load("run@6", store=store, rank=0)["weights"], weights(6))


def lose_the_daemons(rank, addresses, lost):
    client = Client("run", address=addresses[rank], timeout=4 * SHORT)
    client.save(state_at(1), step=1, commit=False).wait()
    dist.barrier()
    if rank == 0:
        kill(*lost)
    dist.barrier()
    die()


@pytest.mark.nodes
def test_the_others_give_up_a_hold_that_has_lost_both_partners_and_can_be_stopped(store, serve):
    daemons = [serve(store) for _ in range(4)]
    run_ranks(lose_the_daemons, 4, addresses_of(daemons), addresses_of(daemons[1::2]))
    for daemon in daemons[::2]:
        control.stop(Address.parse(daemon.address), PATIENCE)
        assert "none that answers has that of rank 1" in events(daemon, "failed")[0]["reason"]
    assert not steps_in(store)
