"""The arguments and output of `import` and `export`."""

import torch
from safetensors.torch import load_file

from ckptd_client import load
from support.cli import ckptd
from support.samples import samples
from support.states import assert_same


def test_export_and_import_make_a_round_trip(store, tmp_path):
    path, expected = tmp_path / "state.pt", load("train@30", store=samples())
    done = ckptd("export", "train@best", path, "--json", store=samples()).json
    assert (done["paths"], done["bytes"]) == ([str(path)], path.stat().st_size)
    assert "--force" in ckptd("export", "train", path, store=samples(), code=2).err
    options = ["--step", "7", "--epoch", "2", "--exclude", "config"]
    snapshot = ckptd("import", path, "back", *options, "--json", store=store).json
    assert (snapshot["run"], snapshot["step"], snapshot["epoch"]) == ("back", 7, 2)
    loaded = load("back", store=store)
    assert "config" not in loaded
    assert_same(dict(loaded["model"]), dict(expected["model"]))
    ckptd("import", path, "back", "--step", "3", store=store, code=2)
    assert "step 3" in ckptd("import", path, "back", "--step", "3", "--item", "all", "--force", store=store).out
    assert list(load("back", store=store)) == ["all"]
    # No job is behind an import, so a copy may follow it.
    ckptd("cp", "train", "back", "--to", store, store=samples())


def test_export_casts_splits_and_says_what_it_left_out(tmp_path):
    options = ["--format", "safetensors", "--dtype", "bfloat16", "--max-shard-size", "512"]
    result = ckptd("export", "train", f"{tmp_path}/out/", "--item", "model", *options, store=samples())
    files = sorted(tmp_path.glob("out/*.safetensors"))
    found = {name: tensor for file in files for name, tensor in load_file(file).items()}
    assert len(files) > 1 and "wrote" in result.out
    assert_same(found, {name: t.bfloat16() for name, t in load("train", store=samples())["model"].items()})
    assert "left out: " in ckptd("export", "train", tmp_path / "all.zarr", store=samples()).err
    ckptd("export", "two", tmp_path / "two.pt", "--rank", "1", store=samples())
    assert torch.load(tmp_path / "two.pt")["mine"]["seed"] == 1


def test_a_bad_file_is_one_line_and_no_snapshot(store, tmp_path):
    torch.save({"w": torch.ones(1000)}, path := tmp_path / "cut.pt")
    path.write_bytes(path.read_bytes()[:2000])
    assert len(ckptd("import", path, "run", store=store, code=4).err.splitlines()) == 1
    ckptd("import", tmp_path / "absent.pt", "run", store=store, code=3)
    ckptd("ls", "run", store=store, code=3)


def test_arguments_that_would_be_misread_or_ignored_are_refused(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("1.pt", "2.pt"):
        torch.save({"w": torch.ones(1)}, name)
    assert "is a file, not a run" in ckptd("import", "1.pt", "2.pt", store=store, code=2).err
    assert "no store at" in ckptd("export", "train", "out.pt", store="absent", code=3).err
    assert "run 'out.pt'" in ckptd("export", "out.pt", "train", store=samples(), code=3).err
    assert (
        "only safetensors" in ckptd("export", "train", "out.pt", "--max-shard-size", "1KB", store=samples(), code=2).err
    )
    assert not (tmp_path / "out.pt").exists()
