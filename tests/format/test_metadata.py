"""A snapshot's documents, and forgeries of them."""

import json
import sys
import tracemalloc

import pytest

from ckptd import DamageError, UnsupportedError
from ckptd.format import limits
from ckptd.format.metadata import seal
from ckptd.format.shard import digest
from ckptd_client import Client, load, load_into
from support.steps import files_below, state_at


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


def in_row(mesh, shares=1, **changes):
    return lambda commit, part: (
        part["table"].update(rows=[{"mesh": mesh, "shares": shares}]),
        tensor(part).update(row=0, pieces=[], **changes),
    )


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
    "ranks that have no part": lambda commit, part: part.update(groups=[[[0, 5, 1]]]),
    "vast groups": lambda commit, part: part.update(groups=[[[0, limits.RANKS - 1, 1]] * 1000] * 100),
    "a group that is not listed": lambda commit, part: tensor(part).update(group=1),
    "a row that has no rule": lambda commit, part: tensor(part).update(row=0, pieces=[]),
    "a rule that has no row": lambda commit, part: part["table"].update(rows=[{"mesh": {"axes": [1]}, "shares": 1}]),
    "a vast tensor in a row": in_row({"axes": [1]}, shape=[1 << 40]),
    "a mesh larger than its group": in_row({"axes": [99_999, 99_999], "splits": [[0, 0]]}, shape=[1 << 40]),
    "more shares than replicas": in_row({"axes": [1]}, shares=1 << 40, shape=[1 << 40]),
    "a split of no dimension": in_row({"axes": [1], "splits": [[0, 9]]}),
    "a split by no axis": in_row({"axes": [1], "splits": [[3, 0]]}),
    "a reference that is a path": value(["shared", "../../../../../../../../../etc/passwd"]),
    "a shared document that is not there": lambda commit, part: (
        part.update(shared={"0" * 32: 100}),
        value(["shared", "0" * 32])(commit, part),
    ),
    "an index that is not there": lambda commit, part: commit.update(parts={"count": 99_999, "index": "0" * 32}),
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

    for later in ({"version": 3}, {"version": 2, "needs": ["holograms"]}):
        forge(folders[1], lambda commit, part, later=later: commit.update(later))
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
