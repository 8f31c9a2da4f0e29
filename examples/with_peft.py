"""LoRA fine-tuning whose snapshots hold only the adapter and its optimizer, not the base model.

python examples/with_peft.py
torchrun --nproc-per-node 2 examples/with_peft.py
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from ckptd_client import Client, Loader, Replicated
from ckptd_client.integrations.peft import Adapter

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--name", default="lora", help="of the run")
parser.add_argument("--store", help="by default CKPTD_STORE, else ./checkpoints")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--output", default="adapter")
args = parser.parse_args()

if dist.is_torchelastic_launched():
    dist.init_process_group("gloo")
rank = dist.get_rank() if dist.is_initialized() else 0
torch.manual_seed(rank)

tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)("\n".join(topics.values()), verbose=False).input_ids)
loader = Loader(tokens.unfold(0, 64, 64), batch_size=2, shuffle=True)
config = LoraConfig(r=8, lora_dropout=0.05, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
net = get_peft_model(AutoModelForCausalLM.from_pretrained(args.model), config).train()
model = torch.nn.parallel.DistributedDataParallel(net) if dist.is_initialized() else net

optimizer = torch.optim.AdamW([parameter for parameter in net.parameters() if parameter.requires_grad], lr=1e-3)
state = {"adapter": Replicated(Adapter(net)), "optimizer": optimizer, "loader": loader}

with Client(args.name, store=args.store, keep_last=2) as client:
    resumed = client.restore(state)
    step = resumed.step if resumed else 0
    while step < args.steps:
        for batch in loader:
            loss = model(batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if step % 10 == 0 or step == args.steps:
                client.save(state, step=step, epoch=loader.epoch, metrics={"loss": loss})
            if step == args.steps:
                break

if rank == 0:
    net.save_pretrained(args.output)
    print(f"step {step}: the adapter is in {args.output}")
if dist.is_initialized():
    dist.destroy_process_group()
