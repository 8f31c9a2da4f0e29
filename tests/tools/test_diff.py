"""`diff` finds every difference, and reads no more than it must."""

import re

import pytest

from ckptd.reading import batches
from ckptd.tools import distances
from ckptd_client import load
from support.cli import ckptd, flip, folder_of, row
from support.samples import HOSTILE, sample_copy, samples


def changes(*words):
    found = ckptd("diff", *words, "--json", store=samples()).json["changes"]
    return {(one["name"], *one["ranks"]) if one["ranks"] else one["name"]: one for one in found}


def test_diff_measures_tensors_as_torch_does(monkeypatch):
    monkeypatch.setattr(batches, "BYTES", 300)
    monkeypatch.setattr(distances, "_BLOCK", 10)
    found = changes("train@10", "@50", "-p", "model")
    old, new = (load(f"train@{step}", store=samples())["model"] for step in (10, 50))
    assert list(found) == [f"model/{name}" for name in old]
    for name in old:
        delta, change = new[name].double() - old[name].double(), found[f"model/{name}"]
        assert (change["elements"], change["differing"]) == (delta.numel(), delta.count_nonzero())
        assert change["max_abs"] == delta.abs().max()
        assert change["relative"] == pytest.approx((delta.norm() / old[name].double().norm()).item())


def test_diff_finds_one_element_and_reads_only_chunks_that_differ(store):
    sample_copy(store, "wide")
    for step in (1, 2):
        flip(folder_of(f"wide@{step}", store) / "rank-00000/float32/c.0", 9000)
    result = ckptd("diff", "wide@1", "@2", "--exit-code", store=store, code=6)
    assert row("w/last", result.out).startswith("float32 [700, 1000] 1 of 700,000 differ, max 0.5,")
    assert "1 difference; 2 tensors" in result.out
    same = ckptd(
        "diff", "packed", "wide@1", "--other-store", samples(), "--exit-code", store=sample_copy(store, "packed")
    )
    assert "no differences" in same.out


def test_diff_goes_by_bits_and_types():
    found = {name.removeprefix("odd/"): change for name, change in changes("odd@1", "@2").items()}
    measured = {name: (one["differing"], one["max_abs"]) for name, one in found.items() if one["elements"]}
    assert measured == {
        "mask": (1, 1),
        "zero": (1, 0),
        "flags": (1, 1),
        "counter": (1, 1),
        "complex": (1, 5),
        "narrow/bfloat16": (0, 0),
    }
    assert found.keys() - measured.keys() == {HOSTILE, "one", "empty", "new", "long", "recent", "args/lr"}
    assert found["mask"]["relative"] == 0.5
    assert (found["one"]["old"]["text"], found["one"]["new"]["text"]) == ("1", "1.0")
    assert found["new"]["old"] is None and found["args/lr"]["new"] is None
    assert re.search(r"699, 700, 701.* -> .*699, -1, 701", ckptd("diff", "odd@1", "@2", store=samples()).out)


def test_diff_compares_each_rank_with_itself_and_sees_through_sharding():
    (change,) = changes("three@1", "@2").values()
    assert (change["name"], change["ranks"], change["max_abs"]) == ("mine/own", [1], 10)
    assert {key: one["max_abs"] for key, one in changes("drifted@2", "@3").items()} == {("model/0.weight", 1): 1}
    across = changes("two@1", "three@1")
    assert {key[1:] for key in across} == {(2,)} and all(change["old"] is None for change in across.values())
    assert not changes("two@1", "three@1", "-p", "sharded", "-p", "model/0.*")
