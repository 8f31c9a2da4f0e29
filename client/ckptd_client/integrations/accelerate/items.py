"""What an accelerator holds, as a snapshot's items."""

from collections.abc import Iterable
from typing import Any

import msgspec
from accelerate.data_loader import DataLoaderAdapter, DataLoaderShard
from accelerate.scheduler import AcceleratedScheduler

from ckptd.format.metadata import parse
from ckptd_client.state import rng
from ckptd_client.state.items import Replicated, epoch_of

OWN = "accelerate"
"""The item with `Counts` as JSON, which rank 0 saves."""


class Order(msgspec.Struct):
    """What a prepared loader's next shuffle depends on, besides the global streams."""

    epoch: int
    seed: int | None
    generator: bytes | None


class Counts(msgspec.Struct):
    step: int = 0
    """Of micro-batches."""
    iteration: int | None = None
    folder: str | None = None
    orders: dict[str, Order] = {}


def has_engine(accelerator: Any) -> bool:
    return accelerator.distributed_type.value in ("DEEPSPEED", "FSDP")


def prepared(accelerator: Any) -> dict[str, Any]:
    # The accelerator keeps the modules, and not the DDP wrappers that would show them to be replicas.
    models = [each if has_engine(accelerator) else Replicated(each) for each in accelerator._models]
    schedulers = [
        each.scheduler if isinstance(each, AcceleratedScheduler) else each for each in accelerator._schedulers
    ]
    state = named("model", models) | named("optimizer", accelerator._optimizers) | named("scheduler", schedulers)
    state |= {name: each for name, each in loaders_of(accelerator).items() if each.use_stateful_dataloader}
    state |= named("custom", accelerator._custom_objects)
    return state if accelerator.scaler is None else state | {"scaler": accelerator.scaler}


def loaders_of(accelerator: Any) -> dict[str, Any]:
    return named("loader", (each for each in accelerator._dataloaders if isinstance(each, DataLoaderAdapter)))


def keep_position_true(loader: Any) -> Any:
    """Older releases set a loader's position back by a batch for each other rank, as is right only if rank 0 reads."""
    if isinstance(loader, DataLoaderShard) and "adjust_state_dict_for_prefetch" not in vars(DataLoaderShard):
        loader.adjust_state_dict_for_prefetch = _leave
    return loader


def _leave() -> None:
    pass


def named(kind: str, objects: Iterable[Any]) -> dict[str, Any]:
    return {f"{kind}_{index}" if index else kind: each for index, each in enumerate(objects)}


def parse_counts(text: object) -> Counts:
    counts: Counts = parse(str(text).encode(), Counts, f"the item {OWN!r}")
    return counts


def _sampler(loader: Any) -> Any:
    sampler = loader.get_sampler()
    unsharded = getattr(loader.batch_sampler, "batch_sampler", None)
    return getattr(unsharded, "sampler", None) if sampler is None else sampler


def order_of(loader: Any) -> Order:
    generator = getattr(loader, "synchronized_generator", None)
    seed = getattr(_sampler(loader), "initial_seed", None)
    return Order(epoch_of(loader), seed, generator and rng.state_bytes(generator))


def set_order(loader: Any, order: Order) -> None:
    loader.iteration = order.epoch
    if order.seed is not None and hasattr(sampler := _sampler(loader), "initial_seed"):
        sampler.initial_seed = order.seed
    if order.generator and (generator := getattr(loader, "synchronized_generator", None)):
        rng.set_state_bytes(generator, order.generator)
