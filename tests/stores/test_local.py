"""A directory with planted links, with NFS's caches and stale handles, and on a mount that hangs."""

import contextlib
import errno
import os
import shutil
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from ckptd import DamageError, StoreError
from ckptd.format.keys import Ref
from ckptd.reading.catalog import Catalog
from ckptd.reading.reader import Reading
from ckptd.repository import Repository, removal
from ckptd.repository.retention import Policy
from ckptd.stores import files, open_store
from ckptd_client import Client, load
from support.daemons import descriptors_of, kept_running
from support.jobs import SHORT, eventually, run_ranks
from support.memory import commit, new_launch, write_part
from support.nfs import mount  # noqa: F401
from support.steps import files_below, repository_of, resumed_step, state_at, whole_steps

# ruff: noqa: F811


@pytest.fixture
def nodes(mount):
    stores = [open_store(mount().path / "store") for _ in range(2)]
    for store in stores:
        store.prepare()
    return stores


def test_a_node_sees_at_once_what_another_has_written_replaced_or_deleted(nodes):
    here, there = nodes
    buffer, key = memoryview(bytearray(3)), "run/a/b/c"
    looks = {
        "read": lambda: here.read(key, 9) == b"one",
        "read_into": lambda: here.read_into(key, 0, buffer) == 3,
        "children": lambda: here.children("run/a/b") == ["c"],
        "walk": lambda: here.walk("run/a") == {key: 3},
    }
    for name, look in looks.items():
        assert not look(), name
        there.publish(key, b"one")
        assert not os.path.exists(f"{here.url}/{key}"), "the file system does not cache"
        assert look(), name
        shutil.rmtree(f"{there.url}/run")
        assert os.path.exists(f"{here.url}/run"), "the file system does not cache"
    assert here.read(key, 9) is None
    there.publish(key, b"one")
    here.delete([key])
    assert there.read(key, 9) is None
    shutil.rmtree(f"{there.url}/run")
    here.write(key, b"two")
    assert there.read(key, 9) == b"two"


def test_a_stale_handle_is_opened_again_or_is_gone(nodes):
    here, there = nodes
    there.publish("run/key", b"old")
    with here.batch() as batch:
        assert batch.read_into("run/key", 0, buffer := memoryview(bytearray(3))) == 3
        there.publish("run/key", b"new")
        assert batch.read_into("run/key", 0, buffer) == 3 and buffer == b"new"
        there.delete(["run/key"])
        assert batch.read_into("run/key", 0, buffer) == 0


def test_a_mount_that_stays_stale_is_not_empty(tmp_path, monkeypatch):
    def stale(*_):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    monkeypatch.setattr(files, "open_file", stale)
    with pytest.raises(StoreError, match="Stale file handle"):
        open_store(tmp_path).read("run/key", 1)


def test_a_restart_on_another_node_neither_misses_nor_sweeps_the_newest_commit(nodes):
    here, there = map(Repository, nodes)
    old = new_launch(there)
    document = write_part(old, 1, step=1)
    assert here.history("run").uncommitted == [old.id(1)]
    commit(old, 1, 1, document)
    commit(new_launch(here), 1, step=2)
    assert removal.sweep(here, "run") == []
    assert [each.step for each in here.history("run").snapshots] == [1, 2]


def test_a_size_that_was_seen_in_mid_write_fails_no_commit(nodes):
    here, there = map(Repository, nodes)
    ledger = new_launch(here)
    commit(ledger, 1, step=1)
    shard = f"run/{ledger.id(2)}/rank-00000/int64/c.0"
    there.store.write(shard, b"half")
    ledger.count_objects(2)
    document = write_part(type(ledger)(there, "run", ledger.launch), 2, step=2)
    assert here.store.walk(f"run/{ledger.id(2)}")[shard] == 4
    commit(ledger, 2, 2, document)
    assert [each.step for each in removal.prune(here, "run", Policy(keep_last=1))] == [1]


def train(rank, stores, steps):
    with Client("run", store=stores[rank], keep_last=1) as client:
        resumed = resumed_step(client, rank=rank)
        for step in steps:
            client.save(state_at(step, rank), step=step).wait()
    return resumed


def test_a_job_on_two_nodes_commits_and_comes_back_with_its_ranks_swapped(nodes, tmp_path):
    stores = [store.url for store in nodes]
    assert run_ranks(train, 2, stores, [1, 2, 3]) == [None, None]
    assert run_ranks(train, 2, stores[::-1], [4]) == [3, 3]
    assert whole_steps(str(tmp_path / "server/store")) == [4]


@pytest.mark.parametrize("hangs", ["getattr /store$", "readdir /store/run$", r"open .*zarr\.json", r"read .*/c\.0"])
def test_reading_from_a_mount_that_hangs_ends_and_works_again_afterwards(mount, hangs):
    def read(timeout):
        repository = Repository(open_store(node.path / "store", timeout))
        reading = Reading(catalog := Catalog(repository, repository.resolve(Ref("run"))))
        rows = reading.add_array(catalog.source_in("rows", 0))
        reading.run()
        return rows.tolist()

    node = mount()
    (writer := open_store(node.path / "store")).prepare()
    commit(new_launch(Repository(writer)), 1, step=7)
    with node.hanging(hangs), pytest.raises(StoreError, match=f"{node.path}/store.*did not answer for 0.3 s"):
        read(0.3)
    assert read(60) == [[7, 0]]


def test_a_read_that_wakes_late_reaches_neither_the_state_nor_a_buffer_in_use(mount):
    node = mount()
    (store := open_store(node.path / "store")).prepare()
    commit(new_launch(Repository(store)), 1, step=7)
    snapshot = Repository(store).resolve(Ref("run"))
    reading = Reading(catalog := Catalog(Repository(store), snapshot))
    rows = reading.add_array(catalog.source_in("rows", 0))
    store._timeout = 0.3
    with node.hanging(r"read .*/c\.0"):
        with pytest.raises(StoreError, match="did not answer"):
            reading.run()
        rows[:] = -1
        with catalog.buffers.borrow() as buffer:
            buffer[:] = bytes(len(buffer))
    eventually(lambda: all(thread.name != "ckptd-store" for thread in threading.enumerate()))
    assert rows.tolist() == [[-1, -1]] and not np.frombuffer(buffer, np.uint8).any()


def test_a_restore_from_a_mount_that_hangs_raises(mount):
    node = mount()
    with Client("run", store=node.path / "store") as first:
        first.save(state_at(1), step=1)
    with kept_running(str(node.path / "store")), Client("run", store=node.path / "store", timeout=SHORT) as client:
        with node.hanging(r"read .*zarr\.json"), pytest.raises(StoreError, match=f"did not answer for {SHORT} s"):
            client.restore(state_at(0))
        assert resumed_step(client) == 1


def test_a_mount_that_cannot_rename_is_refused_when_the_client_opens(mount, tmp_path):
    with pytest.raises(StoreError, match=r"cannot rename.*s3://bucket/prefix"):
        Client("run", store=mount(lacks=["rename", "link"]).path / "store")
    assert files_below(tmp_path / "server") == {}


def test_a_mount_without_hard_links_gets_unchanged_shards_again(mount, tmp_path):
    with Client("run", store=mount(lacks=["link"]).path / "store") as client:
        for _ in range(3):
            client.save(state_at(1), step=1).wait()
    assert whole_steps(str(tmp_path / "server/store")) == [1, 1, 1]


def test_ranks_share_the_syncs_of_the_folders_above_their_own(tmp_path, monkeypatch):
    def synced_by(snapshot, ranks):
        synced.clear()
        for rank in ranks:
            store.write(f"run/{snapshot}/{rank}/array/c.0", b"x")
        for rank in ranks:
            store.publish(f"run/{snapshot}/{rank}/part", b"x")
        return [synced[str(tmp_path / folder)] for folder in ("", "run", f"run/{snapshot}")]

    store, synced = open_store(tmp_path), Counter()
    monkeypatch.setattr(files, "sync", lambda path: synced.update([path]))
    assert synced_by(1, range(8)) == [1, 1, 1]
    assert synced_by(2, range(8)) == [0, 1, 1]
    assert synced_by(2, [8]) == [0, 0, 1], "a folder that came after the sync needs another"
    synced.clear()
    store.publish("run/2/shared/document", b"x")
    assert synced == {str(tmp_path / "run/2"): 1, str(tmp_path / "run/2/shared"): 2}
    shutil.rmtree(tmp_path / "run")
    assert synced_by(2, range(8)) == [1, 1, 1]

    # Another process makes the run anew, and dies before it has synced. A launch then begins.
    shutil.rmtree(tmp_path / "run")
    (tmp_path / "run/.launches").mkdir(parents=True)
    store.publish("run/.launches/marker", b"")
    assert (synced[str(tmp_path)], synced[str(tmp_path / "run")]) == (2, 2)


@pytest.mark.parametrize("fails", [False, True])
def test_a_sync_that_failed_or_began_before_a_folder_was_made_does_not_count_for_it(tmp_path, monkeypatch, fails):
    def sync(path):
        synced.update([path])
        if path == shared and synced[path] == 1:
            if fails:
                raise OSError(errno.EIO, "Input/output error")
            store.write("run/1/late/array/c.0", b"x")

    store, synced, shared = open_store(tmp_path), Counter(), str(tmp_path / "run/1")
    monkeypatch.setattr(files, "sync", sync)
    for rank in ["first", "late"] if fails else ["first"]:
        store.write(f"run/1/{rank}/array/c.0", b"x")
    with pytest.raises(StoreError) if fails else contextlib.nullcontext():
        store.publish("run/1/first/part", b"x")
    store.publish("run/1/late/part", b"x")
    assert synced[shared] == 2


def test_links_in_a_run_are_neither_read_nor_deleted_through(tmp_path, store, folders):
    outside, repository = tmp_path / "outside", repository_of(store)
    newest = folders[1]
    places = [newest / name for name in ("rank-00000/int64/c.0", "rank-00000/int64", "rank-00000", "zarr.json", "")]
    shutil.copytree(newest, tmp_path / "spare")
    with Client("run", store=store) as client:
        for place in places:
            outside.mkdir()
            place.symlink_to(place.rename(outside / "target"))
            before = files_below(outside)
            with pytest.raises(DamageError, match=f"{place} is a symbolic link"):
                load("run", store=store)
            assert resumed_step(client) == 1
            if place == newest:
                with pytest.raises(DamageError, match="is a symbolic link"):
                    removal.remove(repository, "run", newest.name)
                assert removal.prune(repository, "run", Policy(keep_last=1)) == removal.sweep(repository, "run") == []
                newest.unlink()
            else:
                removal.remove(repository, "run", newest.name)
            assert files_below(outside) == before
            shutil.rmtree(outside)
            shutil.rmtree(newest, ignore_errors=True)
            shutil.copytree(tmp_path / "spare", newest)

    outside.mkdir()
    snapshot = repository.resolve(Ref("run"))
    Path(store, "run/.tags").symlink_to(outside)
    with pytest.raises(DamageError, match="is a symbolic link"):
        repository.tag(snapshot, "tag")
    assert os.listdir(outside) == []


def test_special_and_vast_files_neither_hang_a_reader_nor_fill_its_memory(store, folders):
    for name in ("zarr.json", "rank-00000/zarr.json", "rank-00000/int64/c.0"):
        data = (path := folders[1] / name).read_bytes()
        for make, unmake in ((os.mkfifo, os.unlink), (os.mkdir, os.rmdir)):
            path.unlink()
            make(path)
            with pytest.raises(DamageError, match="is not a regular file"):
                load("run", store=store)
            unmake(path)
            path.write_bytes(data)
    os.truncate(folders[1] / "zarr.json", 1 << 40)
    with pytest.raises(DamageError, match="is not a ckptd document"):
        load("run", store=store)


def test_the_store_and_a_run_may_be_links(tmp_path, store, folders):
    Path(store, "run").symlink_to(Path(store, "run").rename(tmp_path / "elsewhere"))
    (tmp_path / "link").symlink_to(store)
    with Client("run", store=tmp_path / "link", keep_last=1) as client:
        assert resumed_step(client) == 2
        client.save(state_at(3), step=3)
    assert whole_steps(store) == [3]


def test_a_batch_of_reads_keeps_one_file_open_and_then_none(tmp_path):
    def opened():
        """Other threads open and close descriptors too, but none in the store."""
        return sum(path.startswith(str(tmp_path)) for path in descriptors_of(os.getpid()).values())

    store, buffer = open_store(tmp_path), memoryview(bytearray(4))
    for name in "abc":
        store.write(f"run/{name}", name.encode() * 6)
    with store.batch() as batch:
        for name in "aabcb":
            assert batch.read_into(f"run/{name}", 3, buffer) == 3 and buffer[:3] == name.encode() * 3
            assert opened() == 1
        assert batch.read_into("run/absent", 0, buffer) == 0
        assert batch.read_into("run/a", 0, buffer) == 4
        os.unlink(tmp_path / "run/a")
        assert store.read_into("run/a", 0, buffer) == 0
    assert opened() == 0


def test_a_directory_that_has_gone_is_not_made_again(tmp_path):
    store = open_store(tmp_path / "mount")
    store.prepare()
    (tmp_path / "mount").rmdir()
    with pytest.raises(StoreError, match="cannot write"):
        store.write("run/c.0", b"x")
    assert list(tmp_path.iterdir()) == []
