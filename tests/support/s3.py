"""A real S3 server on loopback: MinIO if `minio` is on PATH, else moto's.

Ask for `s3_url` to get an empty store, for `s3_proxy` as well to put faults in its way, and for `s3_bucket` to look
at it, or tamper with it, behind ckptd's back.
"""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.ports import free_port
from support.proxy import Proxy

KMS_KEY = "test-key"


@dataclass
class Server:
    kind: str
    """'minio' or 'moto'."""
    url: str

    def client(self):
        """A botocore client that goes straight to the server."""
        import botocore.session

        return botocore.session.Session().create_client("s3", endpoint_url=self.url)


@contextlib.contextmanager
def run_server(folder, kind=None, host="127.0.0.1"):
    """Serve S3 from `folder`, to the credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."""
    port = free_port(host)
    folder = Path(folder)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MINIO_")}
    if kind != "moto" and shutil.which("minio"):
        kind, health = "minio", "minio/health/cluster"
        command = ["minio", "server", "--quiet", "--address", f"{host}:{port}"]
        command += ["--certs-dir", folder / "certs", folder / "data"]
        environment.update(
            MINIO_ROOT_USER=os.environ["AWS_ACCESS_KEY_ID"],
            MINIO_ROOT_PASSWORD=os.environ["AWS_SECRET_ACCESS_KEY"],
            MINIO_KMS_SECRET_KEY=f"{KMS_KEY}:{'A' * 43}=",
            MINIO_UPDATE="off",
            MINIO_BROWSER="off",
            MINIO_CALLHOME_ENABLE="off",
        )
    else:
        kind, health = "moto", ""
        command = [sys.executable, "-m", "moto.server", "-H", host, "-p", str(port)]
    server = Server(kind, f"http://{host}:{port}")
    log = folder / "server.log"
    with log.open("wb") as output:
        process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 300
        while not _answers(f"{server.url}/{health}"):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{kind} did not start:\n{log.read_text()}")
            time.sleep(0.05)
        yield server
    finally:
        process.kill()
        process.wait()


def _answers(url):
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30).close()
    except OSError:
        return False
    return True


class Bucket:
    """A new bucket that holds one store, at `url`. Keys are relative to the store."""

    prefix = "team/store/"

    def __init__(self, client):
        self.client = client
        self.name = f"test-{secrets.token_hex(6)}"
        self.url = f"s3://{self.name}/{self.prefix[:-1]}"
        client.create_bucket(Bucket=self.name)

    def listing(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        return sorted(entry["Key"].removeprefix(self.prefix) for page in pages for entry in page.get("Contents", ()))

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=self.prefix + key)["Body"].read()

    def head(self, key):
        return self.client.head_object(Bucket=self.name, Key=self.prefix + key)

    def make_public(self):
        resources = [f"arn:aws:s3:::{self.name}", f"arn:aws:s3:::{self.name}/*"]
        rule = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"], "Resource": resources}
        self.client.put_bucket_policy(
            Bucket=self.name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]})
        )

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=self.prefix + key, Body=data)

    def remove(self, key):
        self.client.delete_object(Bucket=self.name, Key=self.prefix + key)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    with run_server(folder) as server:
        yield server
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def s3_client(s3_server):
    with contextlib.closing(s3_server.client()) as client:
        yield client


@pytest.fixture
def s3_bucket(s3_client):
    return Bucket(s3_client)


@pytest.fixture
def s3_url(s3_server, s3_bucket, monkeypatch):
    """An empty store, which this process and its subprocesses can reach."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.url)
    return s3_bucket.url


@pytest.fixture
def s3_proxy(s3_server, s3_url, monkeypatch):
    """A `Proxy` through which stores that are opened from now on reach `s3_url`."""
    with Proxy(s3_server.url) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy
