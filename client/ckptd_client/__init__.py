"""Save and restore PyTorch training state through ckptd.

All that knows torch is here. Of `ckptd`, it imports neither the daemon nor the CLI.
"""

from typing import TYPE_CHECKING, Any

import ckptd
from ckptd.repository.snapshot import Snapshot
from ckptd_client.data.loader import Loader
from ckptd_client.data.workers import shield_worker
from ckptd_client.job.pending import PendingSave
from ckptd_client.load import load, load_into
from ckptd_client.restore.restoration import Restored
from ckptd_client.state.items import PerRank, Replicated

if TYPE_CHECKING:
    from ckptd import follow, report, snapshots, tag, untag
    from ckptd_client.client import Client

__all__ = [
    "Client",
    "Loader",
    "PendingSave",
    "PerRank",
    "Replicated",
    "Restored",
    "Snapshot",
    "follow",
    "load",
    "load_into",
    "report",
    "shield_worker",
    "snapshots",
    "tag",
    "untag",
]


def __getattr__(name: str) -> Any:
    # Only a Client needs gRPC and Linux. Reading needs neither.
    if name == "Client":
        from ckptd_client.client import Client
        from ckptd_client.state import gradients

        gradients.watch_steps()  # now, since a program may train before it opens one
        return Client
    if name in __all__:
        return getattr(ckptd, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
