"""What a snapshot says of its model's folder is untrusted."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file

from ckptd.errors import DamageError, UsageError
from ckptd.export import export
from ckptd.format.pretrained import Join, Pretrained, Take, Weight, Zeros
from ckptd.repository import removal
from ckptd.repository.retention import Policy
from support.cli import flip, folder_of
from support.described import save_described
from support.steps import repository_of, steps_in

WHOLE = Weight((4,), "w")


def document(files=None, weight=WHOLE, name="w", file="model.safetensors"):
    return Pretrained("", files or {}, {file: {name: weight}})


def test_forged_descriptions_are_refused_and_nothing_is_written(store, tmp_path):
    deep = "w"
    for _ in range(20):
        deep = Take(deep, 0, (4,), (1,))
    names = [
        "../x",
        "/tmp/x",
        "a/../../x",
        ".bashrc",
        "a\\b",
        "x\n",
        "",
        "a" * 300,
        "pytorch_model.bin",
        "A.safetensors",
    ]
    forged = [document({name: b""}) for name in names]
    forged += [document({"a": b"", "a/b": b""}), document({"a": b"", "A": b""}), document({"config.json": b"[]"})]
    forged += [document(file="../model.safetensors"), document(file="x.py"), document(name="__metadata__"), b"{"]
    forged += [
        document(weight=Weight(shape, elements))
        for shape, elements in [
            ((5,), "w"),
            ((4,), Take("w", 1, (4,), (1,))),
            ((4,), Take("w", 0, (4,), ())),
            ((2**40,), Take("w", 0, (2**40,), (0,))),
            ((2**40 + 4,), Join(["w", Zeros(2**40)], 1)),
            ((4,), Join(["w"], 3)),
            ((4,), deep),
        ]
    ]
    (folder := tmp_path / "to").mkdir()
    for ref in save_described(store, {"w": torch.ones(4)}, *forged):
        with pytest.raises(DamageError):
            export(ref, folder / "out", store=store, format="hf")
    assert not os.listdir(folder)


def test_no_prune_takes_the_snapshot_that_is_being_published(store, tmp_path):
    def prune(*_):
        removal.prune(repository_of(store), "run", Policy(keep_last=1))

    old, _ = save_described(store, {"w": torch.ones(4)}, document(), document())
    export(old, tmp_path / "out", store=store, format="hf", progress=prune)
    assert load_file(tmp_path / "out/model.safetensors")["w"].tolist() == [1] * 4
    assert steps_in(store) == [1]  # by the last call, when the folder was whole


def test_a_damaged_description_is_noticed(store, tmp_path):
    save_described(store, {"w": torch.ones(4)}, document({"config.json": b"{}"}))
    flip(folder_of("run", store) / "rank-00000/uint8/c.0", 4096 + 40)
    with pytest.raises(DamageError, match="digest"):
        export("run", tmp_path / "out", store=store, format="hf")


def test_tensors_that_rank_0_did_not_know_are_not_dropped(store, tmp_path):
    save_described(store, {"w": torch.ones(4), "later": torch.ones(1)}, document())
    with pytest.raises(UsageError, match=r"pipeline stages.*later"):
        export("run", tmp_path / "out", store=store, format="hf")


def test_a_cast_reaches_the_configuration_and_spares_what_must_be_precise(store, tmp_path):
    config = {"dtype": "float32", "text_config": {"dtype": "float32"}, "transformers_weights": "other.bin"}
    described = document({"config.json": json.dumps(config).encode(), "modeling.py": b"1 / 0"})
    described.weights["model.safetensors"]["router"] = Weight((4,), "w", precise=True)
    save_described(store, {"w": torch.ones(4)}, described)
    done = export("run", out := tmp_path / "out", store=store, format="hf", dtype="bf16")
    dtypes = {name: each.dtype for name, each in load_file(out / "model.safetensors").items()}
    assert dtypes == {"w": torch.bfloat16, "router": torch.float32}
    assert json.loads((out / "config.json").read_text()) == {"dtype": "bfloat16", "text_config": {"dtype": "bfloat16"}}
    assert any("trust_remote_code" in note and "modeling.py" in note for note in done.notes)
