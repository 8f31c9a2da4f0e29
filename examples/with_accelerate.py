"""An accelerate loop in which ckptd takes the place of `save_state` and `load_state`.

python examples/with_accelerate.py
accelerate launch examples/with_accelerate.py
"""

import argparse

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import TensorDataset

from ckptd_client import Client, Loader

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--name", default="accelerate", help="of the run")
parser.add_argument("--store", help="by default CKPTD_STORE, else ./checkpoints")
parser.add_argument("--steps", type=int, default=100)
args = parser.parse_args()

# First, since it makes the process group that the Loader and the Client use.
accelerator = Accelerator(gradient_accumulation_steps=2, cpu=not torch.cuda.is_available())
set_seed(0, device_specific=True)

inputs = torch.randn(128, 16, generator=torch.Generator().manual_seed(0))
# The Loader shares out the samples and knows its position, so it is not prepared.
loader = Loader(TensorDataset(inputs, inputs[:, :4].sin().sum(1, keepdim=True)), batch_size=8, shuffle=True)
model = nn.Sequential(nn.Linear(16, 128), nn.GELU(), nn.Dropout(0.1), nn.Linear(128, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)

state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
if accelerator.scaler:
    state["scaler"] = accelerator.scaler

with Client(args.name, store=args.store, keep_last=2) as client:
    resumed = client.restore(state)
    step = resumed.step if resumed else 0
    while step < args.steps:
        for batch, targets in loader:
            with accelerator.accumulate(model):
                loss = nn.functional.mse_loss(model(batch.to(accelerator.device)), targets.to(accelerator.device))
                accelerator.backward(loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if not accelerator.sync_gradients:
                continue
            step += 1
            if step % 10 == 0 or step == args.steps:
                client.save(state, step=step, epoch=loader.epoch, metrics={"loss": loss})
                accelerator.print(f"step {step}: loss {loss.item():.6f}")
            if step == args.steps:
                break

accelerator.end_training()
