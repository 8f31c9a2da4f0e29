"""Unchanged shards are shared with earlier snapshots."""

import itertools
import os
from pathlib import Path

import pytest
import torch
from torch import nn

from ckptd import DamageError
from ckptd.format.shard import HEADER
from ckptd_client import Client, load
from support.daemons import daemon_of
from support.states import assert_same, frozen_copy, train
from support.steps import repository_of, steps_in


def files(folder):
    return [path for path in Path(folder).rglob("*") if path.is_file()]


def adapted():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 3000), nn.Linear(3000, 3000), nn.Linear(3000, 4))
    model[1].requires_grad_(False)
    return {"model": model, "optimizer": torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)}


@pytest.mark.parametrize("compress", [False, True])
def test_unchanged_shards_are_shared_two_saves_apart(store, compress):
    state, snapshots, expected = adapted(), [], []
    with Client("run", store=store, compress=compress) as client:
        for step in range(5):
            train(state["model"], state["optimizer"])
            expected.append(frozen_copy(state))
            snapshots.append(Path(store, "run", client.save(state, step=step).wait().id))
            if step == 2:  # a file that is no longer as written must not be passed on
                with (snapshots[1] / "rank-00000/float32/c.0").open("ab") as shard:
                    shard.write(b"!")
    inodes = [[path.stat().st_ino for path in sorted(each.glob("*/float32/c.*"))] for each in snapshots]
    shared = [[a == b for a, b in zip(inodes[step], inodes[step + 2], strict=True)] for step in range(3)]
    assert shared == [[True] * 4 + [False], [False] + [True] * 3 + [False], [True] * 4 + [False]]
    assert set(inodes[3]).isdisjoint(inodes[4])
    for path in files(snapshots[0]):
        path.unlink()
    for step in 2, 3, 4:
        assert_same(load(f"run@{step}", store=store), expected[step])


@pytest.mark.parametrize(
    ("options", "tagged", "reusing", "left"),
    [
        ({"keep_last": 1}, None, [2, 3, 4, 5], [5]),
        ({"keep_last": 1}, 2, [2, 4, 5], [2, 5]),
        ({"keep_every": 2}, None, [2, 4], [2, 4, 5]),
        ({"keep_every": 1}, None, [3, 4, 5], [1, 2, 3, 4, 5]),
        ({"keep_last": 1, "best": "loss:min"}, None, [3], [1, 5]),
    ],
)
def test_a_save_shares_with_the_one_that_it_replaces(store, options, tagged, reusing, left):
    state, inodes, reused = {"frozen": torch.arange(100, dtype=torch.float64)}, {}, [0]
    with Client("run", store=store, **options) as client:
        for step in range(1, 6):
            snapshot = client.save(state, step=step, metrics={"loss": step}).wait()
            client.wait()
            inodes[step] = Path(store, "run", snapshot.id, "rank-00000/float64/c.0").stat().st_ino
            reused.append(daemon_of(store).reused_bytes)
            if step == tagged:
                repository_of(store).tag(snapshot, "keep")
    assert [step for step in inodes if reused[step] > reused[step - 1]] == reusing and steps_in(store) == left
    assert all(inodes[a] != inodes[b] for a, b in itertools.pairwise(left))
    for step in left:
        assert torch.equal(load(f"run@{step}", store=store)["frozen"], state["frozen"])


@pytest.mark.parametrize("keep_last", [1, 2])
def test_a_shard_that_was_found_rotten_is_not_passed_on(store, keep_last):
    state = {"frozen": torch.arange(100, dtype=torch.float64)}
    with Client("run", store=store, keep_last=keep_last) as client:
        first = client.save(state, step=1).wait()
        before = (shard := Path(store, "run", first.id, "rank-00000/float64/c.0")).stat()
        with shard.open("r+b") as file:
            file.seek(HEADER)
            file.write(b"rot")
        os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
        with pytest.raises(DamageError):
            load(first, store=store)
        repository_of(store).record_damage("run", first.id)
        for step in 2, 3:
            client.save(state, step=step).wait()
    assert torch.equal(load("run@3", store=store)["frozen"], state["frozen"])


def test_unchanged_shards_are_copied_on_the_server(s3_url):
    state = adapted()
    with Client("run", store=s3_url, keep_last=2) as client:
        for step in range(3):
            train(state["model"], state["optimizer"])
            snapshot = client.save(state, step=step).wait()
        assert daemon_of(s3_url).reused_bytes > 0.8 * snapshot.bytes
    assert_same(load("run", store=s3_url), frozen_copy(state))
