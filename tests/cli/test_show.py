"""`show`."""

import re

from support.cli import ckptd, row
from support.samples import samples


def test_show_gives_items_tensors_and_values():
    text = ckptd("show", "train@40", store=samples()).out
    assert row("metrics", text) == "loss 2, acc 0.5" and row("topology", text) == "1 rank, cpu"
    assert row("model", text).startswith("Sequential, 6 tensors")
    assert row("3.weight", text) == "float32 [16, 16] 1.0 KiB"
    assert row("betas", text) == "(0.9, 0.999)" and row("batch", text) == "8"
    odd = ckptd("show", "odd@1", store=samples()).out
    assert "tied to odd/tied/0" in odd and row("1~", odd) == "int64 [] = 2 8 B"
    assert row("one", odd) == "1" and row("sparse", odd) == "sparse_coo [3, 3]"
    found = ckptd("show", "train", "-p", "model/0.*", "-p", "config", "--json", store=samples()).json
    assert [item["kind"] for item in found["items"]] == ["module", "optimizer", "value"]
    assert [entry["name"] for entry in found["entries"]] == ["model/0.weight", "model/0.bias", "config", "config/batch"]
    assert found["entries"][0].items() >= {"dtype": "float32", "shape": [16, 8], "bytes": 512}.items()
    assert found["entries"][3]["value"] == 8


def test_show_tells_the_ranks_apart():
    text = ckptd("show", "three", store=samples()).out
    assert row("topology", text) == "3 ranks, cpu"
    assert row("0.weight", text) == "float32 [4, 4] 64 B"
    assert row("sharded", text) == "float32 [7, 10] 280 B"
    assert row("own", text).endswith("3 separate copies")
    assert re.search(r"seed +0 +rank 0\n +1 +rank 1\n +2 +rank 2\n", text)
    found = ckptd("show", "three", "-p", "mine/ragged", "--json", store=samples()).json["entries"]
    assert [(entry["ranks"], entry["shape"]) for entry in found] == [([0], [1]), ([1], [2]), ([2], [3])]
