import os

# Before anything can create an S3 client or a process group: tests stay on loopback.
for name in [name for name in os.environ if name.startswith(("AWS_", "CKPTD_", "FSSPEC_"))]:
    del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing-secret",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    FSSPEC_CONFIG_DIR=os.devnull,
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
)

pytest_plugins = [f"support.{name}" for name in ("daemons", "files", "gpu", "runs", "s3", "s3_store", "steps")]
