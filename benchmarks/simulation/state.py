"""One rank's state in a large job: real DTensors on a process group that has no peers, in memory that is untouched."""

import math
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

OWN = "position"
"""The item that differs on every rank, which a restore on another number of ranks must leave out."""
_WIDTH, _KEYS, _HIDDEN, _WORDS = 8192, 1024, 28672, 128256
_LAYER = {
    "self_attn.q_proj": (_WIDTH, _WIDTH),
    "self_attn.k_proj": (_KEYS, _WIDTH),
    "self_attn.v_proj": (_KEYS, _WIDTH),
    "self_attn.o_proj": (_WIDTH, _WIDTH),
    "mlp.gate_proj": (_HIDDEN, _WIDTH),
    "mlp.up_proj": (_HIDDEN, _WIDTH),
    "mlp.down_proj": (_WIDTH, _HIDDEN),
    "input_layernorm": (_WIDTH,),
    "post_attention_layernorm": (_WIDTH,),
}


class Job(NamedTuple):
    """With its 80 layers, this trains Llama 3 70B."""

    ranks: int
    hybrid: bool
    """HSDP, with 64 shards where the ranks allow it, rather than FSDP2."""
    layers: int = 80

    @property
    def shards(self) -> int:
        return math.gcd(self.ranks, 64) if self.hybrid else self.ranks

    @property
    def sample(self) -> list[int]:
        """The first rank, the second, one in the middle, and the last, whose shards are short or empty."""
        return [0, 1, self.ranks // 2 + self.shards // 16 + 1, self.ranks - 1]

    def shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield "model.embed_tokens", (_WORDS, _WIDTH)
        for layer in range(self.layers):
            yield from ((f"model.layers.{layer}.{name}", shape) for name, shape in _LAYER.items())
        yield "model.norm", (_WIDTH,)
        yield "lm_head", (_WORDS, _WIDTH)

    def state(self, rank: int, *, trained: bool) -> dict[str, Any]:
        """This makes the process that rank, for good."""
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=self.ranks)
        mesh = init_device_mesh("cpu", (self.ranks // self.shards, self.shards)[not self.hybrid :])
        placements = (Replicate(), Shard(0))[not self.hybrid :]

        def sharded(shape: tuple[int, ...]) -> DTensor:
            whole, step = torch.empty(shape, device="meta"), -(-shape[0] // self.shards)
            local = torch.empty(len(range(shape[0])[rank % self.shards * step :][:step]), *shape[1:])
            return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())

        model = nn.Module()
        for path, shape in self.shapes():
            module = model
            for name in path.split("."):
                if not hasattr(module, name):
                    module.add_module(name, nn.Module())
                module = getattr(module, name)
            module.weight = nn.Parameter(sharded(shape))
        matrices, norms = ([each for each in model.parameters() if each.ndim == ndim] for ndim in (2, 1))
        optimizer = torch.optim.AdamW([{"params": matrices}, {"params": norms, "weight_decay": 0.0}])
        for each in model.parameters() if trained else ():
            moments = {name: sharded(each.shape) for name in ("exp_avg", "exp_avg_sq")}
            optimizer.state[each] = {"step": torch.tensor(5.0), **moments}
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100_000)
        seed(rank if trained else self.ranks + rank)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler, OWN: position(rank) if trained else {}}


def position(rank: int) -> dict[str, int]:
    return {"file": rank, "offset": 7919 * rank}


def seed(rank: int) -> None:
    random.seed(rank)
    np.random.seed(rank)
    torch.default_generator.manual_seed(rank)
