"""Jobs for the tests of frameworks, which take seconds to import: they come from a fork server of their own."""

import multiprocessing.forkserver
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

from ckptd.repository import Repository
from ckptd.stores import open_store
from support.daemons import listener_pid
from support.jobs import PRELOADED, Job, eventually

EXAMPLES = Path(__file__).parents[2] / "examples"

_server = multiprocessing.forkserver.ForkServer()
_server.set_forkserver_preload(
    [
        *PRELOADED,
        "ckptd_client.integrations.lightning.callback",
        "ckptd_client.integrations.transformers",
        "transformers.models.gpt2.modeling_gpt2",
        "transformers.models.resnet.modeling_resnet",
        "transformers.models.auto.tokenization_auto",
        "transformers.generation.utils",
        "peft",
        "deepspeed",  # these two only where `make test-engines` has installed them
        "trl.trainer.sft_trainer",
        "ckptd.stores.s3.store",
    ]
)


@pytest.fixture(autouse=True)
def frameworks(monkeypatch, tmp_path):
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setattr(multiprocessing.forkserver, "connect_to_new_process", _server.connect_to_new_process)
    monkeypatch.chdir(tmp_path)


def launch(function, world_size, *args, **options):
    """A job of `function(*args, **options)` whose ranks have the variables that torchrun would set."""
    return Job(_as_under_torchrun, world_size, function, args, options)


def call(function, world_size, *args, **options):
    """Each rank's result, and what rank 0 printed."""
    with launch(function, world_size, *args, **options) as job:
        return job.results(), job.output()


def _as_under_torchrun(rank, function, args, options):
    # A framework may destroy it. Were DDP its last owner, that would keep the GIL and await a thread that needs it.
    _group = dist.group.WORLD
    if dist.is_initialized():
        size = str(dist.get_world_size())
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, GROUP_RANK="0")
        os.environ.update(TORCHELASTIC_RUN_ID="test", MASTER_ADDR="127.0.0.1", MASTER_PORT="9")
        dist.init_process_group = lambda *_, **__: None  # the job has one, which needs no port
    return function(*args, **options)


def example(name, *arguments):
    """Run one of the examples as a script."""
    sys.argv = [str(EXAMPLES / name), *map(str, arguments)]
    sys.stdout.reconfigure(line_buffering=True)
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as exit:
        assert not exit.code


def command(*arguments):
    from ckptd.cli import main

    sys.argv = ["ckptd", *arguments]
    assert main() == 0


def snapshots(store, run="run"):
    return Repository(open_store(store)).history(run).snapshots


def steps(store, run="run"):
    return [snapshot.step for snapshot in snapshots(store, run)]


def lose_node(job, runtime_dir):
    """Kill a job and its daemon, and with them whatever has not been committed."""
    for process in job.processes:
        process.kill()
        process.join()
    for socket in runtime_dir.glob("*.sock"):
        if pid := listener_pid(socket):
            os.kill(pid, 9)
            eventually(lambda socket=socket: not listener_pid(socket))


def damage(store, snapshot):
    shard = next(Path(store, snapshot.run, snapshot.id).glob("rank-00000/float32/c.*"))
    shard.write_bytes(bytes(shard.stat().st_size))
