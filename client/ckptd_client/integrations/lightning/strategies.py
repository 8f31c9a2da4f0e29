"""Lightning's strategies as ckptd sees them: whether they shard, and the live objects that they train."""

import contextlib
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy, Strategy
from torch import nn

from ckptd.errors import UnsupportedError
from ckptd_client.convert.lightning_items import optimizer_items
from ckptd_client.state.engines import Engines

_SHARDING = (FSDPStrategy, ModelParallelStrategy, DeepSpeedStrategy)


def check(strategy: Strategy) -> None:
    """ckptd takes the place of these two methods, so it has to know what they would have done."""
    kind = type(strategy)
    known = [(each.save_checkpoint, each.load_checkpoint) for each in (Strategy, *_SHARDING)]
    if (kind.save_checkpoint, kind.load_checkpoint) not in known:
        raise UnsupportedError(
            f"{kind.__name__} writes its own checkpoints, in a way that ckptd does not know. Use one device, DDP, "
            "FSDP, model parallelism or DeepSpeed, or call ckptd_client.Client from a loop of your own"
        )


def is_sharded(trainer: Trainer) -> bool:
    """Such a strategy reads a checkpoint straight into the model and the optimizers, once it has set them up."""
    return isinstance(trainer.strategy, _SHARDING)


def live_objects(trainer: Trainer, *, optimizers: bool) -> dict[str, Any]:
    """The model comes in the strategy's wrapper, which says what the ranks share."""
    return {"model": trainer.strategy.model, **optimizer_items(trainer.optimizers if optimizers else [])}


@contextlib.contextmanager
def whole_module(trainer: Trainer) -> Iterator[nn.Module]:
    """The LightningModule, whose parameters have their names and full shapes meanwhile. Nothing is gathered."""
    if not is_sharded(trainer):
        yield trainer.lightning_module
        return
    with Engines().show({"model": trainer.strategy.model}, list).in_place() as (item,):
        yield item.value
