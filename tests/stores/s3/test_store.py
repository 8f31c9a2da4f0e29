"""The S3 store with few rights, and on servers that can do little."""

from types import SimpleNamespace

import pytest
from aiobotocore.awsrequest import AioAWSResponse
from aiobotocore.httpsession import AIOHTTPSession

from ckptd.errors import StoreError
from ckptd.stores import open_store
from ckptd.stores.s3.store import S3Store
from support.s3_store import DATA, OPERATIONS


def test_a_server_that_cannot_copy_leaves_the_caller_to_write(connect, s3_proxy, s3_bucket):
    store = connect()
    stamp = store.write("run/new", DATA)
    s3_proxy.inject("error", "COPY", status=501, code="NotImplemented")
    assert store.reuse("run/new", stamp, "run/copy") is None
    assert "run/copy" not in s3_bucket.listing()


def test_a_server_that_ignores_the_range_is_not_believed(connect, s3_proxy):
    store = connect()
    s3_proxy.inject("error", "GET", status=200, body=DATA[:1000])
    buffer = bytearray(10)
    store.read_into("run/old", 100, memoryview(buffer))
    assert buffer == DATA[100:110]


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


@pytest.mark.parametrize(
    ("arn", "host"),
    [
        ("arn:aws:s3:us-east-1:123456789012:accesspoint/point", "point-123456789012"),
        ("arn:aws:s3:us-east-1:123456789012:accesspoint:point", "point-123456789012"),
        ("arn:aws:s3-outposts:us-east-1:123456789012:outpost/op-1/accesspoint/point", "point-123456789012.op-1"),
    ],
)
def test_an_access_point_stands_where_a_bucket_does(arn, host, monkeypatch):
    """No server here has access points, so the requests are answered before they are sent."""

    async def answer(_, request):
        async def read():
            return b""

        sent.append((request.method, request.url))
        return AioAWSResponse(
            request.url, 200, {"ETag": "stamp"}, SimpleNamespace(read=read, raw_headers=[(b"ETag", b"stamp")])
        )

    sent = []
    monkeypatch.setenv("AWS_ENDPOINT_URL", "https://localhost:9")
    monkeypatch.setattr(AIOHTTPSession, "send", answer)
    assert open_store(f"s3://{arn}/team/store/").write("run/a", b"x") == "stamp"
    assert sent == [("PUT", f"https://{host}.localhost:9/team/store/run/a")]


def test_a_directory_bucket_is_asked_only_for_whole_folders(monkeypatch):
    asked = []

    async def page(store, client, **options):
        asked.append(options)
        return {"IsTruncated": False, "Contents": [{"Key": f"runs/run/{name}"} for name in ("b1", "a2", "a1")]}

    monkeypatch.setattr(S3Store, "_page", page)
    assert open_store("s3://fast--usw2-az1--x-s3/runs").some_children("run", prefix="a", after="a1") == ["a2"]
    assert asked == [{"Prefix": "runs/run/", "Delimiter": "/"}]
