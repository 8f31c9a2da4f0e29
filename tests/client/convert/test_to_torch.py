"""Exports for `torch.load`."""

import argparse
import collections
import dataclasses
import enum
import pathlib
import random

import numpy as np
import torch

from ckptd.export import export
from support.exports import save
from support.states import assert_same, assert_train_alike, trained


def test_stock_torch_goes_on_training_from_a_pt(store, tmp_path):
    def make(seed):
        state = trained(seed)
        return state | {"scheduler": torch.optim.lr_scheduler.MultiStepLR(state["optimizer"], [2])}

    old, new, seen = make(0), make(1), []
    save(store, old)
    exported = export("run", tmp_path / "run.pt", store=store, progress=lambda *counts: seen.append(counts))
    assert (exported.paths, exported.bytes) == ([tmp_path / "run.pt"], (tmp_path / "run.pt").stat().st_size)
    assert [line.split(" (")[0] for line in exported.left_out] == ["the metrics loss", "the RNG streams"]
    assert seen == sorted(seen) and seen[0][0] == 0 < seen[-1][0] == seen[-1][1]
    file = torch.load(tmp_path / "run.pt")
    assert (file["step"], file["epoch"]) == (7, 2)
    for name, live in new.items():
        live.load_state_dict(file[name])
    assert_train_alike(new, old)


Point = collections.namedtuple("Point", "x y")


class Mode(enum.Enum):
    FAST = "fast"


@dataclasses.dataclass
class Config:
    mode: Mode


def test_a_pt_holds_only_what_the_default_loader_takes(store, tmp_path):
    pairs = {
        "scalar": (np.float32(0.5), 0.5),
        "array": (np.arange(3, dtype=">i2"), torch.arange(3, dtype=torch.int16)),
        "large": (np.ones(5000), torch.ones(5000, dtype=torch.float64)),
        "words": (np.array(["a"]), ["a"]),
        "args": (argparse.Namespace(data=pathlib.Path("a/b")), {"data": "a/b"}),
        "containers": (collections.defaultdict(list, a=collections.deque([range(2)])), {"a": [(0, 2, 1)]}),
        "keys": ({frozenset({1}): Point(1, b"")}, {(1,): (1, bytearray())}),
        "config": (Config(Mode.FAST), {"mode": "fast"}),
        "huge": (2**3000, hex(2**3000)),
        "same": ([{1}, b"a", 1j, collections.Counter(a=2), torch.Size([1]), torch.int8, torch.eye(2).to_sparse()],) * 2,
    }
    streams = [np.random.RandomState(1).get_state(), np.random.default_rng(2), random.Random(3), torch.Generator()]
    save(store, {"values": {name: pair[0] for name, pair in pairs.items()}, "streams": streams, "step": "mine"})
    notes = export("run", tmp_path / "run.pt", store=store).notes
    assert any(note.startswith("Namespace became dict") and note.endswith("values/args") for note in notes)
    file = torch.load(tmp_path / "run.pt")
    assert_same(file["values"], {name: pair[1] for name, pair in pairs.items()})
    assert file["step"] == "mine"
    legacy, modern, python = np.random.RandomState(), np.random.default_rng(), random.Random()
    legacy.set_state(file["streams"][0])
    modern.bit_generator.state = file["streams"][1]
    python.setstate(file["streams"][2])
    torch.Generator().set_state(file["streams"][3])
    expected = [np.random.RandomState(1).random(), streams[1].random(), streams[2].random()]
    assert [legacy.random(), modern.random(), python.random()] == expected
