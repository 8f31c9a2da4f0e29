"""How exports appear on disk."""

import errno
import os
import resource
import signal
import stat
from pathlib import Path

import pytest
import torch
import zarr

from ckptd import DamageError, StoreError, UsageError
from ckptd.export import export
from ckptd_client import Client
from support.jobs import die, run_alone
from support.states import make_model

NAMES = ["run.pt", "run.safetensors", "run.zarr"]


@pytest.fixture
def out(store, tmp_path):
    with Client("run", store=store) as client:
        for step in (1, 2):
            client.save({"model": make_model(step, width=64)}, step=step)
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_only_force_replaces_and_only_what_an_export_would_have_written(store, out):
    for name in NAMES:
        export("run@1", out / name, store=store)
    before = contents(out)
    for name in NAMES:
        with pytest.raises(UsageError, match=r"already exists.*--force"):
            export("run@2", out / name, store=store)
    assert contents(out) == before
    for name in NAMES:
        export("run@2", out / name, store=store, force=True)
    assert contents(out).keys() == before.keys()
    assert torch.load(out / "run.pt")["step"] == zarr.open_group(out / "run.zarr").attrs["step"] == 2

    for name in ("notes.zarr", "added.zarr"):
        export("run", out / name, store=store)
    (out / "notes.zarr" / "model" / "notes.txt").write_text("mine")
    zarr.open_group(out / "added.zarr").create_array("mine", shape=(1,), dtype="int8")
    zarr.open_group(out / "foreign.zarr", mode="w")
    (out / "model.safetensors").mkdir()
    os.mkfifo(out / "pipe.pt")
    before = contents(out.parent)
    snapshot = next(Path(store, "run").glob("0*"))
    for target in (out / "notes.zarr", out / "added.zarr", out / "foreign.zarr", out / "run.pt", out, snapshot):
        with pytest.raises(UsageError, match="even --force does not replace it"):
            export("run", target, store=store, format="zarr", force=True)
    for target in (out, out / "pipe.pt"):
        with pytest.raises(UsageError, match="is not a file"):
            export("run", target, store=store, force=True)
    assert contents(out.parent) == before


def test_no_file_of_an_earlier_export_stays_in_a_models_folder(store, out):
    others = [out / "config.json", out / "other-00001-of-00002.safetensors"]
    for path in others:
        path.write_text("{}")
    for shard_bytes, files in [(10**9, 1), (3000, 4), (19000, 3), (19000, 3), (10**9, 1)]:
        exported = export("run", out, store=store, max_shard_bytes=shard_bytes, force=True)
        assert sorted(out.iterdir()) == sorted(exported.paths + others) and len(exported.paths) == files
        for either in (3000, 10**9):
            with pytest.raises(UsageError, match="already exists"):
                export("run", out, store=store, max_shard_bytes=either)


def test_a_file_that_appears_meanwhile_is_not_replaced(store, out):
    with pytest.raises(UsageError, match="already exists"):
        export("run", out / "run.pt", store=store, progress=lambda *_: (out / "run.pt").write_text("mine"))
    assert contents(out) == {out / "run.pt": b"mine"}


def fail_in_every_way(_, store, out):
    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    before, rename = contents(out), os.rename
    for name in NAMES:
        with pytest.raises(KeyboardInterrupt):
            export("run@2", out / name, store=store, force=True, progress=interrupt)
    renames = iter([True] * 5 + [False] + [True] * 9)

    def rename_until_the_disk_fails(source, target):
        if not next(renames):
            raise OSError(errno.EIO, "Input/output error")
        rename(source, target)

    os.rename = rename_until_the_disk_fails
    with pytest.raises(StoreError, match="Input/output error"):
        export("run@2", out, store=store, force=True, max_shard_bytes=3000)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))
    for name in NAMES:
        with pytest.raises(StoreError, match=f"cannot write .*{name}: File too large"):
            export("run@2", out / name, store=store, force=True)
    assert contents(out) == before


def export_and_die(_, store, target):
    export("run@2", target, store=store, force=True, progress=lambda done, total: done and die())


def test_a_failed_export_leaves_the_old_one(store, out):
    for name in (*NAMES, ""):
        export("run@1", out / name, store=store, max_shard_bytes=None if name else 3000)
    before = contents(out)
    run_alone(fail_in_every_way, store, out)
    shard = max(Path(store).rglob("c.0"))
    whole = shard.read_bytes()
    shard.write_bytes(whole[:-9000] + b"flip" + whole[-8996:])
    for name in NAMES:
        with pytest.raises(DamageError, match="digest"):
            export("run@2", out / name, store=store, force=True)
    assert contents(out) == before
    shard.write_bytes(whole)
    for name in NAMES:
        run_alone(export_and_die, store, out / name)
    assert {path: data for path, data in contents(out).items() if "/.ckptd-" not in str(path)} == before


def test_exports_follow_the_umask_and_are_synced_before_they_appear(store, out, monkeypatch):
    synced, fsync = {}, os.fsync

    def record(descriptor):
        synced[os.fstat(descriptor).st_ino] = os.readlink(f"/proc/self/fd/{descriptor}")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record)
    umask = os.umask(0o027)
    try:
        for name in (*NAMES, "new/folder/"):
            export(
                "run", f"{out}/{name}", store=store, max_shard_bytes=None if name.endswith((".pt", ".zarr")) else 3000
            )
    finally:
        os.umask(umask)
    for path in (out, *out.rglob("*")):
        assert path == out or stat.S_IMODE(path.stat().st_mode) == (0o750 if path.is_dir() else 0o640), path
        assert path.is_dir() or "/.ckptd-export-" in synced[path.stat().st_ino]
        assert path.stat().st_ino in synced


def test_wrong_arguments_are_refused_before_anything_is_written(store, out):
    cases = {
        "does not show its format": ("model.onnx", {}),
        "'npz' is not a format": ("model", {"format": "npz"}),
        "cannot cast to 'int8'": ("model.pt", {"dtype": "int8"}),
        "Zarr has no bfloat16": ("model.zarr", {"dtype": "bf16"}),
        "no rank 1": ("model.pt", {"rank": 1}),
        "size of a shard": ("model.safetensors", {"max_shard_bytes": 0}),
        "is a folder": ("", {"format": "pt"}),
    }
    for cause, (name, options) in cases.items():
        with pytest.raises(UsageError, match=cause):
            export("run", out / name, store=store, **options)
    with pytest.raises(UsageError, match="ckptd cp"):
        export("run", "s3://bucket/model.pt", store=store)
    assert not contents(out)
