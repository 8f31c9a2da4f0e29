"""A model's folder is there whole or not at all, wherever it goes."""

import json

import pytest
import torch
from fsspec.core import url_to_fs
from safetensors.torch import load

from ckptd.errors import UsageError
from ckptd.export import export
from ckptd.format.pretrained import Pretrained, Weight
from support.described import save_described


class Stop(Exception):
    pass


@pytest.fixture(params=["disk", "s3", "memory", "folder"])
def target(request, tmp_path, monkeypatch):
    if request.param == "s3":
        return request.getfixturevalue("s3_url") + "/release[1]"
    if request.param == "folder":
        request.getfixturevalue("folder")
    return {"disk": "", "memory": "memory://", "folder": "folder://"}[request.param] + f"{tmp_path}/release[1]"


def test_it_appears_whole_and_replaces_only_an_earlier_export(store, target):
    tensors = {"a": torch.arange(4.0), "b": torch.ones(4)}
    files = {"config.json": b"{}", "templates/chat.jinja": b"text"}
    weights = {"model.safetensors": {name: Weight((4,), name) for name in tensors}}
    save_described(store, tensors, Pretrained("", files, weights))
    options = {"password": "open-sesame"} if target.startswith("folder") else {}
    system, root = url_to_fs(target, skip_instance_cache=True, use_listings_cache=False, **options)

    def found():
        return {path.removeprefix(f"{root}/"): system.cat_file(path) for path in system.find(root)}

    def stop_late(done, total):
        if done == total:
            assert found().get("config.json") == before.get("config.json")
            raise Stop

    def write(**options):
        return export("run", target, store=store, format="hf", **options)

    before = {}
    with pytest.raises(Stop):
        write(max_shard_bytes=16, progress=stop_late)
    assert not found()
    done, before = write(max_shard_bytes=16), found()
    assert done.bytes == sum(map(len, before.values())) and list(map(str, done.paths)) == [target]
    shards = json.loads(before["model.safetensors.index.json"])["weight_map"]
    torch.testing.assert_close({name: load(before[file])[name] for name, file in shards.items()}, tensors)

    with pytest.raises(UsageError, match="already exists"):
        write()
    with pytest.raises(Stop):
        write(force=True, max_shard_bytes=16, progress=stop_late)
    assert found() == before
    write(force=True)
    assert found().keys() == {*files, "model.safetensors"}
    system.pipe_file(f"{root}/notes.txt", b"mine")
    with pytest.raises(UsageError, match="not just an earlier export"):
        write(force=True)
    assert found()["notes.txt"] == b"mine"


def test_a_password_in_the_url_is_not_shown(store):
    save_described(store, {"w": torch.ones(1)}, Pretrained(""))
    with pytest.raises(UsageError, match="password") as caught:
        export("run", "sftp://me:secret@127.0.0.1/x", store=store, format="hf")
    assert "secret" not in str(caught.value)
