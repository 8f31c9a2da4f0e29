"""What is stored is written once, and stock Zarr readers can read it."""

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
from torch.nn.parallel import DistributedDataParallel

from ckptd_client import Client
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


def assemble(snapshot, read):
    tensors = {}
    for folder in sorted(snapshot.glob("rank-*")):
        part = document(folder)
        arrays = {dtype: read(folder / dtype) for dtype in part["arrays"]}
        for name, tensor in part["table"]["tensors"].items():
            for piece in tensor.get("pieces", ()):
                array, shape = arrays[tensor["dtype"]], piece.get("shape", tensor["shape"])
                whole = tensors.setdefault(name, np.zeros(tensor["shape"], array.dtype))
                box = tuple(slice(a, a + n) for a, n in zip(piece.get("start", [0] * len(shape)), shape, strict=True))
                whole[box] = array[piece["offset"] : piece["offset"] + math.prod(shape)].reshape(shape)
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
    assert [commit[key] for key in ("version", "step", "epoch", "metrics")] == [1, 3, 1, {"loss": "NaN"}]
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
