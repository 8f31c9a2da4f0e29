"""Save and restore PyTorch training state through ckptd."""

from typing import TYPE_CHECKING, Any

from ckptd.snapshot import Snapshot
from ckptd_client.items import Replicated
from ckptd_client.loader import Loader
from ckptd_client.loading import load, load_into
from ckptd_client.pending import PendingSave
from ckptd_client.restore import Restored
from ckptd_client.workers import shield_worker

if TYPE_CHECKING:
    from ckptd_client.client import Client

__all__ = [
    "Client",
    "Loader",
    "PendingSave",
    "Replicated",
    "Restored",
    "Snapshot",
    "load",
    "load_into",
    "shield_worker",
]


def __getattr__(name: str) -> Any:
    # Only a Client needs gRPC and Linux. Reading needs neither.
    if name == "Client":
        from ckptd_client import gradients
        from ckptd_client.client import Client

        gradients.watch_steps()  # now, since a program may train before it opens one
        return Client
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
