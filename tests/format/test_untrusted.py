"""Snapshots from elsewhere, hostile names, and states past the limits."""

import json
import os
import shutil
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch

from ckptd import CkptdError, DamageError, StoreError, UnsupportedError, UsageError
from ckptd.format import limits
from ckptd.format.keys import Ref
from ckptd.format.metadata import seal
from ckptd.format.shard import digest
from ckptd.repository.retention import Policy
from ckptd_client import Client, load, load_into
from support.daemons import stop_daemons
from support.steps import debris_in, repository_of, resumed_step, state_at, steps_in, whole_steps

BAD_NAMES = [
    "",
    ".",
    "..",
    "../up",
    "/tmp/up",
    "a/b",
    "a\\b",
    "*",
    "r?n",
    "[r]un",
    "-rf",
    ".tags",
    "a b",
    "a\nb",
    "a@b",
]
BAD_NAMES += ["a\0b", "\x1b[2J", "\udcff", "s3://bucket", "x" * (limits.NAME + 1), None, 7, Path("run")]


def files_below(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def folders(store):
    """Those of two snapshots, of steps 1 and 2, which no daemon has in memory."""
    with Client("run", store=store) as client:
        ids = [client.save(state_at(step), step=step).wait().id for step in (1, 2)]
    stop_daemons(store)
    return [Path(store, "run", id) for id in ids]


def test_bad_names_and_unwritable_stores_are_refused_and_change_nothing(tmp_path, store, folders):
    (tmp_path / "file").write_text("mine")
    before, repository = files_below(tmp_path), repository_of(store)
    snapshot = repository.resolve(Ref("run"))
    for name in BAD_NAMES:
        with pytest.raises(UsageError, match="is not a run name") as raised:
            Client(name, store=store)
        assert str(raised.value).isprintable()
        with pytest.raises(UsageError, match="is not a run name"):
            repository.remove(name, snapshot.id)
        with pytest.raises(UsageError, match="is not a tag name"):
            repository.tag(snapshot, name)
        if isinstance(name, str):
            with pytest.raises(UsageError):
                load(f"run@{name}", store=store)
            with pytest.raises(UsageError, match="is not a snapshot id"):
                repository.remove("run", name)
    for name in ("latest", "best", "12", snapshot.id):
        with pytest.raises(UsageError, match="cannot be a tag"):
            repository.tag(snapshot, name)
    with pytest.raises(StoreError, match=f"cannot create {tmp_path}/file/store: Not a directory"):
        Client("run", store=tmp_path / "file" / "store")
    assert files_below(tmp_path) == before
    assert repository.runs() == ["run"]


def test_names_that_people_use_work(store):
    names = ["gpt2_lr=3e-4,bs=8+ema.v2", "模型-é", "x" * limits.NAME]
    for step, name in enumerate(names):
        with Client(name, store=store) as client:
            repository_of(store).tag(client.save(state_at(step), step=step).wait(), name)
            assert resumed_step(client, name) == step
    assert repository_of(store).runs() == sorted(names)


def forge(folder, change):
    """Alter a snapshot's documents, and make every digest right again as its author could."""
    paths = folder / "zarr.json", folder / "rank-00000/zarr.json"
    commit, part = (json.loads(path.read_bytes())["attributes"]["ckptd"] for path in paths)
    honest = commit["parts"]
    change(commit, part)
    paths[1].write_bytes(seal(part, group=True))
    if commit["parts"] is honest:
        commit["parts"] = [digest(paths[1].read_bytes())]
    paths[0].write_bytes(seal(commit, group=True))


def tensor(part):
    return part["table"]["tensors"]["own"]


def nested(depth):
    return ["list", nested(depth - 1)] if depth else 0


def value(tree):
    return lambda commit, part: part["items"]["own"].update(value=tree)


FORGERIES = {
    "an id that is a path": lambda commit, part: commit.update(id="../../outside"),
    "a dtype that is a path": lambda commit, part: part["arrays"].update({"../../..": part["arrays"]["int64"]}),
    "a tensor of that dtype": lambda commit, part: tensor(part).update(dtype="../int64"),
    "a dtype of objects": lambda commit, part: tensor(part).update(dtype="object"),
    "a vast tensor": lambda commit, part: tensor(part).update(shape=[1 << 40]),
    "a vast tensor with no pieces": lambda commit, part: tensor(part).update(shape=[1 << 40], pieces=[]),
    "a vast tensor with one small piece": lambda commit, part: tensor(part).update(
        shape=[1 << 40], pieces=[{"offset": 0, "start": [0], "shape": [5]}]
    ),
    "a vast empty tensor": lambda commit, part: tensor(part).update(shape=[0, 1 << 50, 1 << 50], pieces=[]),
    "a negative shape": lambda commit, part: tensor(part).update(shape=[-5]),
    "a piece past its array": lambda commit, part: tensor(part).update(pieces=[{"offset": 1 << 30}]),
    "the same bytes many times": lambda commit, part: tensor(part).update(pieces=[{"offset": 0}] * 1000),
    "a vast array": lambda commit, part: part["arrays"]["int64"].update(nbytes=1 << 50),
    "a vast chunk": lambda commit, part: part["arrays"]["int64"].update(chunk_bytes=1 << 40),
    "a vast array that lists its chunks, and has none of them": lambda commit, part: (
        part["arrays"]["int64"].update(nbytes=1 << 37, chunk_bytes=1 << 22, digests=["0" * 32] * (1 << 15)),
        tensor(part).update(shape=[1 << 33], pieces=[{"offset": 0}]),
    ),
    "too many strides": lambda commit, part: tensor(part).update(strides=[1, 1, 1]),
    "a negative stride": lambda commit, part: tensor(part).update(strides=[-1]),
    "a view of nothing": lambda commit, part: tensor(part).update(base="absent"),
    "a view of itself": lambda commit, part: tensor(part).update(base="own"),
    "a view past its base": lambda commit, part: part["table"]["tensors"].update(
        view=tensor(part) | {"pieces": [], "base": "own", "base_offset": 1}
    ),
    "a vast view of one element": lambda commit, part: (
        part["table"]["tensors"].update(
            view=tensor(part) | {"pieces": [], "base": "own", "shape": [1 << 40], "strides": [0]}
        ),
        value(["tensor", "view"])(commit, part),
    ),
    "a special attribute": value(["tensor", "own", False, {"__class__": 1}]),
    "a layout that is a function": value(["torch.layout", "load"]),
    "a vast quantized tensor": value(["quantized", ["list", *[["tensor", "own"]] * 3], "qint8", [1 << 40], 0]),
    "ranks that have no part": lambda commit, part: part["table"].update(groups=[[[0, 5, 1]]]),
    "vast groups": lambda commit, part: part["table"].update(groups=[[[0, limits.RANKS - 1, 1]] * 1000] * 100),
    "parts that are not there": lambda commit, part: commit.update(parts=["0" * 32] * limits.RANKS),
    "a metric past any float": lambda commit, part: commit.update(metrics={"loss": 10**400}),
    "a tensor that is not listed": value(["tensor", "absent"]),
    "deep nesting": value(nested(250)),
    "a call": value(["os.system", "true"]),
    "a factory": value(["defaultdict", {}, "os.abort"]),
    "a generator that is a function": value(["numpy.RandomState", {"bit_generator": "seed", "state": {}}]),
}


def test_forged_metadata_is_refused_without_running_code_or_taking_memory(store, folders):
    original = files_below(folders[1])
    for name, change in FORGERIES.items():
        forge(folders[1], change)
        for read in (lambda: load("run", store=store), lambda: load_into(state_at(0), "run", store=store)):
            tracemalloc.start()
            try:
                with pytest.raises(DamageError):
                    read()
                    pytest.fail(f"{name} was accepted")
                assert tracemalloc.get_traced_memory()[1] < 64 << 20, name
            finally:
                tracemalloc.stop()
        for path, data in original.items():
            path.write_bytes(data)

    forge(folders[1], lambda commit, part: commit.update(version=2))
    with pytest.raises(UnsupportedError, match="upgrade ckptd"), Client("run", store=store) as client:
        client.restore(state_at(0))


def test_a_class_that_a_snapshot_names_is_neither_imported_nor_called(tmp_path, store, folders, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    for tag in ("dataclass", "namedtuple", "enum"):
        for name in ("planted:Thing", "subprocess:Popen", "builtins:eval"):
            forge(folders[1], value([tag, {"args": "true"}, name]))
            assert load("run", store=store)["own"] in ({"args": "true"}, ("true",))
    assert "planted" not in sys.modules


def test_links_in_a_run_are_neither_read_nor_deleted_through(tmp_path, store, folders):
    outside, repository = tmp_path / "outside", repository_of(store)
    newest = folders[1]
    places = [newest / name for name in ("rank-00000/int64/c.0", "rank-00000/int64", "rank-00000", "zarr.json", "")]
    shutil.copytree(newest, tmp_path / "spare")
    with Client("run", store=store) as client:
        for place in places:
            outside.mkdir()
            place.symlink_to(place.rename(outside / "target"))
            before = files_below(outside)
            with pytest.raises(DamageError, match=f"{place} is a symbolic link"):
                load("run", store=store)
            assert resumed_step(client) == 1
            if place == newest:
                with pytest.raises(DamageError, match="is a symbolic link"):
                    repository.remove("run", newest.name)
                assert repository.prune("run", Policy(keep_last=1)) == repository.sweep("run") == []
                newest.unlink()
            else:
                repository.remove("run", newest.name)
            assert files_below(outside) == before
            shutil.rmtree(outside)
            shutil.rmtree(newest, ignore_errors=True)
            shutil.copytree(tmp_path / "spare", newest)

    outside.mkdir()
    snapshot = repository.resolve(Ref("run"))
    Path(store, "run/.tags").symlink_to(outside)
    with pytest.raises(DamageError, match="is a symbolic link"):
        repository.tag(snapshot, "tag")
    assert os.listdir(outside) == []


def test_special_and_vast_files_neither_hang_a_reader_nor_fill_its_memory(store, folders):
    for name in ("zarr.json", "rank-00000/zarr.json", "rank-00000/int64/c.0"):
        data = (path := folders[1] / name).read_bytes()
        for make, unmake in ((os.mkfifo, os.unlink), (os.mkdir, os.rmdir)):
            path.unlink()
            make(path)
            with pytest.raises(DamageError, match="is not a regular file"):
                load("run", store=store)
            unmake(path)
            path.write_bytes(data)
    os.truncate(folders[1] / "zarr.json", 1 << 40)
    with pytest.raises(DamageError, match="is not a ckptd document"):
        load("run", store=store)


def test_the_store_and_a_run_may_be_links(tmp_path, store, folders):
    Path(store, "run").symlink_to(Path(store, "run").rename(tmp_path / "elsewhere"))
    (tmp_path / "link").symlink_to(store)
    with Client("run", store=tmp_path / "link", keep_last=1) as client:
        assert resumed_step(client) == 2
        client.save(state_at(3), step=3)
    assert whole_steps(store) == [3]


def test_a_state_past_a_limit_is_refused_by_name_and_one_at_the_limit_is_kept(store, monkeypatch):
    def deep(depth):
        return [deep(depth - 1)] if depth else 0

    loop = []
    loop.append(loop)
    monkeypatch.setattr(limits, "TENSORS", 100)
    monkeypatch.setattr(limits, "METADATA_BYTES", 1 << 20)
    refused = {
        "is nested over 64 deep": {"config": deep(limits.NESTING + 1)},
        "contains itself": {"config": loop},
        "may save 100 tensors": {"many": [torch.zeros(1) for _ in range(101)]},
        "32 dimensions at most": {"wide": torch.zeros([1] * 33)},
        "over 1024 characters": {"model": {"k" * 1024: torch.zeros(1)}},
        "is not an item name": {"k" * 129: 0},
        "most of it in text, and the limit is 1": {"text": "x" * (1 << 20)},
    }
    allowed = {"k" * 128: deep(limits.NESTING - 1), "many": [torch.zeros([1] * 32) for _ in range(100)]}
    with Client("run", store=store) as client:
        for message, state in refused.items():
            with pytest.raises(CkptdError, match=message):
                client.save(state, step=1)
        with pytest.raises(UsageError, match="at most 10000 names"):
            client.save({"a": 1}, step=1, metrics=dict.fromkeys(map(str, range(10_001)), 0))
        client.save(allowed, step=2)
    assert (steps_in(store), debris_in(store)) == ([2], [])
    assert load("run", store=store) == allowed
