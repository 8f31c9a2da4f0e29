"""Train distilgpt2 while a second process scores its snapshots and a third publishes the best.

python examples/beside_training.py --output best
python examples/beside_training.py --alone --name alone      # the same training, to compare its step time

The three share nothing but the store, so with --role each can run on a machine of its own.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import time
from pydoc_data.topics import topics

import ckptd
from ckptd.export import export

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--name", default="beside", help="of the run")
parser.add_argument("--output", default="best", help="the folder for from_pretrained")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--save-every", type=int, default=5)
parser.add_argument("--alone", action="store_true", help="only train")
parser.add_argument("--role", choices=["score", "publish"])
args = parser.parse_args()


def prepare():
    """The model, its tokenizer, and Python's help pages to train on and to score on."""
    import torch  # not at the top, since publishing needs neither of these
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    rows = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False).input_ids).unfold(0, 64, 64)
    rows = rows[torch.randperm(len(rows), generator=torch.manual_seed(0))]
    return AutoModelForCausalLM.from_pretrained(args.model), tokenizer, rows[4:].split(2), rows[:4]


def train():
    import torch

    from ckptd_client import Client

    model, tokenizer, batches, _ = prepare()
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=5e-5)
    state, wall, cpu = {"model": model, "optimizer": optimizer, "tokenizer": tokenizer}, [], []
    with Client(args.name, keep_last=1, keep_best=2, best="val_loss:min") as client:
        resumed = client.restore(state)
        for step in range(resumed.step + 1 if resumed else 1, args.steps + 1):
            began, used = time.perf_counter(), time.process_time()
            batch = batches[step % len(batches)]
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % args.save_every == 0 or step == args.steps:
                client.save(state, step=step)
            wall.append(time.perf_counter() - began)
            cpu.append(time.process_time() - used)
    for name, average in [("median", statistics.median), ("mean", statistics.mean)] if wall else []:
        print(
            f"{name} step, with saves: {average(wall) * 1000:.0f} ms, {average(cpu) * 1000:.0f} ms of CPU", flush=True
        )


def score():
    from ckptd_client import follow, load_into, report

    model, _, _, held_out = prepare()
    model.eval().requires_grad_(False)
    for snapshot in follow(args.name):
        load_into({"model": model}, snapshot)
        loss = model(held_out, labels=held_out).loss
        report(snapshot, {"val_loss": loss})
        print(f"scored step {snapshot.step}: {loss:.4f}", flush=True)
        if snapshot.step >= args.steps:
            break


def publish():
    """It goes by the scores, since it is they that change the best."""
    published, step = None, 0
    while step < args.steps:
        time.sleep(0.5)
        if scored := [each for each in ckptd.snapshots(args.name) if "val_loss" in each.metrics]:
            best, step = min(reversed(scored), key=lambda each: each.metrics["val_loss"]), scored[-1].step
            if best.id != published:
                with contextlib.suppress(ckptd.NotFoundError):  # better ones have come since the listing
                    export(str(best), args.output, format="hf", force=True)
                    published = best.id
                    print(f"published step {best.step} to {args.output}", flush=True)


if args.role:
    os.environ["OMP_NUM_THREADS"] = "1"
    {"score": score, "publish": publish}[args.role]()
else:
    roles = [] if args.alone else ["score", "publish"]
    others = [subprocess.Popen([sys.executable, *sys.argv, "--role", role]) for role in roles]
    try:
        train()
        if any(other.wait() for other in others):
            sys.exit(1)
    finally:
        for other in others:
            other.terminate()
