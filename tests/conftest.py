import gc
import os

import pytest

# Before anything can create a cloud's client or a process group: tests stay on loopback.
for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "CKPTD_", "FSSPEC_", "GOOGLE_"))]:
    del os.environ[name]
os.environ.update(
    CKPTD_INTERFACE="lo",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing-secret",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    FSSPEC_CONFIG_DIR=os.devnull,
    GCSFS_NO_TELEMETRY="1",  # which would ask the metadata server
    NO_GCE_CHECK="true",
    STORAGE_EMULATOR_HOST="http://127.0.0.1:9",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
)

pytest_plugins = [
    f"support.{name}"
    for name in ("clouds", "copies", "daemons", "files", "gpu", "nodes", "runs", "s3", "s3_store", "steps")
]


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than the cores, since many tests wait for a timeout or a disk."""
    return len(os.sched_getaffinity(0)) + 1


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What this imports stays to the end, and each full collection would take half a second to go through it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    for marker in "engines", "nodes":
        if item.get_closest_marker(marker) and marker not in item.config.option.markexpr:
            pytest.skip(f"`make test-{marker}` runs it")
