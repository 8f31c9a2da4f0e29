import dataclasses
import enum
import sys
from pathlib import Path

import pytest
from omegaconf import MISSING, OmegaConf, errors

from ckptd.errors import DamageError
from ckptd.format.decoder import Decoder
from ckptd.format.values import Encoder


class Norm(enum.Enum):
    LAYER = 1
    RMS = 2


@dataclasses.dataclass(frozen=True)
class Layer:
    width: int = 4
    norm: Norm = Norm.RMS


@dataclasses.dataclass
class Schema:
    layer: Layer = dataclasses.field(default_factory=Layer)
    layers: list[Layer] = dataclasses.field(default_factory=lambda: [Layer(2)])
    rates: dict[str, float] = dataclasses.field(default_factory=lambda: {"a": 0.5})
    betas: tuple[float, float] = (0.9, 0.99)
    head: Layer | None = None
    tail: Layer = MISSING
    either: int | str = "1"
    folder: Path = Path("data")
    width: int = "${layer.width}"


def raw(config):
    return OmegaConf.to_container(config, resolve=False)


def test_interpolations_missing_values_and_flags_are_kept_and_nothing_is_resolved(runs, monkeypatch):
    monkeypatch.setenv("A_SECRET", "hunter2")
    text = {"lr": 0.1, "twice": "${lr}", "key": "${oc.env:A_SECRET}", "broken": "${absent}", "state_dict": "???"}
    config = OmegaConf.create(text | {"inner": {1: [b"x", {"up": "${lr}"}], "pair": (1, 2), "escaped": r"\???"}})
    OmegaConf.set_struct(config, True)
    OmegaConf.set_readonly(config.inner, True)
    run = runs.save({"config": config, "nested": [OmegaConf.create([1, None])]})
    assert not any(b"hunter2" in each.read_bytes() for each in Path(runs.store, run).rglob("zarr.json"))
    for before in (None, config):
        live = {"config": before, "nested": None}
        assert runs.restore(live, run) == ""
        back = live["config"]
        assert raw(back) == raw(config) and live["nested"][0] == OmegaConf.create([1, None])
        assert type(back.inner.pair) is type(config.inner.pair) and back.inner.escaped == config.inner.escaped
        assert OmegaConf.is_missing(back, "state_dict")
        with pytest.raises(errors.ConfigAttributeError):
            back.new = 1
        with pytest.raises(errors.ReadonlyConfigError):
            back.inner[1].append(1)
    back.lr = 0.2
    assert (back.twice, back.inner[1][1].up, back.key) == (0.2, 0.2, "hunter2")


def test_a_structured_configuration_still_checks_its_types(runs):
    config = OmegaConf.structured(Schema)
    live = {"config": None}
    assert runs.carry({"config": config}, live) == ""
    back = live["config"]
    assert back == config and back.either == "1" and OmegaConf.get_type(back.layers[0]) is Layer
    for key, wrong in {"width": "x", "rates.b": "x", "head": 3, "layer": None, "either": 0.5, "other": 1}.items():
        with pytest.raises((errors.ValidationError, errors.ConfigAttributeError)):
            OmegaConf.update(back, key, wrong, merge=False)
    with pytest.raises(errors.ReadonlyConfigError):
        back.layer.width = 1
    back.tail = Layer(9)
    assert OmegaConf.to_object(back) == Schema(tail=Layer(9), width=4, betas=OmegaConf.to_object(config.betas))


def test_a_part_keeps_its_root_only_if_it_has_interpolations(runs):
    config = OmegaConf.create({"lr": 0.1, "a": [{"b": {"lr": "${lr}", "near": "${..c}"}, "c": 3}], "data": {"n": 1}})
    OmegaConf.set_struct(config, True)
    runs.carry({"b": config.a[0].b, "data": config.data}, live := {"b": None, "data": None})
    assert dict(live["b"]) == {"lr": 0.1, "near": 3} and OmegaConf.is_struct(live["data"])
    assert "lr" not in str(Encoder().encode(config.data, "data"))


def test_an_excluded_entry_stays(runs):
    saved, live = ({"config": OmegaConf.create({"lr": lr, "n": lr, "same": "${lr}"})} for lr in (1, 2))
    OmegaConf.set_readonly(saved["config"], True)
    runs.carry(saved, live, exclude="config/lr")
    assert dict(live["config"]) == {"lr": 2, "n": 1, "same": 2} and OmegaConf.is_readonly(live["config"])


def test_what_is_not_loaded_is_done_without(monkeypatch):
    @dataclasses.dataclass
    class Local:
        size: int = 1
        norm: Norm = Norm.RMS

    node = Encoder().encode(config := OmegaConf.structured(Local), "config")
    assert OmegaConf.get_type(Decoder().decode(node, config)) is Local
    assert OmegaConf.get_type(back := (decoder := Decoder()).decode(node)) is dict and back == config
    assert "Local is not loaded here" in decoder.notes[0]
    monkeypatch.delitem(sys.modules, "omegaconf")
    assert Decoder().decode(node) == {"size": 1, "norm": Norm.RMS} and "omegaconf" not in sys.modules


@pytest.mark.parametrize("details", [{"hint": ["get_type_hints"]}, {"hint": "builtins:int"}, {"within": 1}, 3])
def test_forged_details_are_damage(details):
    with pytest.raises(DamageError):
        Decoder().decode(["OmegaConf", "text", Encoder().encode(details, "")])
