"""Exports for safetensors."""

import safetensors
import safetensors.torch
import torch
from torch import nn

from ckptd.export import export
from ckptd_client import load
from ckptd_client.importing import import_checkpoint
from support.exports import save
from support.states import assert_same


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
