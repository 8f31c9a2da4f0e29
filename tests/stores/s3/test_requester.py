"""A store's connection through interrupts, forks and changes of credentials."""

import gc
import json
import signal
import socket
import subprocess
import sys
import threading

import psutil
import pytest

from ckptd.errors import StoreError
from ckptd.stores import open_store
from ckptd.stores.s3 import requester
from support.jobs import PATIENCE, eventually
from support.s3_store import DATA, OPERATIONS


def test_an_interrupted_read_leaves_the_buffer_alone(connect, s3_proxy):
    store = connect()
    s3_proxy.rate = 4 * len(DATA)
    buffer = bytearray(len(DATA))

    def interrupt():
        eventually(lambda: buffer[:100] == DATA[:100])
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    s3_proxy.inject("stall_body", "GET")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        store.read_into("run/old", 0, memoryview(buffer))
    signal.signal(signal.SIGINT, previous)
    buffer[:] = bytes(len(DATA))
    s3_proxy.heal()
    assert store.read("run/old", len(DATA)) == DATA  # by now the first read would have gone on
    assert buffer == bytes(len(DATA))


def test_warming_makes_the_client_and_leaves_errors_to_the_first_request(s3_url, s3_proxy, monkeypatch):
    requests = s3_proxy.inject("error", times=None, status=403, code="AccessDenied")
    (store := open_store(s3_url)).warm()
    eventually(lambda: store._requester._client)
    assert not requests.hits
    for name, value, fault in ("ChecksumAlgorithm", "none", "not one of"), ("Misspelled", "", "S3 does not know"):
        monkeypatch.setenv("FSSPEC_S3", json.dumps({"s3_additional_kwargs": {name: value}}))
        (store := open_store(s3_url)).warm()
        with pytest.raises(StoreError, match=fault):
            store.read("run/old", 1)


@pytest.fixture
def credentials_file(s3_bucket, tmp_path, monkeypatch):
    """Makes a file the only source of credentials, and returns a function that writes an access key to it."""
    path = tmp_path / "credentials"
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(path))
    return lambda key: path.write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=testing-secret\n")


def test_a_write_waits_for_expired_credentials_to_be_replaced(connect, credentials_file, s3_proxy, s3_bucket):
    credentials_file("testing")
    store = connect()
    credentials_file("stale")
    s3_proxy.inject("error", access_key="testing", status=400, code="ExpiredToken")
    stale = s3_proxy.inject("error", access_key="stale", times=None, status=400, code="ExpiredToken")
    rotation = threading.Thread(target=lambda: (eventually(lambda: stale.hits >= 2), credentials_file("testing")))
    rotation.start()
    store.write("run/new", DATA)
    rotation.join()
    assert stale.hits >= 2
    assert s3_bucket.get("run/new") == DATA


def test_credentials_that_never_worked_fail_at_once(s3_url, s3_proxy, credentials_file):
    store = open_store(s3_url, timeout=600)
    with pytest.raises(StoreError, match="no AWS credentials"):
        store.prepare()
    credentials_file("mistyped")
    s3_proxy.inject("error", access_key="mistyped", times=None, status=403, code="InvalidAccessKeyId")
    with pytest.raises(StoreError, match="InvalidAccessKeyId"):
        store.prepare()


@pytest.mark.parametrize("listening", [False, True])
def test_an_endpoint_that_has_never_answered_is_soon_given_up(monkeypatch, listening):
    monkeypatch.setattr(requester, "FIRST_CONTACT", 0.3)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listening:
            silent.listen()
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        with pytest.raises(StoreError, match=f"no answer from {endpoint} in 0.3 s"):
            open_store("s3://bucket/store", timeout=600).prepare()


def test_a_store_keeps_its_connection_until_it_is_dropped(connect, s3_proxy):
    def ports():
        connections = psutil.Process().net_connections()
        return [each.laddr.port for each in connections if each.raddr and each.raddr.port == s3_proxy.server_port]

    store = connect()
    first = ports()
    store.reuse("run/new", store.write("run/new", DATA), "run/copy")
    for operation in OPERATIONS.values():
        if operation is not OPERATIONS["read"]:  # it hangs up on the rest of a longer object
            operation(store)
    assert len(first) == 1 and ports() == first
    del store
    gc.collect()
    eventually(lambda: not ports())


FORKS = """
import atexit, gc, os, sys
from ckptd.stores import open_store

store = open_store(sys.argv[1], timeout=600)
store.write("parent", b"x")
atexit.register(store.each, str, [1, 2])  # where a thread pool would refuse the work
for child in ("idle", "dropped", "inherited", "fresh"):
    if os.fork() == 0:
        if child in ("dropped", "fresh"):
            store = open_store(sys.argv[1])
            gc.collect()
        if child in ("inherited", "fresh"):
            store.write(child, b"x")
        sys.exit()
    assert os.wait()[1] == 0
    assert store.read("parent", 10) == b"x"
"""


def test_forked_children_are_silent_and_leave_the_parent_its_connection(s3_url, s3_proxy, s3_bucket):
    command = [sys.executable, "-W", "ignore:This process:DeprecationWarning", "-c", FORKS, s3_url]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert s3_bucket.listing() == ["fresh", "inherited", "parent"]
    assert len(s3_proxy.requests("GET")) == 4
