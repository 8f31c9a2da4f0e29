"""Train on four nodes with a hold at every step, lose one of them, and resume on its replacement.

Run it as `python examples/demo_nodes.py`. Here a node is a daemon and a torchrun of its own, all on loopback.
"""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

NODES, STEPS, COMMIT_EVERY, LOSE_AT = 4, 60, 25, 37


def train() -> None:
    import torch
    import torch.distributed as dist
    from torch import nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    from ckptd_client import Client

    Path(os.environ["CKPTD_RUNTIME_DIR"], "trainer").write_text(str(os.getpid()))
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 4))
    fully_shard(model, mesh=init_device_mesh("cpu", (NODES,)))  # so each node has what no other has
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    state = {"model": model, "optimizer": optimizer}

    with Client("demo", keep_last=3) as client:
        resumed = client.restore(state)
        for step in range(resumed.step + 1 if resumed else 1, STEPS + 1):
            batch = torch.randn(64, 64)
            loss = (model(batch) - batch[:, :4].sin()).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if dist.get_rank() == 0:
                print(f"step {step}: loss {loss.item():.6f}", flush=True)
            client.save(state, step=step, commit=step % COMMIT_EVERY == 0)
    dist.destroy_process_group()


class Node:
    def __init__(self, root: Path, number: int, port: int) -> None:
        self.folder = root / f"node{number}"
        self.folder.mkdir(mode=0o700)
        environment = os.environ | {
            "CKPTD_STORE": str(root / "store"),
            "CKPTD_RUNTIME_DIR": str(self.folder),
            "CKPTD_ADDRESS": f"unix:{self.folder}/daemon.sock",
            "CKPTD_INTERFACE": "lo",
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # or workers that restart find the addresses of the dead
        }
        torchrun = ["torch.distributed.run", f"--nnodes={NODES}", "--max-restarts=3", "--local-addr=127.0.0.1"]
        torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=demo"]
        torchrun += [f"--rdzv-conf=is_host={number == 1},keep_alive_interval=2", __file__, "train"]
        with (root / "log").open("a") as log:
            self.daemon, self.torchrun = (
                subprocess.Popen([sys.executable, "-m", *command], env=environment, stdout=log, stderr=log)
                for command in (["ckptd", "serve"], torchrun)
            )

    def lose(self) -> None:
        self.daemon.kill()
        if self.torchrun.poll() is None:
            self.torchrun.kill()
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                os.kill(int((self.folder / "trainer").read_text()), signal.SIGKILL)
        self.daemon.wait()
        self.torchrun.wait()


def watch(root: Path, nodes: list[Node], port: int) -> tuple[int, int | None]:
    """Show the job's progress, and lose a node. Returns the step that it had reached, and the one that it resumed."""
    reached, resumed, shown = 0, None, 0
    while True:
        codes, log = [node.torchrun.poll() for node in nodes], (root / "log").read_text()
        if any(codes):
            sys.exit(log)
        for line in (lines := log.split("\n")[:-1])[shown:]:
            if match := re.match(r"step (\d+):", line):
                step = int(match[1])
                reached = step if resumed is None else reached
                if step % 10 == 0 or LOSE_AT - 2 <= step <= max(reached, LOSE_AT) + 2:
                    print(f"   {line}", flush=True)
            elif match := re.match(r"ckptd: resumed .* at step (\d+)", line):
                resumed = int(match[1])
                print(f"   {line}", flush=True)
        shown = len(lines)
        if reached >= LOSE_AT and nodes[-1].folder.name == f"node{NODES}":
            print(f"2. kill -9 of node {NODES}'s daemon, torchrun and trainer. A new node takes its place.", flush=True)
            nodes.pop().lose()
            nodes.append(Node(root, NODES + 1, port))
        elif None not in codes:
            return reached, resumed
        time.sleep(0.02)


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        print(f"1. {NODES} nodes, with a hold at every step and a commit at every {COMMIT_EVERY}th", flush=True)
        nodes = [Node(Path(folder), number, port) for number in range(1, NODES + 1)]
        try:
            reached, resumed = watch(Path(folder), nodes, port)
        finally:
            for node in nodes:
                node.lose()
        print("$ ckptd ls demo", flush=True)
        subprocess.run([sys.executable, "-m", "ckptd", "ls", "demo", "--store", f"{folder}/store"], check=True)
    if resumed is None or reached - resumed > 2:
        sys.exit(f"The job had reached step {reached}, but resumed at {resumed}.")
    print(f"The job had reached step {reached} and resumed at step {resumed}: {reached - resumed} back.")


if __name__ == "__main__":
    train() if sys.argv[1:] else main()
