"""Locations of stores."""

import pytest

from ckptd.errors import UsageError
from ckptd.stores import open_store, store_url


def test_locations_have_one_canonical_form(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert store_url("s3://bucket//a/b/") == "s3://bucket/a/b"
    assert store_url(None) == store_url(f"file://{tmp_path}/checkpoints/") == str(tmp_path.resolve() / "checkpoints")
    folder = tmp_path.resolve() / "50% of é #1?"
    path = folder.as_uri().removeprefix("file://")
    assert {store_url(start + path) for start in ("file:", "file://", "file://localhost", "FILE://")} == {str(folder)}
    assert store_url(f"{folder}/%20") == f"{folder}/%20"


@pytest.mark.parametrize(
    "location",
    ["", "s3://", "s3:/bucket/prefix", "gs:/bucket", "nosuch://a", "a\0b", "file:a", "file://node/a", "file:///%00"],
)
def test_bad_locations_are_refused(location):
    with pytest.raises(UsageError, match="is not a store"):
        open_store(location)


def test_urls_have_one_canonical_form():
    assert store_url("s3a://bucket/a?b") == "s3://bucket/a?b"
    assert store_url("GCS://bucket//a/") == "gs://bucket/a"
    assert store_url("abfss://box@team.dfs.core.windows.net/a") == "az://box@team.dfs.core.windows.net/a"
    for url in ("hdfs:///a/b", "sftp://me@host:22/a@b", "sftp://[::1]:22/a", "s3://arn:aws:s3:r:1:accesspoint/a/b@c"):
        assert store_url(url) == url


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("https://me:hush@host/a?sig=hush", "https:// is not a store: it is read-only"),
        ("memory://a", "memory:// is not a store: it keeps its files in a process's memory"),
        ("zip://a", "zip:// is not a store: it is an archive"),
        ("filecache://a", "filecache:// is not a store: it is a cache"),
        ("local:///a", "local:// is not a store: it does not sync"),
        ("simplecache::s3://me:hush@bucket", "a chained URL is not a store"),
        ("zip://a::gs://bucket/a.zip", "a chained URL is not a store"),
        ("sftp://me:hush@host/a", "has a password.*FSSPEC_SFTP"),
        ("s3://me:hush/hush@bucket/a", "has a password.*FSSPEC_S3"),
        ("az://box/a?sig=hush", "has a password.*FSSPEC_AZ"),
        ("sftp:/me:hush@host/a", "is not a store: give a directory"),
    ],
)
def test_unsound_urls_are_refused_with_the_reason_and_without_their_secrets(url, reason):
    with pytest.raises(UsageError, match=reason) as raised:
        open_store(url)
    assert "hush" not in str(raised.value)
