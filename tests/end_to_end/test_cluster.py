"""Jobs on S3 and on several nodes. A node here is a daemon with ranks of its own."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ckptd import SaveError, StoreError
from ckptd_client import Client, load
from support.daemons import frozen, stop_daemons
from support.jobs import SHORT, Job, die, eventually, run_ranks
from support.steps import debris_in, repository_of, resumed_step, state_at, steps_in, whole_steps


def test_a_refusal_or_a_missing_bucket_is_an_error_at_open_and_never_an_empty_run(s3_url, s3_proxy, s3_client):
    with pytest.raises(StoreError, match="the bucket does not exist"):
        Client("run", store="s3://no-such-bucket/store")
    assert "no-such-bucket" not in [bucket["Name"] for bucket in s3_client.list_buckets()["Buckets"]]

    with Client("warm-up", store=s3_url), Client("run", store=s3_url, timeout=SHORT) as client:
        client.save(state_at(1), step=1).wait()
        client.wait()
        for operation in ("LIST", "PUT"):
            s3_proxy.inject("error", operation, times=None, status=403, code="AccessDenied")
            with pytest.raises(StoreError, match=f"{s3_url}.*AccessDenied"):
                Client("run", store=s3_url)
            s3_proxy.heal()
        for status, code in ((403, "AccessDenied"), (503, "SlowDown")):
            s3_proxy.inject("error", "LIST", times=None, status=status, code=code)
            with pytest.raises(StoreError, match=code):
                client.restore(state_at(0))
            s3_proxy.heal()
        assert resumed_step(client) == 1
    assert len(repository_of(s3_url).launches("run")) == 1


def test_training_goes_on_while_s3_throttles_and_every_save_arrives(s3_url, s3_proxy, s3_bucket):
    with Client("run", store=s3_url, keep_last=2) as client:
        throttle = s3_proxy.inject("error", times=None)
        saves = [client.save(state_at(step), step=step) for step in (1, 2)]
        saves[-1].wait_staged()
        eventually(lambda: throttle.hits > 20)
        assert not any(save.done() for save in saves)

        s3_proxy.heal()
        commit = r"-0000\d\d/zarr\.json"
        faults = [
            s3_proxy.inject(kind, operation, key, **options)
            for operation, key in (("LIST", ""), ("PUT", r"c\.0"), ("PUT", commit), ("GET", commit), ("DELETE", ""))
            for kind, options in (
                ("error", {}),
                ("error", {"status": 400, "code": "ExpiredToken"}),
                ("reset", {}),
                ("lose_reply", {}),
            )
        ]
        saves += [client.save(state_at(step), step=step) for step in (3, 4)]
    assert [save.wait().step for save in saves] == [1, 2, 3, 4]
    assert all(fault.hits for fault in faults)
    assert (whole_steps(s3_url), debris_in(s3_url)) == ([3, 4], [])
    assert not s3_bucket.client.list_multipart_uploads(Bucket=s3_bucket.name).get("Uploads")


def test_a_store_that_stalls_fails_the_save_within_the_timeout_and_then_works_again(s3_url, s3_proxy):
    with Client("warm-up", store=s3_url), Client("run", store=s3_url, timeout=SHORT) as client:
        s3_proxy.inject("stall", "PUT", r"-000001/.*c\.0", times=None)
        with pytest.raises(SaveError, match=f"for {SHORT} s: the writes of rank 0 to {s3_url}/run did not finish"):
            client.save(state_at(1), step=1).wait()
        s3_proxy.heal()
        client.save(state_at(2), step=2)
    assert (whole_steps(s3_url), debris_in(s3_url)) == ([2], [])


def shared_weights(seed):
    return torch.rand(6 << 20, generator=torch.Generator().manual_seed(seed))


def restore_shared(rank, store):
    with Client("run", store=store) as client:
        client.restore(state := {"weights": torch.zeros(1)})
    assert torch.equal(state["weights"], shared_weights(0))


def test_a_node_fetches_each_byte_once_however_many_ranks_want_it(s3_url, s3_proxy, monkeypatch):
    monkeypatch.setenv("CKPTD_BUDGET", "16MiB")  # less than the snapshot
    with Client("run", store=s3_url) as client:
        client.save({"weights": shared_weights(0)}, step=1)
    stop_daemons(s3_url)
    s3_proxy.log.clear()
    run_ranks(restore_shared, 3, s3_url)
    downloaded = sum(request.served for request in s3_proxy.requests("GET", r"/c\.\d+$"))
    assert shared_weights(0).nbytes <= downloaded < 1.01 * shared_weights(0).nbytes
    assert len(s3_proxy.requests("GET", "rank-00000/zarr.json")) == 1


def on_two_nodes(rank, store, addresses):
    with Client("run", address=addresses[rank // 2], keep_last=1) as client:
        assert resumed_step(client) is None
        # The first node may commit and prune all of these before the second has looked.
        saves = [client.save(state_at(step, rank), step=step) for step in range(1, 7)]
        assert [save.wait().step for save in saves] == [1, 2, 3, 4, 5, 6]
        with pytest.raises(SaveError, match="ranks 0, 1 saved step 7; rank 2 saved step 8"):
            client.save(state_at(7, rank), step=7 + rank // 2).wait()
    dist.barrier()
    with Client("run", address=addresses[rank % 2], keep_last=1) as client:
        assert resumed_step(client, rank=rank) == 6
        return client.save(state_at(9, rank), step=9).wait().id


@pytest.mark.parametrize("kind", ["store", "s3_url"])
def test_two_nodes_commit_one_snapshot_and_ranks_may_change_nodes(request, serve, kind):
    store = request.getfixturevalue(kind)
    ids = run_ranks(on_two_nodes, 3, store, [serve(store).address for _ in range(2)])
    assert repository_of(store).ids("run") == ids[:1] == ids[1:2] == ids[2:]
    assert whole_steps(store) == [9]
    assert repository_of(store).store.walk("run/.failures") == {}


def with_a_failing_node(rank, store, addresses, pids):
    with Client("run", address=addresses[rank]) as client:
        client.save(state_at(1, rank), step=1).wait()
        client.wait()
        # Rank 1's node cannot write: a file stands where its part's folder belongs.
        if rank == 1:
            folder = Path(store, "run", id_of_save(store, 2))
            folder.mkdir()
            (folder / "rank-00001").touch()
        dist.barrier()
        with pytest.raises(SaveError, match=r"rank 1: cannot write .*Not a directory"):
            client.save(state_at(2, rank), step=2).wait()
        client.save(state_at(3, rank), step=3).wait()

    dist.barrier()
    with Client("run", address=addresses[rank], timeout=SHORT) as client:
        if rank == 1:
            with frozen(pids[1]):
                dist.barrier()
                dist.barrier()
        else:
            dist.barrier()
            with pytest.raises(SaveError, match="no part came from rank 1, or its node is down"):
                client.save(state_at(4), step=4).wait()
            dist.barrier()
        if rank == 1:
            with pytest.raises(SaveError, match="no part came from rank 1"):
                client.save(state_at(4, rank), step=4).wait()

    with Client("run", address=addresses[rank]) as client:
        # Rank 0's daemon is killed with rank 0's part in hand. Rank 1 hears of it without waiting for its timeout.
        if rank == 0:
            pending = client.save(state_at(5), step=5)
            pending.wait_staged()
            os.kill(pids[0], signal.SIGKILL)
            with pytest.raises(SaveError, match="went away"):
                pending.wait()
        dist.barrier()
        if rank == 1:
            with pytest.raises(SaveError, match="rank 0 lost its daemon"):
                client.save(state_at(5, rank), step=5).wait()

    with Client("run", address=addresses[rank + 1]) as client:
        assert resumed_step(client, rank=rank) == 3
        client.save(state_at(6, rank), step=6).wait()
        if rank == 1:
            die()
        with pytest.raises(SaveError, match="rank 1 exited before it had saved its part"):
            client.save(state_at(7), step=7).wait()
    return True


def id_of_save(store, count):
    return f"{repository_of(store).launches('run')[-1]}-{count:06d}"


def test_a_failed_slow_or_killed_node_is_named_and_nothing_partial_is_committed(store, serve):
    nodes = [serve(store) for _ in range(3)]
    addresses, pids = [node.address for node in nodes], [node.process.pid for node in nodes]
    assert run_ranks(with_a_failing_node, 2, store, addresses, pids) == [True, None]
    assert whole_steps(store) == [1, 3, 6]
    assert [id[-6:] for id in debris_in(store)] == ["000002"], "only the folder with the foreign file stays"


def with_unshared_stores(rank, stores):
    dist.barrier()
    with pytest.raises(StoreError, match=r"is not the one that rank 0 opened.* shared file system, or a URL like"):
        Client("run", store=stores[rank], timeout=SHORT)


def test_nodes_that_do_not_share_the_store_are_refused_at_open(tmp_path, serve):
    stores = [str(tmp_path / name) for name in "ab"]
    daemons = [serve(store) for store in stores]
    run_ranks(with_unshared_stores, 2, stores)
    assert os.listdir(stores[1]) == []
    with pytest.raises(StoreError, match="Both must see the same store"):
        Client("run", store=stores[1], address=daemons[0].address)


def choose_while_another_job_commits(rank, store):
    with Client("run", store=store) as client:
        steps = [resumed_step(client)]
        while len(set(steps)) < 5:
            steps.append(resumed_step(client))
    return steps


def save_until_killed(rank, store):
    with Client("run", store=store, keep_last=3) as client:
        for step in range(1, 10**6):
            client.save(state_at(step), step=step).wait()


def test_all_ranks_choose_the_same_snapshot_while_new_ones_appear(store):
    with Job(save_until_killed, None, store):
        eventually(lambda: Path(store).exists() and steps_in(store))
        first, second = run_ranks(choose_while_another_job_commits, 2, store)
    assert first == second == sorted(first)


ELASTIC = """
import os, sys, torch, torch.distributed as dist
from ckptd.connection import control
from ckptd_client import Client

# gloo would meet the dead workers' addresses in torchrun's store, so the job's own group has a prefix.
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
store, rank, size = next(dist.rendezvous("env://"))
dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=size)
state = {"total": torch.zeros(1 << 16)}
with Client("run", store=sys.argv[1]) as client:
    resumed = client.restore(state)
    assert (resumed and resumed.step) == {"0": None, "1": 3}[attempt]
    for step in range(resumed.step if resumed else 0, 6):
        dist.all_reduce(update := torch.full((1 << 16,), step + rank + 0.0))
        state["total"] += update
        client.save(state, step=step + 1).wait_staged()
        dist.barrier()
        if (attempt, step + 1, rank) == ("0", 3, 1):
            os.kill(os.getpid(), 9)
    if rank == 0:
        print(control.status(*control.running(sys.argv[1])).cached_bytes)
dist.destroy_process_group()
"""


def test_torchrun_restarts_a_job_that_lost_a_worker_and_it_resumes_from_memory(tmp_path, store):
    (script := tmp_path / "train.py").write_text(ELASTIC)
    options = ["--nproc-per-node=2", "--max-restarts=1", "--local-addr=127.0.0.1"]
    options += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, script, store]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert steps_in(store) == [1, 2, 3, 4, 5, 6]
    assert len(repository_of(store).launches("run")) == 2
    assert load("run", store=store)["total"].unique().tolist() == [36]
    assert int(ended.stdout.split()[-1]) >= 2 * 4 << 16
