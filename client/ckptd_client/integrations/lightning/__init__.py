"""Lightning's checkpoints as snapshots: `Trainer(callbacks=[CkptdCallback("run"), ModelCheckpoint(...)])`.

It may import `integrations.common` and below.
"""

from ckptd_client.integrations.lightning.callback import CkptdCallback, CkptdIO
from ckptd_client.integrations.lightning.loading import load_from_checkpoint

__all__ = ["CkptdCallback", "CkptdIO", "load_from_checkpoint"]
