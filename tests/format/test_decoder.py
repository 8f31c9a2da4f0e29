"""Decoding a value imports nothing and calls nothing."""

import sys

import pytest

from ckptd.format.decoder import Decoder
from support.states import assert_same


def test_restoring_imports_and_constructs_nothing(runs, tmp_path, monkeypatch):
    (tmp_path / "settings.py").write_text(
        "import dataclasses, enum\n"
        "calls = []\n"
        "Mode = enum.Enum('Mode', {'FAST': 'fast'}, module=__name__)\n"
        "@dataclasses.dataclass\n"
        "class Settings:\n"
        "    mode: Mode\n"
        "    def __post_init__(self): calls.append(self)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    import settings

    state = {"settings": settings.Settings(settings.Mode.FAST)}
    run = runs.save(state)
    assert_same(runs.load(run), state)
    assert len(settings.calls) == 1

    del sys.modules["settings"]
    notes = runs.restore(blank := {"settings": None}, run)
    assert blank == {"settings": {"mode": "fast"}}
    assert "settings:Settings is not loaded here" in notes
    assert "settings" not in sys.modules

    # The live value lends its classes, as it must for those of a function or a renamed module.
    live = {"settings": settings.Settings(settings.Mode.FAST)}
    assert runs.restore(live, run) == ""
    assert_same(live, state)


@pytest.mark.parametrize("tag", ["enum", "namedtuple", "dataclass"])
@pytest.mark.parametrize("name", ["builtins:print", "builtins:dict", "pathlib:Path", "this:s"])
def test_a_name_that_is_no_such_class_gives_plain_data(tag, name):
    assert_same(Decoder().decode([tag, {"a": 1}, name]), (1,) if tag == "namedtuple" else {"a": 1})
    assert "this" not in sys.modules
