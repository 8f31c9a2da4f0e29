"""The data and the RNG streams of a Lightning fit: where they stand, and putting them back there."""

from typing import Any

import msgspec
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from ckptd.format.decoder import Decoder
from ckptd.format.metadata import parse
from ckptd.format.values import Encoder
from ckptd_client.data.loader import Loader
from ckptd_client.state import rng


def flattened(data: Any) -> list[Any]:
    if data is None:
        return []
    return list((data if isinstance(data, CombinedLoader) else CombinedLoader(data)).flattened)


def own_sampler(loader: DataLoader[Any]) -> Any:
    """Without the wrapper in which Lightning shares a sampler out among the ranks."""
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    return getattr(getattr(sampler, "dataset", None), "_sampler", sampler)


def get_streams(trainer: Trainer) -> str:
    """This rank's streams and those of its DataLoaders. As text, which an ordinary checkpoint file can hold too."""
    streams = rng.get_streams(_gpus(trainer)) | {"loaders": [rng.state_bytes(each) for each in _generators(trainer)]}
    return msgspec.json.encode(Encoder().encode(streams, "RNG")).decode()


def set_streams(trainer: Trainer, text: str) -> None:
    streams = Decoder().decode(parse(text.encode(), object, "the RNG state"))
    rng.check_streams(streams)
    rng.set_streams(streams, _gpus(trainer))
    for generator, state in zip(_generators(trainer), streams.get("loaders", ()), strict=False):
        rng.set_state_bytes(generator, state)


def get_positions(trainer: Trainer) -> list[dict[str, int]]:
    """Lightning counts batches and never goes back into a finished epoch, so that one must count as complete."""
    return [
        each.state_dict() | ({"epoch": each.epoch + 1, "position": 0} if each.exhausted else {})
        for each in _loaders(trainer)
    ]


def set_positions(trainer: Trainer, positions: list[dict[str, int]]) -> None:
    for loader, position in zip(_loaders(trainer), positions, strict=False):
        loader.load_state_dict(position)


def replayable_batches(trainer: Trainer) -> list[int] | None:
    """Each loader's length, if the RNG streams and the epoch alone decide their order. Going through the same epoch
    again then leads to the same position. A stream, or a sampler of the user's, may keep a position by itself."""
    loaders = flattened(trainer.train_dataloader)
    plain = all(_is_stock(each) and not hasattr(each, "state_dict") for each in loaders)
    return [len(each) for each in loaders] if plain and loaders else None


def has_true_length(data: Any) -> bool:
    """A stream, or a sampler of the user's, may end sooner than its length or `limit_val_batches` says."""
    return all(isinstance(each, Loader) or _is_stock(each) for each in flattened(data))


def _is_stock(loader: Any) -> bool:
    return (
        isinstance(loader, DataLoader)
        and not isinstance(loader.dataset, IterableDataset)
        and type(loader.batch_sampler) in (BatchSampler, type(None))
        and type(own_sampler(loader)).__module__.startswith("torch.")
    )


def _loaders(trainer: Trainer) -> list[Loader]:
    return [each for each in flattened(trainer.train_dataloader) if isinstance(each, Loader)]


def _generators(trainer: Trainer) -> list[torch.Generator]:
    loaders = [each for each in flattened(trainer.train_dataloader) if isinstance(each, DataLoader)]
    owners = [owner for each in loaders for owner in (each, own_sampler(each))]
    return [each for owner in owners if isinstance(each := getattr(owner, "generator", None), torch.Generator)]


def _gpus(trainer: Trainer) -> list[int]:
    return rng.rank_gpus([trainer.strategy.root_device], alone=False)
