"""Check that a snapshot written under each Python restores bit for bit under every one of them.

Usage: python tools/exchange.py PYTHON...
"""

import hashlib
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ckptd_client import Client

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import layouts
from support.daemons import stop_daemons
from support.jobs import run_ranks
from support.states import bits, seed_all

RANKS = {"plain": None, "ddp": 2, "fsdp": 2}
DTYPES = ["float64", "float16", "bfloat16", "complex64", "int64", "int8", "uint16"]
DTYPES += ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"]


def make_state(layout, seed, rank):
    seed_all(seed)
    blocks = (nn.TransformerEncoderLayer(32, 4, 4099, batch_first=True) for _ in range(2))
    net = nn.Sequential(nn.Embedding(101, 32), *blocks, nn.BatchNorm1d(8), nn.Linear(32, 101))
    model = layouts.LAYOUTS[layout](net)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3 * seed, eps=1e-8 * seed)
    noise = torch.randint(256, (3, 40), dtype=torch.uint8)
    state = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10 * seed),
        "scaler": torch.amp.GradScaler("cpu", init_scale=2.0**seed, growth_interval=2),
        "tensors": {name: noise.clone().view(getattr(torch, name)) for name in DTYPES} | {"bool": noise > 127},
    }
    seed_all(100 * seed + rank)
    return state, net


def step(state):
    tokens = torch.randint(101, (4, 8))
    loss = nn.functional.cross_entropy(state["model"](tokens).flatten(0, 1), tokens.flatten())
    state["scaler"].scale(loss).backward()
    state["scaler"].step(state["optimizer"])
    state["scaler"].update()
    state["optimizer"].zero_grad()
    state["scheduler"].step()
    assert loss.isfinite()


def facts(value, path):
    """A line of text for each leaf, which ckptd has no part in."""
    if isinstance(value, dict):
        for key, each in value.items():
            yield from facts(each, f"{path}/{key}")
    elif isinstance(value, torch.Tensor):
        whole = value.full_tensor() if isinstance(value, DTensor) else value
        yield path, f"{whole.dtype} {tuple(whole.shape)} {hashlib.sha256(bits(whole).numpy()).hexdigest()}"
    else:
        yield path, repr(value)


def describe(state, net, *, draws):
    optimizer = state["optimizer"]
    seen = {
        "model": net.state_dict(),
        "optimizer": {name: optimizer.state[parameter] for name, parameter in net.named_parameters()},
        # Releases add keys of their own to these two.
        "group": {key: optimizer.param_groups[0][key] for key in ("lr", "initial_lr", "betas", "eps", "weight_decay")},
        "scheduler": {key: getattr(state["scheduler"], key) for key in ("T_max", "base_lrs", "last_epoch", "_last_lr")},
        "scaler": state["scaler"].state_dict(),
        "tensors": state["tensors"],
    }
    if draws:
        seen["draws"] = {"torch": torch.randint(2**62, (4,)), "numpy": np.random.random(), "python": random.random()}
    else:  # nor does another layout have each rank's own statistics
        seen["model"] = dict(net.named_parameters())
    return dict(facts(seen, ""))


def write(rank, layout, folder, run):
    state, net = make_state(layout, 1, rank)
    for _ in range(3):
        step(state)
    with Client(run, store=folder / "store") as client:
        client.save(state, step=3)
    (folder / f"{run}.{rank}.json").write_text(json.dumps(describe(state, net, draws=True)))


def read(rank, layout, folder, runs):
    """Returns how many values were compared."""
    count = 0
    for run in runs:
        state, net = make_state(layout, 2, rank)
        with Client(run, store=folder / "store") as client:
            assert client.restore(state).step == 3
        alike = run.endswith(layout)
        saved = json.loads((folder / f"{run}.{rank if alike else 0}.json").read_text())
        restored = describe(state, net, draws=alike)
        wrong = {path: (saved.get(path), fact) for path, fact in restored.items() if saved.get(path) != fact}
        assert not wrong, f"{run} as {layout}, saved and restored: {wrong}"
        assert not alike or restored.keys() == saved.keys(), f"{run}: {saved.keys() - restored.keys()} did not return"
        step(state)
        count += len(restored)
    return count


def take_turn(verb, folder):
    me = "torch{}-py{}.{}".format(torch.__version__.partition("+")[0], *sys.version_info[:2])
    runs = sorted(path.name.removesuffix(".0.json") for path in folder.glob("*.0.json"))
    try:
        if verb == "--write":
            for layout, ranks in RANKS.items():
                run_ranks(write, ranks, layout, folder, f"{me}-{layout}")
        else:
            count = sum(sum(run_ranks(read, ranks, layout, folder, runs)) for layout, ranks in RANKS.items())
            assert count
            print(f"{me} restored {len(runs)} snapshots in each of {len(RANKS)} layouts: all {count} values are equal")
    finally:
        stop_daemons(str(folder / "store"))  # or the next Python would use them, and their memory


def main(pythons):
    with tempfile.TemporaryDirectory(prefix="ckptd-", dir="/tmp") as folder:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("CKPTD_")}
        environment.update(CKPTD_RUNTIME_DIR=folder, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
        for verb in ("--write", "--read"):
            for python in pythons:
                if subprocess.run([python, __file__, verb, folder], env=environment).returncode:
                    sys.exit(f"{python} failed to {verb[2:]}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--write" | "--read" as verb, folder]:
            take_turn(verb, Path(folder).resolve())
        case []:
            sys.exit(__doc__)
        case pythons:
            main(pythons)
