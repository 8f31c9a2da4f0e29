"""Telling what a path holds, and joining shards by their index."""

import gzip
import io
import json
import os
import pickle

import msgspec
import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from ckptd import CkptdError, NotFoundError, UsageError
from ckptd.export import export
from ckptd_client.importing import import_checkpoint
from ckptd_client.integrations.common.folders import POINTER
from ckptd_client.integrations.common.pointers import Pointer
from support.files import read
from support.states import assert_same, make_model


def write_shards(folder, weights, save=safetensors.torch.save_file, name="model{}.safetensors"):
    folder.mkdir()
    files = {key: name.format(f"-0000{number % 2 + 1}-of-00002") for number, key in enumerate(weights)}
    for file in set(files.values()):
        save({key: weights[key] for key in weights if files[key] == file}, folder / file)
    index = folder / f"{name.format('')}.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": files}, indent=2))
    return index


def test_one_file_goes_before_the_shards_of_an_earlier_save(tmp_path):
    old, new = {"a": torch.zeros(1), "b": torch.zeros(1)}, {"a": torch.ones(1), "b": torch.ones(1)}
    for save, name in (safetensors.torch.save_file, "model{}.safetensors"), (torch.save, "pytorch_model{}.bin"):
        folder = write_shards(tmp_path / name[:5], old, save, name).parent
        save(new, folder / name.format(""))
        assert_same(read(folder), new)


def test_shards_by_their_index_or_folder(tmp_path):
    weights = dict(make_model().bfloat16().state_dict(), empty=torch.zeros(0), count=torch.tensor(3))
    index = write_shards(tmp_path / "safe", weights)
    assert_same(read(index), weights)
    for encoding in ("utf-8-sig", "utf-16"):  # as Notepad and PowerShell save it
        index.write_bytes(json.dumps(json.loads(index.read_bytes()), indent=1).replace("\n", "\r\n").encode(encoding))
        assert_same(read(index.parent), weights)
    assert_same(read(write_shards(tmp_path / "old", weights, torch.save, "pytorch_model{}.bin").parent), weights)

    linked = tmp_path / "linked"  # as in Hugging Face's cache
    linked.mkdir()
    for path in index.parent.iterdir():
        (linked / path.name).symlink_to(path)
    assert_same(read(linked), weights)


def test_a_trainers_folder_of_weights_gives_its_step_and_says_what_it_lacks(tmp_path, s3_url):
    folder, weights = tmp_path / "checkpoint-500", make_model().state_dict()
    write_shards(folder, weights)
    (folder / "trainer_state.json").write_text('{"epoch": 2.5, "global_step": 500, "best_metric": NaN}')
    imported = import_checkpoint(folder, "run", store=s3_url)
    assert (imported.snapshot.step, imported.snapshot.epoch) == (500, 2)
    assert "no optimizer and no scheduler" in imported.notes[0]
    export("run", tmp_path / "back.safetensors", store=s3_url)
    assert_same(safetensors.torch.load_file(tmp_path / "back.safetensors"), dict(weights))


def test_broken_shards_are_named(tmp_path):
    weights = make_model().state_dict()
    first, second = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))

    def edit(index, old, new):
        index.write_text(index.read_text().replace(old, new, 1))

    faults = {
        f"'{second}', which is missing": lambda index: (index.parent / second).unlink(),
        f"{second} is cut short": lambda index: os.truncate(index.parent / second, 300),
        f"{first} is cut short": lambda index: os.truncate(index.parent / first, 20),
        "Git LFS": lambda index: (index.parent / first).write_text("version https://git-lfs.github.com/spec/v1\n"),
        "but not the index": lambda index: index.unlink(),
        "not valid JSON": lambda index: os.truncate(index, 60),
        "puts 9.weight in .* which lacks it": lambda index: edit(index, "0.weight", "9.weight"),
        "outside its folder": lambda index: edit(index, first, f"../0/{first}"),
        "both hold 0.weight": lambda index: safetensors.torch.save_file(
            safetensors.torch.load((index.parent / second).read_bytes()) | {"0.weight": torch.ones(1)},
            index.parent / second,
        ),
    }
    for number, (cause, damage) in enumerate(faults.items()):
        index = write_shards(tmp_path / str(number), weights)
        damage(index)
        with pytest.raises(CkptdError, match=cause):
            read(index.parent)


@pytest.mark.filterwarnings("ignore")
def test_other_files_are_told_apart(file, tmp_path):
    arrays, script = io.BytesIO(), io.BytesIO()
    np.savez(arrays, a=np.ones(2))
    cases = {
        "is empty": b"",
        "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n",
        "web page": b"\n<!DOCTYPE html><html>Sign in</html>",
        "compressed": gzip.compress(file({"a": 1}).read_bytes()),
        "plain pickle": pickle.dumps({"a": 1}),
        "a.npy": arrays.getvalue(),
        "begins with zeros": bytes(4096),
        "no weight_map": b'{"architectures": ["GPT2"]}',
        "begins with b'Entry not found'": b"Entry not found",
    }
    if hasattr(torch.jit, "save"):  # torch 2.16 has dropped it
        torch.jit.save(torch.jit.trace(nn.Linear(1, 1), torch.ones(1)), script)
        cases["TorchScript"] = script.getvalue()
    for cause, data in cases.items():
        (tmp_path / "model.pt").write_bytes(data)
        with pytest.raises(CkptdError, match=cause):
            read(tmp_path / "model.pt")
    with pytest.raises(NotFoundError, match="no file"):
        read(tmp_path / "absent.pt")
    with pytest.raises(UsageError, match=r"one at a time: checkpoint\.pt, model\.pt"):
        read(tmp_path)
    os.mkfifo(tmp_path / "pipe.pt")
    with pytest.raises(UsageError, match="not a regular file"):
        read(tmp_path / "pipe.pt")
    with pytest.raises(UsageError, match="not a path"):
        import_checkpoint("model\0.pt", "run", store=tmp_path / "store")


def test_a_frameworks_pointer_is_named_as_one(tmp_path):
    pointer = Pointer(store="store", run="run", id="0001-5a8f8545-000002", step=2, lineage="0001-5a8f8545", items=[])
    for name in "last.ckpt", f"accelerate/{POINTER}", f"trainer/{POINTER}":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(msgspec.json.encode(pointer))
    (tmp_path / "trainer/trainer_state.json").write_text("{}")
    for name in "last.ckpt", "accelerate", "trainer":
        with pytest.raises(UsageError, match=f"{name} only points to a snapshot"):
            import_checkpoint(tmp_path / name, "run", store=tmp_path / "store")
