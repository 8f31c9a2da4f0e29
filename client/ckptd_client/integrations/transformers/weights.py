"""The item `model`. Of a PEFT model it is not the base, as the Trainer has it: that may be huge, or quantized."""

import logging
import sys
from typing import Any

from torch import nn
from transformers import Trainer

from ckptd.errors import some
from ckptd_client.integrations.common.checkpoints import Checkpoints
from ckptd_client.integrations.common.resuming import Chosen
from ckptd_client.state.items import Replicated

log = logging.getLogger("ckptd")


class Weights:
    """With `checkpoints`, the first look at each PEFT model is collective."""

    def __init__(self, trainer: Trainer, checkpoints: Checkpoints | None) -> None:
        self._trainer, self._checkpoints = trainer, checkpoints
        self._view: tuple[nn.Module, Any] | None = None

    def item(self) -> Any:
        return self._trainer.model_wrapped if (adapter := self.adapter()) is None else Replicated(adapter)

    def adapter(self) -> Any:
        trainer = self._trainer
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        if not ((peft := sys.modules.get("peft")) and isinstance(model, peft.PeftModel | peft.PeftMixedModel)):
            return None
        if not self._view or self._view[0] is not model:
            from ckptd_client.integrations.peft import Adapter  # only now, since peft need not be installed

            uncompiled: Any = getattr(trainer.model, "_orig_mod", trainer.model)  # still inside FSDP1's wrapper
            adapter = Adapter(uncompiled if trainer.is_fsdp_enabled else model)
            # PEFT asks the Hub whether the embeddings were resized, which may answer only some ranks.
            if self._checkpoints:
                adapter.kept = self._checkpoints.from_rank_0(lambda: adapter.kept, set[str])
            self._view = model, adapter
        return self._view[1]

    def restore(self, chosen: Chosen, state: dict[str, Any], *, rng: bool) -> None:
        """What is kept of a PEFT model can differ between launches, so the snapshot says what to fill."""
        adapter = self.adapter()
        if adapter is None or not (isinstance(state["model"], Replicated) and state["model"].value is adapter):
            return chosen.restore(state, rng=rng)
        try:
            lacking = adapter.narrow_to(set(chosen.names("model")))
            if lacking and chosen.checkpoints.rank == 0:
                log.warning("ckptd: these are not in %s, and stay as they are: %s", chosen.snapshot, some(lacking))
            chosen.restore(state, rng=rng)
        finally:
            adapter.narrow_to(None)
