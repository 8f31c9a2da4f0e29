"""Reading the checkpoint behind a pointer, as any process may by itself."""

import contextlib
import inspect
import io
import os
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from ckptd.errors import StoreError, UsageError, printable, some
from ckptd.repository import Repository
from ckptd.stores import Location, open_store, store_url
from ckptd.stores.urls import protocol_of
from ckptd_client.convert import lightning_items
from ckptd_client.integrations.common.pointers import START, Checkpoint, Pointer
from ckptd_client.integrations.lightning import strategies
from ckptd_client.load import load, load_into

M = TypeVar("M", bound=LightningModule)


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
    file = io.BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    del checkpoint
    if "weights_only" in inspect.signature(cls.load_from_checkpoint).parameters:
        kwargs["weights_only"] = False  # it has just been pickled here, from plain data
    return cls.load_from_checkpoint(file, **kwargs)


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
