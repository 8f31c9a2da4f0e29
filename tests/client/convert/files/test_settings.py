"""Enums and OmegaConf's configurations come back as a live save would bring them back."""

import dataclasses
import enum
import pathlib
import subprocess
import sys
from typing import Any

import pytest
from omegaconf import OmegaConf

from ckptd import UnsupportedError
from ckptd.format import configs
from ckptd.format.decoder import Decoder
from ckptd.format.values import Encoder
from support.files import FORMS, MakesAFolder, read


class Mode(enum.Enum):
    FAST, PAIR = "fast", (1, 2)


class Outer:
    class Level(enum.IntFlag):
        LOW, HIGH = 1, 2


class Named(enum.Enum):
    ONE = 1
    __reduce_ex__ = enum.pickle_by_enum_name  # the default in some releases of Python


@dataclasses.dataclass
class Schema:
    mode: Mode = Mode.FAST
    size: int = 3
    name: str | None = None
    either: int | str = "a"
    path: pathlib.Path = pathlib.Path("/data")
    widths: list[int] = dataclasses.field(default_factory=lambda: [1, 2])
    rates: dict[str, float] = dataclasses.field(default_factory=lambda: {"a": 0.5})
    anything: Any = "???"


def through_a_snapshot(value):
    return Decoder().decode(Encoder().encode(value, ""))


@pytest.mark.parametrize("form", FORMS)
def test_enums_come_back_as_their_members(file, form):
    values = {"mode": Mode.FAST, Mode.PAIR: [Outer.Level.LOW | Outer.Level.HIGH, Outer.Level.LOW], "named": Named.ONE}
    assert repr(through_a_snapshot(read(file(values, **FORMS[form])))) == repr(values)


@pytest.mark.parametrize("form", FORMS)
def test_configurations_keep_their_types_flags_and_interpolations(file, form, monkeypatch):
    root = OmegaConf.create({"width": 4, "net": {"wide": "${width}", "layers": [{"a": None}, 2.5]}, "fixed": {"a": 1}})
    OmegaConf.set_struct(root, True)
    values = [root, root.net, root.fixed, OmegaConf.structured(Schema), OmegaConf.create([1, "${0}"])]
    path = file(values, **FORMS[form])
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "omegaconf", None)
        tree = Encoder().encode(read(path), "")
    found = Decoder().decode(tree)
    for got, live in zip(map(configs.Parts, found), map(configs.Parts, through_a_snapshot(values)), strict=True):
        assert (got.data, got.details) == (live.data, live.details)
    assert found[1].wide == 4 and OmegaConf.is_struct(found[2]) and OmegaConf.get_type(found[3]) is Schema


def test_an_enum_that_is_not_loaded_is_stored_as_one(file, monkeypatch):
    path = file({"mode": Mode.FAST, "named": Named.ONE, "inner": Outer.Level})
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, __name__)
        with pytest.raises(UnsupportedError, match=r"Outer\.Level at inner"):
            read(path)
        tree = Encoder().encode(read(path, "inner"), "")
        assert Decoder().decode(tree) == {"mode": "fast", "named": "ONE"}
    assert Decoder().decode(tree) == {"mode": Mode.FAST, "named": Named.ONE}


class Runs:
    def __reduce__(self):
        return subprocess.Popen, ("true",)


def test_other_calls_are_not_taken_for_enums_and_can_be_left_out_of_a_configuration(file, tmp_path):
    config = OmegaConf.create({"size": 1, "hook": MakesAFolder(tmp_path / "ran")}, flags={"allow_objects": True})
    path = file({"config": config, "other": Runs()})
    with pytest.raises(UnsupportedError, match=r"mkdir at config/hook, \w+\.Popen at other"):
        read(path)
    assert through_a_snapshot(read(path, "config/hook", "other")) == {"config": {"size": 1}}
    assert not (tmp_path / "ran").exists()
