"""The job that the deployment examples run, alone or under torchrun: `train.py [STEPS]`.

The store and the daemon come from CKPTD_STORE and CKPTD_ADDRESS.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

from ckptd_client import Client

HOLD_EVERY, COMMIT_EVERY = 10, 100
INTERRUPTED = 75
"""EX_TEMPFAIL: a scheduler must not take a job that stopped early for one that is done."""


def train(steps: int) -> bool:
    """Whether the last step was reached."""
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    model = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 1))
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optimizer": optimizer}

    with Client("example", keep_last=3) as client:
        resumed = client.restore(state)
        for step in range(resumed.step + 1 if resumed else 1, steps + 1):
            batch = torch.randn(64, 32)
            loss = (model(batch) - batch.sin().sum(1, keepdim=True)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            stopping = client.should_stop()
            if stopping or step % HOLD_EVERY == 0 or step == steps:  # the end of the block commits the last hold
                client.save(state, step=step, metrics={"loss": loss}, commit=step % COMMIT_EVERY == 0)
            if stopping:
                return step == steps
    return True


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    finished = train(int(sys.argv[1]) if sys.argv[1:] else 1000)
    if dist.is_initialized():
        dist.destroy_process_group()
    sys.exit(0 if finished else INTERRUPTED)
