"""Empty stores that are reached through fsspec, each with the view that `Bucket` gives of S3, behind ckptd's back.

`folder` needs nothing more. `azure`, `google` and `hdfs` need what `make test-clouds` installs.
"""

import base64
import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import urllib.request
from urllib.parse import quote

import fsspec
import pytest

from support.jobs import eventually
from support.ports import free_port

CLOUDS = [pytest.param(name, marks=pytest.mark.clouds) for name in ("azure", "google")]
GENERIC = ["folder", *CLOUDS]
AZURE_KEY = base64.b64encode(b"a key for tests").decode()
PREFIX = "team/store/"


class Directory:
    def __init__(self, root, protocol=""):
        self.root, self.url = root, f"{protocol}{root}"

    def listing(self):
        return sorted(str(path.relative_to(self.root)) for path in self.root.rglob("*") if path.is_file())

    def get(self, key):
        return (self.root / key).read_bytes()

    def put(self, key, data):
        (self.root / key).parent.mkdir(parents=True, exist_ok=True)
        (self.root / key).write_bytes(data)

    def remove(self, key):
        (self.root / key).unlink()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Its protocol is installed as a package installs one, so that ranks and daemons find it too."""
    classes = {"folder": "Folder", "norename": "NoRename"}
    (package := tmp_path / "site" / "protocols-1.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Name: protocols\nVersion: 1\n")
    entries = [f"{protocol} = support.protocols:{name}" for protocol, name in classes.items()]
    (package / "entry_points.txt").write_text("\n".join(["[fsspec.specs]", *entries]))
    monkeypatch.syspath_prepend(package.parent)
    register_protocols()
    monkeypatch.setenv("FSSPEC_FOLDER_PASSWORD", "open-sesame")
    return Directory(tmp_path / "new" / "store", "folder://")


@pytest.fixture
def hdfs(tmp_path, monkeypatch):
    """fsspec's file system for HDFS, over Arrow's for the disk."""
    arrow = pytest.importorskip("pyarrow.fs")
    monkeypatch.setattr(arrow, "HadoopFileSystem", lambda **_: arrow.LocalFileSystem())
    return Directory(tmp_path / "new" / "store", "hdfs://")


@pytest.fixture
def s3fs(s3_url, s3_bucket, monkeypatch):
    """s3fs under the generic store, which stands for the buckets that need an emulator."""
    from s3fs import S3FileSystem

    from ckptd.stores.generic import store as generic

    monkeypatch.setattr(generic, "_FLAT", {"s3"})
    monkeypatch.setattr(generic, "BUCKETS", {"s3"})
    # As `azure.py` does for adlfs, since both end a key at '?versionId='.
    monkeypatch.setattr(S3FileSystem, "split_path", lambda _, path: (*path.partition("/")[::2], None))
    return s3_bucket


def register_protocols():
    """For a process that may have imported fsspec before they were installed."""
    if "folder" not in fsspec.available_protocols():
        fsspec.process_entries()


@contextlib.contextmanager
def _emulator(command, folder, **environment):
    """Yields the URL of `command`, whose last word is to be followed by a port."""
    port = free_port()

    def listens():
        assert process.poll() is None, (folder / "log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with (folder / "log").open("wb") as log:
        options = {"cwd": folder, "env": os.environ | environment, "stdout": log, "stderr": log}
        process = subprocess.Popen([*command, str(port)], stdin=subprocess.DEVNULL, **options)
    try:
        eventually(listens)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    pytest.importorskip("adlfs")
    if not shutil.which("azurite-blob"):
        pytest.skip("Azurite is not on PATH")
    command = ["azurite-blob", "--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    command += ["--blobHost", "127.0.0.1", "--blobPort"]
    with _emulator(command, tmp_path_factory.mktemp("azurite"), AZURITE_ACCOUNTS=f"testing:{AZURE_KEY}") as url:
        yield url


class Container:
    def __init__(self, endpoint):
        from azure.storage.blob import BlobServiceClient

        self.connection = f"AccountName=testing;AccountKey={AZURE_KEY};BlobEndpoint={endpoint}/testing"
        self.name = f"test-{secrets.token_hex(6)}"
        self.url = f"az://{self.name}/{PREFIX[:-1]}"
        self.client = BlobServiceClient.from_connection_string(self.connection).create_container(self.name)

    def listing(self):
        return sorted(name.removeprefix(PREFIX) for name in self.client.list_blob_names())

    def get(self, key):
        return self.client.download_blob(PREFIX + key).readall()

    def put(self, key, data):
        self.client.upload_blob(PREFIX + key, data, overwrite=True)

    def remove(self, key):
        self.client.delete_blob(PREFIX + key)


@pytest.fixture
def azure(azurite, monkeypatch):
    container = Container(azurite)
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", container.connection)
    with container.client:
        yield container


@pytest.fixture(scope="session")
def gcs_emulator(tmp_path_factory):
    pytest.importorskip("gcp_storage_emulator")
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--in-memory", "--host", "127.0.0.1", "--port"]
    with _emulator(command, tmp_path_factory.mktemp("gcs")) as url:
        yield url


class GoogleBucket:
    def __init__(self, endpoint):
        self._endpoint, self.name = endpoint, f"test-{secrets.token_hex(6)}"
        self.url, self._objects = f"gs://{self.name}/{PREFIX[:-1]}", f"storage/v1/b/{self.name}/o"
        self._ask("POST", "storage/v1/b?project=test", json.dumps({"name": self.name}).encode())

    def listing(self):
        return sorted(
            item["name"].removeprefix(PREFIX) for item in json.loads(self._ask("GET", self._objects))["items"]
        )

    def get(self, key):
        return self._ask("GET", f"download/{self._objects}/{quote(PREFIX + key, '')}?alt=media")

    def put(self, key, data):
        """The emulator fails on a plain upload that is empty."""
        start = f"--end\nContent-Type: application/json\n\n{json.dumps({'name': PREFIX + key})}\n"
        body = f"{start}--end\nContent-Type: application/octet-stream\n\n".encode() + data + b"\n--end--"
        self._ask("POST", f"upload/{self._objects}?uploadType=multipart", body, 'multipart/related; boundary="end"')

    def remove(self, key):
        self._ask("DELETE", f"{self._objects}/{quote(PREFIX + key, '')}")

    def _ask(self, method, path, data=None, kind="application/json"):
        request = urllib.request.Request(f"{self._endpoint}/{path}", data, {"Content-Type": kind}, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return reply.read()


@pytest.fixture
def google(gcs_emulator, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", gcs_emulator)
    monkeypatch.setenv("FSSPEC_GS_TOKEN", "anon")
    return GoogleBucket(gcs_emulator)
