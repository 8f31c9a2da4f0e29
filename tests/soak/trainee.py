"""A training state whose every byte follows from a stamp, so that a mixed or stale restore cannot pass."""

import zlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel

from ckptd_client.job.ranks import my_place

DEFERRED = 730
"""A width at which the optimizer's state is large enough to be copied in the background."""

_ROWS = 12


class Trainee:
    """A DDP model with a frozen part, its optimizer, a sharded tensor and, with `own`, a value for each rank."""

    def __init__(self, width: int, *, own: bool = False) -> None:
        self._rank, size = my_place()
        self._net = nn.ParameterDict({"weight": torch.zeros(width, width), "frozen": torch.zeros(width, 32)})
        self._net["frozen"].requires_grad_(False)
        weight = self._net["weight"]
        optimizer = torch.optim.Adam([weight])
        weight.grad = torch.zeros_like(weight)
        optimizer.step()
        sharded, model = torch.zeros(_ROWS // size, 100, dtype=torch.int32), self._net
        if dist.is_initialized():
            sharded = DTensor.from_local(sharded, init_device_mesh("cpu", (size,)), [Shard(0)])
            model = DistributedDataParallel(model)
        self.state: dict[str, Any] = {"model": model, "optimizer": optimizer, "sharded": sharded, "stamp": None}
        if own:
            self.state["own"] = self.own_value(self._rank, None)

    @staticmethod
    def own_value(rank: int, stamp: object) -> torch.Tensor:
        return _pattern(f"own {rank}", stamp, torch.empty(50, dtype=torch.float64))

    def set(self, stamp: tuple[int, int]) -> None:
        self.state["stamp"] = stamp
        for tensor, expected in self._tensors():
            tensor.detach().copy_(expected)

    def holds(self, stamp: tuple[int, int]) -> bool:
        return self.state["stamp"] == stamp and all(torch.equal(*pair) for pair in self._tensors())

    def _tensors(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each live tensor, with what it should hold."""
        stamp, net, sharded = self.state["stamp"], self._net, self.state["sharded"]
        yield net["frozen"], _pattern("frozen", None, net["frozen"])
        yield net["weight"], _pattern("weight", stamp, net["weight"])
        for name, moment in self.state["optimizer"].state[net["weight"]].items():
            yield moment, _pattern(name, stamp, moment)
        local = sharded.to_local() if isinstance(sharded, DTensor) else sharded
        yield local, _pattern("sharded", stamp, sharded)[self._rank * len(local) :][: len(local)]
        if "own" in self.state:
            yield self.state["own"], self.own_value(self._rank, stamp)


def is_whole(loaded: dict[str, Any], stamp: tuple[int, int]) -> bool:
    """Whether what `load` gave for rank 0 is the state of one stamp."""
    tensors = {"weight": loaded["model"]["weight"], "sharded": loaded["sharded"]}
    tensors |= loaded["optimizer"]["state"][0] | ({"own 0": loaded["own"]} if "own" in loaded else {})
    frozen = loaded["model"]["frozen"]
    return (
        loaded["stamp"] == stamp
        and torch.equal(frozen, _pattern("frozen", None, frozen))
        and all(torch.equal(tensor, _pattern(name, stamp, tensor)) for name, tensor in tensors.items())
    )


def _pattern(name: str, stamp: object, like: torch.Tensor) -> torch.Tensor:
    first = zlib.crc32(f"{name} {stamp}".encode()) % 2**23  # so that every value is exact in float32
    return torch.arange(first, first + like.numel(), dtype=like.dtype).reshape(like.shape)
