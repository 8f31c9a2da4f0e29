"""A MinIO server on loopback. These rows run in a network namespace of their own, which has nothing else."""

import contextlib
import os
import shutil
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from benchmarks import models, peers
from benchmarks.contender import barrier
from benchmarks.jobs import Digests, Shape
from benchmarks.measure import COLD, DURABLE, Settings, check, compare, time_saves
from benchmarks.ours import Ckptd, Daemon, stop_all
from benchmarks.processes import CORES, launch
from benchmarks.table import Table

_BUCKET, _REGION = "benchmark", "us-east-1"
_DELAY_SECONDS, _BYTES_PER_SECOND = 0.03, 25e6
STORE = f"s3://{_BUCKET}/ckptd"
NO_MINIO = "skipped, since minio is not on PATH"

ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "benchmark",
    "AWS_SECRET_ACCESS_KEY": "benchmark-secret",
    "AWS_DEFAULT_REGION": _REGION,
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",  # Until a server is up.
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


class CkptdOnS3(Ckptd):
    @classmethod
    def daemon_in(cls, root: Path) -> Daemon:
        return Daemon(STORE, cls.folder_in(root))


class Connector(peers.Dcp):
    name = "DCP + s3torchconnector"
    resumes = ("cold",)  # It keeps nothing on the node.

    def writer(self, step: int) -> Any:
        from s3torchconnector.dcp import S3StorageWriter

        return S3StorageWriter(**self._address(step), thread_count=min(4 * CORES, 16))

    def reader(self, step: int) -> Any:
        from s3torchconnector.dcp import S3StorageReader

        return S3StorageReader(**self._address(step))

    def _address(self, step: int) -> dict[str, Any]:
        from s3torchconnector import S3ClientConfig

        config = S3ClientConfig(force_path_style=True)  # The endpoint comes from AWS_ENDPOINT_URL.
        return {"region": _REGION, "path": f"s3://{_BUCKET}/dcp/{step}/", "s3client_config": config}

    def sync(self, step: int) -> None:
        """An upload is durable once it is answered."""

    def discard(self, step: int) -> None:
        import botocore.session  # the GPU bundle has none

        client = botocore.session.Session().create_client("s3")
        for entry in client.list_objects_v2(Bucket=_BUCKET, Prefix=f"dcp/{step}/").get("Contents", ()):
            client.delete_object(Bucket=_BUCKET, Key=entry["Key"])


def check_offline() -> None:
    if any(flags.isup for name, flags in psutil.net_if_stats().items() if name != "lo"):
        raise RuntimeError(f"the S3 rows need a namespace with only loopback, but it has {socket.if_nameindex()}")


@contextlib.contextmanager
def minio(settings: Settings, *, slow: bool = False, host: str = "127.0.0.1") -> Iterator[None]:
    """A bucket for the processes launched in this block. They do not share this one's interpreter with the proxy."""
    sys.path.append(str(Path(__file__).parents[2] / "tests"))
    from support.proxy import Proxy
    from support.s3 import run_server

    with contextlib.ExitStack() as stack:
        server = stack.enter_context(run_server(settings.root, host=host))
        server.client().create_bucket(Bucket=_BUCKET)
        front = stack.enter_context(Proxy(server.url, _DELAY_SECONDS, _BYTES_PER_SECOND)) if slow else server
        os.environ["AWS_ENDPOINT_URL"] = front.url
        stack.callback(stop_all, settings.root)
        yield


def _beside_connector(title: str, settings: Settings, *, slow: bool, resume_by: float) -> Table:
    if not shutil.which("minio"):
        return Table(f"{title}: {NO_MINIO}")
    check_offline()
    with minio(settings, slow=slow):
        shape = Shape(models.GPT2, (settings.quick,))
        table = compare(title, settings, [CkptdOnS3, Connector], shape, limits=False)
    table.beats(DURABLE, [Connector.name], 1)
    table.beats(COLD, [Connector.name], resume_by)
    return table


def s3(settings: Settings) -> Table:
    """GPT-2 to MinIO on loopback, beside DCP with s3torchconnector"""
    return _beside_connector("GPT-2 to MinIO on loopback", settings, slow=False, resume_by=2)


def s3_slow(settings: Settings) -> Table:
    """the same behind a delay and a cap per connection"""
    link = f"{_DELAY_SECONDS * 1000:.0f} ms and {_BYTES_PER_SECOND / 1e6:.0f} MB/s a connection"
    return _beside_connector(f"GPT-2 to MinIO behind {link}", settings, slow=True, resume_by=1)


def s3_ddp(settings: Settings) -> Table:
    """bytes that 2 DDP ranks on one node download to resume"""
    if not shutil.which("minio"):
        return Table(f"DDP from MinIO: {NO_MINIO}")
    check_offline()
    with minio(settings):
        shape = Shape(models.replicated_gpt2, (settings.quick,))
        _, (step, expected) = launch(time_saves, "", settings, CkptdOnS3, shape, ranks=2)
        CkptdOnS3.before_restart(settings.root, cold=True)
        return launch(_download, settings, shape, step, expected, ranks=2)


def _download(settings: Settings, shape: Shape, step: int, expected: Digests) -> Table:
    table, job = Table("GPT-2 under DDP: a cold restart of 2 ranks from MinIO"), shape(filled=False)
    with contextlib.closing(CkptdOnS3(settings.root, job)) as contender:
        barrier()
        before = psutil.net_io_counters().bytes_recv  # All of this namespace's traffic, headers included.
        barrier()
        contender.load(step)
        barrier()
        downloaded = psutil.net_io_counters().bytes_recv - before
    check(CkptdOnS3, job.digests(), expected)
    state = sum(each.nbytes for each in job.tensors().values())
    table.add(contender.name, "state (MB)", state / 1e6)
    table.add(contender.name, "downloaded (MB)", downloaded / 1e6)
    table.at_most("downloaded / state", downloaded / state, 1.05, "x")
    return table
