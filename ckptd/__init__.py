"""The parts of ckptd that need no torch: the format, the stores, the daemon and the CLI.

Only the two ways in at the top, `cli` and `export`, load the client, and only to convert torch's files.
"""

from typing import TYPE_CHECKING

from ckptd.errors import (
    CkptdError,
    DaemonError,
    DamageError,
    MismatchError,
    NotFoundError,
    RankError,
    SaveError,
    StoreError,
    UnsupportedError,
    UsageError,
)
from ckptd.version import __version__

if TYPE_CHECKING:
    from ckptd.tools.view import open_zarr

__all__ = [
    "CkptdError",
    "DaemonError",
    "DamageError",
    "MismatchError",
    "NotFoundError",
    "RankError",
    "SaveError",
    "StoreError",
    "UnsupportedError",
    "UsageError",
    "__version__",
    "open_zarr",
]


def __getattr__(name: str) -> object:
    if name != "open_zarr":
        raise AttributeError(f"module 'ckptd' has no attribute {name!r}")
    from ckptd.tools.view import open_zarr  # zarr is slow to import, and nothing else here needs it

    return open_zarr
