"""What every kind of store must do. Results are checked in the storage itself, not through the store."""

import mmap
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptd.stores import open_store
from ckptd.stores.generic.store import GenericStore
from support.clouds import GENERIC, Directory
from support.jobs import PATIENCE

DATA = random.Random(0).randbytes((1 << 20) + 4096)


@pytest.fixture(params=["directory", "s3", "s3fs", *GENERIC, pytest.param("hdfs", marks=pytest.mark.clouds)])
def storage(request, tmp_path):
    if request.param == "directory":
        return Directory(tmp_path / "new" / "store")
    if request.param == "s3":
        request.getfixturevalue("s3_url")
        return request.getfixturevalue("s3_bucket")
    return request.getfixturevalue(request.param)


@pytest.fixture
def store(storage, request):
    is_s3fs = request.node.callspec.params["storage"] == "s3fs"
    store = GenericStore(storage.url, PATIENCE) if is_s3fs else open_store(storage.url)
    store.prepare()
    return store


def test_a_prepared_store_is_empty(store, storage):
    assert storage.listing() == []
    assert store.children("") == store.children("run") == []
    assert store.walk("") == store.walk("run") == {}
    assert store.read("run/absent", 10) is None
    assert store.read_into("run/absent", 0, memoryview(bytearray(10))) == 0


def test_written_objects_hold_exactly_their_bytes(store, storage):
    objects = {"empty": b"", "run/small": b"abc", "run/a/b/large": DATA, "run/unaligned": memoryview(DATA)[1:-2]}
    for key, data in objects.items():
        store.write(key, data)
    assert {key: storage.get(key) for key in storage.listing()} == objects


def test_publish_replaces_an_object_and_leaves_nothing_else(store, storage):
    store.publish("run/tag", b"the first")
    store.publish("run/tag", b"second")
    assert storage.listing() == ["run/tag"]
    assert storage.get("run/tag") == b"second"


def test_read_stops_at_the_limit(store, storage):
    storage.put("object", DATA)
    storage.put("empty", b"")
    for limit in (0, 1, 300_000, len(DATA), 1 << 40):
        assert store.read("object", limit) == DATA[:limit]
    assert store.read("empty", 10) == b""


def test_read_into_fills_only_what_the_object_has(store, storage):
    storage.put("object", DATA)
    storage.put("empty", b"")
    end = len(DATA)
    for offset, size in [(0, end), (4096, 8192), (3, 5), (7, 0), (end - 5, 4096), (end, 10), (end + 4096, 4096)]:
        expected = DATA[offset : offset + size]
        buffer = bytearray(b"\xff" * size)
        assert store.read_into("object", offset, memoryview(buffer)) == len(expected)
        assert buffer == expected.ljust(size, b"\xff")
    assert store.read_into("empty", 0, memoryview(bytearray(10))) == 0


def test_threads_move_shared_memory_and_let_go_of_it(store, storage):
    def round_trip(number):
        data = DATA[number:] + DATA[:number]
        # Closing a mapping fails while anything still has a view of it.
        with mmap.mmap(-1, len(data)) as source, mmap.mmap(-1, len(data) + 4096) as target:
            source[:] = data
            with memoryview(source) as view:
                store.write(f"run/part/c.{number}", view)
            with memoryview(target) as view:
                assert store.read_into(f"run/part/c.{number}", 0, view) == len(data)
            assert target[: len(data)] == data
        return data

    with ThreadPoolExecutor(store.writers) as pool:
        for number, data in enumerate(pool.map(round_trip, range(store.writers))):
            assert storage.get(f"run/part/c.{number}") == data


def test_listings_are_current_and_keep_to_their_folder(store, storage):
    assert store.children("run") == []
    for key in ("run/a", "run/sub/b", "run/sub/deep/c", "run2/d", "run.txt"):
        storage.put(key, key.encode())
    assert sorted(store.children("")) == ["run", "run.txt", "run2"]
    assert sorted(store.children("run")) == ["a", "sub"]
    assert store.walk("run") == {"run/a": 5, "run/sub/b": 9, "run/sub/deep/c": 14}
    assert sorted(store.walk("")) == storage.listing()
    storage.remove("run/a")
    assert store.children("run") == ["sub"]
    assert store.read("run/a", 10) is None


def test_keys_are_never_patterns_or_urls(store, storage):
    names = ["*", "[ab]", "a?versionId=1", "b?versionid=1", "a b+c", "%41", "#&<x>", "größe"]
    storage.put("a/a", b"bystander")
    for name in names:
        stamp = store.write(f"{name}/{name}", name.encode())
        assert store.reuse(f"{name}/{name}", stamp, f"{name}/copy")
        assert storage.get(f"{name}/copy") == store.read(f"{name}/{name}", 100) == name.encode()
        assert sorted(store.children(name)) == sorted([name, "copy"])
    store.delete([key for name in names for key in store.walk(name)])
    assert storage.listing() == ["a/a"]


def test_a_reused_object_outlives_its_source_and_can_be_reused(store, storage):
    stamp = store.reuse("run/1/c.0", store.write("run/1/c.0", DATA), "run/2/c.0")
    store.delete(["run/1/c.0"])
    assert store.reuse("run/2/c.0", stamp, "run/3/c.0")
    assert storage.get("run/2/c.0") == storage.get("run/3/c.0") == DATA


def test_a_changed_or_absent_source_is_not_reused(store, storage):
    stamp = store.write("run/1/c.0", b"as written")
    storage.put("run/1/c.0", b"changed")
    assert store.reuse("run/1/c.0", stamp, "run/2/c.0") is None
    assert store.reuse("run/0/c.0", stamp, "run/2/c.0") is None
    assert storage.listing() == ["run/1/c.0"]


def test_delete_and_drop_empty_take_only_what_they_are_given(store, storage):
    for key in ("run/1/part/c.0", "run/1/zarr.json", "run/2/part/c.0"):
        storage.put(key, b"x")
    store.delete([])
    store.delete({"run/1/part/c.0", "run/1/zarr.json", "run/1/absent", "absent/too"})
    store.drop_empty("run")
    assert storage.listing() == ["run/2/part/c.0"]
    assert store.children("run") == ["2"]


def test_a_listing_can_be_narrowed_by_prefix_and_start(store):
    for key in ("a-1/x", "a-2/x", "a-2/y", "a-3", "b-1/x"):
        store.write(f"run/{key}", b"")
    assert sorted(store.some_children("run", prefix="a-")) == ["a-1", "a-2", "a-3"]
    assert sorted(store.some_children("run", after="a-2")) == ["a-3", "b-1"]
    assert sorted(store.some_children("run", prefix="a", after="a-1")) == ["a-2", "a-3"]
    assert store.some_children("run", after="a.") == ["b-1"]
    assert store.some_children("run", prefix="c") == store.some_children("absent", after="a") == []
