"""The S3 store against a server that throttles, stalls, refuses and drops connections."""

import gc
import mmap
import random
import signal
import socket
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from ckptd.errors import StoreError
from ckptd.stores import open_store
from ckptd.stores.s3 import connection
from ckptd.stores.s3.store import S3Store

DATA = random.Random(0).randbytes(1 << 20)
LARGE = 32 << 20  # more than the sockets' buffers hold

OPERATIONS = {
    "prepare": lambda store: store.prepare(),
    "read": lambda store: store.read("run/old", 10),
    "read_into": lambda store: store.read_into("run/old", 0, memoryview(bytearray(10))),
    "write": lambda store: store.write("run/new", DATA),
    "publish": lambda store: store.publish("run/new", b"{}"),
    "children": lambda store: store.children("run"),
    "walk": lambda store: store.walk("run"),
    "delete": lambda store: store.delete(["run/old"]),
}


@pytest.fixture
def connect(s3_proxy, s3_url, s3_bucket):
    """Opens a store that holds `run/old` and has heard from the server. A stall costs a third of its timeout."""
    s3_bucket.put("run/old", DATA)

    def connect(timeout=20):
        store = open_store(s3_url)
        assert store.children("") == ["run"]
        store._connection._timeout = timeout  # only now, since a first request is slow on a busy machine
        s3_proxy.log.clear()
        return store

    return connect


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_every_operation_outlasts_passing_faults(connect, s3_proxy, s3_bucket):
    store = connect()

    def despite_faults(operation, call):
        faults = [
            s3_proxy.inject("lose_reply", operation),
            s3_proxy.inject("reset", operation),
            s3_proxy.inject("error", operation, status=503, code="SlowDown"),
        ]
        result = call()
        assert [fault.hits for fault in faults] == [1, 1, 1]
        return result

    buffer = bytearray(len(DATA))
    stamp = despite_faults("PUT", lambda: store.write("run/new", memoryview(DATA)))
    assert despite_faults("COPY", lambda: store.reuse("run/new", stamp, "run/copy"))
    assert despite_faults("GET", lambda: store.read_into("run/copy", 0, memoryview(buffer))) == len(DATA)
    despite_faults("DELETE", lambda: store.delete(["run/old"]))
    assert despite_faults("LIST", lambda: store.children("run")) == ["copy", "new"]
    assert s3_bucket.listing() == ["run/copy", "run/new"]
    assert buffer == s3_bucket.get("run/new") == DATA
    assert s3_proxy.requests("POST") == []  # no multipart upload
    assert not any({"If-Match", "If-None-Match"} & set(request.headers) for request in s3_proxy.log)


def test_odd_replies_are_tried_again_and_never_read_as_an_empty_listing(connect, s3_proxy):
    store = connect()
    state = random.getstate()
    for status, body in [
        (200, b""),
        (200, b"<html><p>Sign in</p></html>"),
        (200, b"<ListBucketResult><IsTrunc"),
        (502, b"Bad gateway"),
        (429, b""),
        (400, b"<Error><Code>RequestTimeout</Code></Error>"),
    ]:
        fault = s3_proxy.inject("error", "LIST", status=status, body=body)
        assert store.walk("run") == {"run/old": len(DATA)}
        assert fault.hits == 1
    assert random.getstate() == state


def test_a_copy_that_fails_with_status_200_is_tried_again(connect, s3_proxy, s3_bucket):
    store = connect()
    stamp = store.write("run/new", DATA)
    s3_proxy.inject("error", "COPY", status=200, code="InternalError")
    assert store.reuse("run/new", stamp, "run/copy")
    assert s3_bucket.get("run/copy") == DATA
    assert [request.headers["x-amz-copy-source-if-match"] for request in s3_proxy.requests("COPY")] == [stamp] * 2


def test_a_server_that_cannot_copy_leaves_the_caller_to_write(connect, s3_proxy, s3_bucket):
    store = connect()
    stamp = store.write("run/new", DATA)
    s3_proxy.inject("error", "COPY", status=501, code="NotImplemented")
    assert store.reuse("run/new", stamp, "run/copy") is None
    assert "run/copy" not in s3_bucket.listing()


@pytest.mark.parametrize("kind", ["cut_body", "stall_body"])
def test_a_broken_download_goes_on_from_where_it_stopped(connect, s3_proxy, kind):
    store = connect(timeout=1.5)
    s3_proxy.inject(kind, "GET")
    buffer = bytearray(len(DATA))
    assert store.read_into("run/old", 100, memoryview(buffer)) == len(DATA) - 100
    assert buffer[:-100] == DATA[100:]
    assert not s3_proxy.requests("GET")[-1].headers["Range"].startswith("bytes=100-")
    s3_proxy.inject(kind, "GET")
    assert store.read("run/old", len(DATA)) == DATA


def test_a_server_that_ignores_the_range_is_not_believed(connect, s3_proxy):
    store = connect()
    s3_proxy.inject("error", "GET", status=200, body=DATA[:1000])
    buffer = bytearray(10)
    store.read_into("run/old", 100, memoryview(buffer))
    assert buffer == DATA[100:110]


def test_a_stalled_upload_is_sent_again_without_a_copy_of_the_whole(connect, s3_proxy, s3_bucket):
    store = connect(timeout=3)
    stall = s3_proxy.inject("stall", "PUT")
    data = DATA * (LARGE // len(DATA))
    tracemalloc.start()
    try:
        store.write("run/new", memoryview(data))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert stall.hits == 1
    assert peak < LARGE / 2
    assert s3_bucket.get("run/new") == data


def test_slow_transfers_may_take_longer_than_the_timeout(connect, s3_proxy, s3_bucket):
    data, buffer = DATA * (LARGE // len(DATA)), bytearray(LARGE)
    s3_bucket.put("run/old", data)
    store = connect(timeout=2.4)
    s3_proxy.rate = LARGE / 2.6
    with ThreadPoolExecutor() as pool:
        upload = pool.submit(store.write, "run/new", data)
        assert store.read_into("run/old", 0, memoryview(buffer)) == LARGE
        upload.result()
    assert buffer == s3_bucket.get("run/new") == data


def test_the_server_catches_an_upload_damaged_on_the_way(connect, s3_proxy, s3_server, s3_bucket):
    if s3_server.kind == "moto":
        pytest.skip("moto does not verify checksums")
    store = connect()
    s3_proxy.inject("corrupt_upload", "PUT")
    store.write("run/new", DATA)
    assert [request.status for request in s3_proxy.requests("PUT")] == [400, 200]
    assert s3_bucket.get("run/new") == DATA


@pytest.mark.parametrize(
    ("kind", "cause"), [("error", "SlowDown"), ("stall", "stalled"), ("lose_reply", "onnect|stalled")]
)
def test_a_lasting_fault_ends_with_its_cause_and_frees_the_buffer(connect, s3_proxy, kind, cause):
    store = connect(timeout=0.9)
    s3_proxy.inject(kind, "PUT", times=None)
    message = f"cannot write {store.url}/run/new: no progress in 0.9 s: .*({cause})"
    # Closing the mapping fails if anything, the error's traceback included, still has a view of it.
    with mmap.mmap(-1, 8 << 20) as memory, memoryview(memory) as view, pytest.raises(StoreError, match=message):
        store.write("run/new", view)
    assert len(s3_proxy.requests("PUT")) > 1


def test_an_interrupted_read_leaves_the_buffer_alone(connect, s3_proxy):
    store = connect()
    s3_proxy.rate = 4 * len(DATA)
    buffer = bytearray(len(DATA))

    def interrupt():
        until(lambda: buffer[:100] == DATA[:100])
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


@pytest.mark.parametrize(("status", "code"), [(403, "AccessDenied"), (404, "")])
def test_a_refusal_is_an_error_at_once(connect, s3_proxy, status, code):
    store = connect(timeout=600)
    s3_proxy.inject("error", times=None, status=status, code=code, body=None if code else b"Not found")
    for operation in OPERATIONS.values():
        with pytest.raises(StoreError, match=f"cannot .* {store.url}.*{code or status}"):
            operation(store)


def test_a_missing_bucket_is_an_error_and_is_not_created(s3_url, s3_client):
    store = open_store("s3://no-such-bucket/store", timeout=600)
    for operation in (*OPERATIONS.values(), lambda store: store.reuse("run/old", '"stamp"', "run/new")):
        with pytest.raises(StoreError, match="the bucket does not exist"):
            operation(store)
    assert "no-such-bucket" not in [bucket["Name"] for bucket in s3_client.list_buckets()["Buckets"]]


def test_read_only_credentials_can_read_but_not_prepare(connect, s3_proxy):
    store = connect(timeout=600)
    s3_proxy.inject("error", "PUT", times=None, status=403, code="AccessDenied")
    with pytest.raises(StoreError, match=f"cannot write to {store.url}: .*AccessDenied"):
        store.prepare()
    assert store.read("run/old", 10) == DATA[:10]


def test_credentials_need_cover_only_the_prefix(connect, s3_proxy, s3_bucket):
    store = connect()
    outside = f"^(?!{s3_bucket.prefix})"
    for operation in ("LIST", "HEAD", "GET", "PUT"):
        s3_proxy.inject("error", operation, outside, times=None, status=403, code="AccessDenied")
    store.prepare()
    # To such credentials, S3 gives the same answer for an absent object as for a forbidden one.
    s3_proxy.inject("error", "GET", times=None, status=403, code="AccessDenied")
    assert store.read("run/ol", 10) is None
    with pytest.raises(StoreError, match="AccessDenied"):
        store.read("run/old", 10)


def test_errors_of_single_keys_in_a_delete_are_retried_or_raised(connect, s3_proxy, s3_bucket):
    def fail_with(code, times):
        entry = f"<Key>{s3_bucket.prefix}run/old</Key><Code>{code}</Code><Message>no</Message>"
        body = f"<DeleteResult><Error>{entry}</Error></DeleteResult>".encode()
        s3_proxy.inject("error", "DELETE", times=times, status=200, body=body)

    store = connect()
    fail_with("AccessDenied", None)
    with pytest.raises(StoreError, match=r"run/old: no \(AccessDenied\)"):
        store.delete(["run/old"])
    s3_proxy.heal()
    fail_with("InternalError", 1)
    store.delete(["run/old"])
    assert s3_bucket.listing() == []


def test_listings_and_deletes_span_many_requests(connect, s3_proxy, s3_bucket, monkeypatch):
    store = connect()
    page = S3Store._page
    monkeypatch.setattr(S3Store, "_page", lambda *arguments, **options: page(*arguments, **options, MaxKeys=2))
    keys = [f"run/{number}/c.0" for number in range(5)]
    for key in keys:
        s3_bucket.put(key, b"x")
    s3_proxy.inject("error", "LIST", skip=1)
    assert sorted(store.walk("run")) == [*keys, "run/old"]
    assert store.children("run") == [*"01234", "old"]
    assert len(s3_proxy.requests("LIST")) >= 7
    store.delete([keys[0], *(f"absent/{number}" for number in range(999)), *keys[1:]])
    assert len(s3_proxy.requests("DELETE")) == 2
    assert s3_bucket.listing() == ["run/old"]


def test_an_upload_follows_a_redirect_to_the_region_of_the_bucket(connect, s3_proxy, s3_bucket):
    store = connect()
    body = b"<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-west-1</Region></Error>"
    s3_proxy.inject("error", "PUT", status=400, body=body)
    store.write("run/new", DATA)
    assert "/eu-west-1/" in s3_proxy.requests("PUT")[-1].headers["Authorization"]
    assert s3_bucket.get("run/new") == DATA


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
    rotation = threading.Thread(target=lambda: (until(lambda: stale.hits >= 2), credentials_file("testing")))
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
    monkeypatch.setattr(connection, "FIRST_CONTACT", 0.3)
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
    until(lambda: not ports())


FORKS = """
import gc, os, sys
from ckptd.stores import open_store

store = open_store(sys.argv[1], timeout=600)
store.write("parent", b"x")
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
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert s3_bucket.listing() == ["fresh", "inherited", "parent"]
    assert len(s3_proxy.requests("GET")) == 4
