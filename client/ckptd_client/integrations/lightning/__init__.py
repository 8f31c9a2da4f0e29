"""Lightning's checkpoints as snapshots: `Trainer(callbacks=[CkptdCallback("run"), ModelCheckpoint(...)])`.

It may import `integrations.common` and below.
"""

from typing import TYPE_CHECKING, Any

from ckptd_client.integrations.lightning.loading import load_from_checkpoint

if TYPE_CHECKING:
    from ckptd_client.integrations.lightning.callback import CkptdCallback, CkptdIO

__all__ = ["CkptdCallback", "CkptdIO", "load_from_checkpoint"]


def __getattr__(name: str) -> Any:
    # Only a fit needs gRPC and Linux. Loading a model needs neither.
    if name in __all__:
        from ckptd_client.integrations.lightning import callback

        return getattr(callback, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
