"""Damage is found, whichever object it strikes, and a restore falls back from it on all ranks together."""

import contextlib
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ckptd import DamageError, NotFoundError, StoreError
from ckptd.repository import removal
from ckptd.repository.parts import Parts
from ckptd_client import Client, Replicated, load
from support.cli import ckptd
from support.daemons import stop_daemons
from support.jobs import run_ranks
from support.states import assert_same, frozen_copy
from support.steps import assert_at, resumed_step, state_at, steps_in


def flip(path, position=-1):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.unlink()  # it may be a hard link into another snapshot
    path.write_bytes(data)


def damages(data, others):
    """Each way to spoil an object: by name, its new content, or None to delete it."""
    for position in {0, len(data) // 3, len(data) // 2, len(data) * 3 // 4, len(data) - 1}:
        yield f"flipped at {position}", data[:position] + bytes([data[position] ^ 4]) + data[position + 1 :]
    yield from ((f"cut to {length}", data[:length]) for length in (0, len(data) // 2, len(data) - 1))
    yield "deleted", None
    yield from ((f"swapped for {name}", other) for name, other in others.items() if other != data)


@contextlib.contextmanager
def holding(path, content):
    data = path.read_bytes()
    path.unlink()
    if content is not None:
        path.write_bytes(content)
    yield
    path.write_bytes(data)


def test_each_object_flipped_cut_deleted_and_swapped_never_gives_wrong_data(store):
    with Client("run", store=store) as client:
        client.save(state_at(1), step=1)
        newest = client.save(state_at(2), step=2).wait()
    stop_daemons(store)
    objects = {path: path.read_bytes() for path in sorted(Path(store, "run").glob("0*/**/*")) if path.is_file()}
    folder, checked = Path(store, "run", newest.id), 0
    assert not any(objects[folder / "rank-00000/uint8/c.0"][4096:])

    with Client("run", store=store) as client:
        for path, data in objects.items():
            for how, content in damages(data, objects) if path.is_relative_to(folder) else ():
                # An array's zarr.json and a shard's index are there for Zarr. ckptd reads neither.
                harmless = (path.name == "zarr.json" and len(path.relative_to(folder).parts) == 3) or (
                    path.name == "c.0" and content is not None and content[4096:] == data[4096:]
                )
                uncommitted = content is None and path.parent == folder
                with holding(path, content):
                    if harmless:
                        assert_same(load(str(newest), store=store), frozen_copy(state_at(2)))
                        continue
                    with pytest.raises(NotFoundError) if uncommitted else pytest.raises(DamageError, match=str(path)):
                        load(str(newest), store=store)
                    restored = client.restore(state := state_at(0))
                    assert restored.step == 1, f"{path} {how}"
                    assert_at(state, 1)
                    assert uncommitted or str(path) in restored.notes[0]
                    checked += 1
        assert resumed_step(client) == 2
    assert checked > 80


def save_steps(rank, store, steps, nan_on_rank_1):
    with Client("run", store=store) as client:
        for step in steps:
            client.save(state_at(step, rank, nan=(rank, step) == (1, nan_on_rank_1)), step=step)


def restore_among_damage(rank, store):
    with Client("run", store=store) as client:
        restored = client.restore(state := state_at(0))
        assert_at(state, 1, rank)
        with pytest.raises(DamageError, match=r"rank-00001/int64/c\.0 does not match its digest"):
            client.restore(state_at(0), 2)
        if rank == 0:
            shutil.rmtree(Path(store, "run", restored.snapshot.id, "rank-00000/int64"))
        with pytest.raises(DamageError, match="has snapshots, but none is whole and healthy"):
            client.restore(state_at(0))
    return restored.notes


def test_all_ranks_pass_over_what_is_wrong_for_only_one_of_them(store):
    run_ranks(save_steps, 2, store, [1, 2, 3, 4, 5], 4)
    stop_daemons(store)
    folders = sorted(Path(store, "run").glob("0*"))
    flip(folders[1] / "rank-00001/int64/c.0")
    (folders[2] / "rank-00001/zarr.json").unlink()
    flip(folders[4] / "zarr.json", 200)

    notes = run_ranks(restore_among_damage, 2, store)
    for each in notes:
        assert [note.split()[2] for note in each] == [f"run@{folder.name}:" for folder in folders[:0:-1]]
        assert "NaN in model/bias" in each[1]


def replicated_state(step, rank):
    return state_at(step, rank) | {"common": Replicated({f"tensor {i}": torch.full((9,), step) for i in range(99)})}


def save_replicated(rank, store):
    torch.manual_seed(rank)
    with Client("run", store=store) as client:
        for step in (1, 2):
            client.save(replicated_state(step, rank), step=step)


def restore_without_each(rank, store, paths):
    steps = []
    with Client("run", store=store) as client:
        for path in paths:
            for content in (None, b"{}"):
                with contextlib.nullcontext() if rank else holding(path, content):
                    dist.barrier()
                    restored = client.restore(state := replicated_state(0, rank))
                    dist.barrier()
                assert state["common"].value["tensor 98"].tolist() == [restored.step] * 9
                assert restored.step == 2 or str(path) in restored.notes[0]
                steps.append(restored.step)
    return steps


def test_damage_to_a_shared_document_is_named_and_passed_over_by_all(store):
    run_ranks(save_replicated, 2, store)
    stop_daemons(store)
    paths = sorted(sorted(Path(store, "run").glob("0*"))[1].glob("shared-*/zarr.json"))
    assert len(paths) == 5  # the index, the table, the common item, and each rank's RNG
    assert run_ranks(restore_without_each, 2, store, paths) == [[1] * 10] * 2
    for path in paths:
        with holding(path, None):
            assert ckptd("verify", "run", store=store, code=4).out.count(path.parent.name) == 1
            ckptd("cp", "run@2", "copy", store=store, code=4)


def test_a_store_that_fails_is_no_reason_to_fall_back(s3_url, s3_proxy, s3_bucket):
    with Client("run", store=s3_url) as client:
        client.save(state_at(1), step=1)
        newest = client.save(state_at(2), step=2).wait()
    stop_daemons(s3_url)
    with Client("run", store=s3_url) as client:
        for key in ("/zarr.json", "/rank-00000/zarr.json", "/rank-00000/int64/c.0"):
            s3_proxy.inject("error", "GET", newest.id + key, times=None, status=403, code="AccessDenied")
            with pytest.raises(StoreError, match=f"{key}.*AccessDenied"):
                client.restore(state_at(0))
            s3_proxy.heal()
        assert resumed_step(client) == 2
        s3_bucket.remove(f"run/{newest.id}/rank-00000/uint8/c.0")
        assert resumed_step(client) == 1


def test_a_reader_that_loses_a_race_with_retention_says_so(store, monkeypatch):
    with Client("run", store=store) as client:
        for step in (1, 2, 3):
            client.save(state_at(step), step=step)
    stop_daemons(store)
    load_parts, victims = Parts.load, {1, 3}

    def read_and_lose(parts, ranks):
        load_parts(parts, ranks)
        if parts.snapshot.step in victims:
            removal.remove(parts.repository, parts.snapshot.run, parts.snapshot.id)

    monkeypatch.setattr(Parts, "load", read_and_lose)
    with pytest.raises(NotFoundError, match="was deleted while it was being read"):
        load("run@1", store=store)
    with Client("run", store=store) as client:
        restored = client.restore(state := state_at(0))
    assert (restored.step, restored.notes) == (2, [])
    assert_at(state, 2)


def test_damage_to_a_shared_file_spares_the_neighbouring_snapshots(store):
    with Client("run", store=store) as client:
        for step in (1, 2, 3):
            newest = client.save(state_at(step), step=step).wait()
        shard = Path(store, "run", newest.id, "rank-00000/uint8/c.0")
        assert shard.stat().st_nlink == 2
        with shard.open("r+b") as file:
            file.seek(4096)
            file.write(b"rot")
        for step in (4, 5):
            client.save(state_at(step), step=step).wait()
    for step in steps_in(store):
        with pytest.raises(DamageError) if step in (1, 3) else contextlib.nullcontext():
            assert_same(load(f"run@{step}", store=store), frozen_copy(state_at(step)))
