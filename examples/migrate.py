"""Carry on a job that was checkpointed with `torch.save` under DataParallel, now with ckptd under DDP.

python examples/migrate.py before old.pt
ckptd import old.pt migrated
torchrun --nproc-per-node 2 examples/migrate.py after migrated
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

from ckptd_client import Client

device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if torch.cuda.is_available() else "cpu"


def make_net():
    return nn.Sequential(nn.Linear(16, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 1)).to(device)


def train_step(model, optimizer, step, rank=0, ranks=1):
    """A step's batch depends only on its number, and the ranks share it."""
    batch = torch.randn(60, 16, generator=torch.Generator().manual_seed(step))[rank::ranks].to(device)
    loss = (model(batch) - batch[:, :4].sin().sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def before(path, steps="100"):
    """The script as it was."""
    torch.manual_seed(0)
    model = nn.DataParallel(make_net())
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for step in range(int(steps)):
        loss = train_step(model, optimizer, step)
    checkpoint = {"model_state_dict": model.state_dict(), "optimizer_state_dict": optimizer.state_dict()}
    torch.save(checkpoint | {"step": int(steps), "loss": loss}, path)
    print(f"step {steps}: loss {loss.item():.4f}")


def after(run, steps="200"):
    dist.init_process_group()
    model = nn.parallel.DistributedDataParallel(make_net())
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    state = {"model": model, "optimizer": optimizer}

    with Client(run) as client:
        resumed = client.restore(state)
        for step in range(resumed.step if resumed else 0, int(steps)):
            loss = train_step(model, optimizer, step, dist.get_rank(), dist.get_world_size())
            if (step + 1) % 50 == 0:
                client.save(state, step=step + 1, metrics={"loss": loss})
                if dist.get_rank() == 0:
                    print(f"step {step + 1}: loss {loss.item():.4f}")
    dist.destroy_process_group()


if len(sys.argv) < 3 or sys.argv[1] not in ("before", "after"):
    sys.exit(__doc__)
{"before": before, "after": after}[sys.argv[1]](*sys.argv[2:])
