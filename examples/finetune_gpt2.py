"""Fine-tune distilgpt2 on Python's help pages, under DDP, FSDP2 or ZeRO. Start it again, under any, and it resumes.

torchrun --nproc-per-node 2 examples/finetune_gpt2.py --store s3://bucket/prefix
torchrun --nproc-per-node 3 examples/finetune_gpt2.py --store s3://bucket/prefix --fsdp --steps 60
"""

import argparse
import os
import signal
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

from ckptd_client import Client, Loader

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--name", default="gpt2", help="of the run")
parser.add_argument("--store", help="by default CKPTD_STORE, else ./checkpoints")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--save-every", type=int, default=10)
parser.add_argument("--batch-size", type=int, default=2, help="of each rank")
engines = parser.add_mutually_exclusive_group()
engines.add_argument("--fsdp", action="store_true")
engines.add_argument("--zero", type=int, choices=(1, 2, 3), help="DeepSpeed, at this stage")
parser.add_argument("--kill-at", type=int, metavar="STEP", help="kill -9 this job at that step, after a save")
args = parser.parse_args()

dist.init_process_group()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
torch.get_device_module(device).set_device(device)
torch.manual_seed(dist.get_rank())

tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False).input_ids)
loader = Loader(tokens.unfold(0, 64, 64), batch_size=args.batch_size, shuffle=True, drop_last=True)

model = AutoModelForCausalLM.from_pretrained(args.model).to(device).train()
if args.fsdp:
    for block in model.transformer.h:
        fully_shard(block)
    fully_shard(model)
elif not args.zero:
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=30)
if args.zero:
    import deepspeed

    zero = {"stage": args.zero, "reduce_bucket_size": 5e7}
    config = {"train_micro_batch_size_per_gpu": args.batch_size, "gradient_clipping": 0, "zero_optimization": zero}
    model, optimizer, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader, "tokenizer": tokenizer}

with Client(args.name, store=args.store, keep_last=2) as client:
    resumed = client.restore(state)
    step = resumed.step if resumed else 0
    while step < args.steps:
        for batch in loader:
            batch = batch.to(device)
            loss = model(batch, labels=batch).loss
            if args.zero:
                model.backward(loss)
                model.step()
            else:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            scheduler.step()
            step += 1
            if dist.get_rank() == 0:
                print(f"step {step}: loss {loss.item():.6f}", flush=True)
            if step % args.save_every == 0 or step == args.steps:
                saving = client.save(state, step=step, epoch=loader.epoch, metrics={"loss": loss})
            if step == args.kill_at:
                saving.wait_staged()  # from here on, that snapshot commits without this process
                os.kill(os.getpid(), signal.SIGKILL)
            if step == args.steps:
                break

dist.destroy_process_group()
