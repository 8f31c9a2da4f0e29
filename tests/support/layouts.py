"""One model and its Adam, in every layout. Its sizes give uneven and empty shards."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel


@functools.cache
def mesh(*shape):
    return init_device_mesh("cpu", shape or (dist.get_world_size(),), mesh_dim_names=("a", "b")[: len(shape) or 1])


def tensor_parallel(net, over):
    return parallelize_module(net, over, {"up": ColwiseParallel(), "down": RowwiseParallel()})


def stage(net, index, count):
    for position, (name, _) in enumerate(list(net.named_children())):
        if position * count // 4 != index:
            delattr(net, name)
    return net


def sharded(net, over):
    for child in list(net.children())[1:]:
        fully_shard(child, mesh=over)
    return fully_shard(net, mesh=over)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        outer, inner = (7, 5) if torch.__version__ >= "2.8" else (6, 4)  # before, FSDP2 over TP had to be even
        self.up, self.down = nn.Linear(outer, inner), nn.Linear(inner, outer, bias=False)
        self.ones = nn.LayerNorm(5, bias=False)
        self.wide = nn.Linear(70_001, 1, bias=False)  # large enough for replicas to share it out


LAYOUTS = {
    "plain": lambda net: net,
    "data parallel": nn.DataParallel,
    "ddp": DistributedDataParallel,
    "zero": DistributedDataParallel,
    "fsdp": lambda net: sharded(net, mesh()),
    "hsdp": lambda net: sharded(net, mesh(2, 2)),
    "tp": lambda net: tensor_parallel(net, mesh()),
    "fsdp over tp": lambda net: sharded(tensor_parallel(net, mesh(2, 2)["b"]), mesh(2, 2)["a"]),
    "pipeline": lambda net: stage(net, dist.get_rank(), dist.get_world_size()),
    "pipeline of fsdp": lambda net: sharded(stage(net, dist.get_rank() // 2, 2), mesh(2, 2)["b"]),
}


def lay_out(layout, seed):
    """Returns the state, and the bare model in it."""
    torch.manual_seed(seed)
    model = LAYOUTS[layout](net := Net())
    if layout == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01 * (seed + 1))
    else:
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01 * (seed + 1))
    return {"model": model, "optimizer": optimizer}, net


def step(state):
    """It needs no forward pass, so it works in any layout."""
    for parameter in state["model"].parameters():
        parameter.grad = parameter.detach().clone()
    state["optimizer"].step()


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def contents(state, net):
    """What this rank has a part of, by name and at full size."""
    optimizer = getattr(state["optimizer"], "optim", state["optimizer"])
    found = {"lr": optimizer.param_groups[0]["lr"]}
    for name, parameter in net.named_parameters():
        found[name] = whole(parameter)
        found |= {f"{name}/{key}": whole(value) for key, value in optimizer.state.get(parameter, {}).items()}
    return found
