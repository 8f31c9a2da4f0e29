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
    "location", ["", "s3://", "s3:/bucket/prefix", "gs://bucket", "a\0b", "file:a", "file://node/a", "file:///%00"]
)
def test_bad_locations_are_refused(location):
    with pytest.raises(UsageError, match="is not a store"):
        open_store(location)
