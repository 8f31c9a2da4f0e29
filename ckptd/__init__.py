"""The parts of ckptd that need no torch: the format, the stores, the daemon and the CLI."""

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
]
