"""Holds in a job of one node."""

import contextlib
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch
from torch import nn

from ckptd import DamageError, SaveError, UsageError
from ckptd.connection import control
from ckptd.ipc.addresses import Address
from ckptd.repository import removal
from ckptd_client import Client, load
from ckptd_client.job.holds import offered
from ckptd_client.restore import choose
from support.cli import ckptd
from support.daemons import daemon_of, events, tcp_listeners
from support.jobs import PATIENCE, die, eventually, run_ranks
from support.steps import assert_at, debris_in, repository_of, resumed_step, state_at, steps_in, whole_steps

MB = 1 << 20


def hold(client, step, **options):
    return client.save(state_at(step, **options), step=step, commit=False)


def large(step, size=4 * MB):
    return {"weights": torch.arange(size // 4, dtype=torch.int32) + step}


def assert_large(client, step, size=4 * MB):
    restored = client.restore(state := large(-1, size))
    assert restored.step == step and torch.equal(state["weights"], large(step, size)["weights"])
    return restored


@contextlib.contextmanager
def unwritable(store, id, run="run"):
    """Nothing of that snapshot can be stored while a file has its folder's name."""
    (path := Path(store, run, id)).touch()
    yield
    path.unlink(missing_ok=True)


def test_holds_stay_out_of_the_store_until_close_commits_the_newest(store, serve):
    daemon = serve(store)
    with Client("run", store=store, keep_last=1, compress=True) as client:
        assert client.save(state_at(1), step=1).wait().committed
        for step in 2, 3, 4:
            pending = hold(client, step)
        held = pending.wait()
        assert not held.committed and held.healthy and "held" in repr(pending)
        assert steps_in(store) == [1] and not debris_in(store) and not tcp_listeners(daemon)
        assert [(each.id, each.step, each.ranks) for each in daemon.status().holds] == [(held.id, 4, [0])]
        assert re.search(rf"held +run@{held.id} step 4, .* rank 0, .* in memory", ckptd("status", store=store).out)
        assert not client.restore(state_at(-1)).snapshot.committed
        assert [resumed_step(client, ref) for ref in (None, "latest", 4, held, 1)] == [4, 4, 4, 4, 1]
        client.report(4, {"score": 0.5})
    assert whole_steps(store) == [4]
    (snapshot,) = repository_of(store).history("run").snapshots
    assert (snapshot.id, snapshot.created, snapshot.metrics) == (held.id, held.created, {"score": 0.5})
    eventually(lambda: not daemon.status().held_bytes)
    assert {("committed", 1), ("held", 2), ("committed", 4)} <= {
        (each["event"], each["step"]) for each in events(daemon, "held", "committed")
    }


def test_a_commit_replaces_the_holds_before_it_and_shares_shards_across_them(store, serve):
    daemon = serve(store)
    with Client("run", store=store) as client:
        for step in range(1, 10):
            snapshot = client.save(large(0), step=step, commit=step % 3 == 0).wait()
        status = daemon.status()
    assert not status.holds and not status.held_bytes and status.held == 6
    assert steps_in(store) == [3, 6, 9] and snapshot.commit.unbroken_since == 3
    assert status.reused_bytes * 2 == status.written_bytes


def test_a_hold_with_nan_displaces_no_healthy_one(store, serve):
    serve(store)
    with Client("run", store=store) as client:
        hold(client, 1)
        assert not any(hold(client, step, nan=True).wait().healthy for step in (2, 3))
        restored = client.restore(state := state_at(-1))
        assert_at(state, 1)
        assert re.fullmatch(r"passed over run@.*3: unhealthy: NaN in model/bias", restored.notes[0])
    assert whole_steps(store) == [1]


def test_the_last_healthy_hold_is_committed_ahead_of_a_commit_with_nan(store, serve):
    daemon = serve(store)
    with Client("run", store=store, keep_last=1) as client:
        client.save(state_at(1), step=1)
        hold(client, 2)
        hold(client, 3, nan=True)
        assert not client.save(state_at(4, nan=True), step=4).wait().healthy
    assert whole_steps(store) == [2, 4] and not daemon.status().held_bytes
    with Client("other", store=store) as client, unwritable(store, hold(client, 1).wait().id, "other"):
        assert client.save(state_at(2, nan=True), step=2).wait().committed
        assert resumed_step(client) == 1
    control.stop(Address.parse(daemon.address), PATIENCE)


def test_a_frozen_tensor_that_turns_nan_after_a_hold_is_not_tolerated(store, serve):
    serve(store)
    model = nn.Linear(2, 2).requires_grad_(False)
    for commit in False, True:
        with Client(f"run-{commit}", store=store) as client:
            model.bias.fill_(0)
            model.weight.fill_(float("nan"))
            assert client.save({"model": model}, step=1, commit=False).wait().healthy
            model.bias.fill_(float("nan"))
            assert client.save({"model": model}, step=2, commit=commit).wait().commit.nan == ["model/bias"]


def hold_and_die(rank, store, last):
    client = Client("run", store=store)
    for step in range(1, last + 1):
        pending = client.save(state_at(step, rank), step=step, commit=False)
    pending.wait_staged()
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    die()


def test_the_death_of_the_trainers_commits_the_newest_hold(store):
    run_ranks(hold_and_die, 2, store, 3)
    eventually(lambda: daemon_of(store).commits)
    assert whole_steps(store) == [3]
    with Client("run", store=store) as client:
        assert client.restore({"model": state_at(-1)["model"]}).snapshot.committed
    removal.remove(repository_of(store), "run", *repository_of(store).ids("run"))
    with Client("run", store=store) as client:
        assert client.restore(state_at(-1)) is None, "a deleted snapshot does not come back from memory"


def test_a_restart_does_not_need_that_commit(store, serve):
    daemon = serve(store)
    client = Client("run", store=store)
    with unwritable(store, hold(client, 1).wait().id):
        with pytest.raises(ZeroDivisionError) as crash, client:
            raise ZeroDivisionError
        assert not hasattr(crash.value, "__notes__")
        eventually(lambda: events(daemon, "failed"))
        with Client("run", store=store) as restarted:
            assert resumed_step(restarted) == 1
            hold(restarted, 2)
    assert whole_steps(store) == [2]
    eventually(lambda: not daemon.status().held_bytes)


@pytest.mark.parametrize("how", ["stop", "SIGTERM"])
def test_a_drain_commits_the_newest_hold(store, serve, how):
    daemon = serve(store)
    client = Client("run", store=store)
    hold(client, 1).wait()
    if how == "stop":
        control.stop(Address.parse(daemon.address), PATIENCE)
        assert whole_steps(store) == [1]
        client.close()
    else:
        daemon.process.send_signal(signal.SIGTERM)
        eventually(lambda: events(daemon, "draining"))
        hold(client, 2)
        client.close()
        assert whole_steps(store) == [2]
    assert daemon.process.wait(PATIENCE) == 0


def test_close_raises_if_the_hold_cannot_be_committed(store, serve):
    daemon = serve(store)
    client = Client("run", store=store)
    with unwritable(store, hold(client, 1).wait().id), pytest.raises(SaveError, match=r"hold of step 1 .*cannot write"):
        client.close()
    client = Client("other", store=store)
    hold(client, 2).wait()
    daemon.kill()
    with pytest.raises(SaveError, match=r"hold of step 2 .* the daemon that held it was lost"):
        client.close()


def test_the_first_hold_names_a_budget_that_is_enough_and_commits_go_on(store, serve):
    with Client("run", address=serve(store, "--budget", "6MiB").address) as client:
        with pytest.raises(SaveError, match=r"not held: .* needs a budget of ([\d.]+ MiB)") as refusal:
            client.save(large(1), step=1, commit=False)
        client.save(large(2), step=2)
    needed = re.search(r"budget of ([\d.]+) MiB", str(refusal.value))[1]
    daemon = serve(store, "--budget", f"{needed}MiB")
    with Client("run", address=daemon.address) as client:
        for step in range(3, 12):
            client.save(large(step), step=step, commit=step % 4 == 0)
            assert (status := daemon.status()).slot_bytes <= status.budget_bytes
        assert_large(client, 11)
    assert steps_in(store) == [2, 4, 8, 11]


def test_a_hold_that_was_refused_takes_no_room_from_another_job(store, serve):
    serve(store, "--budget", "6MiB")
    with Client("run", store=store) as small, Client("large", store=store) as greedy:
        hold(small, 1).wait()
        with pytest.raises(SaveError, match="needs a budget"):
            greedy.save(large(1), step=1, commit=False).wait()
        hold(small, 2).wait()


def test_holds_that_do_not_fit_go_to_scratch_and_outlive_the_daemon(store, serve, tmp_path):
    def stored():
        with contextlib.suppress(FileNotFoundError):
            return sum(path.stat().st_size for path in scratch.rglob("*") if path.is_file())
        return float("inf")

    scratch, options = tmp_path / "scratch", ("--budget", "2MiB", "--scratch", str(tmp_path / "scratch"))
    daemon = serve(store, *options, name="one")
    client = Client("run", address=daemon.address)
    for step in 1, 2, 3:
        held = client.save(large(step), step=step, commit=False).wait()
    assert (daemon.status().held_bytes, daemon.status().scratch_bytes) == (0, 4 * MB)
    eventually(lambda: stored() < 5 * MB)
    with unwritable(store, held.id):
        daemon.kill()
        daemon = serve(store, *options, name="one")
        with Client("run", address=daemon.address) as restarted:
            assert not assert_large(restarted, 3).snapshot.committed
        daemon.kill()
    daemon = serve(store, *options, name="one")
    client.close()
    assert torch.equal(load("run@3", store=store)["weights"], large(3)["weights"])
    eventually(lambda: not list(scratch.rglob("*.json")))
    control.stop(Address.parse(daemon.address), PATIENCE)
    assert stored() == 0


def test_a_hold_that_has_rotted_is_passed_over_and_is_no_damage(store, serve, tmp_path):
    daemon = serve(store, "--budget", "2MiB", "--scratch", str(tmp_path / "scratch"))
    client = Client("run", store=store)
    client.save(large(1), step=1)
    client.save(large(2), step=2, commit=False).wait()
    for path in (tmp_path / "scratch").rglob("*"):
        if path.is_file() and not path.suffix:
            path.write_bytes(b"rot" + path.read_bytes()[3:])
    assert "no node gave a sound copy" in assert_large(client, 1).notes[0]
    assert not repository_of(store).found_damaged("run")
    with pytest.raises(SaveError, match=r"scratch does not match its digest|is held here"):
        client.close()
    assert steps_in(store) == [1] and daemon.status().failures == 1


def test_a_hold_that_is_replaced_under_a_restore_gives_way_to_the_next_and_not_to_the_commit(store, serve, monkeypatch):
    serve(store)
    with Client("run", store=store) as earlier, Client("run", store=store) as restarted:
        earlier.save(state_at(1), step=1).wait()
        hold(earlier, 2).wait()

        def overtaken(link):
            monkeypatch.setattr(choose, "offered", offered)
            found = offered(link)
            hold(earlier, 3).wait()
            return found

        monkeypatch.setattr(choose, "offered", overtaken)
        assert resumed_step(restarted) == 3


def test_the_store_rules_over_holds(store, serve):
    daemon = serve(store)
    zombie = Client("run", store=store)
    hold(zombie, 7).wait()
    with Client("run", address=serve(store).address) as later:
        later.save(state_at(1, nan=True), step=1)
    with pytest.raises(DamageError, match="none is whole and healthy"):
        zombie.restore(state_at(-1))
    eventually(lambda: not daemon.status().holds)
    with pytest.raises(SaveError, match="a later launch has committed"):
        hold(zombie, 8).wait()
    with pytest.raises(SaveError, match="a later launch has committed"):
        zombie.close()

    doomed = Client("doomed", address=daemon.address)
    hold(doomed, 1).wait()
    shutil.rmtree(Path(store, "doomed"))
    with Client("doomed", address=daemon.address) as fresh:
        assert fresh.restore(state_at(-1)) is None
    with pytest.raises(SaveError, match="has been deleted"):
        doomed.close()
    assert not repository_of(store).ids("doomed")


def test_holds_go_on_while_the_store_holds_up_a_commit(s3_url, s3_proxy, serve):
    serve(s3_url)
    with Client("run", store=s3_url) as client:
        hold(client, 1).wait()
        stall = s3_proxy.inject("stall", "PUT", r"/c\.0$", times=None)
        commit = client.save(state_at(2), step=2)
        eventually(lambda: stall.hits)
        for step in range(3, 8):
            hold(client, step).wait()
        assert not commit.done()
        s3_proxy.heal()
    assert whole_steps(s3_url) == [2, 7]


def disagree(rank, store):
    with Client("run", store=store) as client:
        with pytest.raises(SaveError, match="same value of commit"):
            client.save(state_at(1, rank), step=1, commit=rank == 0).wait()
        with pytest.raises(SaveError, match="rank 0 saved step 2; rank 1 saved step 3"):
            client.save(state_at(2, rank), step=2 + rank, commit=False).wait()
        with pytest.raises(UsageError, match="commit must be True or False"):
            client.save(state_at(3, rank), step=3, commit=None)
        client.save(state_at(4, rank), step=4, commit=False)
    with Client("solo", store=store, solo=True) as client:
        client.save(state_at(5), step=5, commit=False)
        return resumed_step(client)


def test_ranks_that_disagree_fail_that_save_alone(store):
    assert run_ranks(disagree, 2, store) == [5, 5]
    assert whole_steps(store) == [4] and steps_in(store, "solo") == [5]


def lose_the_daemon(rank, store):
    client = Client("run", store=store, timeout=10 * PATIENCE)
    client.save(state_at(1, rank), step=1, commit=False).wait()
    torch.distributed.barrier()
    if rank == 0:
        os.kill(daemon_of(store).pid, signal.SIGKILL)
    eventually(lambda: not client._open.link.attachment.is_alive())
    with pytest.raises(SaveError, match="the daemon that held it was lost"):
        client.close()


def test_several_ranks_hear_at_once_that_their_hold_went_with_the_daemon(store):
    run_ranks(lose_the_daemon, 2, store)
