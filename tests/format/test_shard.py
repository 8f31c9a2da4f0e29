"""What is stored is written once, and stock Zarr readers can read it."""

import collections
import json
import math
from pathlib import Path

import numpy as np
import pytest
import tensorstore
import torch
import torch.distributed as dist
import xxhash
import zarr
from torch.distributed.tensor import DeviceMesh, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from ckptd_client import Client, load
from support.jobs import run_ranks
from support.states import bits, make_model, train
from support.steps import only_snapshot


def document(folder):
    """As docs/format.md has it, without any of ckptd's code."""
    text = (folder / "zarr.json").read_bytes()
    attributes = json.loads(text, parse_constant=pytest.fail)["attributes"]
    body = text[text.index(b'"ckptd":') + len(b'"ckptd":') : -2]
    assert xxhash.xxh3_128_hexdigest(body) == attributes["digest"]
    return attributes["ckptd"]


def with_zarr(folder):
    return zarr.open_group(folder.parents[1], mode="r")[f"{folder.parent.name}/{folder.name}"][:]


def with_tensorstore(folder):
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(folder)}}
    return tensorstore.open(spec).result().read().result()


def row_pieces(part, table, shapes):
    """The name, array offset and flat indices of all that a part stores of its rows, and where they end by dtype."""
    pieces, ends = [], collections.Counter()
    for number, rule in enumerate(table.get("rows", ())):
        tensors = {name: tensor for name, tensor in table["tensors"].items() if tensor.get("row") == number}
        first, axes, splits = next(iter(tensors.values())), rule["mesh"]["axes"], rule["mesh"].get("splits", [])
        ranks = [rank for a, b, step in part["groups"][first.get("group", 0)] for rank in range(a, b + 1, step)]
        at, row = np.unravel_index(ranks.index(part["rank"]), axes), []
        for name in tensors:
            box = np.arange(math.prod(shapes[name])).reshape(shapes[name])
            for axis, dim in splits:
                step = -(-box.shape[dim] // axes[axis])
                box = box.take(range(box.shape[dim])[at[axis] * step : (at[axis] + 1) * step], dim)
            row.append((name, box.flatten()))
        replica, total, shares = 0, sum(len(indices) for _, indices in row), rule["shares"]
        for axis in sorted(set(range(len(axes))) - {axis for axis, _ in splits}):
            replica = replica * axes[axis] + at[axis]
        begin, end = (total * edge // shares for edge in (replica, replica + 1)) if shares else (0, total)
        for name, indices in row:
            pieces.append((name, ends[first["dtype"]], stored := indices[max(begin, 0) : max(end, 0)]))
            ends[first["dtype"]] += len(stored)
            begin, end = begin - len(indices), end - len(indices)
    return pieces, ends


def assemble(snapshot, read):
    tensors = {}
    for folder in sorted(snapshot.glob("rank-*")):
        part = document(folder)
        arrays, table = {dtype: read(folder / dtype) for dtype in part["arrays"]}, part["table"]
        if isinstance(table, list):
            table = document(snapshot / f"shared-{table[1]}")
        pieces, ends = row_pieces(part, table, {name: tensor["shape"] for name, tensor in table["tensors"].items()})
        for name, tensor in table["tensors"].items():
            for piece in tensor.get("pieces", ()):
                pieces.append((name, ends[tensor["dtype"]] + piece["offset"], range(math.prod(tensor["shape"]))))
        for name, offset, indices in (piece for piece in pieces if len(piece[2])):
            array = arrays[table["tensors"][name]["dtype"]]
            whole = tensors.setdefault(name, np.zeros(table["tensors"][name]["shape"], array.dtype))
            np.put(whole, np.asarray(indices), array[offset : offset + len(indices)])
    return tensors


def files(folder):
    return [path for path in Path(folder).rglob("*") if path.is_file()]


@pytest.mark.parametrize("compress", [False, True])
def test_stock_readers_get_every_tensor(store, compress):
    torch.manual_seed(0)
    kinds = [torch.bool, torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float8_e5m2, torch.complex64]
    tensors = {str(dtype): (torch.randn(33, 7) * 9).to(dtype) for dtype in kinds}
    tensors |= {
        "scalar": torch.tensor(2.5),
        "large": torch.randn(2900, 1801),
        "zeros": torch.zeros(99, dtype=torch.int8),
    }
    with Client("run", store=store, compress=compress) as client:
        client.save({"t": tensors}, step=3, epoch=1, metrics={"loss": math.nan})
    snapshot = only_snapshot(store)

    commit = document(snapshot)
    assert [commit[key] for key in ("version", "step", "epoch", "metrics")] == [2, 3, 1, {"loss": "NaN"}]
    assert commit["bytes"] == sum(
        path.stat().st_size for path in [*snapshot.glob("*/*/c.*"), *snapshot.glob("*/*.json")]
    )
    assert len(list(snapshot.glob("*/float32/c.*"))) == 3
    for read in with_zarr, with_tensorstore:
        found = assemble(snapshot, read)
        assert found.keys() == {f"t/{name}" for name in tensors}
        for name, tensor in tensors.items():
            assert found[f"t/{name}"].shape == tensor.shape
            assert found[f"t/{name}"].tobytes() == bits(tensor).numpy().tobytes(), name


def save_replicas(rank, store):
    torch.manual_seed(0)
    net = make_model(width=1000)
    model = DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer)
    with Client("run", store=store) as client:
        client.save({"model": model, "optimizer": optimizer}, step=1)
    dist.barrier()
    return net.state_dict()


def test_replicas_each_write_their_share_of_one_copy(store):
    weights = run_ranks(save_replicas, 3, store)[0]
    snapshot, total = only_snapshot(store), 3 * sum(tensor.nbytes for tensor in weights.values())
    sizes = [sum(path.stat().st_size for path in files(part)) for part in snapshot.glob("rank-*")]
    assert len(sizes) == 3 and max(sizes) < 1.03 * total / 3
    found = assemble(snapshot, with_zarr)
    for name, tensor in weights.items():
        assert np.array_equal(found[f"model/{name}"], tensor.numpy())


def sharded_tensors():
    shapes = {"rows": (7, 5), "columns": (3, 9), "both": (5, 3, 3), "shared": (601, 501), "number": ()}
    return {name: torch.arange(1.0, math.prod(shape) + 1).view(shape) for name, shape in shapes.items()}


def save_shards(rank, store):
    mesh = DeviceMesh("cpu", [[0, 2], [3, 1]])
    cuts = {"rows": (0, 0), "columns": (1, None), "both": (2, 0), "shared": (None, 1), "number": (None, None)}
    state = {}
    for name, whole in sharded_tensors().items():
        placements = [Replicate() if dim is None else Shard(dim) for dim in cuts[name]]
        state[name] = distribute_tensor(whole, mesh, placements, src_data_rank=None)
    with Client("run", store=store) as client:
        client.save({"t": state, "own": torch.full((2,), 1.0)}, step=1)
    dist.barrier()


def test_the_specification_alone_is_enough_to_join_the_shards_of_a_mesh(store):
    run_ranks(save_shards, 4, store)
    found = assemble(only_snapshot(store), with_zarr)
    assert found.pop("own").tolist() == [1, 1]
    assert {name: each.tolist() for name, each in found.items()} == {
        f"t/{name}": whole.tolist() for name, whole in sharded_tensors().items()
    }
    loaded = load("run", store=store)["t"]
    assert all(torch.equal(loaded[name], whole) for name, whole in sharded_tensors().items())
