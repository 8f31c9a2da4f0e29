"""Which URLs name a store. An error here shows only the protocol, since the rest may hold a secret."""

import re

from ckptd.errors import UsageError

_URL = re.compile(r"(?P<protocol>[a-z][a-z0-9+.-]*)://(?P<path>.*)", re.IGNORECASE | re.DOTALL)
_CHAIN = re.compile(r"::\w+://")
_PASSWORD = re.compile(r"(?!arn:|\[)[^/:]*:(?![0-9]+/).*@")
# pathlib turns "s3://bucket" into "s3:/bucket", which would quietly become a local folder.
_MANGLED = re.compile(r"s3:|(s3a|gs|gcs|az|abfss?|hdfs|sftp|ssh|smb|https?):/")

_ALIASES = {"s3a": "s3", "gcs": "gs", "abfs": "az", "abfss": "az", "arrow_hdfs": "hdfs"}
_UNSOUND = {
    "http https data gist git github dvc reference wandb": "is read-only",
    "memory dask pyscript": "keeps its files in a process's memory",
    "zip tar libarchive": "is an archive, which only one process can write",
    "blockcache cached filecache simplecache": "is a cache, which hides what other nodes write",
    "async_wrapper asyncwrapper dir generic": "only wraps another file system; name that one",
    "local asynclocal": "does not sync what it writes; give the directory's path",
    "ftp": "reports a refusal as a missing file",
    "hf": "keeps what is deleted, in a history that gains a commit for each object",
}
_REASONS = {protocol: reason for protocols, reason in _UNSOUND.items() for protocol in protocols.split()}

_VARIABLES = {
    "s3": ("AWS_", "BOTO"),
    "gs": ("GOOGLE_", "GCSFS_", "GCE_", "GCLOUD_", "CLOUDSDK_", "NO_GCE_CHECK", "STORAGE_EMULATOR_HOST"),
    "az": ("AZURE_", "IDENTITY_", "MSI_"),
}
SETTINGS_FOLDER = "CKPTD_SETTINGS_FOLDER"
"""In a daemon's environment, if its settings name files relative to the folder that it starts in."""


def protocol_of(url: str) -> str:
    """That of a canonical location, or '' for a directory."""
    return match["protocol"] if (match := _URL.fullmatch(url)) else ""


def looks_like_url(text: str) -> bool:
    return "://" in text or bool(_MANGLED.match(text))


def canonical(text: str, *, any_protocol: bool = False) -> str:
    if _CHAIN.search(text):
        raise UsageError("a chained URL is not a store: a cache or an archive hides what other nodes write")
    if not (match := _URL.fullmatch(text)) or not match["path"].strip("/") or "\0" in text:
        shown = text.partition(":")[0] + ":..."
        raise UsageError(f"{shown!r} is not a store: give a directory, or a string like 's3://bucket/prefix'")
    protocol, path = match["protocol"].lower(), match["path"]
    if not any_protocol and (reason := _REASONS.get(protocol)):
        raise UsageError(f"{protocol}:// is not a store: it {reason}")
    protocol = _ALIASES.get(protocol, protocol)
    if _PASSWORD.match(path) or (protocol != "s3" and re.search("[?#]", path)):
        raise UsageError(
            f"this {protocol}:// URL is not a store: it has a password, a '?' or a '#', and a store's URL is shown in "
            f"logs and process lists. Put credentials and options in fsspec's settings, as in FSSPEC_{protocol.upper()}"
        )
    start = "/" if path.startswith("/") and protocol not in _VARIABLES else ""  # as in hdfs:///path, with no host
    return f"{protocol}://{start}" + "/".join(filter(None, path.split("/")))


def variables_of(url: str) -> tuple[str, ...]:
    """How the names begin of the variables that say how a store is reached, and by whom."""
    if not (protocol := protocol_of(url)):
        return ()
    own = _VARIABLES.get(protocol, (f"{protocol.upper()}_", "HADOOP_", "KRB5", "SSH_AUTH_SOCK"))
    return *own, f"FSSPEC_{protocol.upper()}", "HOME", SETTINGS_FOLDER
