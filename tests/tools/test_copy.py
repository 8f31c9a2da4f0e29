"""`cp` makes a whole copy or none, and harms nothing that is in the target."""

import contextlib
import itertools

import pytest
import torch

from ckptd import SaveError, StoreError, open_zarr
from ckptd.stores.local import LocalStore
from ckptd_client import Client, load
from support.cli import ckptd, files_in, flip, folder_of, listed
from support.samples import sample_copy, samples, wide_tensors
from support.states import assert_same, trained


@contextlib.contextmanager
def before_each_write(action):
    """Call `action(key)` whenever this process is about to write to a directory store."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("write", "publish"):

            def hooked(self, key, data, method=getattr(LocalStore, name)):  # noqa: B008
                action(key)
                return method(self, key, data)

            patch.setattr(LocalStore, name, hooked)
        yield


def snapshot_files(store, run):
    return {key: data for key, data in files_in(f"{store}/{run}").items() if not key.startswith(".")}


def test_to_s3_and_back_keeps_every_byte_id_tag_and_late_metric(store, s3_url, tmp_path):
    back, runs = tmp_path / "back", ("train", "two", "packed")
    ckptd("tag", "train@20", "v1", store=sample_copy(store, *runs))
    for run in runs:
        ckptd("cp", run, "--all", "--to", s3_url, store=store)
        ckptd("cp", run, "--all", "--to", back, store=s3_url)
        assert snapshot_files(back, run) == snapshot_files(store, run)
        assert ckptd("ls", run, "--json", store=back).json == ckptd("ls", run, "--json", store=store).json
    again = ckptd("cp", "train", "--all", "--to", s3_url, "--json", store=store).json["copies"]
    assert [(one["existed"], one["written_bytes"]) for one in again] == [(True, 0)] * 5

    assert len(ckptd("verify", "--json", store=s3_url).json) == 8
    ckptd("verify", "packed", "--structure", store=s3_url)
    assert "2 ranks" in ckptd("show", "two", store=s3_url).out
    assert "1 difference" in ckptd("diff", "two@1", "@2", store=s3_url).out
    assert (open_zarr("packed", store=s3_url)["w/last"][3] == wide_tensors()["last"][3].numpy()).all()
    ckptd("cp", "train@best", "other", store=s3_url)
    ckptd("untag", "train@v1", store=s3_url)
    ckptd("prune", "train", "--keep-last", "1", store=s3_url)
    ckptd("rm", "train@30", "--yes", store=s3_url)
    assert (listed("train", s3_url), listed("other", s3_url)) == ([50], [30])


def test_an_interrupted_copy_is_no_snapshot_and_the_next_attempt_goes_on(tmp_path):
    for fatal in itertools.count(1):
        target, calls = tmp_path / str(fatal), itertools.count(1)

        def fail(key, calls=calls, fatal=fatal):
            if next(calls) == fatal:
                raise StoreError("the disk is full")

        with before_each_write(fail), contextlib.suppress(AssertionError):
            ckptd("cp", "two", "--to", target, store=samples())
            break
        assert not list(target.glob("two/*/zarr.json"))
        kept = sum(path.stat().st_size for path in target.glob("two/0*/**/*") if path.is_file())
        (copied,) = ckptd("cp", "two", "--to", target, "--json", store=samples()).json["copies"]
        expected = files_in(folder_of("two", samples()))
        assert snapshot_files(target, "two") == {f"{copied['id']}/{key}": data for key, data in expected.items()}
        assert not files_in(target / "two/.copies")
        assert copied["written_bytes"] == sum(map(len, expected.values())) - len(expected["zarr.json"]) - kept
    assert fatal == 18


def test_what_an_earlier_attempt_left_is_checked_and_a_damaged_copy_is_mended(store):
    def written(*options):
        return ckptd("cp", "wide@1", "--to", store, "--json", *options, store=samples()).json["copies"][0]

    written()
    folder = folder_of("wide", store)
    shard, expected = folder / "rank-00000/float32/c.1", files_in(folder)
    for harm, options in [
        (lambda: (flip(shard, 9000), (folder / "zarr.json").unlink()), []),
        (lambda: (shard.unlink(), flip(folder / "zarr.json", 200)), []),
        (lambda: flip(shard, 9000), ["--recheck"]),
    ]:
        harm()
        assert written(*options)["written_bytes"] == shard.stat().st_size
        assert files_in(folder) == expected


def test_a_damaged_source_is_not_copied_and_the_rest_is(store, tmp_path):
    flip(folder_of("train@20", sample_copy(store, "train")) / "rank-00000/float32/c.0", 4100)
    target = tmp_path / "target"
    assert (
        "c.0 does not match its digest, which affects model/"
        in ckptd("cp", "train@20", "--to", target, store=store, code=4).err
    )
    assert not files_in(target)
    flip(folder_of("train@10", store) / "zarr.json", 200)
    ckptd("cp", "train", "--all", "--to", target, store=store, code=4)
    assert listed("train", target) == [30, 40, 50]
    ckptd("verify", store=target)


def test_a_copy_takes_its_old_place_in_its_own_history_and_the_end_of_any_other(store):
    def copy(ref, *more):
        return ckptd("cp", ref, "mix", "--to", store, *more, store=samples())

    for step in (40, 10):
        copy(f"train@{step}")
    assert listed("mix", store) == [10, 40]
    for ref in ("odd@2", "frozen@3", "odd@1", "odd@2"):
        copy(ref)
    assert listed("mix", store) == [10, 40, 1, 2, 3]
    assert [id[:4] for id in listed("mix", store, "id")] == ["0001", "0001", "0002", "0002", "0003"]
    assert listed("mix@3", store, "lineage") == listed("frozen@3", samples(), "lineage")
    ckptd("verify", store=store)
    assert "already there" in ckptd("cp", "mix", "frozen", "--to", samples(), "-n", store=store).out


def test_a_job_resumes_from_a_copy_and_only_force_takes_a_run_from_a_job(store, tmp_path):
    ckptd("cp", "train@30", "fork", "--to", store, store=samples())
    state, archive = trained(seed=5) | {"config": None}, tmp_path / "archive"
    with contextlib.suppress(SaveError), Client("fork", store=store) as client:
        assert client.restore(state).step == 30
        assert_same(state["model"].state_dict(), load("train@30", store=samples())["model"])
        for words in (["odd", "fork"], ["odd", "fork", "--dry-run"]):
            assert "--force" in ckptd("cp", *words, "--to", store, store=samples(), code=1).err

        # The job's first commit sweeps the run while an older snapshot is on its way in.
        def save(key):
            if key.endswith("rank-00000/zarr.json"):
                client.save(state, step=31)
                client.wait()

        with before_each_write(save):
            ckptd("cp", "train@10", "fork", "--to", store, store=samples())
        client.save(state, step=32).wait()
        assert listed("fork", store) == [10, 30, 31, 32]
        ckptd("verify", store=store)
        for ref in ("fork@32", "fork@10", "fork@31"):
            ckptd("cp", ref, "--to", archive, store=store)
        assert listed("fork", archive) == [10, 31, 32]

        ckptd("cp", "odd", "fork", "--to", store, "--force", store=samples())
        with pytest.raises(SaveError, match="later launch"):
            client.save({"x": torch.ones(1)}, step=33).wait()
    assert listed("fork", store) == [10, 30, 31, 32, 2]


def test_a_copy_is_not_committed_if_a_job_or_a_deletion_comes_in_between(store, tmp_path):
    def start_job(key):
        if key.endswith("rank-00000/zarr.json"):
            (tmp_path / "store/train/.launches").mkdir()
            (tmp_path / "store/train/.launches/0001-00000000").touch()

    def delete(key):
        if key.endswith("rank-00000/zarr.json"):
            next(tmp_path.glob("store/odd/*/*/float32/c.0")).unlink()

    for run, action, message in [("train", start_job, "--force"), ("odd", delete, "run it again")]:
        with before_each_write(action):
            assert message in ckptd("cp", run, "--to", store, store=samples(), code=1).err
        assert listed(run, store) == []


def test_a_tag_in_the_target_stays_where_it_is_and_new_ones_follow(store, tmp_path):
    target = tmp_path / "target"
    ckptd("tag", "train@10", "v1", store=sample_copy(store, "train"))
    ckptd("cp", "train", "--all", "--to", target, store=store)
    for name in ("v1", "v2"):
        ckptd("tag", "train@20", name, "--force", store=store)
    assert "the tag 'v1' stays" in ckptd("cp", "train", "--all", "--to", target, store=store).err
    assert listed("train", target, "tags") == [["v1"], ["v2"], [], [], []]


def test_unchanged_shards_are_shared_but_never_by_neighbours_or_with_the_source(store):
    ckptd("cp", "frozen", "twin", "--all", store=sample_copy(store, "frozen"))
    refs = ["frozen@1", *(f"twin@{step}" for step in range(1, 6))]
    inodes = [(folder_of(ref, store) / "rank-00000/float32/c.0").stat().st_ino for ref in refs]
    assert [inodes.index(inode) for inode in inodes] == [0, 1, 2, 1, 2, 5]
    ckptd("verify", store=store)


def test_misuse_and_dry_runs_write_nothing(store):
    for words in (["train"], ["train", "s3://bucket/x"], ["train@10", "x", "--all"], ["train", ".x"]):
        ckptd("cp", *words, store=samples(), code=2)
    assert "would copy" in ckptd("cp", "train", "--to", store, "--dry-run", store=samples()).out
    ckptd("ls", store=store, code=3)
