"""`tag`, `untag`, `rm` and `prune` delete what they say, and no more."""

import errno
import io
import os

import pytest

from support.cli import ckptd, files_in, flip, folder_of, listed
from support.samples import sample_copy


@pytest.fixture
def store(store):
    return sample_copy(store, "train")


def test_a_tag_names_a_snapshot_and_moves_only_by_force(store):
    before = files_in(store)
    assert "would tag" in ckptd("tag", "train@10", "v1", "--dry-run", store=store).out
    for name in ("latest", "20", "a/b"):
        ckptd("tag", "train@10", name, "--dry-run", store=store, code=2)
    assert files_in(store) == before
    for _ in range(2):
        ckptd("tag", "train@10", "v1", store=store)
    assert "--force" in ckptd("tag", "train@20", "v1", store=store, code=1).err
    assert listed("train@v1", store) == [10]
    moved = ckptd("tag", "train@20", "v1", "--force", "--json", store=store).json
    assert [moved["moved_from"], moved["id"]] == listed("train", store, "id")[:2]
    ckptd("untag", "train@v1", "--dry-run", store=store)
    ckptd("untag", "train@10", "v1", store=store, code=3)
    ckptd("untag", "train", store=store, code=2)
    assert listed("train", store, "tags") == [[], ["v1"], [], [], []]
    ckptd("untag", "train", "v1", store=store)
    ckptd("untag", "train@v1", store=store, code=3)
    assert files_in(store) == before


def test_rm_asks_first(store):
    before = files_in(store)
    assert "--yes" in ckptd("rm", "train@10", store=store, code=2).err
    for answer in ("\n", "no\n", "yesterday\n"):
        ckptd("rm", "train@10", store=store, typed=answer, code=1)
    assert "--all" in ckptd("rm", "train", "--yes", store=store, code=2).err
    ckptd("rm", "train@10", "--all", "--yes", store=store, code=2)
    ckptd("rm", "train@10", "train@11", "--yes", store=store, code=3)
    plan = ckptd("rm", "train@10", "train@40", "--dry-run", "--json", store=store).json
    assert files_in(store) == before
    done = ckptd("rm", "train@10", "train@40", "--json", store=store, typed="y\n")
    assert done.json == plan | {"dry_run": False} and "Delete 2 snapshots" in done.err
    assert listed("train", store) == [20, 30, 50]
    assert not any(one["id"] in key for one in plan["removed"] for key in files_in(store))


def test_rm_needs_force_for_a_tag_even_one_that_arrives_during_the_question(store):
    class Slow(io.StringIO):
        def readline(self):
            ckptd("tag", "train@20", "keep", store=store)
            return "y\n"

    assert "train@keep" in ckptd("rm", "train@10", "train@20", store=store, typed=Slow(), code=1).err
    ckptd("rm", "train", "--all", "--dry-run", store=store, code=1)
    assert len(listed("train", store)) == 5
    notes = folder_of("train@20", store) / "notes.txt"
    notes.write_text("mine")
    ckptd("rm", "train", "--all", "--force", "--yes", store=store)
    assert list(files_in(store)) == [str(notes.relative_to(store))]


def test_rm_takes_damage_and_debris_but_a_save_in_flight_only_by_force(store):
    damaged, debris, in_flight = (folder_of(f"train@{step}", store) for step in (10, 20, 50))
    flip(damaged / "zarr.json", 200)
    for folder in (debris, in_flight):
        (folder / "zarr.json").unlink()
    assert "may still be being written" in ckptd("rm", f"train@{in_flight.name}", "-y", store=store, code=1).err
    removed = ckptd("rm", f"train@{damaged.name}", f"train@{debris.name}", "-y", "--json", store=store).json["removed"]
    assert [one["state"] for one in removed] == ["damaged", "uncommitted"]
    assert [folder.exists() for folder in (damaged, debris, in_flight)] == [False, False, True]
    ckptd("rm", f"train@{in_flight.name}", "-y", "-f", store=store)
    assert not in_flight.exists() and listed("train", store) == [30, 40]


@pytest.mark.parametrize(
    ("policy", "kept"),
    [
        ("--keep-last 1", [10, 30, 50]),
        ("--keep-best 2", [10, 30, 40, 50]),
        ("--keep-every 20", [10, 20, 30, 40, 50]),
        ("--keep-best 1 --best acc:max", [10, 30, 40, 50]),
    ],
)
def test_prune_does_what_its_dry_run_says(policy, kept, store):
    ckptd("tag", "train@10", "first", store=store)
    before, words = files_in(store), ["prune", "train", *policy.split(), "--json"]
    plan = ckptd(*words, "--dry-run", store=store).json
    assert files_in(store) == before
    assert ckptd(*words, store=store).json == plan | {"dry_run": False}
    assert listed("train", store) == kept
    assert sorted([*kept, *(one["step"] for one in plan["removed"])]) == [10, 20, 30, 40, 50]


def test_prune_refuses_without_a_sound_policy(store):
    before = files_in(sample_copy(store, "frozen"))
    for words, code in [
        ("train", 2),
        ("train --keep-last 0", 2),
        ("train --best loss:min", 2),
        ("train --keep-best 1 --best los:min", 3),
        ("train frozen --keep-best 1", 2),
        ("train nothing --keep-last 1", 3),
    ]:
        ckptd("prune", *words.split(), store=store, code=code)
    assert files_in(store) == before


def test_prune_sweeps_debris_but_not_a_save_in_flight(store):
    debris, in_flight = (folder_of(f"train@{step}", store) for step in (20, 50))
    for folder in (debris, in_flight):
        (folder / "zarr.json").unlink()
    assert "would delete 1 unfinished save" in ckptd("prune", "train", "--debris", "-n", store=store).out
    assert debris.exists()
    ckptd("prune", "train", "--debris", store=store)
    assert not debris.exists() and in_flight.exists() and listed("train", store) == [10, 30, 40]


def test_a_run_may_be_called_lost_and_found_and_the_file_systems_own_is_passed_over(store, monkeypatch):
    ckptd("cp", "train@10", "lost+found", store=store)
    assert [run["run"] for run in ckptd("ls", "--json", store=store).json] == ["lost+found", "train"]

    def listdir(path, listdir=os.listdir):
        if path.endswith("lost+found"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return listdir(path)

    monkeypatch.setattr(os, "listdir", listdir)
    assert [run["run"] for run in ckptd("ls", "--json", store=store).json] == ["train"]
