"""Train on two ranks, get killed, resume, and compare with a run that was never interrupted.

Run it as `python examples/demo.py`. It starts itself under torchrun three times.
"""

import hashlib
import os
import signal
import subprocess
import sys
import tempfile

import torch
import torch.distributed as dist
from torch import nn

from ckptd_client import Client

STEPS, SAVE_EVERY, KILL_AT = 60, 10, 37


def train(run: str, store: str, kill_at: int) -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    net = nn.Sequential(nn.Linear(64, 1024), nn.GELU(), nn.Dropout(0.1), nn.Linear(1024, 1024), nn.Linear(1024, 1))
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    with Client(run, store=store, keep_last=3) as client:
        resumed = client.restore(state)
        for step in range(resumed.step if resumed else 0, STEPS):
            if step == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
            batch = torch.randn(64, 64)
            loss = (model(batch) - batch[:, :4].sin().sum(1, keepdim=True)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            if (step + 1) % SAVE_EVERY == 0:
                client.save(state, step=step + 1, metrics={"loss": loss})

    if dist.get_rank() == 0:
        weights = hashlib.sha256(nn.utils.parameters_to_vector(net.parameters()).detach().numpy()).hexdigest()
        print(f"step {STEPS}, loss {loss.item():.6f}, weights {weights[:16]}")
    dist.destroy_process_group()


def torchrun(run: str, store: str, kill_at: int = -1) -> str:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    job = subprocess.run(
        [*launcher, __file__, run, store, str(kill_at)], env=environment, capture_output=True, text=True
    )
    if job.returncode and not (kill_at >= 0 and "SIGKILL" in job.stderr):
        sys.exit(job.stderr)
    said = [line for line in job.stderr.splitlines() if line.startswith("ckptd")]
    for line in [*said, job.stdout.strip() or f"killed at step {kill_at}"]:
        print(f"   {line}", flush=True)
    return job.stdout


def main() -> None:
    with tempfile.TemporaryDirectory() as store:
        print("1. An uninterrupted run", flush=True)
        straight = torchrun("straight", store)
        print("2. The same run, with kill -9", flush=True)
        torchrun("demo", store, KILL_AT)
        print("3. The same command again", flush=True)
        resumed = torchrun("demo", store)
        print("$ ckptd ls demo", flush=True)
        subprocess.run([sys.executable, "-m", "ckptd", "ls", "demo", "--store", store], check=True)
        subprocess.run([sys.executable, "-m", "ckptd", "stop", "--store", store], capture_output=True)
    if resumed != straight:
        sys.exit("The resumed run differs from the uninterrupted one.")
    print("The resumed run equals the uninterrupted one, bit for bit.")


if __name__ == "__main__":
    train(sys.argv[1], sys.argv[2], int(sys.argv[3])) if sys.argv[1:] else main()
