"""The S3 store against a server that throttles, stalls, refuses and drops connections."""

import mmap
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptd.errors import StoreError
from support.jobs import SHORT
from support.s3_store import DATA, LARGE, OPERATIONS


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


@pytest.mark.parametrize("kind", ["cut_body", "stall_body"])
def test_a_broken_download_goes_on_from_where_it_stopped(connect, s3_proxy, kind):
    store = connect(timeout=SHORT)
    s3_proxy.inject(kind, "GET")
    buffer = bytearray(len(DATA))
    assert store.read_into("run/old", 100, memoryview(buffer)) == len(DATA) - 100
    assert buffer[:-100] == DATA[100:]
    assert not s3_proxy.requests("GET")[-1].headers["Range"].startswith("bytes=100-")
    s3_proxy.inject(kind, "GET")
    assert store.read("run/old", len(DATA)) == DATA


def test_slow_transfers_may_take_longer_than_the_timeout(connect, s3_proxy, s3_bucket):
    data, buffer = DATA * (LARGE // len(DATA)), bytearray(LARGE)
    s3_bucket.put("run/old", data)
    store = connect(timeout=SHORT)
    # The end is quick, since the client cannot see what its socket's buffers have yet to pass on.
    s3_proxy.rate = LARGE / (1.5 * SHORT)
    threading.Timer(1.1 * SHORT, setattr, (s3_proxy, "rate", None)).start()
    with ThreadPoolExecutor() as pool:
        upload = pool.submit(store.write, "run/new", data)
        assert store.read_into("run/old", 0, memoryview(buffer)) == LARGE
        upload.result()
    assert buffer == s3_bucket.get("run/new") == data


@pytest.mark.parametrize(
    ("kind", "cause"), [("error", "SlowDown"), ("stall", "stalled"), ("lose_reply", "onnect|stalled")]
)
def test_a_lasting_fault_ends_with_its_cause_and_frees_the_buffer(connect, s3_proxy, kind, cause):
    store = connect(timeout=SHORT)
    s3_proxy.inject(kind, "PUT", times=None)
    message = f"cannot write {store.url}/run/new: no progress in {SHORT} s: .*({cause})"
    # Closing the mapping fails if anything, the error's traceback included, still has a view of it.
    with mmap.mmap(-1, 8 << 20) as memory, memoryview(memory) as view, pytest.raises(StoreError, match=message):
        store.write("run/new", view)
    assert len(s3_proxy.requests("PUT")) > 1


@pytest.mark.parametrize(("status", "code"), [(403, "AccessDenied"), (404, "")])
def test_a_refusal_is_an_error_at_once(connect, s3_proxy, status, code):
    store = connect(timeout=600)
    s3_proxy.inject("error", times=None, status=status, code=code, body=None if code else b"Not found")
    for operation in OPERATIONS.values():
        with pytest.raises(StoreError, match=f"cannot .* {store.url}.*{code or status}"):
            operation(store)
