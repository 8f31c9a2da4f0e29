"""All ranks stop at the same step, and signals keep their meaning for the user's code and children."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import time
from pathlib import Path

import torch

from ckptd_client import Client, Loader
from ckptd_client.job.preemption import SignalWatch
from support.daemons import daemon_of
from support.jobs import PATIENCE, Job, eventually, run_alone
from support.states import Calling
from support.steps import state_at, whole_steps


def preemptible(rank, store, folder):
    os.setpgid(0, 0)
    loader = Loader(torch.arange(100_000), batch_size=2, num_workers=1)
    with Client("run", store=store) as client:
        resumed = client.restore(state := state_at(0) | {"loader": loader})
        step = resumed.step if resumed else 0
        client.should_stop()
        batches = iter(loader)
        while not client.should_stop():
            assert next(batches)[0] // 4 == step
            step += 1
            Path(folder, f"{rank}.running").touch()
        for batch in itertools.islice(batches, 5):  # more than were prefetched, so the workers have outlived the signal
            assert batch[0] // 4 == step
            step += 1
        client.save(state | state_at(step, rank), step=step)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    return step


def test_a_signal_to_one_rank_or_to_every_process_ends_in_a_commit_of_one_step(tmp_path, store):
    def to_one_rank(job):
        os.kill(job.processes[1].pid, signal.SIGUSR1)

    def to_everything(job):
        os.kill(daemon_of(store).pid, signal.SIGTERM)
        for process in job.processes:
            os.killpg(process.pid, signal.SIGTERM)

    stops = []
    for send in (to_one_rank, to_everything):
        (folder := tmp_path / send.__name__).mkdir()
        with Job(preemptible, 2, store, folder) as job:
            eventually(lambda: len(list(folder.glob("*.running"))) == 2)
            send(job)
            first, second = job.results()
        assert first == second > max(stops, default=0)
        stops.append(first)
    assert whole_steps(store) == stops


def handle_signals(rank, store):
    heard = []
    signal.signal(signal.SIGUSR1, lambda *_: heard.append("mine"))
    with Client("run", store=store) as client:
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        assert not client.should_stop()
        signal.raise_signal(signal.SIGUSR1)
        assert client.should_stop() and client.should_stop()
        if (child := os.fork()) == 0:
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
    signal.raise_signal(signal.SIGUSR1)
    return heard


def test_signals_are_handled_only_once_asked_for_and_the_users_handler_still_runs(store):
    assert run_alone(handle_signals, store) == ["mine", "mine"]


def terminate_children(rank, store):
    def terminate():
        for _ in range(10):
            child = multiprocessing.Process(target=time.sleep, args=(2 * PATIENCE,))
            child.start()
            child.terminate()
            child.join(PATIENCE)
            assert child.exitcode == -signal.SIGTERM

    with Client("run", store=store) as client:
        client.should_stop()
        terminate()
        client.save({"forking": Calling(terminate)}, step=1)
        assert not client.should_stop()
        signal.raise_signal(signal.SIGTERM)
        assert client.should_stop()


def test_a_child_that_is_terminated_as_it_starts_ends(store):
    run_alone(terminate_children, store)


def watch_in_a_child(rank):
    def watch_for_a_while():
        SignalWatch().close()
        signal.raise_signal(signal.SIGTERM)

    with contextlib.closing(SignalWatch()):
        child = multiprocessing.Process(target=watch_for_a_while)
        child.start()
        child.join()
    return child.exitcode


def test_a_child_whose_own_watch_has_closed_can_be_terminated():
    assert run_alone(watch_in_a_child) == -signal.SIGTERM
