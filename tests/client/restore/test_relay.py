"""Reading once for several nodes. A node is a daemon."""

import contextlib
import itertools
import os
import signal
import socket
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from ckptd import DamageError, RankError
from ckptd.reading.catalog import find
from ckptd.reading.spans import Span
from ckptd_client import Client
from ckptd_client.job.ranks import Ranks
from ckptd_client.restore import relay
from ckptd_client.restore.match.findings import Options
from ckptd_client.restore.restoration import Restoration
from ckptd_client.runtime import _torch, gloo
from support import gpu
from support.daemons import stop_daemons
from support.jobs import PATIENCE, SHORT, Job, die, eventually, run_ranks
from support.layouts import mesh

MB = 1 << 20
SIZE = 40 * MB


def weights(step, size=SIZE):
    return (torch.arange(size // 4, dtype=torch.int32) + step).view(-1, 1024)


def save_alone(store, steps=(1,), size=SIZE, **options):
    with Client("run", store=store, **options) as client:
        ids = [client.save({"weights": weights(step, size)}, step=step).wait().id for step in steps]
    stop_daemons(store)
    return ids


def nodes(serve, store, count):
    return [serve(store).address for _ in range(count)]


def sent(proxy):
    """The bytes of shards, since the last call."""
    total = sum(request.served for request in proxy.requests("GET", r"/c\.\d+$"))
    proxy.log.clear()
    return total


def count_fetches():
    """The bytes of each read that this rank makes from the store from now on."""
    fetch, sizes = Span.fetch, []
    Span.fetch = lambda span, *arguments: sizes.append(span.nbytes) or fetch(span, *arguments)
    return sizes


def patient(silence=PATIENCE):
    """On a busy machine, connecting and passing on may take any time."""
    relay._CONNECT, relay._TRIAL, relay._SILENCE = PATIENCE, PATIENCE, silence


def on_send(count, act):
    """Have `act(data)` replace the chunks that this rank sends, from the `count`th on."""
    send, counter = gloo.Pair.send, itertools.count(1)

    def faulty(pair, data, tag, patience):
        return send(pair, act(data) if len(data) > MB and next(counter) >= count else data, tag, patience)

    gloo.Pair.send = faulty


def restore(rank, addresses, size=SIZE, **options):
    with Client("run", address=addresses[rank], **options) as client:
        restored = client.restore(state := {"weights": torch.zeros_like(weights(0, size))})
    assert torch.equal(state["weights"], weights(restored.step, size))
    return restored.step


def ddp(rank, addresses, save):
    patient()
    relay._WINDOW = 2  # as in a state with far more chunks than a rank has in hand
    model = torch.nn.ParameterList(weights(index, 4 * MB).float() for index in range(12))
    expected = [parameter.detach().clone() for parameter in model]
    state = {"model": torch.nn.parallel.DistributedDataParallel(model), "own": torch.full((9,), rank + 0.5)}
    with Client("run", address=addresses[rank]) as client:
        if save:
            return client.save(state, step=1).wait().step
        for tensor in *model, state["own"]:
            tensor.detach().zero_()
        client.restore(state)
    assert all(map(torch.equal, model, expected)) and state["own"].unique().tolist() == [rank + 0.5]
    # The user's groups are as they would have been, and nothing of the ring is left.
    assert dist.new_group().group_name == "1"
    dist.all_reduce(total := torch.ones(1))
    assert not [thread for thread in threading.enumerate() if thread.name == "ckptd-connect"]
    return int(total)


@pytest.mark.nodes
def test_ddp_on_four_nodes_takes_the_state_from_the_store_once_and_none_that_a_node_holds(s3_url, s3_proxy, serve):
    old, new = nodes(serve, s3_url, 2), nodes(serve, s3_url, 4)
    run_ranks(ddp, 4, sorted(old * 2), True)
    assert run_ranks(ddp, 4, new, False) == [4] * 4
    assert 48 * MB <= sent(s3_proxy) <= 1.1 * 48 * MB
    # Two ranks a node.
    run_ranks(ddp, 4, sorted(new[:2] * 2), False)
    assert 48 * MB <= sent(s3_proxy) <= 1.1 * 48 * MB
    # Each of these nodes holds the half that it saved.
    run_ranks(ddp_from_memory, 4, old * 2)
    assert sent(s3_proxy) == 0


def ddp_from_memory(rank, addresses):
    relay._LEAST = 16 * MB
    ddp(rank, addresses, False)


def hsdp(rank, addresses):
    patient()
    relay._LEAST = 16 * MB
    double, fetched = gpu.install(), count_fetches()
    live = distribute_tensor(torch.zeros_like(weights(0)), mesh(2, 2), [Replicate(), Shard(0)], src_data_rank=None)
    with Client("run", address=addresses[rank // 2]) as client:
        client.restore(state := {"weights": live})
    assert double.most_in_flight and not double.faults
    assert torch.equal(state["weights"].to_local(), weights(1).chunk(2)[rank % 2])
    return sum(fetched)


def test_resharding_a_compressed_snapshot_onto_hsdp_on_gpus_reads_it_once_in_even_shares(store, serve):
    save_alone(store, compress=True)
    fetched = run_ranks(hsdp, 4, nodes(serve, store, 2))
    assert sum(fetched) == SIZE and max(fetched) - min(fetched) <= 4 * MB


def never_connecting(rank, addresses):
    def shards(step):
        whole = torch.cat([weights(step), weights(step + 1)])
        return {"weights": distribute_tensor(whole, mesh(2), [Shard(0)], src_data_rank=None)}

    met = []
    relay.Relay._connect = lambda _: met.append(True)
    assert restore(rank, addresses[:1] * 2) == 1, "one node"
    with Client("run", address=addresses[rank]) as client:
        client.save({"weights": weights(2, 24 * MB)}, step=2).wait()
    assert restore(rank, addresses[::-1], 24 * MB) == 2, "a small state"
    with Client("run", address=addresses[rank]) as client:
        client.save({"weights": weights(3)}, step=3).wait()
    assert restore(rank, addresses) == 3, "each node has it all in memory"
    with Client("run", address=addresses[rank]) as client:
        client.save(shards(4), step=4).wait()
    with Client("run", address=addresses[1 - rank]) as client:
        client.restore(state := shards(40))
    assert torch.equal(state["weights"].to_local(), weights(4 + rank)), "FSDP"
    return met


def test_ranks_do_not_connect_where_it_cannot_help(store, serve):
    save_alone(store)
    assert run_ranks(never_connecting, 2, nodes(serve, store, 2)) == [[], []]


def with_a_bad_link(rank, addresses, fault):
    def cut(data):
        raise RuntimeError("connection reset")

    if fault == "no interface":
        relay._CONNECT = 1
        os.environ["GLOO_SOCKET_IFNAME"] = "absent0" if rank == 1 else "lo"
    else:
        patient(1 if fault == "cut" else PATIENCE)
        if rank == 1:
            on_send(3, {"wrong bytes": lambda data: memoryview(bytearray(len(data) - 1)), "cut": cut}[fault])
    fetched = count_fetches()
    restore(rank, addresses)
    dist.barrier()
    return sum(fetched)


def test_what_a_peer_fails_to_pass_on_is_read_from_the_store(store, serve):
    save_alone(store)
    addresses = nodes(serve, store, 3)
    for fault in "no interface", "wrong bytes", "cut":
        with Job(with_a_bad_link, 3, addresses, fault) as job:
            assert sum(job.results()) > 1.3 * SIZE
            assert ("reading from the store" in job.output(0)) == (fault != "wrong bytes")


def on_trial(rank, addresses, slow):
    """The clock moves only by hand: by an hour for the ring's first chunk, and maybe by another for the store's."""
    patient(1 if slow == "ring" else PATIENCE)
    relay._TRIAL, relay._WINDOW, clock, judged = 0, 2, [0], threading.Event()
    relay.time = SimpleNamespace(monotonic=lambda: clock[0])
    race, holding, fetch, fail = relay.Relay._race, relay.Relay.holding, Span.fetch, relay.Relay._fail
    reasons, racing = [], threading.local()

    def timed_race(*arguments):
        clock[0], racing.seconds = 3600, 3600 * (slow == "store")
        race(*arguments)
        judged.set()

    def timed_fetch(*arguments):
        if hasattr(racing, "seconds"):
            clock[0] += racing.seconds
        return fetch(*arguments)

    if rank == 0:
        relay.Relay._race, Span.fetch = timed_race, timed_fetch
        relay.Relay.holding = lambda *arguments: judged.wait(PATIENCE) and holding(*arguments)
        relay.Relay._fail = lambda self, error: reasons.append(str(error)) or fail(self, error)
    restore(rank, addresses)
    return reasons[:1]


def test_a_ring_is_given_up_only_if_it_is_slower_than_the_store(store, serve):
    save_alone(store)
    addresses = nodes(serve, store, 2)
    assert "slower than the store" in run_ranks(on_trial, 2, addresses, "ring")[0][0]
    assert run_ranks(on_trial, 2, addresses, "store")[0] == ["the restore has ended"]


def past_damage(rank, addresses):
    patient()
    with Client("run", address=addresses[rank]) as client, pytest.raises(DamageError, match=r"c\.1 "):
        client.restore({"weights": weights(0)}, 3)
    return restore(rank, addresses)


def test_damage_that_one_node_meets_is_passed_over_by_all(store, serve):
    _, garbled, missing = (Path(store, "run", id, "rank-00000/int32") for id in save_alone(store, (1, 2, 3)))
    (missing / "c.1").unlink()
    (garbled / "c.2").write_bytes((garbled / "c.2").read_bytes()[:-8] + b"garbled!")
    assert run_ranks(past_damage, 2, nodes(serve, store, 2)) == [1, 1]


def with_a_lost_peer(rank, addresses, frozen):
    patient(1)
    if rank == 1:
        # On a busy machine the ring may fail before this rank fetches.
        relay.Relay._fetch = relay.Relay._fail = lambda *_: os.kill(os.getpid(), signal.SIGSTOP) if frozen else die()
    # Rank 1 may stop while it has the lock of the tests' rendezvous store, which is a file.
    with pytest.raises(RankError, match=r"(rank 1|rendezvous store,) did not reach the same point of restore"):
        restore(rank, addresses, timeout=SHORT)
    return True


@pytest.mark.parametrize("frozen", [False, True])
def test_a_peer_that_dies_or_freezes_is_named(store, serve, frozen):
    save_alone(store)
    with Job(with_a_lost_peer, 2, nodes(serve, store, 2), frozen) as job:
        eventually(lambda: not job.processes[0].is_alive())
        job.processes[1].kill()
        assert job.results() == [True, None]


def without_daemons(rank, store):
    """As a framework loads another run's snapshot, in a job that meets over TCP as torchrun's do."""
    patient()
    socket.gethostname = lambda: f"node-{rank}"
    listener = socket.create_server(("127.0.0.1", 0))  # torch's own would listen on every interface
    server = dist.TCPStore(*listener.getsockname(), is_master=True, master_listen_fd=listener.detach(), use_libuv=False)
    dist.broadcast_object_list(port := [server.port])
    client = dist.TCPStore("127.0.0.1", port[0])
    _torch.rendezvous_store = lambda: client
    fetched, state, (repository, snapshot) = count_fetches(), {"weights": None}, find("run", store)
    with contextlib.closing(Ranks(PATIENCE)) as ranks:
        Restoration(repository, ranks, (rank, 2), state, Options.of((), True, False)).attempt(snapshot, [])
    dist.barrier()
    assert torch.equal(state["weights"], weights(1))
    return sum(fetched)


def test_hosts_share_the_reading_without_daemons_too(store):
    save_alone(store)
    assert run_ranks(without_daemons, 2, store) == [SIZE // 2] * 2
