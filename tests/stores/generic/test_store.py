"""What the generic store must do beyond the suite in test_base.py, and whole jobs on it."""

import os
import subprocess
import sys
import traceback
from functools import partial
from pathlib import Path

import pytest
import torch.distributed as dist

from ckptd import StoreError
from ckptd.connection import control
from ckptd.stores import open_store
from ckptd.stores.generic import connections
from ckptd.stores.generic.store import GenericStore
from ckptd_client import Client, load
from ckptd_client.integrations.common.pointers import Checkpoint, Pointer
from support.cli import ckptd, listed
from support.clouds import CLOUDS, GENERIC, register_protocols
from support.daemons import daemon_of, kept_running
from support.jobs import PATIENCE, die, eventually, run_ranks
from support.protocols import Folder
from support.steps import debris_in, resumed_step, state_at, whole_steps


@pytest.fixture(params=GENERIC)
def storage(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def prepared(folder):
    (store := open_store(folder.url)).prepare()
    return store


def train(rank, url, steps, killed):
    register_protocols()
    with Client("run", store=url, keep_last=2) as client:
        resumed = resumed_step(client, rank=rank)
        for step in steps:
            client.save(state_at(step, rank), step=step).wait()
        if killed:
            dist.barrier()
            if rank == 0:  # the other never makes this save, which leaves debris
                client.save(state_at(50), step=50)
                eventually(lambda: debris_in(url))
                os.kill(daemon_of(url).pid, 9)
            eventually(lambda: not control.running(url))
            die()
    return resumed


def test_a_job_is_killed_in_mid_save_resumes_and_prunes_and_the_commands_work(storage, store, tmp_path):
    url = storage.url
    run_ranks(train, 2, url, [1, 2, 3], True)
    assert run_ranks(train, 2, url, [4, 5, 6], False) == [3, 3]
    assert (whole_steps(url), debris_in(url), listed("run", url)) == ([5, 6], [], [5, 6])
    assert len({key.split("/")[1] for key in storage.listing() if "/rank-" in key}) == 2
    assert load("run", store=url, items="model")["model"]["weight"].unique().tolist() == [6]

    ckptd("tag", "run@5", "kept", store=url)
    ckptd("show", "run@kept", store=url)
    ckptd("verify", "run", store=url)
    ckptd("export", "run", tmp_path / "run.pt", store=url)
    ckptd("cp", "run", "--all", "--to", store, store=url)
    ckptd("cp", "run", "--all", "--to", f"{url}/copy", store=store)
    assert whole_steps(store) == whole_steps(f"{url}/copy") == [5, 6]
    ckptd("rm", "run@6", "--yes", store=url)
    assert whole_steps(url) == [5]
    shard = next(key for key in storage.listing() if key.startswith("run/") and key.endswith("int64/c.0"))
    storage.put(shard, storage.get(shard)[:-1])
    assert "int64/c.0" in "".join(ckptd("verify", "run", store=url, code=4)[1:])


def test_a_frameworks_pointer_may_lie_there(storage):
    checkpoint = Checkpoint(f"{storage.url}/logs/epoch=1.ckpt")
    pointer = Pointer(store=storage.url, run="run", id="0001-0123abcd-000001", step=1, lineage="", items=[])
    assert not checkpoint.exists()
    checkpoint.write(pointer)
    assert checkpoint.read() == pointer
    checkpoint.delete()
    assert storage.listing() == []


FORK = """
import os, sys
from ckptd.stores import open_store
(store := open_store(sys.argv[1])).prepare()
store.publish("run/parent", b"1")
if not (child := os.fork()):
    store.publish("run/child", store.read("run/parent", 9))
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
print(store.children("run"))
"""


def test_a_forked_child_and_its_parent_both_go_on_and_exit_quietly(storage):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORK, storage.url]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.stdout, done.stderr) == ("['child', 'parent']\n", "")


@pytest.mark.parametrize("kind", ["s3fs", *CLOUDS])
def test_markers_hide_nothing_and_a_missing_bucket_is_not_empty(request, kind):
    storage = request.getfixturevalue(kind)
    store = GenericStore(storage.url, PATIENCE)
    for key, data in {"run/": b"", "run/sub/": b"", "run/sub/a": b"1", "notes": b"22"}.items():
        storage.put(key, data)
    assert (store.children("run"), store.children("run/sub"), store.children("notes")) == (["sub"], ["a"], [])
    assert store.walk("") == {"run/sub/a": 1, "notes": 2}
    assert store.walk("ru") == store.walk("run/s") == {}
    store.drop_empty("notes")
    assert storage.get("notes") == b"22"

    for look in (lambda s: s.children("run"), lambda s: s.walk("run"), lambda s: s.read("a", 1), lambda s: s.prepare()):
        with pytest.raises(StoreError, match="'no-such-bucket' does not exist"):
            look(GenericStore(storage.url.replace(storage.name, "no-such-bucket"), PATIENCE))


def test_a_bucket_is_looked_for_within_the_prefix_and_lost_credentials_are_no_absence(s3fs, monkeypatch):
    store, paths = GenericStore(s3fs.url, PATIENCE), []
    files = store._requester.connections
    real = files.call
    monkeypatch.setattr(files, "call", lambda *args, **options: paths.append(args[2]) or real(*args, **options))
    assert store.read("a", 1) is None
    assert len(paths) == 2 and all(path.startswith(f"{files.root}/") for path in paths)

    monkeypatch.setattr(files, "call", lambda *_, **__: Path("/no/such/token").read_text())
    for look in (partial(store.read, "a", 1), partial(store.children, "run"), partial(store.walk, "run")):
        with pytest.raises(StoreError, match="/no/such/token"):
            look()


def test_a_request_that_stalls_ends_and_the_store_works_afterwards(s3fs, s3_proxy, monkeypatch):
    (store := GenericStore(s3fs.url, PATIENCE)).prepare()
    s3fs.put("run/a", b"1")
    s3_proxy.inject("stall", "GET", "run/a", times=None)
    with monkeypatch.context() as patch:
        patch.setattr(store._requester, "_timeout", 0.3)
        with pytest.raises(StoreError, match=r"cannot read .*/run/a: no progress in 0\.3 s"):
            store.read("run/a", 1)
    s3_proxy.heal()
    assert store.read("run/a", 1) == b"1"


@pytest.mark.clouds
def test_azure_refuses_a_wrong_key_and_neither_it_nor_a_signature_is_shown(azure, azurite, monkeypatch):
    wrong = "hush" * 4
    for credential in (f"AccountName=testing;AccountKey={wrong}", f"SharedAccessSignature=sv=2020-08-04&sig={wrong}"):
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", f"{credential};BlobEndpoint={azurite}/testing")
        store = open_store(azure.url)
        for look in (
            store.prepare,
            partial(store.read, "a", 1),
            partial(store.walk, "a"),
            partial(store.delete, ["a"]),
        ):
            with pytest.raises(StoreError, match=r"Authorization|Authentication") as raised:
                look()
            assert wrong not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("kind", CLOUDS)
def test_an_object_too_large_for_one_upload_arrives_whole(request, kind):
    storage, data = request.getfixturevalue(kind), os.urandom(1 << 20) * 65 + b"end"
    (store := open_store(storage.url)).write("run/c.0", memoryview(data))
    assert storage.get("run/c.0") == store.read("run/c.0", 1 << 40) == data


def failing(monkeypatch, method, *errors):
    """Make the next calls of a method raise those errors."""
    left, real = list(errors), getattr(Folder, method)

    def call(*args, **options):
        if left:
            raise left.pop(0)
        return real(*args, **options)

    monkeypatch.setattr(Folder, method, call)
    return left


def test_a_broken_connection_is_made_again_and_a_refusal_is_never_absence(prepared, monkeypatch):
    prepared.publish("run/sub/a", b"1")
    left = failing(monkeypatch, "cat_file", ConnectionResetError(), EOFError())
    assert prepared.read("run/sub/a", 9) == b"1" and not left
    looks = [
        ("cat_file", lambda: prepared.read("run/sub/a", 9)),
        ("ls", lambda: prepared.children("run")),
        ("ls", lambda: prepared.walk("run")),
        ("rm_file", lambda: prepared.delete(["run/sub/a"])),
    ]
    for method, look in looks:
        failing(monkeypatch, method, PermissionError("denied"))
        with pytest.raises(StoreError, match="denied"):
            look()


def test_a_name_that_goes_during_a_listing_does_not_empty_it(prepared, monkeypatch):
    prepared.publish("run/a", b"1")
    failing(monkeypatch, "ls", FileNotFoundError("run/gone"))
    assert prepared.children("run") == ["a"]
    failing(monkeypatch, "ls", *[FileNotFoundError("run/gone")] * 100)
    with pytest.raises(StoreError, match="exists, but is reported as missing"):
        prepared.walk("run")


def test_a_large_write_has_the_time_for_each_of_its_pieces(prepared, monkeypatch):
    files, allowed = prepared._requester.connections, {}
    real, prepared.read_size = files.call, 4

    def call(method, timeout, *args, **options):
        allowed[method] = timeout
        return real(method, timeout, *args, **options)

    monkeypatch.setattr(files, "call", call)
    for size, pieces in [(0, 1), (4, 1), (13, 4)]:
        prepared.write(f"run/{size}", bytes(size))
        assert (pieces - 1) * 60 < allowed["pipe_file"] < pieces * 60 + 1


def test_short_transfers_and_wrong_ranges_are_failures_of_the_store(prepared, folder, monkeypatch):
    prepared.write("run/a", b"12345")
    for reply, problem in [(b"2", "ended before the object did"), (b"12345", "another range")]:
        monkeypatch.setattr(Folder, "cat_file", lambda *_, reply=reply, **__: reply)
        with pytest.raises(StoreError, match=problem):
            prepared.read_into("run/a", 1, memoryview(bytearray(3)))
    monkeypatch.setattr(Folder, "pipe_file", lambda _, path, data: Path(path).write_bytes(data[:1]))
    with pytest.raises(StoreError, match="does not hold what was sent"):
        prepared.publish("run/a", b"new")
    assert (folder.listing(), folder.get("run/a")) == (["run/a"], b"12345")


def test_a_document_larger_than_one_request_is_read_whole(prepared, folder):
    prepared.read_size = 4
    folder.put("a", data := bytes(range(64)))
    assert [prepared.read("a", limit) for limit in (4, 5, 64, 1 << 40)] == [data[:4], data[:5], data, data]


def test_a_source_that_changes_under_a_copy_or_cannot_be_copied_is_not_reused(prepared, folder, monkeypatch):
    def copy(_, source, target):
        Path(source).write_bytes(b"other")
        os.utime(source, (1, 1))
        Path(target).write_bytes(b"other")

    stamp = prepared.write("run/a", b"first")
    failing(monkeypatch, "cp_file", NotImplementedError())
    assert prepared.reuse("run/a", stamp, "run/b") is None
    monkeypatch.setattr(Folder, "cp_file", copy)
    assert prepared.reuse("run/a", stamp, "run/b") is None
    assert folder.listing() == ["run/a"]


def test_a_store_that_has_gone_is_not_made_again(prepared, folder):
    folder.root.rmdir()
    with pytest.raises(StoreError):
        prepared.write("run/a", b"1")
    assert not folder.root.exists()


def test_a_protocol_whose_rename_is_missing_or_does_not_replace_is_refused(folder, monkeypatch):
    with pytest.raises(StoreError, match="norename:// cannot rename"):
        open_store(f"norename://{folder.root}").prepare()
    monkeypatch.setattr(
        Folder, "mv", lambda _, old, new: os.unlink(old) if os.path.exists(new) else os.rename(old, new)
    )
    with pytest.raises(StoreError, match="does not show what was just written"):
        open_store(folder.url).prepare()
    assert folder.listing() == []


@pytest.mark.parametrize(
    ("url", "package"), [("abfs://box/a", "adlfs"), ("gs://bucket", "gcsfs"), ("oss://a", "ossfs")]
)
def test_a_missing_package_is_named(url, package, monkeypatch):
    for name in (package, f"{package}.core"):
        monkeypatch.setitem(sys.modules, name, None)
    for module, _ in connections._MENDED.values():
        monkeypatch.delitem(sys.modules, module, raising=False)
    with pytest.raises(StoreError, match=f"(?i)install {package}"):
        Client("run", store=url)


def test_errors_and_logs_give_no_secret_away(folder, monkeypatch, runtime_dir):
    monkeypatch.setenv("FSSPEC_FOLDER_PASSWORD", secret := "hush-" + "hush")
    for opening in (lambda: open_store(folder.url).children(""), lambda: Client("run", store=folder.url)):
        with pytest.raises(StoreError, match=r"\*\*\* is the wrong password .*sig=\*\*\*&") as raised:
            opening()
        shown = traceback.format_exception(raised.value) + [log.read_text() for log in runtime_dir.glob("*.log")]
        assert secret not in "".join(shown) and "sig=signed" not in "".join(shown)


def test_a_daemon_gets_its_clients_settings_and_serves_only_those_with_the_same(folder, monkeypatch, tmp_path):
    def daemons():
        with kept_running(folder.url):
            return len(control.running(folder.url))

    monkeypatch.delenv("FSSPEC_FOLDER_PASSWORD")
    monkeypatch.setitem(connections.fsspec.config.conf, "alias", {"password": "open-sesame", "key_file": "key"})
    monkeypatch.chdir(tmp_path)
    with Client("run", store=folder.url):
        assert "sesame" not in Path(f"/proc/{daemon_of(folder.url).pid}/cmdline").read_text()
        monkeypatch.setenv("UNRELATED", "1")
        assert daemons() == 1
        monkeypatch.setenv("FSSPEC_FOLDER_USER", "another")
        with kept_running(folder.url):
            assert daemons() == 2
            (tmp_path / "key").touch()  # so the same words mean another file in another folder
            assert daemons() == 3
