"""Reading the checkpoint behind a pointer, as any process may by itself."""

import contextlib
import io
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from ckptd.errors import StoreError, UsageError, printable, some
from ckptd.reading.catalog import Catalog
from ckptd.repository import Repository
from ckptd.stores import Location, open_store, store_url
from ckptd.stores.urls import protocol_of
from ckptd_client.convert import lightning_items
from ckptd_client.integrations.common.pointers import START, Checkpoint, Pointer
from ckptd_client.integrations.lightning import strategies
from ckptd_client.load import load, load_into
from ckptd_client.restore.filler import Filler
from ckptd_client.restore.restoration import blaming_malformed

M = TypeVar("M", bound=LightningModule)

_lent: dict[int, dict[str, Any]] = {}


def load_from_checkpoint(cls: type[M], path: str | os.PathLike[str], /, *, store: Location = None, **kwargs: Any) -> M:
    """`cls.load_from_checkpoint`, which asks no plugin, for pointers as well as ordinary files.

    `store` is needed only if the store has moved since the pointer was written.
    """
    path = os.fspath(path)
    if not (pointer := pointer_at(path)):
        return cls.load_from_checkpoint(path, **kwargs)
    checkpoint = read(path, pointer, store or pointer.store, weights_alone=True)
    if missing := [name for name in checkpoint.get(lightning_items.LEFT_OUT, ()) if name not in kwargs]:
        raise UsageError(f"{printable(path)} does not hold these hyperparameters, so pass them: {some(missing)}")
    # Lightning takes only a file. One that held the weights would cost two more copies of them.
    _lent[key := id(checkpoint)] = checkpoint
    try:
        torch.save(_Loan(key), file := io.BytesIO())
        file.seek(0)
        with torch.serialization.safe_globals([_borrow]):
            return cls.load_from_checkpoint(file, **kwargs)
    finally:
        del _lent[key]


@dataclass
class _Loan:
    """It unpickles as a checkpoint that is in this process's memory."""

    key: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _borrow, (self.key, torch.zeros(1, device="cpu"))


def _borrow(key: int, sample: torch.Tensor) -> dict[str, Any]:
    """`torch.load` has put the `sample` where `map_location` wants the weights."""
    weights = _lent[key]["state_dict"]
    weights.update({name: each.to(sample.device) for name, each in weights.items() if isinstance(each, torch.Tensor)})
    return _lent[key]


def pointer_at(path: str) -> Pointer | None:
    """Pointers lie where stores can. Lightning can read ordinary files from other places, and in other ways."""
    try:
        store_url(path)
        return Checkpoint(path).read()
    except UsageError:
        return None
    except StoreError:
        if protocol_of(path) not in ("", "file", "s3"):
            with contextlib.suppress(Exception), get_filesystem(path).open(path, "rb") as file:
                if file.read(len(START)) != START:
                    return None
        raise


def read(path: str, pointer: Pointer, store: Location, *, weights_alone: bool) -> dict[str, Any]:
    snapshot = pointer.snapshot(Repository(open_store(store)), path)
    items = lightning_items.WITHOUT_OPTIMIZERS if weights_alone else None
    return lightning_items.join(load(str(snapshot), store=store, items=items))


def entry(catalog: Catalog, key: str) -> Any:
    """One entry of a checkpoint, without reading the others. None if there is no such thing."""
    if "lightning" not in catalog.items or not (held := catalog.item("lightning").entries().get(key)):
        return None
    filler = Filler(catalog, cpu_only=True)
    with blaming_malformed(catalog):
        value = filler.build(held)
    filler.read()
    return value


def read_in_place(trainer: Trainer, path: str, pointer: Pointer, store: Location) -> dict[str, Any]:
    """As a sharded strategy does. Returns the rest of the checkpoint."""
    snapshot, state = pointer.snapshot(Repository(open_store(store)), path), to_fill(trainer, pointer.items)
    others = [name for name in pointer.items if name not in state]
    load_into(state, str(snapshot), store=store, exclude=others, strict=trainer.lightning_module.strict_loading)
    return rest_of(state)


def to_fill(trainer: Trainer, items: list[str]) -> dict[str, Any]:
    optimizers = trainer.state.fn == TrainerFn.FITTING and "optimizer" in items
    return strategies.live_objects(trainer, optimizers=optimizers) | {"lightning": None}


def rest_of(filled: Mapping[str, Any]) -> dict[str, Any]:
    checkpoint = lightning_items.join({"model": {}, "lightning": filled["lightning"]})
    del checkpoint["state_dict"]
    return checkpoint
