"""`verify` finds any damage, and says where it is."""

import random
import shutil

import pytest

from ckptd.repository import Repository, removal
from ckptd.stores import open_store
from ckptd.tools import verify
from support.cli import ckptd, flip, folder_of
from support.samples import sample_copy, samples


def damage(ref, store, *options):
    (result,) = ckptd("verify", ref, "--json", *options, store=store, code=4).json
    assert not result["ok"]
    return [(one["key"].split("/", 2)[2], one["tensors"]) for one in result["damage"]]


def test_a_sound_store_run_and_snapshot_pass():
    everything = ckptd("verify", "--json", store=samples()).json
    assert len(everything) == sum(run["snapshots"] for run in ckptd("ls", "--json", store=samples()).json)
    assert all(result["ok"] for result in everything)
    assert "checked 6 snapshots" in ckptd("verify", "train", "train@10", "packed@1", store=samples()).out
    assert "unhealthy" in ckptd("verify", "frozen@latest", "--structure", store=samples()).out
    assert ckptd("verify", "train", "-q", store=samples()) == (0, "", "")


def test_any_change_to_any_object_is_found_and_named(store):
    folder, pick = folder_of("two@1", sample_copy(store, "two")), random.Random(0)
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    assert len(paths) == 14
    for path in paths:
        data = path.read_bytes()
        offsets = {0, len(data) - 1, min(4000, len(data) - 1), pick.randrange(len(data))}
        flipped = [data[:i] + bytes([data[i] ^ 4]) + data[i + 1 :] for i in offsets]
        for wrong in [*flipped, data[:-1], data + b"\0", b"", *[None] * (path.parent != folder)]:
            path.unlink() if wrong is None else path.write_bytes(wrong)
            options = [] if wrong in flipped else ["--structure"]
            for flags in {(), tuple(options)}:
                result = ckptd("verify", f"two@{folder.name}", *flags, store=store, code=4)
                assert f"  {path} " in result.out and f"ckptd rm two@{folder.name}" in result.err
        path.write_bytes(data)
    ckptd("verify", store=store)


@pytest.mark.parametrize("run", ["wide", "packed"])
def test_it_names_the_tensors_in_damaged_chunks(run, store):
    ref = f"{run}@1"
    array = folder_of(ref, sample_copy(store, run)) / "rank-00000/float32"
    flip(array / "c.0", -1000)
    assert damage(ref, store) == [("rank-00000/float32/c.0", ["w/first", "w/across"])]
    ckptd("verify", ref, "--structure", store=store)
    flip(array / "c.0", -1000)
    flip(array / "c.0", 9000)
    (array / "c.2").unlink()
    with (array / "c.1").open("ab") as file:
        file.write(b"\0")
    expected = [("c.0", ["w/first"]), ("c.1", []), ("c.2", ["w/across", "w/last"])]
    assert damage(ref, store) == [(f"rank-00000/float32/{name}", tensors) for name, tensors in expected]
    assert "tensors: w/across, w/last" in ckptd("verify", "-q", store=store, code=4).out


def test_swapped_objects_are_found_even_beside_a_lost_part(store):
    first, second = folder_of("three@1", sample_copy(store, "three")), folder_of("three@2", store)
    shutil.copy(second / "rank-00001/int64/c.0", first / "rank-00001/int64/c.0")
    (first / "rank-00000/zarr.json").unlink()
    (lost, swapped) = damage("three@1", store)
    assert lost[0] == "rank-00000/zarr.json" and swapped[0] == "rank-00001/int64/c.0" and "mine/own" in swapped[1]


def test_a_damaged_commit_or_late_metric_does_not_hide_the_others(store, tmp_path):
    flip(folder_of("train@50", sample_copy(store, "train")) / "zarr.json", 200)
    flip(next(tmp_path.glob("store/train/.metrics/*")), -5)
    results = ckptd("verify", "train", "--json", store=store, code=4).json
    assert [(one["step"], one["ok"]) for one in results] == [(10, 1), (20, 1), (30, 1), (40, 0), (None, 0)]
    ckptd("verify", "train@latest", store=store, code=4)
    ckptd("verify", f"train@{results[0]['id']}", store=store)


def test_a_snapshot_that_retention_takes_meanwhile_is_not_damage(store):
    repository = Repository(open_store(sample_copy(store, "train")))
    snapshots, told = repository.history("train").snapshots, []
    removal.remove(repository, "train", snapshots[0].id)
    verdicts = list(verify.verify(repository, snapshots, progress=told.append))
    assert [(verdict.deleted, verdict.damage) for verdict in verdicts] == [(True, [])] + [(False, [])] * 4
    assert sum(told) == sum(snapshot.bytes for snapshot in snapshots)
