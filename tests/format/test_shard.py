"""What is stored: readable by stock Zarr readers, written once, and shared with earlier snapshots where unchanged."""

import json
import math
from pathlib import Path

import msgspec
import numpy as np
import pytest
import tensorstore
import torch
import torch.distributed as dist
import xxhash
import zarr
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ckptd import DamageError
from ckptd.format.metadata import Table
from ckptd_client import Client, load, load_into
from support.daemons import daemon_of
from support.jobs import run_ranks
from support.states import assert_same, bits, frozen_copy, make_model, train, trained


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


def only_snapshot(store):
    (folder,) = Path(store, "run").glob("0*")
    return folder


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


@pytest.mark.parametrize("group", [(0,), (3, 9), (0, 1, 2, 3), (1, 3, 5, 6), (0, 1, 4, 5, 8, 9), (2, 3, 5, 8, 13)])
def test_a_group_of_ranks_is_stored_in_runs(group):
    stored = msgspec.json.encode(Table.of([group, range(1, 9999, 2)], {}, {}))
    assert msgspec.json.decode(stored, type=Table).groups == [group, tuple(range(1, 9999, 2))]
    assert len(stored) < 100


def adapted():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 3000), nn.Linear(3000, 3000), nn.Linear(3000, 4))
    model[1].requires_grad_(False)
    return {"model": model, "optimizer": torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)}


@pytest.mark.parametrize("compress", [False, True])
def test_unchanged_shards_are_shared_two_saves_apart(store, compress):
    state, snapshots, expected = adapted(), [], []
    with Client("run", store=store, compress=compress) as client:
        for step in range(5):
            train(state["model"], state["optimizer"])
            expected.append(frozen_copy(state))
            snapshots.append(Path(store, "run", client.save(state, step=step).wait().id))
            if step == 2:  # a file that is no longer as written must not be passed on
                with (snapshots[1] / "rank-00000/float32/c.0").open("ab") as shard:
                    shard.write(b"!")
    inodes = [[path.stat().st_ino for path in sorted(each.glob("*/float32/c.*"))] for each in snapshots]
    shared = [[a == b for a, b in zip(inodes[step], inodes[step + 2], strict=True)] for step in range(3)]
    assert shared == [[True] * 4 + [False], [False] + [True] * 3 + [False], [True] * 4 + [False]]
    assert set(inodes[3]).isdisjoint(inodes[4])
    for path in files(snapshots[0]):
        path.unlink()
    for step in 2, 3, 4:
        assert_same(load(f"run@{step}", store=store), expected[step])


def test_unchanged_shards_are_copied_on_the_server(s3_url):
    state = adapted()
    with Client("run", store=s3_url, keep_last=2) as client:
        for step in range(3):
            train(state["model"], state["optimizer"])
            snapshot = client.save(state, step=step).wait()
        assert daemon_of(s3_url).reused_bytes > 0.8 * snapshot.bytes
    assert_same(load("run", store=s3_url), frozen_copy(state))


def restore_replicas(rank, store):
    state = trained(1, width=1024, steps=0)
    with Client("run", store=store) as client:
        client.restore(state | {"model": DistributedDataParallel(state["model"])})
    return frozen_copy(state)


def test_a_compressed_snapshot_is_smaller_and_restores_from_anywhere(store, serve):
    daemon = serve(store)
    state = trained(width=1024)
    expected = frozen_copy(state)
    with Client("run", store=store, compress=True) as client:
        snapshot = client.save(state, step=1).wait()
    assert snapshot.bytes < 0.9 * 3 * sum(parameter.nbytes for parameter in state["model"].parameters())
    assert_same(load("run", store=store), expected)
    for source in "memory", "store":
        assert_same(run_ranks(restore_replicas, 2, store), [expected] * 2, source)
        fetched = daemon.status().fetched_bytes
        assert fetched == 0 if source == "memory" else 0.99 * snapshot.bytes < fetched <= snapshot.bytes
        daemon.kill()
        daemon = serve(store)


def test_damage_to_a_compressed_shard_never_gives_wrong_data(store):
    state = trained(width=64)
    with Client("run", store=store, compress=True) as client:
        client.save(state, step=1)
    (shard,) = only_snapshot(store).glob("*/float32/c.*")
    good, caught = shard.read_bytes(), 0
    offsets = [*range(4096, 4096 + 40), *range(4200, len(good), 997)]
    for bad in [good[:-1], *(good[:at] + bytes([good[at] ^ 0x40]) + good[at + 1 :] for at in offsets)]:
        shard.write_bytes(bad)
        fresh = trained(1, width=64, steps=0)
        try:
            load_into(fresh, "run", store=store)
        except DamageError:
            caught += 1
        else:  # a bit that the decoder ignores
            assert_same(frozen_copy(fresh), frozen_copy(state))
    assert caught > 0.9 * len(offsets)
