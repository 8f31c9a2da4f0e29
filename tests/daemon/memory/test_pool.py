"""The way from a trainer's memory to the daemon's: the budget, slow ranks, kills and forks."""

import gc
import os
import random
import resource
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from ckptd_client import Client, load
from ckptd_client.save import capture
from ckptd_client.save.copier import Copier
from support.daemons import daemon_of, frozen
from support.jobs import Job, die, eventually, run_alone, run_ranks
from support.states import assert_same, frozen_copy, train, trained


@pytest.mark.parametrize("overlap", ["none", "optimizer", "all"])
def test_a_state_larger_than_the_budget_streams_through_it(store, monkeypatch, overlap):
    monkeypatch.setenv("CKPTD_BUDGET", "4MiB")
    state = trained(width=1200) | {"strided": torch.randn(1500, 1500).t()}
    with Client("run", store=store, overlap=overlap) as client:
        for step in 1, 2:
            train(state["model"], state["optimizer"])
            expected = frozen_copy(state)
            pending = client.save(state, step=step)
        train(state["model"], state["optimizer"])
        assert pending.wait().bytes > 6 * daemon_of(store).slot_bytes
        fresh = trained(1, width=1200, steps=0) | {"strided": None}
        assert client.restore(fresh).step == 2
    assert_same(frozen_copy(fresh), expected)


def killed_once_staged(rank, store):
    state = trained(width=1024)
    Client("run", store=store).save(state, step=5).wait_staged()
    die()


def test_a_trainer_that_is_killed_after_staging_gets_its_commit(store):
    run_alone(killed_once_staged, store)
    eventually(lambda: daemon_of(store).commits)
    assert_same(load("run@5", store=store), frozen_copy(trained(width=1024)))


def killed_while_copying(rank, store):
    copy, calls = Copier.copy, []
    Copier.copy = lambda *args: die() if len(calls) == 3 else calls.append(copy(*args))
    Client("run", store=store).save({"weights": torch.ones(8 << 20)}, step=1)


def test_trainers_that_are_killed_while_copying_leak_nothing_and_commit_nothing(store, monkeypatch):
    monkeypatch.setenv("CKPTD_BUDGET", "16MiB")
    descriptors = []
    for failures in range(1, 6):
        run_alone(killed_while_copying, store)
        eventually(lambda: (s := daemon_of(store)).failures == failures and not s.busy_bytes)  # noqa: B023
        descriptors.append(sum("memfd" in os.path.realpath(fd) for fd in descriptors_of(daemon_of(store).pid)))
    assert descriptors == [1] * 5
    with Client("run", store=store) as client:
        assert client.restore({}) is None
        assert client.save({"weights": torch.ones(8 << 20)}, step=1).wait().step == 1


def descriptors_of(pid):
    return list(Path(f"/proc/{pid}/fd").iterdir())


def with_few_descriptors(rank, store):
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    state = {"tensors": {f"t{index}": torch.full((3,), index) for index in range(5000)}}
    with Client("run", store=store) as client:
        client.save(state, step=1)
        back = {"tensors": None}
        client.restore(back)
    assert_same(back, state)


def test_thousands_of_tensors_take_few_descriptors_and_few_files(store):
    run_alone(with_few_descriptors, store)
    (snapshot,) = Path(store, "run").glob("0*")
    assert sum(path.is_file() for path in snapshot.rglob("*")) == 4


def saving_while_reducing(rank, store, steps):
    pauses, total = random.Random(rank), torch.zeros(1)
    state = {"weights": torch.zeros(1 << 20), "own": torch.zeros(10)}
    client = Client("run", store=store)
    for step in range(steps):
        dist.all_reduce(total)
        for tensor in state.values():
            tensor.fill_(step)
        time.sleep(pauses.random() * 0.02 * rank)
        pending = client.save(state, step=step)
        dist.all_reduce(total)
    dist.destroy_process_group()
    assert pending.wait().step == steps - 1
    client.close()


def test_each_snapshot_holds_one_step_when_ranks_outrun_a_small_budget(store, monkeypatch):
    monkeypatch.setenv("CKPTD_BUDGET", "6MiB")
    run_ranks(saving_while_reducing, 2, store, 15)
    for step in range(15):
        saved = load(f"run@{step}", store=store)
        assert {float(value) for tensor in saved.values() for value in tensor.unique()} == {step}


def forking_workers(rank, store):
    state = trained(width=1024)
    with Client("run", store=store, keep_last=1) as client:
        for epoch in range(25):
            client.save(state, step=epoch)
            assert sum(int(batch) for batch in DataLoader(range(4), num_workers=2)) == 6
    return load("run", store=store, items="model")["model"].keys() == state["model"].state_dict().keys()


def test_forked_loader_workers_cause_no_hang_and_no_noise(store):
    with Job(forking_workers, None, store) as job:
        assert job.results() == [True]
        assert job.output() == ""


class Forking:
    def state_dict(self):
        if not (child := os.fork()):
            os._exit(gc.isenabled())
        return {"collects": os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])}


def save_forking(rank, store):
    with Client("run", store=store) as client:
        client.save({"loader": Forking()}, step=1)
        after = gc.isenabled()
        gc.disable()
        client.save({}, step=2)
    return after, gc.isenabled()


def test_the_garbage_collector_is_left_as_it_was_also_for_a_child(store):
    assert run_alone(save_forking, store) == (True, False)
    assert load("run@1", store=store) == {"loader": {"collects": 1}}


def leaving_a_child_behind(rank, store, note):
    Client("run", store=store).save(trained(), step=1).wait()
    if not (child := os.fork()):
        time.sleep(60)
        os._exit(0)
    Path(note).write_text(str(child))
    die()


def test_a_child_neither_hides_its_parents_death_nor_holds_its_slots(store, tmp_path):
    with Job(leaving_a_child_behind, None, store, tmp_path / "child"):
        child = psutil.Process(
            int(eventually(lambda: (tmp_path / "child").exists() and (tmp_path / "child").read_text()))
        )
        try:
            eventually(lambda: not daemon_of(store).clients)
            held = [os.path.realpath(fd) for fd in descriptors_of(child.pid)]
            assert "ckptd-slots" not in Path(f"/proc/{child.pid}/maps").read_text() + "".join(held)
        finally:
            child.kill()


def test_a_frozen_daemon_holds_up_no_optimizer_step(store):
    state = trained(width=1024)
    expected = frozen_copy(state)
    with Client("run", store=store) as client:
        pid = daemon_of(store).pid
        pending = client.save(state, step=1)
        with frozen(pid):
            train(state["model"], state["optimizer"], 2)
        assert_same(load(str(pending.wait()), store=store), expected)


def test_slots_are_warm_before_the_first_save(store):
    state = trained(width=1024, steps=0)
    with Client("run", store=store) as client:
        assert client.restore(state) is None
        eventually(lambda: (status := daemon_of(store)).slot_bytes > 12 << 20 and not status.busy_bytes)
        warm = daemon_of(store).slot_bytes
        train(state["model"], state["optimizer"])
        client.save(state, step=1).wait()
        assert daemon_of(store).slot_bytes == warm


def test_the_daemon_tells_of_a_backlog_only_when_it_has_one(store, monkeypatch):
    def stage(*arguments, real=capture.Capture._stage, **options):
        backlogs.append((response := real(*arguments, **options)).backlog)
        return response

    monkeypatch.setattr(capture.Capture, "_stage", stage)
    for elements, expected in (1, False), (32 << 20, True):
        state, backlogs = {"weights": torch.ones(elements)}, []
        with Client(f"run-{elements}", store=store) as client:
            for step in range(3):
                client.save(state, step=step).wait()
        assert any(backlogs) == expected


def test_a_slot_that_has_changed_is_only_a_miss(store):
    state = trained(width=1024)
    with Client("run", store=store) as client:
        client.save(state, step=1).wait()
        for mapping in client._link.attachment._mappings.values():
            mapping.view[5000:5008] = b"garbled!"
        fresh = trained(1, width=1024, steps=0)
        client.restore(fresh)
    assert_same(frozen_copy(fresh), frozen_copy(state))


def interrupted_while_closing(rank, store, interrupted):
    os.environ["CKPTD_BUDGET"] = f"{8 + rank}MiB"  # so that each rank starts a daemon of its own
    client = Client("run", store=store)
    if rank:
        eventually(interrupted.exists)
        time.sleep(1.5)  # for a failure record to take effect, if there were one
        client.save({"own": torch.ones(4)}, step=1).wait()
        return
    client.save({"own": torch.zeros(4)}, step=1).wait_staged()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    with pytest.raises(KeyboardInterrupt):
        client.close()
    interrupted.touch()
    time.sleep(0.5)  # for the watcher thread to see the socket close


def test_an_interrupted_close_leaves_its_staged_part_to_be_committed(store, tmp_path):
    run_ranks(interrupted_while_closing, 2, store, tmp_path / "interrupted")
    assert_same(load("run@1", store=store, rank=0), {"own": torch.zeros(4)})
