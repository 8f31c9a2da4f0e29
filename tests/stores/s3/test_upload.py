"""Uploads that stall, are damaged or are redirected."""

import tracemalloc

import pytest

from support.jobs import SHORT
from support.s3_store import DATA, LARGE


def test_a_stalled_upload_is_sent_again_without_a_copy_of_the_whole(connect, s3_proxy, s3_bucket):
    store = connect(timeout=2 * SHORT)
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


def test_the_server_catches_an_upload_damaged_on_the_way(connect, s3_proxy, s3_server, s3_bucket):
    if s3_server.kind == "moto":
        pytest.skip("moto does not verify checksums")
    store = connect()
    s3_proxy.inject("corrupt_upload", "PUT")
    store.write("run/new", DATA)
    assert [request.status for request in s3_proxy.requests("PUT")] == [400, 200]
    assert s3_bucket.get("run/new") == DATA


def test_an_upload_follows_a_redirect_to_the_region_of_the_bucket(connect, s3_proxy, s3_bucket):
    store = connect()
    body = b"<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-west-1</Region></Error>"
    s3_proxy.inject("error", "PUT", status=400, body=body)
    store.write("run/new", DATA)
    assert "/eu-west-1/" in s3_proxy.requests("PUT")[-1].headers["Authorization"]
    assert s3_bucket.get("run/new") == DATA
