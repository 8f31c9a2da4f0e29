"""A loader's workers outlive a preemption signal, and not their trainer."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch

from ckptd.errors import UsageError
from ckptd_client.data.loader import Loader
from ckptd_client.data.workers import shield_worker
from support.jobs import PATIENCE, run_alone

TRAINER = """
import multiprocessing, os, signal, sys, time
from torch.utils.data import DataLoader
from ckptd_client.data.loader import Loader
from ckptd_client.data.workers import shield_worker

class Pids:
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        if index >= 20:
            time.sleep(600)  # A worker that is stuck here never notices on its own that the trainer has gone.
        return os.getpid()

if __name__ == "__main__":
    for number in signal.SIGTERM, signal.SIGUSR1:
        signal.signal(number, lambda *_: None)
    if sys.argv[1] == "plain":
        batches = iter(DataLoader(Pids(), 1, num_workers=1, worker_init_fn=shield_worker))
    else:
        batches = iter(Loader(Pids(), 1, num_workers=1, multiprocessing_context=sys.argv[1]))
    print(int(next(batches)), flush=True)
    input()
    print(*{int(next(batches)) for _ in range(19)}, flush=True)
    input()
    (worker,) = multiprocessing.active_children()
    worker.terminate()
    worker.join()
    print(worker.exitcode, flush=True)
"""


@pytest.mark.parametrize(("kind", "killed"), [("plain", True), ("spawn", False)])
def test_workers_survive_the_jobs_signals_but_not_the_trainer(tmp_path, kind, killed):
    script = tmp_path / "trainer.py"
    script.write_text(TRAINER)
    with subprocess.Popen(
        [sys.executable, script, kind],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        env=os.environ | {"OMP_NUM_THREADS": "2"},  # So that importing NumPy starts a thread in a spawned worker.
    ) as trainer:
        try:
            worker = psutil.Process(int(trainer.stdout.readline()))
            os.killpg(trainer.pid, signal.SIGTERM)
            os.killpg(trainer.pid, signal.SIGUSR1)
            print(file=trainer.stdin, flush=True)
            assert trainer.stdout.readline() == f"{worker.pid}\n"
            if killed:
                trainer.kill()
            # The pipe closes only once the worker, which shares it, has ended too.
            assert trainer.communicate("\n", timeout=PATIENCE)[0] == ("" if killed else "0\n")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(trainer.pid, signal.SIGKILL)


def test_a_signal_before_the_workers_init_is_survived(monkeypatch):
    def signal_first(worker_id):
        os.kill(os.getpid(), signal.SIGTERM)
        os.kill(os.getpid(), signal.SIGUSR1)
        shield_worker(worker_id)

    monkeypatch.setattr("ckptd_client.data.loader.shield_worker", signal_first)
    assert [int(batch) for batch in Loader(range(3), 1, num_workers=1)] == [0, 1, 2]
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, ()) & {signal.SIGTERM, signal.SIGUSR1}


def test_shield_worker_refuses_to_run_in_the_trainer():
    with pytest.raises(UsageError, match="worker_init_fn"):
        shield_worker(0)


def modes_in_a_worker(rank):
    return list(Loader(torch.arange(2), 2, num_workers=1, collate_fn=torch.overrides.has_torch_function))


def test_a_loaders_workers_call_torch_directly_when_the_default_device_is_the_cpu():
    assert run_alone(modes_in_a_worker) == [False]
