"""`diff` finds every difference, and reads no more than it must."""

import re
from unittest import mock

import pytest
import torch

from ckptd.reading import batches
from ckptd.reading.catalog import Catalog
from ckptd.system.threads import Errand
from ckptd.tools import distances, measuring
from ckptd.tools.diff import compare
from ckptd.tools.measuring import _Measuring
from ckptd_client import Client, load
from support.cli import ckptd, flip, folder_of, row
from support.jobs import PATIENCE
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


def test_tensors_of_many_chunks_are_copied_only_if_they_are_cut_at_other_places(store, serve, monkeypatch):
    serve(store, "--budget", "2m")
    states = [{"pad": torch.zeros(pad), "w": torch.randn(7, 131, 301), "one": torch.randn(())} for pad in (1, 1, 9)]
    with Client("run", store=store) as client:
        for step, state in enumerate(states):
            client.save({"model": state}, step=step)
    monkeypatch.setattr(batches, "BYTES", 50000)
    for step, copied in (1, False), (2, True):
        with mock.patch.object(_Measuring, "by_copy", autospec=True, side_effect=_Measuring.by_copy) as by_copy:
            catalogs = Catalog.open("run@0", store), Catalog.open(f"run@{step}", store)
            found = compare(*catalogs, ["model/w", "model/one"], progress := mock.Mock()).changes
        assert by_copy.called == copied and progress.call_args.args == (8 * (7 * 131 * 301 + 1),) * 2
        for name, change in zip(["w", "one"], found, strict=True):
            delta = states[step][name].double() - (old := states[0][name].double())
            assert (change.distance.differing, change.distance.largest) == (delta.count_nonzero(), delta.abs().max())
            assert change.distance.relative == pytest.approx((delta.norm() / old.norm()).item())


def test_on_one_core_the_threads_end_though_ctrl_c_has_taken_a_ruler(monkeypatch):
    def in_place(self, batch, usual=_Measuring.in_place):
        self._rulers.get()
        usual(self, batch)

    monkeypatch.setattr(measuring, "copy_threads", lambda: 1)
    monkeypatch.setattr(_Measuring, "in_place", in_place)
    catalogs = [Catalog.open(f"wide@{step}", samples()) for step in (1, 2)]
    (change,) = Errand(lambda: compare(*catalogs, [], mock.Mock())).result(PATIENCE).changes
    assert change.distance.differing == 1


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
