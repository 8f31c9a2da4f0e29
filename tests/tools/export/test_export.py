"""What exports hold, as stock tools read them."""

import argparse
import collections
import dataclasses
import enum
import json
import pathlib
import random

import numpy as np
import pytest
import safetensors
import safetensors.torch
import tensorstore
import torch
import zarr
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.optim.swa_utils import AveragedModel

import ckptd
from ckptd import MismatchError, NotFoundError, UsageError
from ckptd.export import export
from ckptd.tools import hierarchy
from ckptd.tools.export import blocks
from ckptd_client import Client, load
from ckptd_client.importing import import_checkpoint
from support.files import read
from support.jobs import run_ranks
from support.states import assert_same, assert_train_alike, make_model, train, trained


def save(store, state, run="run"):
    with Client(run, store=store) as client:
        client.save(state, step=7, epoch=2, metrics={"loss": float("nan")})


def arrays_of(group):
    return {name: np.asarray(node[...]) for name, node in group.members(None) if isinstance(node, zarr.Array)}


def test_stock_torch_goes_on_training_from_a_pt(store, tmp_path):
    def make(seed):
        state = trained(seed)
        return state | {"scheduler": torch.optim.lr_scheduler.MultiStepLR(state["optimizer"], [2])}

    old, new, seen = make(0), make(1), []
    save(store, old)
    exported = export("run", tmp_path / "run.pt", store=store, progress=lambda *counts: seen.append(counts))
    assert (exported.paths, exported.bytes) == ([tmp_path / "run.pt"], (tmp_path / "run.pt").stat().st_size)
    assert [line.split(" (")[0] for line in exported.left_out] == ["the metrics loss", "the RNG streams"]
    assert seen == sorted(seen) and seen[0][0] == 0 < seen[-1][0] == seen[-1][1]
    file = torch.load(tmp_path / "run.pt")
    assert (file["step"], file["epoch"]) == (7, 2)
    for name, live in new.items():
        live.load_state_dict(file[name])
    assert_train_alike(new, old)


Point = collections.namedtuple("Point", "x y")


class Mode(enum.Enum):
    FAST = "fast"


@dataclasses.dataclass
class Config:
    mode: Mode


def test_a_pt_holds_only_what_the_default_loader_takes(store, tmp_path):
    pairs = {
        "scalar": (np.float32(0.5), 0.5),
        "array": (np.arange(3, dtype=">i2"), torch.arange(3, dtype=torch.int16)),
        "large": (np.ones(5000), torch.ones(5000, dtype=torch.float64)),
        "words": (np.array(["a"]), ["a"]),
        "args": (argparse.Namespace(data=pathlib.Path("a/b")), {"data": "a/b"}),
        "containers": (collections.defaultdict(list, a=collections.deque([range(2)])), {"a": [(0, 2, 1)]}),
        "keys": ({frozenset({1}): Point(1, b"")}, {(1,): (1, bytearray())}),
        "config": (Config(Mode.FAST), {"mode": "fast"}),
        "huge": (2**3000, hex(2**3000)),
        "same": ([{1}, b"a", 1j, collections.Counter(a=2), torch.Size([1]), torch.int8, torch.eye(2).to_sparse()],) * 2,
    }
    streams = [np.random.RandomState(1).get_state(), np.random.default_rng(2), random.Random(3), torch.Generator()]
    save(store, {"values": {name: pair[0] for name, pair in pairs.items()}, "streams": streams, "step": "mine"})
    notes = export("run", tmp_path / "run.pt", store=store).notes
    assert any(note.startswith("Namespace became dict") and note.endswith("values/args") for note in notes)
    file = torch.load(tmp_path / "run.pt")
    assert_same(file["values"], {name: pair[1] for name, pair in pairs.items()})
    assert file["step"] == "mine"
    legacy, modern, python = np.random.RandomState(), np.random.default_rng(), random.Random()
    legacy.set_state(file["streams"][0])
    modern.bit_generator.state = file["streams"][1]
    python.setstate(file["streams"][2])
    torch.Generator().set_state(file["streams"][3])
    expected = [np.random.RandomState(1).random(), streams[1].random(), streams[2].random()]
    assert [legacy.random(), modern.random(), python.random()] == expected


def test_tensors_of_any_type_and_shape_cross_blocks_shards_and_chunks(store, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", 8192)
    monkeypatch.setattr(hierarchy, "CHUNK", 1000)
    torch.manual_seed(0)
    dtypes = "bool uint8 int16 uint32 int64 float16 bfloat16 float32 float64 complex64 float8_e4m3fn float8_e5m2fnuz"
    dtypes += " float8_e5m2 float8_e4m3fnuz float8_e8m0fnu"
    weights = {
        f"{name}.{'x'.join(map(str, shape))}": torch.rand(shape).mul(100).to(getattr(torch, name))
        for name in dtypes.split()
        for shape in [(), (0, 3), (3,), (37, 41), (2, 1301)]
    }
    save(store, {"model": weights})
    export("run", tmp_path / "one.safetensors", store=store)
    assert_same(safetensors.torch.load_file(tmp_path / "one.safetensors"), weights)

    safetensors.torch.save_file(weights, tmp_path / "stock.safetensors")
    for name in ("one.safetensors", "stock.safetensors"):
        assert_same(read(tmp_path / name), weights)

    exported = export("run", f"{tmp_path}/many/", store=store, max_shard_bytes=20_000)
    *shards, index = exported.paths
    assert sorted(index.parent.iterdir()) == sorted(exported.paths) and len(shards) > 5
    listing = json.loads(index.read_text())
    assert listing["metadata"]["total_size"] == sum(tensor.nbytes for tensor in weights.values())
    files = {path.name: safetensors.torch.load_file(path) for path in shards}
    assert all(len(file) == 1 or sum(each.nbytes for each in file.values()) <= 20_000 for file in files.values())
    assert_same({name: files[file][name] for name, file in listing["weight_map"].items()}, weights)

    exported = export("run", tmp_path / "run.zarr", store=store)
    assert any("no bfloat16" in note for note in exported.notes)
    group = zarr.open_group(tmp_path / "run.zarr", mode="r")
    assert (group.attrs["step"], group.attrs["metrics"]) == (7, {"loss": "NaN"})
    expected = {f"model/{k}": (v.float() if k.startswith(("bf", "float8")) else v).numpy() for k, v in weights.items()}
    assert_same(arrays_of(group), expected)
    for name, array in expected.items():
        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(tmp_path / "run.zarr" / name)}}
        assert np.array_equal(tensorstore.open(spec).result().read().result(), array), name


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm, self.head = nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.Linear(4, 9)
        self.head.weight = self.embedding.weight


def test_ties_survive_safetensors_and_casts(store, tmp_path):
    model = Tied()
    save(store, {"net": model})
    export("run", tmp_path / "tied.safetensors", store=store)
    with safetensors.safe_open(tmp_path / "tied.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt", "head.weight": "embedding.weight"}
    safetensors.torch.load_model(other := Tied(), tmp_path / "tied.safetensors")
    assert_same(other.state_dict(), model.state_dict())

    export("run", tmp_path / "shards", store=store, format="safetensors", max_shard_bytes=50)
    import_checkpoint(tmp_path / "shards", "again", store=store)
    assert_same(load("again", store=store)["model"], model.state_dict())
    export("again", tmp_path / "half.pt", store=store, items="model", dtype="fp16")
    half = torch.load(tmp_path / "half.pt")
    assert_same(half, model.half().state_dict())
    assert half["head.weight"].data_ptr() == half["embedding.weight"].data_ptr()


def test_casts_round_as_torch_does_and_spare_optimizers(store, tmp_path):
    state = trained()
    weights = {"w": torch.randn(999), "b": torch.randn(9).bfloat16(), "d": torch.randn(()).double()}
    weights["mask"] = torch.tensor([torch.finfo(torch.float32).min, -torch.inf, 0])
    kept = {"count": torch.tensor(70000), "code": torch.ones(2).to(torch.float8_e4m3fn)}
    save(store, state | {"extra": weights | kept, "large": {"w": torch.tensor([1e6])}})
    for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
        export("run", tmp_path / "cast.safetensors", store=store, items="extra", dtype=str(dtype), force=True)
        expected = {name: tensor.to(dtype) for name, tensor in weights.items()} | kept
        assert_same(safetensors.torch.load_file(tmp_path / "cast.safetensors"), expected)
    notes = export("run", tmp_path / "cast.pt", store=store, dtype="bf16").notes
    assert "optimizer state is never cast: optimizer" in notes
    assert_same(torch.load(tmp_path / "cast.pt")["optimizer"], state["optimizer"].state_dict())
    for name in ("large.pt", "large.safetensors", "large.zarr"):
        with pytest.raises(UsageError, match=r"large/w holds 1e\+06, which is infinite as float16"):
            export("run", tmp_path / name, store=store, items="large", dtype="float16")
        assert not (tmp_path / name).exists()


def test_choosing_items_and_listing_the_rest(store, tmp_path):
    def exported(*items, run="run"):
        result = export(run, tmp_path / "out.safetensors", store=store, items=items, force=True)
        return safetensors.torch.load_file(result.paths[0]), [line.split(" (")[0] for line in result.left_out]

    model, average = make_model(0), AveragedModel(make_model(1))
    odd = {"w": torch.ones(1), "decay": 0.9, "graph": torch.eye(2).to_sparse(), "z": torch.ones(1).cdouble()}
    save(store, {"ema": average, "model": model, "odd": odd, "notes": "text"})
    weights, left_out = exported()
    assert_same(weights, dict(model.state_dict()))
    assert left_out == ["ema", "odd", "notes", "the RNG streams"]
    assert "--item ema/module drops" in export("run", tmp_path / "ema.safetensors", store=store, items="ema").notes[0]
    weights, left_out = exported("ema/module")
    assert_same(weights, dict(average.module.state_dict()))
    assert "the rest of ema" in left_out
    export("run", tmp_path / "ema.pt", store=store, items="ema/module")
    assert_same(torch.load(tmp_path / "ema.pt"), average.module.state_dict())
    weights, left_out = exported("odd", "model")
    assert set(weights) == {"odd.w", *(f"model.{name}" for name in model.state_dict())}
    assert left_out[:3] == ["odd/decay", "odd/graph", "odd/z"]

    with pytest.raises(NotFoundError, match="no item modle; it has ema, model"):
        exported("modle")
    for name in ("x.pt", "x.zarr"):
        with pytest.raises(NotFoundError, match="no ema/mod; that item has ema/n_averaged"):
            export("run", tmp_path / name, store=store, items="ema/mod")
    with pytest.raises(UsageError, match="no tensor to export in notes"):
        exported("notes")
    save(store, {"generator": model, "critic": average}, "gan")
    with pytest.raises(UsageError, match=r"several models.*--item: generator, critic"):
        exported(run="gan")


def test_names_stay_inside_the_export(store, tmp_path):
    names = [
        "../../../up",
        "/etc/root",
        "a",
        "a/b",
        "..",
        "",
        "zarr.json",
        "c.0",
        "x" * 300,
        "n\0l",
        "b\\s",
        "é\x1b[2J",
    ]
    weights = {name: torch.full((2,), float(number)) for number, name in enumerate([*names, "__metadata__"])}
    save(store, {"..": weights})
    folder = tmp_path / "deep" / "er" / "out"
    exported = export("run", folder / "run.zarr", store=store)
    assert all(note.isprintable() for note in exported.notes)
    assert {path.name for path in tmp_path.iterdir()} == {"store", "deep"}
    assert all(path.is_relative_to(folder / "run.zarr") for path in (tmp_path / "deep").rglob("*") if path.is_file())
    arrays = arrays_of(zarr.open_group(folder / "run.zarr", mode="r"))
    assert sorted(array[0] for array in arrays.values()) == list(range(len(weights)))
    assert_same(arrays, arrays_of(ckptd.open_zarr("run", store=store)))

    export("run", folder / "run.safetensors", store=store)
    weights["__metadata__~"] = weights.pop("__metadata__")
    assert_same(safetensors.torch.load_file(folder / "run.safetensors"), weights)


def save_sharded(rank, store):
    mesh = init_device_mesh("cpu", (3,))
    model = fully_shard(make_model(width=7), mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer)
    norm = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(2))
    norm.module.running_mean.fill_(rank + 1)
    state = {"model": model, "optimizer": optimizer, "norm": norm, "seen": torch.tensor(rank), "same": torch.ones(2)}
    save(store, state | {"columns": distribute_tensor(torch.arange(20.0).view(4, 5), mesh, [Shard(1)])})
    save(store, {"model": make_model(seed=rank)}, "apart")
    save(store, {"model": nn.ModuleDict({f"stage{rank}": nn.Linear(1, 1, bias=False)})}, "stages")
    moments = [optimizer.state[parameter]["exp_avg"].full_tensor() for parameter in model.parameters()]
    return {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}, moments


def test_sharded_snapshots_export_whole(store, tmp_path):
    weights, moments = run_ranks(save_sharded, 3, store)[0]
    export("run", tmp_path / "run.safetensors", store=store)
    assert_same(safetensors.torch.load_file(tmp_path / "run.safetensors"), weights)
    for name in ("run.pt", "run.zarr"):
        exported = export("run", tmp_path / name, store=store)
        assert any(line.startswith("seen (differs between the ranks") for line in exported.left_out)
        assert any("buffers of norm" in note for note in exported.notes)
    file, arrays = torch.load(tmp_path / "run.pt"), arrays_of(zarr.open_group(tmp_path / "run.zarr", mode="r"))
    model = make_model(width=7)
    optimizer = torch.optim.AdamW(model.parameters())
    model.load_state_dict(file["model"])
    optimizer.load_state_dict(file["optimizer"])
    assert_same(dict(model.state_dict()), weights)
    assert_same([optimizer.state[parameter]["exp_avg"] for parameter in model.parameters()], moments)
    assert_same(arrays["columns"], np.arange(20, dtype="f4").reshape(4, 5))
    assert_same(arrays["optimizer/state/model/0.weight/exp_avg"], moments[0].numpy())
    assert arrays["norm/running_mean"][0] == file["norm"]["running_mean"][0] == 1
    assert "same" in arrays and "same" in file and "seen" not in arrays and "seen" not in file

    for name, open_it in {"rank.pt": torch.load, "rank.safetensors": safetensors.torch.load_file}.items():
        with pytest.raises(MismatchError, match="--rank"):
            export("apart", tmp_path / name, store=store)
        export("apart", tmp_path / name, store=store, items="model", rank=2)
        assert_same(dict(open_it(tmp_path / name)), dict(make_model(seed=2).state_dict()))
        export("stages", tmp_path / name, store=store, items="model", force=True)
        assert list(open_it(tmp_path / name)) == [f"stage{rank}.weight" for rank in range(3)]
