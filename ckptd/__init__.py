"""The parts of ckptd that need no torch: the format, the stores, the daemon and the CLI.

Only the two ways in at the top, `cli` and `export`, load the client, and only to convert torch's files.
"""

import importlib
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
    from ckptd.averaging import average
    from ckptd.tools.following import follow
    from ckptd.tools.records import report, snapshots, tag, untag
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
    "average",
    "follow",
    "open_zarr",
    "report",
    "snapshots",
    "tag",
    "untag",
]

_MODULES = {
    "average": "averaging",
    "follow": "tools.following",
    "open_zarr": "tools.view",
    **dict.fromkeys(["report", "snapshots", "tag", "untag"], "tools.records"),
}
"""They are loaded on first use, since the daemon and each command import this, and zarr above all is slow."""


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'ckptd' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ckptd.{_MODULES[name]}"), name)
