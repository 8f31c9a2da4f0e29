"""Importing a safetensors file."""

import json

import pytest
import safetensors.torch
from torch import nn

from ckptd import CkptdError
from ckptd_client import load, load_into
from ckptd_client.importing import import_checkpoint
from support.files import read
from support.states import assert_same


def test_safetensors_with_aliases(tmp_path, store):
    def make(tied):
        model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
        model[1].weight = model[0].weight if tied else model[1].weight
        return model

    saved = make(tied=True)
    safetensors.torch.save_model(saved, tmp_path / "weights.bin", {"format": "pt", "author": "someone"})
    import_checkpoint(tmp_path / "weights.bin", "run", store=store)
    loaded = load("run", store=store)["model"]
    assert loaded["0.weight"] is loaded["1.weight"]
    for model in (make(tied=True), make(tied=False)):
        load_into({"model": model}, "run", store=store)
        assert_same(model.state_dict(), saved.state_dict())


def test_a_file_larger_than_memory_is_only_mapped(tmp_path):
    size = 1 << 40
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    with (tmp_path / "sparse.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)
    assert read(tmp_path / "sparse.safetensors")["w"].shape == (size,)
    (tmp_path / "sparse.safetensors").unlink()


@pytest.mark.parametrize(
    "entry",
    [
        {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]},
        {"dtype": "U8", "shape": [4], "data_offsets": [4, 8]},
        {"dtype": "U8", "shape": [9], "data_offsets": [0, 9]},
        {"dtype": "F32", "shape": [8], "data_offsets": [0, 8]},
        {"dtype": "U8", "shape": [-1, -8], "data_offsets": [0, 8]},
        {"dtype": "U8", "shape": [0, 2**50, 2**50], "data_offsets": [0, 0]},
        {"dtype": "U8", "shape": [8]},
    ],
)
def test_a_safetensors_header_must_account_for_every_byte(tmp_path, entry):
    header = json.dumps({"w": entry}).encode()
    (tmp_path / "w.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    with pytest.raises(CkptdError, match="cut short or damaged"):
        read(tmp_path / "w.safetensors")
