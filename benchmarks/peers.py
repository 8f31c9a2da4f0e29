"""The other checkpointers, each at its best settings. Each is imported only where it is used."""

import contextlib
import importlib.util
import logging
import os
import time
import warnings
from pathlib import Path
from typing import Any

import torch

from benchmarks.contender import Contender, Finish
from benchmarks.jobs import Job
from benchmarks.processes import CORES

# torch.load never checks the CRC that torch.save computes. DCP and torch_checkpointing call torch.save too.
torch.serialization.set_crc32_options(False)
warnings.filterwarnings("ignore", "torch.distributed is disabled|TypedStorage is deprecated")
logging.disable(logging.INFO)  # Some peers log every call.


class TorchSave(Contender):
    name = "torch.save"

    def file(self, step: int) -> Path:
        self.path(step).mkdir(exist_ok=True)
        return self.path(step) / "state"

    def save(self, step: int) -> Finish:
        torch.save(self.job.tensors(), self.file(step))
        return lambda: self.sync(step)

    def load(self, step: int) -> None:
        self.job.adopt(torch.load(self.file(step)))


class TorchSaveMapped(TorchSave):
    name = "torch.save, mmap load"
    resumes = ("warm", "late", "cold")

    def load(self, step: int) -> None:
        self.job.adopt(torch.load(self.file(step), mmap=True), mapped=True)


class Safetensors(TorchSave):
    name = "safetensors"
    resumes = ("warm", "late", "cold")

    def __init__(self, root: Path, job: Job) -> None:
        super().__init__(root, job)
        self.library = importlib.import_module("safetensors.torch")

    def save(self, step: int) -> Finish:
        self.library.save_file(self.job.tensors(), self.file(step))
        return lambda: self.sync(step)

    def load(self, step: int) -> None:
        self.job.adopt(self.library.load_file(self.file(step)), mapped=True)


class Dcp(Contender):
    name = "DCP save"

    def __init__(self, root: Path, job: Job) -> None:
        super().__init__(root, job)
        self.dcp = importlib.import_module("torch.distributed.checkpoint")

    def writer(self, step: int) -> Any:
        return self.dcp.FileSystemWriter(self.path(step), thread_count=min(CORES, 8), sync_files=True)

    def reader(self, step: int) -> Any:
        return self.dcp.FileSystemReader(self.path(step))

    def save(self, step: int) -> Finish:
        self.dcp.save(self.job.tensors(), storage_writer=self.writer(step))
        return lambda: self.sync(step)

    def load(self, step: int) -> None:
        tensors = self.job.blank()
        self.dcp.load(tensors, storage_reader=self.reader(step))
        self.job.adopt(tensors)


class DcpAsync(Dcp):
    name = "DCP async_save"
    asynchronous = True
    resumes = ()

    def options(self) -> dict[str, Any]:
        return {}

    def save(self, step: int) -> Finish:
        pending: Any = self.dcp.async_save(self.job.tensors(), storage_writer=self.writer(step), **self.options())
        return self.synced_after(pending.result, step)


class DcpStager(DcpAsync):
    name = "DCP, reused stager"
    shared_memory = False

    def __init__(self, root: Path, job: Job) -> None:
        from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions  # from torch 2.9 on

        super().__init__(root, job)
        cuda = next(job.model.parameters()).is_cuda
        # Staging in the background would race with the optimizer step.
        options = StagingOptions(
            use_pinned_memory=cuda,
            use_shared_memory=self.shared_memory,
            use_async_staging=False,
            use_non_blocking_copy=cuda,
        )
        self.stager = DefaultStager(options)
        # torch 2.11 closes the buffers after each use, and then fails on the next. They last until the stager goes.
        self.stager._state_dict_stager.close = lambda: None

    def options(self) -> dict[str, Any]:
        return {"async_stager": self.stager}

    def close(self) -> None:
        self.stager.close()


class DcpProcess(DcpStager):
    name = "DCP, process, cached plans"
    needs_group = True
    shared_memory = True

    def options(self) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

        return super().options() | {
            "async_checkpointer_type": AsyncCheckpointerType.PROCESS,
            "planner": self.dcp.DefaultSavePlanner(enable_plan_caching=True),
        }


class TorchSnapshot(Contender):
    name = "TorchSnapshot"
    asynchronous = True

    def __init__(self, root: Path, job: Job) -> None:
        super().__init__(root, job)
        self.library = importlib.import_module("torchsnapshot")

    def save(self, step: int) -> Finish:
        state = {"state": self.library.StateDict(self.job.tensors())}
        pending = self.library.Snapshot.async_take(str(self.path(step)), state)
        return self.synced_after(pending.wait, step)

    def load(self, step: int) -> None:
        state = self.library.StateDict(self.job.blank())
        self.library.Snapshot(str(self.path(step))).restore({"state": state})
        self.job.adopt(state.data)


class TorchCheckpointing(Contender):
    name = "torch_checkpointing"
    asynchronous = True
    safe_unaided = False

    def __init__(self, root: Path, job: Job) -> None:
        from torch_checkpointing import CheckpointManager
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        super().__init__(root, job)
        # Its direct writes are not aligned as ext4 requires. Its writer is a new process, which has to be told too.
        self.manager = CheckpointManager.Config(
            storage_config=LocalFileSystemStorageConfig(use_direct_io=False),
            subprocess_init_fn=torch.serialization.set_crc32_options,
            subprocess_init_args=(False,),
        ).build()

    def save(self, step: int) -> Finish:
        pending: Any = self.manager.save(str(self.path(step)), {"state": self.job.tensors()})
        return self.synced_after(pending.result, step)

    def load(self, step: int) -> None:
        self.job.adopt(self.manager.load(str(self.path(step)), into={"state": self.job.blank()})["state"])

    def guard(self) -> contextlib.AbstractContextManager[object]:
        return self.manager.lock()

    def close(self) -> None:
        self.manager.close()


class FlashCheckpoint(Contender):
    """DLRover's, without its launcher: it forks a saver of its own."""

    name = "DLRover Flash Checkpoint"
    asynchronous = True
    resumes = ()  # Without the launcher, its saver ends with the job.

    def __init__(self, root: Path, job: Job) -> None:
        os.environ.pop("DLROVER_MASTER_ADDR", None)  # Without it, DLRover contacts no cluster.
        self.prefix = os.environ["TORCHELASTIC_RUN_ID"] = f"benchmark{os.getpid()}"  # Names its shared memory.
        os.environ["DLROVER_LOG_LEVEL"] = "ERROR"
        from dlrover.trainer.torch.flash_checkpoint.ddp import DdpCheckpointer

        super().__init__(root, job)
        self.checkpointer = DdpCheckpointer(str(self.folder))

    def save(self, step: int) -> Finish:
        self.checkpointer.save_checkpoint(step, self.job.tensors())

        def finish() -> None:
            # Its own wait looks at this file only every three seconds.
            latest, deadline = self.folder / "dlrover_latest.txt", time.monotonic() + 120
            while not (latest.exists() and latest.read_text() == str(step)):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"DLRover did not write step {step}")
                time.sleep(0.002)
            self.sync(step)

        return finish

    def load(self, step: int) -> None:
        self.job.adopt(self.checkpointer.load_checkpoint(), mapped=True)

    def close(self) -> None:
        for leftover in Path("/dev/shm").glob(f"{self.prefix}_*"):
            leftover.unlink()


OPTIONAL: list[type[Contender]] = [FlashCheckpoint] if importlib.util.find_spec("dlrover") else []
