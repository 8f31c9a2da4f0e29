"""Values with very many members: the commands get them right, and make entries only for what they print."""

import io
import re
from unittest import mock

import msgspec
import numpy as np
import pytest
import torch

import ckptd as package
from ckptd.cli import entries
from ckptd.format.values import Encoder
from ckptd.reading import contents, trees
from ckptd.reading.catalog import Catalog, Held
from ckptd.tools import verify
from support.cli import ckptd
from support.jobs import run_ranks

MANY = 600
KINDS = {
    "flat": lambda values: {f"k{index}": value for index, value in enumerate(values)},
    "ints": lambda values: dict(enumerate(values)),
    "dicts": lambda values: [{"a": value} for value in values],
    "tuples": lambda values: [(value, "x") for value in values],
    "nested": lambda values: {f"u{at}": dict(enumerate(values[at : at + 20])) for at in range(0, MANY, 20)},
}


def _save(rank, runs):
    """Step 2 has one number as a float, and step 3 has all so. The last number differs between the ranks."""
    for kind, make in KINDS.items():
        with runs.client(kind) as client:
            for step, floats in enumerate([(), (7,), range(MANY)], 1):
                values = [float(n) if at in floats else n for at, n in enumerate([*range(MANY - 1), rank])]
                client.save({"v": {"many": make(values), "last": torch.ones(2)}}, step=step)


@pytest.fixture(scope="module")
def saved(runs):
    run_ranks(_save, 2, runs)
    return runs.store


@pytest.fixture
def made():
    with mock.patch.object(contents.Entry, "__init__", autospec=True, side_effect=contents.Entry.__init__) as spy:
        yield spy


@pytest.mark.parametrize("kind", KINDS)
def test_what_is_not_printed_gets_no_entry(saved, made, kind, tmp_path):
    assert "no damage" in ckptd("verify", f"{kind}@1", store=saved).out
    assert list(package.open_zarr(kind, store=saved)["v"]) == ["last"]
    left_out = ckptd("export", kind, tmp_path / "a.zarr", "--json", store=saved).json["left_out"]
    assert f" and {MANY - 3} more (not a tensor;" in left_out[0]
    for other, changes in (("@1", 0), ("@2", 1)):
        found = ckptd("diff", f"{kind}@1", other, "--json", store=saved).json
        assert (len(found["changes"]), found["same_values"]) == (changes, MANY + 1 - changes)
    assert made.call_count < 60
    with mock.patch("support.cli.io.StringIO", type("Terminal", (io.StringIO,), {"isatty": lambda _: True})):
        text = ckptd("show", kind, store=saved, typed=io.StringIO()).out
    assert "more (--all)" in text and "dict, 1 tensor" in text
    assert made.call_count < 120


@pytest.mark.parametrize("kind", KINDS)
def test_long_output_is_complete_across_pages(saved, monkeypatch, kind):
    monkeypatch.setattr(entries, "_PAGE", 7)
    shown = ckptd("show", f"{kind}@1", "--json", store=saved).json["entries"]
    values = [entry["value"] for entry in shown if entry["kind"] == "value"]
    assert [value[0] if kind == "tuples" else value for value in values] == [*range(MANY - 1), 0, 1]
    assert len(ckptd("diff", f"{kind}@1", "@3", "--json", store=saved).json["changes"]) == MANY + 1
    assert ckptd("diff", f"{kind}@1", "@3", store=saved).out.count("\n~ ") == MANY + 1


def test_a_path_opens_only_what_leads_to_it(saved, made):
    found = ckptd("show", "nested@1", "-p", "v/many/u40/3", "--json", store=saved).json["entries"]
    assert [(entry["name"], entry["value"]) for entry in found] == [("v/many/u40/3", 43)]
    assert made.call_count < 15


def test_only_a_tensors_own_tag_counts_as_one():
    texts = ["list", '["tensor",', "tensor", {"[": "tensor"}]
    assert not trees.has_tensors([msgspec.json.encode(texts)])
    assert trees.has_tensors([msgspec.json.encode([*texts, ["ndarray", "a"]])])


@pytest.mark.parametrize("tree", [b'["pairs",1]', b'["deque"]', b'{"a":' * 300 + b"1" + b"}" * 300], ids=range(3))
def test_verify_finds_a_malformed_value_that_holds_no_tensor(saved, tree):
    catalog = Catalog.open("flat", saved)
    held = Held("v", [({"inner": ["list", msgspec.json.decode(tree)]}, frozenset([0]))])
    with mock.patch.object(Catalog, "item", return_value=held):
        (verdict,) = verify.verify(catalog.repository, [catalog.snapshot])
    assert re.search(r"'v' .* malformed", verdict.damage[0].fault)


def test_a_small_array_shows_every_digit_and_where_it_differs():
    def value(array):
        return trees.Value(msgspec.json.encode(Encoder().encode(array, "")))

    assert value(np.float32([[0.1, 2], [3, np.nan]])).text(80) == "array([[0.1, 2.0], [3.0, nan]], dtype=float32)"
    assert value(np.arange(100)).text(20) == "array([0, 1, 2, 3..."
    old, new = np.ones((2, 50))
    new[40] += 1e-12
    before, after = contents.contrast(value(old), value(new), 60)
    assert "1.000000000001" in after and "1.00" not in before
