"""Tensors of any type and size stream into an export."""

import json
import subprocess
import sys

import numpy as np
import safetensors
import safetensors.torch
import tensorstore
import torch
import zarr

from ckptd.export import export
from ckptd.reading import batches
from ckptd.tools import hierarchy
from ckptd_client import Client
from support.exports import arrays_of, save
from support.files import read
from support.states import assert_same

STREAM = """
import re, sys
from ckptd.export import export
from ckptd.reading import batches

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10

batches.BYTES, before = 8 << 20, peak()
for name in ("large.safetensors", "large.zarr"):
    assert export("large", f"{sys.argv[2]}/{name}", store=sys.argv[1], dtype="float32").bytes > 256 << 20
assert "torch" not in sys.modules
print(peak() - before)
"""


def test_streaming_needs_neither_torch_nor_the_tensors_size_in_memory(store, tmp_path):
    with Client("large", store=store) as client:
        client.save({"model": {"w": torch.ones(64 << 20, dtype=torch.bfloat16)}}, step=1)
    grown = subprocess.run([sys.executable, "-c", STREAM, store, tmp_path], check=True, stdout=subprocess.PIPE).stdout
    assert int(grown) < 112 << 20


def test_tensors_of_any_type_and_shape_cross_blocks_shards_and_chunks(store, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "BYTES", 8192)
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
