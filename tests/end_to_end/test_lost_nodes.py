"""Jobs that hold at every step, and lose whole nodes. Every restore checks every byte."""

import contextlib
import itertools
import os
import sys
import time
from pathlib import Path
from unittest.mock import ANY

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from ckptd.format import keys
from ckptd.stores.local import LocalStore
from ckptd_client import Client, load
from support.daemons import frozen
from support.jobs import PATIENCE, SHORT, eventually
from support.nodes import Cluster, needs_links
from support.ports import free_port
from support.states import assert_same
from support.training import Resumed, Training, await_fuse, commits, instrument, partner_of, set_fuse, stalled_commits
from tests.soak.trainee import DEFERRED, is_whole


def held_at_three(cluster, nodes, **options):
    job = Training(cluster, nodes, **options)
    assert job.do("restore") is None
    assert [job.do("save", step, commit=step == 1) for step in (1, 2, 3)] == [True, False, False]
    return job


@pytest.mark.parametrize("namespaces", [True, pytest.param(False, marks=pytest.mark.nodes)])
def test_a_replacement_resumes_from_memory_and_the_partner_commits_the_lost_part(store, namespaces):
    with Cluster(store, namespaces=namespaces) as cluster:
        job = held_at_three(cluster, cluster.add(2, prepare=instrument), own=True)
        with stalled_commits(cluster):
            cluster.lose(job.nodes[0])
            job.kill()
            resumed = Training(cluster, [*cluster.add(), job.nodes[1]], own=True).do("restore")
            assert (resumed.step, resumed.committed, commits(store)) == (3, False, [1])
        eventually(lambda: commits(store) == [1, 3])
        assert is_whole(load("run", store=store, rank=0), (job.launch, 3))


@pytest.mark.nodes
@pytest.mark.parametrize(
    ("before", "lost", "after"),
    [
        ([0, 1, 2, 3], 1, [0, 2, 3]),
        ([0, 1, 2], 0, [2, 1]),
        ([0, 0, 1, 1], 1, [0]),
        ([0, 1, 2, 3], 3, [2, 4, 0, 1]),
        ([0, 1], 0, [4, 4, 1]),
        ([0, 1], 1, [4]),
    ],
    ids=["fewer", "a ring of three", "one left", "moved ranks", "more ranks", "none of the old"],
)
def test_it_resumes_on_any_nodes_and_holds_again(cluster, before, lost, after):
    nodes = {number: cluster.add(prepare=instrument)[0] for number in {*before, *after}}
    job = held_at_three(cluster, [nodes[number] for number in before], width=DEFERRED)
    with stalled_commits(cluster):
        cluster.lose(nodes[lost])
        job.kill()
        job = Training(cluster, [nodes[number] for number in after], width=DEFERRED)
        assert job.do("restore").step == 3
        job.do("save", 4)
    job.do("close")
    assert commits(cluster.store)[-1] == 4


@pytest.mark.nodes
@pytest.mark.parametrize("settings", [{"served": False}, {"scratch": True, "budget": "4MiB"}], ids=str)
def test_the_same_with_daemons_that_ranks_start_or_with_scratch(cluster, settings):
    job = held_at_three(cluster, cluster.add(2, **settings), width=DEFERRED)
    assert all(bool(node.status().scratch_bytes) == ("scratch" in settings) for node in job.nodes)
    cluster.lose(job.nodes[1])
    job.kill()
    assert Training(cluster, [job.nodes[0], *cluster.add(**settings)], width=DEFERRED).do("restore").step == 3


@pytest.mark.nodes
def test_scratch_outlives_every_daemon_and_one_node(cluster):
    settings = {"scratch": True, "budget": "4MiB", "prepare": instrument}
    job = held_at_three(cluster, cluster.add(2, **settings), width=DEFERRED)
    with stalled_commits(cluster):
        job.nodes[1].kill_daemon()
        cluster.lose(job.nodes[0])
        job.kill()
        job.nodes[1].serve(instrument)
        resumed = Training(cluster, [*cluster.add(**settings), job.nodes[1]], width=DEFERRED).do("restore")
        assert (resumed.step, resumed.committed) == (3, False)
    eventually(lambda: commits(cluster.store) == [1, 3])


@pytest.mark.nodes
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("count", "victim"), [(2, 0), (2, 1), (3, 2)], ids=["rank 0's node", "its partner", "a third node"]
)
def test_a_loss_at_every_phase_of_a_hold_leaves_the_newest_that_is_whole(cluster, count, victim):
    """Before the node's rank saves, once it has captured and staged, and then after each of its daemon's messages."""
    nodes, step, outcomes = cluster.add(count, prepare=instrument, scratch=True), 0, set()
    job = Training(cluster, nodes, own=True, keep_last=2)
    for phase in itertools.chain(["absent", "captured", "staged"], itertools.count(1)):
        job.do("save", step := step + 1)
        if isinstance(phase, int):
            set_fuse(nodes[victim], phase)
            job.tell("save", step + 1)
            if not await_fuse(nodes[victim], job):
                break
        else:
            job.ask("begin", step + 1, ranks=[r for r in range(count) if (r, phase) != (victim, "absent")])
            job.ask("stage", step + 1, ranks=range(count) if phase == "staged" else [])
        with stalled_commits(cluster):
            cluster.lose(nodes[victim])
            acknowledged = False in job.kill()
            (nodes[victim],) = cluster.add(prepare=instrument, scratch=True)
            earlier, job = job, Training(cluster, nodes, own=True, keep_last=2)
            resumed = job.do("restore")
        allowed = {step} if phase == "absent" else {step + 1} if acknowledged else {step, step + 1}
        assert resumed.step in allowed and resumed.launch == earlier.launch, phase
        outcomes.add(resumed.step - step)
        step = resumed.step
    assert phase > 10 and 0 in outcomes


@pytest.mark.nodes
def test_the_loss_of_both_partners_leaves_the_last_commit_and_a_note(cluster):
    job = held_at_three(cluster, cluster.add(4))
    cluster.lose(job.nodes[1], partner_of(job.nodes[1], job.nodes))
    job.kill()
    resumed = Training(cluster, cluster.nodes).do("restore")
    assert (resumed.step, resumed.committed) == (1, True)
    assert "held at step 3, but no node has ranks 1, " in resumed.notes and "did not answer" in resumed.notes


@pytest.mark.nodes
def test_one_node_of_each_pair_may_go(cluster):
    job = held_at_three(cluster, cluster.add(4, prepare=instrument))
    left = [job.nodes[1], partner_of(job.nodes[0], job.nodes)]
    assert left[0] is not left[1]
    with stalled_commits(cluster):
        cluster.lose(*set(job.nodes) - set(left))
        job.kill()
        assert Training(cluster, left).do("restore").step == 3
    eventually(lambda: commits(cluster.store) == [1, 3])


@pytest.mark.nodes
@needs_links
@pytest.mark.parametrize("count", [2, 4])
def test_a_restart_does_not_wait_out_a_node_that_has_fallen_silent(cluster, count):
    job = held_at_three(cluster, cluster.add(count, prepare=instrument), timeout=10 * PATIENCE)
    with stalled_commits(cluster):
        job.tell("save", 4, ranks=range(count - 1))
        cluster.lose(job.nodes[-1], silently=True)
        job.kill()
        assert Training(cluster, [*job.nodes[:-1], *cluster.add()], timeout=10 * PATIENCE).do("restore").step == 3
    eventually(lambda: commits(cluster.store) == [1, 3])


def stage_a_commit(job, step):
    job.do("begin", step, commit=True)
    job.do("stage", step)


@pytest.mark.nodes
@pytest.mark.parametrize(("count", "victim", "silently"), [(2, 0, False), (2, 1, True), (4, 3, False)])
def test_a_restart_does_not_wait_for_a_commit_that_a_lost_node_has_left_short(cluster, count, victim, silently):
    job = held_at_three(cluster, cluster.add(count, prepare=instrument), timeout=10 * PATIENCE)
    with stalled_commits(cluster):
        stage_a_commit(job, 4)
        cluster.lose(job.nodes[victim], silently=silently)
        job.kill()
        assert Training(cluster, cluster.nodes, timeout=10 * PATIENCE).do("restore").step == 3
    eventually(lambda: commits(cluster.store) == [1, 3])
    assert all("was lost" in node.events("failed")[0]["reason"] for node in cluster.nodes)


@pytest.mark.nodes
@pytest.mark.parametrize("victim", [0, 1])
def test_without_holds_it_waits_for_that_commit_but_not_for_the_whole_timeout(cluster, victim):
    job = Training(cluster, cluster.add(2, prepare=instrument), timeout=10 * PATIENCE)
    job.do("save", 1, commit=True)
    with stalled_commits(cluster):
        stage_a_commit(job, 2)
        cluster.lose(job.nodes[victim])
        job.kill()
    assert Training(cluster, cluster.nodes, timeout=10 * PATIENCE).do("restore").step == 1
    assert "nothing happened for 20 s" in cluster.nodes[0].events("failed")[0]["reason"]


def stall_records_too(folder):
    """As a saturated link does."""
    instrument(folder)
    publish = LocalStore.publish

    def stalling(store, key, data):
        while keys.FAILURES in key and (folder.parent / "stalled").exists():
            time.sleep(0.01)
        publish(store, key, data)

    LocalStore.publish = stalling


@pytest.mark.nodes
@pytest.mark.parametrize("left_out", [0, 1])
@pytest.mark.parametrize("killed", [True, False], ids=["its death is not yet on record", "its trainer lives on"])
def test_without_holds_a_silent_node_that_the_restart_has_left_out_is_awaited(cluster, left_out, killed):
    old = Training(cluster, cluster.add(2, prepare=stall_records_too), timeout=10 * PATIENCE)
    with stalled_commits(cluster):
        stage_a_commit(old, 1)
        for rank in range(2) if killed else [1 - left_out]:
            old.job.processes[rank].kill()
        job = Training(cluster, [old.nodes[1 - left_out]], timeout=10 * PATIENCE)
        job.tell("restore")
        time.sleep(SHORT)
    assert job.answers() == [Resumed(1, old.launch, True, ANY)]
    old.kill()


def test_a_restart_does_not_wait_for_a_commit_that_is_older_than_a_hold(cluster):
    job = held_at_three(cluster, cluster.add(2, prepare=instrument), timeout=10 * PATIENCE)
    with stalled_commits(cluster):
        stage_a_commit(job, 4)
        job.do("save", 5)
        job.kill()
        assert Training(cluster, job.nodes, timeout=10 * PATIENCE).do("restore").step == 5
    eventually(lambda: commits(cluster.store) == [1, 4, 5])


@pytest.mark.nodes
@pytest.mark.parametrize("held_since", [False, True], ids=["it is the newest", "the hold is out of reach"])
def test_a_restart_waits_for_a_slow_commit_if_that_is_the_best_that_it_can_have(cluster, held_since):
    job = held_at_three(cluster, cluster.add(4 if held_since else 2, prepare=instrument), timeout=10 * PATIENCE)
    away = [job.nodes[1], partner_of(job.nodes[1], job.nodes)] if held_since else []
    with stalled_commits(cluster), contextlib.ExitStack() as stack:
        stage_a_commit(job, 4)
        if held_since:
            job.do("save", 5)
        for node in away:
            stack.enter_context(frozen(node.pid))
        job.kill()
        job = Training(cluster, [node for node in job.nodes if node not in away], timeout=4 * SHORT)
        job.tell("restore")
        time.sleep(SHORT + 4)  # longer than a node may be silent
        assert not job.has_answered()
    assert job.answers()[0].step >= 4


@pytest.mark.nodes
@pytest.mark.parametrize("victim", [0, 1])
def test_a_lost_node_leaves_no_card_to_wait_for_if_a_commit_has_replaced_its_holds(cluster, victim):
    job = held_at_three(cluster, cluster.add(2))
    job.do("save", 4, commit=True)
    cluster.lose(job.nodes[victim], silently=True)
    job.kill()
    eventually(lambda: not list(Path(cluster.store, "run", keys.HOLDS).glob("*/*")))
    resumed = Training(cluster, cluster.nodes).do("restore")
    assert resumed.step == 4 and "did not answer" not in resumed.notes


def note_reads(folder):
    read = LocalStore.read

    def noted(store, key, limit):
        with open(folder / "reads", "a") as file:
            print(key, file=file)
        return read(store, key, limit)

    LocalStore.read = noted


@pytest.mark.nodes
def test_cards_are_read_in_proportion_to_the_nodes(cluster):
    def cards_read():
        return sorted((node.folder / "reads").read_text().count("/node-") for node in cluster.nodes)

    job = held_at_three(cluster, cluster.add(6, prepare=note_reads))
    assert cards_read()[-2] <= 1  # a partner may call before rank 0's daemon has gathered them
    job.kill()
    assert Training(cluster, job.nodes[::-1]).do("restore").step == 3
    assert sum(cards_read()) <= 4 * 6


@pytest.mark.nodes
@pytest.mark.parametrize("commit", [False, True])
def test_a_node_that_returns_with_a_stale_hold_changes_nothing(cluster, commit):
    first, away, other = cluster.add(3)
    job = held_at_three(cluster, [first, away], timeout=SHORT)
    job.do("save", 50)
    with frozen(away.pid):
        job.kill()
        job = Training(cluster, [first, other], timeout=4 * SHORT)
        assert job.do("restore").step == 50
        job.do("save", 4, commit=commit)  # a lower step, which only the order of launches makes newer
        job.kill()
    resumed = Training(cluster, [away, other]).do("restore")
    assert (resumed.step, resumed.launch) == (4, job.launch)
    eventually(lambda: commits(cluster.store)[-1] == 4)


STEPS = 12


def train(run, store, pause_at):
    """What torchrun runs. The first time that it gets to step `pause_at`, it waits there to be killed."""
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(nn.Linear(16, 96), nn.GELU(), nn.Dropout(0.1), nn.Linear(96, 12))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.LinearLR(optimizer)}
    with Client(run, store=store) as client:
        resumed = client.restore(state)
        if resumed and dist.get_rank() == 0:
            Path(store).with_name("resumed").write_text(f"{resumed.step} {dist.get_world_size()}")
        for step in range(resumed.step + 1 if resumed else 1, STEPS + 1):
            optimizer.zero_grad()
            model(torch.randn(8, 16)).square().mean().backward()
            optimizer.step()
            state["scheduler"].step()
            if step == int(pause_at) and not resumed:
                Path(os.environ["CKPTD_RUNTIME_DIR"], "paused").touch()
                eventually(Path(store).with_name("lost").exists)
                os._exit(1)  # as the next collective would make it
            client.save(state, step=step, commit=step == 2)
    dist.destroy_process_group()


@pytest.mark.nodes
@pytest.mark.parametrize("replaced", [True, False], ids=["a replacement", "fewer nodes"])
def test_torchrun_restarts_the_job_and_it_equals_one_that_never_stopped(cluster, tmp_path, replaced):
    nodes, store = cluster.add(3, served=False), cluster.store
    ports = {"run": free_port(), "straight": free_port()}

    def torchrun(node, run, pause_at):
        settings = f"is_host={node is nodes[0]},keep_alive_interval=2,last_call_timeout={SHORT}"
        rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint={nodes[0].address}:{ports[run]}", f"--rdzv-id={run}"]
        size = f"--nnodes={3 if replaced else '2:3'}"
        options = [size, "--max-restarts=3", f"--rdzv-conf={settings}", *rendezvous]
        return cluster.torchrun(node, *options, __file__, run, store, pause_at)

    agents = [torchrun(node, "run", 8) for node in nodes]
    eventually(lambda: all((node.folder / "paused").exists() for node in nodes))
    cluster.lose(nodes[2])
    (tmp_path / "lost").touch()
    agents[2:] = [torchrun(node, "run", 8) for node in (cluster.add(served=False) if replaced else [])]
    assert all(agent.results() == [True] for agent in agents)
    step, world_size = map(int, (tmp_path / "resumed").read_text().split())
    assert 8 - 2 <= step < 8 and world_size == len(agents)
    ended = load("run", store=store, rank=0)
    assert {int(each["step"]) for each in ended["optimizer"]["state"].values()} == {STEPS}
    if replaced:
        assert all(agent.results() == [True] for agent in [torchrun(node, "straight", 0) for node in cluster.nodes])
        assert_same(ended, load("straight", store=store, rank=0))


if __name__ == "__main__":
    train(*sys.argv[1:])
