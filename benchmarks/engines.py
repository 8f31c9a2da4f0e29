"""GPT-2 under DeepSpeed and FSDP1, with each system's way to save and to restart.

Nothing here imports a checkpoint library before its time is being taken.
"""

import gc
import os
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from benchmarks import models

RUN = "benchmark"
OWN, UNIVERSAL = "own", "universal"


class Trainee:
    """As a job has it before its first step. `stage` is ZeRO's, or None for FSDP1."""

    def __init__(self, stage: int | None, quick: bool, *, universal: bool = False) -> None:
        with torch.device("meta"):
            net = models.GPT2(quick)
        for parameter in net.to_empty(device="cpu").parameters():
            parameter.detach().fill_(0.01)
        self.stage, self.model = stage, net
        if stage is None:
            policy = ModuleWrapPolicy([torch.nn.TransformerEncoderLayer])
            mesh = init_device_mesh("cpu", (dist.get_world_size(),))  # for DTensors, which DCP's stager needs
            self.model = FullyShardedDataParallel(
                net, auto_wrap_policy=policy, device_id=torch.device("cpu"), device_mesh=mesh
            )
        self.inner = self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        if stage is not None:
            os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()), LOCAL_RANK="0")
            import deepspeed

            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo will do, and needs no compiler
            deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
            config = {
                "train_micro_batch_size_per_gpu": 1,
                "zero_optimization": {"stage": stage, "reduce_bucket_size": 5e7, "allgather_bucket_size": 5e7},
                "checkpoint": {"load_universal": universal},
            }
            self.model, self.optimizer, *_ = deepspeed.initialize(model=net, optimizer=self.inner, config=config)
        self.state = {"model": self.model, "optimizer": self.optimizer}

    def fill(self) -> None:
        """Random weights and moments, by a real step on random gradients, so that padding stays as it would."""
        for parameter in self.model.parameters():
            parameter.register_hook(torch.randn_like)
        loss = self.model(torch.randint(100, (1, 4))).square().mean()
        if self.stage is None:
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        else:
            self.model.backward(loss)
            self.model.step()

    def change(self) -> None:
        """Alter all that training would, so that no save can skip it."""
        working = [getattr(each, "ds_tensor", each) for each in self.model.parameters()] if self.stage else []
        for tensor in (*working, *self._partition()):
            tensor.detach().mul_(1.01)

    def checksum(self) -> int:
        """Of the weights and moments. It does not depend on how the ranks share them."""
        total = sum(each.detach().view(torch.int32).sum() for each in self._partition())
        dist.all_reduce(total)
        return int(total)

    def _partition(self) -> list[torch.Tensor]:
        states = self.inner.state.items()
        return [each for flat, state in states for each in (flat, state["exp_avg"], state["exp_avg_sq"])]

    def tensors(self) -> dict[str, Any]:
        """What DCP takes."""
        from torch.distributed.checkpoint.state_dict import get_state_dict

        return dict(zip(self.state, get_state_dict(self.model, self.optimizer), strict=True))


def _with_ckptd(job: Trainee, folder: Path) -> object:
    from ckptd_client import Client

    client = Client(RUN, store=str(folder), keep_last=2)
    client.restore(job.state)
    return client


def _with_deepspeed(job: Trainee, folder: Path) -> None:
    job.model.load_checkpoint(str(folder.parent), folder.name)


def _with_dcp(job: Trainee, folder: Path) -> None:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import set_state_dict

    dcp.load(state := job.tensors(), checkpoint_id=folder)
    set_state_dict(job.model, job.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def restart(stage: int | None, quick: bool, folder: Path, system: str) -> tuple[float, int]:
    """Milliseconds from the import of the checkpoint library until the slowest rank is whole, and the checksum."""
    job = Trainee(stage, quick, universal=system == UNIVERSAL)
    load = _with_ckptd if system == "ckptd" else _with_dcp if stage is None else _with_deepspeed
    gc.collect()  # or the collection that building has made due would fall to whoever comes next
    dist.barrier()
    start = time.perf_counter()
    job.checkpointer = load(job, folder)  # kept open until the process ends
    taken = torch.tensor(1000 * (time.perf_counter() - start))
    dist.all_reduce(taken, dist.ReduceOp.MAX)
    return float(taken), job.checksum()
