"""How a command's words name a store, a run and a snapshot."""

import shlex

import pytest

from ckptd.cli import main
from support.cli import ckptd, folder_of
from support.samples import samples


def test_a_path_in_place_of_a_run_gets_the_words_that_name_it(monkeypatch, tmp_path):
    snapshot = folder_of("train@20", samples())
    for folder, meant in [(snapshot, ["train@20"]), (snapshot.parent, ["train"]), (samples(), [])]:
        words = shlex.split(ckptd("ls", folder, store=tmp_path, code=2).err.partition("name it as:")[2])
        assert ckptd("ls", *words, "--json").json == ckptd("ls", *meant, "--json", store=samples()).json
    assert "name it as: train --store" in ckptd("verify", store=snapshot.parent, code=3).err
    assert "ckptd import" in ckptd("verify", __file__, store=samples(), code=2).err
    monkeypatch.chdir(samples())
    assert "no step 900" in ckptd("show", "train@900", store=".", code=3).err


def test_the_flag_beats_the_variable_and_a_missing_store_is_not_an_empty_one(monkeypatch, tmp_path):
    monkeypatch.setenv("CKPTD_STORE", samples())
    assert ckptd("ls", "--json").json
    assert ckptd("ls", "--json", store=tmp_path).json == []
    assert "no committed snapshot" in ckptd("verify", store=tmp_path, code=3).err
    assert "no store at" in ckptd("ls", store=tmp_path / "absent", code=3).err
    assert not any(tmp_path.iterdir())


def test_the_shell_completes_commands_runs_steps_and_paths(monkeypatch, capsys):
    def complete(line):
        for name, value in {"COMP_WORDS": line, "COMP_CWORD": len(line.split()) - 1}.items():
            monkeypatch.setenv(name, str(value))
        with pytest.raises(SystemExit):
            main([])
        return [line.removeprefix("plain,") for line in capsys.readouterr().out.split()]

    monkeypatch.setenv("_CKPTD_COMPLETE", "bash_complete")
    assert complete("ckptd st") == ["status", "stop"]
    assert complete(f"ckptd show --store {samples()} t") == ["three", "train", "two"]
    assert complete(f"ckptd show --store {samples()} train@3") == ["train@30"]
    for words in (
        "import",
        "export train",
        "ls --store",
        "cp train --to",
        "diff a b --other-store",
        "follow a -- python",
    ):
        assert complete(f"ckptd {words} ./x") == ["file,./x"]
