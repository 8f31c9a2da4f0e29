"""Ray Train starts the workers again when one dies, and they resume from the newest snapshot.

python examples/with_ray.py --kill-at 25
"""

import argparse
import os
import signal

import ray
import ray.train.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

from ckptd_client import Client, Loader

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--name", default="ray", help="of the run")
parser.add_argument("--store", default=os.environ.get("CKPTD_STORE", "checkpoints"), help="one that all nodes reach")
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--kill-at", type=int, help="the step after which a worker dies, unless the job has been resumed")


def train(config):
    """Every worker runs this, from the top, at each start. Ray has made the process group."""
    rank, device = dist.get_rank(), ray.train.torch.get_device()
    torch.manual_seed(rank)
    inputs = torch.randn(256, 16, generator=torch.Generator().manual_seed(0))
    # The Loader shares out the samples and knows its position, so Ray does not prepare it.
    loader = Loader(TensorDataset(inputs, inputs[:, :4].sin().sum(1, keepdim=True)), batch_size=8, shuffle=True)
    model = nn.Sequential(nn.Linear(16, 128), nn.GELU(), nn.Dropout(0.1), nn.Linear(128, 1))
    model = ray.train.torch.prepare_model(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    state = {"model": model, "optimizer": optimizer, "loader": loader}

    with Client(config["name"], store=config["store"], keep_last=2) as client:
        resumed = client.restore(state)
        step = resumed.step if resumed else 0
        while step < config["steps"]:
            for batch, targets in loader:
                optimizer.zero_grad()
                loss = nn.functional.mse_loss(model(batch.to(device)), targets.to(device))
                loss.backward()
                optimizer.step()
                step += 1
                if step % 10 == 0 or step == config["steps"]:
                    client.save(state, step=step, epoch=loader.epoch, metrics={"loss": loss})
                    ray.train.report({"step": step, "loss": loss.item()})  # with no checkpoint: ckptd has it
                    if rank == 0:
                        print(f"step {step}: loss {loss.item():.6f}")
                if step == config["kill_at"] and not resumed and rank == config["workers"] - 1:
                    client.wait()  # only so that the example always resumes from the same step
                    os.kill(os.getpid(), signal.SIGKILL)
                if step == config["steps"]:
                    break


if __name__ == "__main__":
    args = parser.parse_args()
    # Workers start in other folders.
    args.store = args.store if "://" in args.store else os.path.abspath(args.store)
    ray.init(include_dashboard=False, num_cpus=None if "RAY_ADDRESS" in os.environ else args.workers)
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config=vars(args),
        scaling_config=ray.train.ScalingConfig(num_workers=args.workers),
        run_config=ray.train.RunConfig(failure_config=ray.train.FailureConfig(max_failures=3)),
    ).fit()
    ray.shutdown()
