"""An S3 store in the test's own process, behind the proxy."""

import random

import pytest

from ckptd.stores import open_store
from support.jobs import PATIENCE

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

    def connect(timeout=PATIENCE):
        store = open_store(s3_url)
        assert store.children("") == ["run"]
        store._requester._timeout = timeout  # only now, since a first request is slow on a busy machine
        s3_proxy.log.clear()
        return store

    return connect
