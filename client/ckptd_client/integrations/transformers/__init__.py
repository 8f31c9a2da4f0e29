"""Hugging Face's `Trainer` with its checkpoints as snapshots: `CkptdTrainer(model, args, ..., run="run")`.

It may import `integrations.peft`, `integrations.common` and below.
"""

from ckptd_client.integrations.transformers.trainer import CkptdTrainer

__all__ = ["CkptdTrainer"]
