"""The callback that follows a fit, and the plugin through which its checkpoints are written and read."""

import contextlib
import inspect
import io
import logging
import os
from collections.abc import Mapping
from typing import Any, TypeVar

import lightning
import torch
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.trainer.states import TrainerFn
from torch.optim import Optimizer

from ckptd.errors import StoreError, UnsupportedError, UsageError, printable, some
from ckptd.format import keys
from ckptd.repository import Repository
from ckptd.stores import Location, open_store, store_url
from ckptd.stores.urls import protocol_of
from ckptd_client.convert import lightning_items
from ckptd_client.convert.lightning_items import OWN
from ckptd_client.integrations.common.checkpoints import Checkpoints
from ckptd_client.integrations.common.hooks import require, wrapped
from ckptd_client.integrations.common.pointers import START, Checkpoint, Pointer
from ckptd_client.integrations.lightning import accumulation, identity, position, requeue
from ckptd_client.integrations.lightning.accumulation import Accumulation
from ckptd_client.integrations.lightning.first_load import FirstLoad
from ckptd_client.integrations.lightning.identity import Identity
from ckptd_client.integrations.lightning.position import Position
from ckptd_client.integrations.lightning.requeue import Requeue
from ckptd_client.load import load

M = TypeVar("M", bound=LightningModule)

log = logging.getLogger("ckptd")

_RELIED_ON = ("_checkpoint_connector.resume_start", *position.RELIED_ON, *identity.RELIED_ON, *requeue.RELIED_ON)


class CkptdIO(TorchCheckpointIO):
    """The plugin that `CkptdCallback` installs. During `fit` a checkpoint is a snapshot, and its file a pointer.

    At other times it writes ordinary files, and it reads both kinds.
    """

    def __init__(self, callback: "CkptdCallback") -> None:
        if not isinstance(callback, CkptdCallback):
            raise UsageError("add CkptdCallback(run, store=...) to the Trainer's callbacks; it installs this plugin")
        super().__init__()
        self._callback = callback
        self._checkpoints: Checkpoints | None = None
        self._first: FirstLoad | None = None
        self._lineage = ""
        self._trainer: Trainer | None = None
        self._left_out: set[str] = set()
        self._wraps = contextlib.ExitStack()
        self._files: dict[str, str] = {}
        """The snapshot's id for each of the fit's pointers."""
        self.identity = Identity()
        self.position: Position | None = None
        self.accumulation: Accumulation | None = None
        self.requeue: Requeue | None = None
        self.metrics: Mapping[str, Any] = {}
        self.error: BaseException | None = None

    def open(self, trainer: Trainer) -> None:
        options = self._callback
        require(trainer, _RELIED_ON, "Trainer", f"Lightning {lightning.__version__}")
        self._checkpoints = Checkpoints(options.run, options.store, options.address, options.timeout, solo=True)
        if trainer.global_step and self._lineage:  # another call of `fit` carries on where the last one stopped
            self._checkpoints.opened.header.lineage = self._lineage
        self._trainer, self.error = trainer, None
        self._first = FirstLoad(trainer, self._checkpoints, self.identity, self._files)
        self.position, self.accumulation = Position(trainer), Accumulation(trainer)
        self.position.follow(self._wraps)
        self.requeue = Requeue(trainer, self.position, self._wraps)
        self._wraps.enter_context(wrapped(trainer._checkpoint_connector, "resume_start", self._first.start))

    def resumed(self) -> None:
        """Only the load with which `fit` begins is sure to be made by all ranks."""
        first, self._first = self._first, None
        if first:
            first.warn_if_fresh()

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        name = os.path.basename(path)
        # Lightning hides the files that it only keeps for a moment, such as the Tuner's.
        if not self._checkpoints or not self._trainer or name.startswith("."):
            return super().save_checkpoint(checkpoint, path, storage_options)
        if storage_options is not None:
            raise UsageError("ckptd takes no storage_options; give CkptdCallback a store")
        step = self._trainer.global_step
        self._files[os.fspath(path)] = self._checkpoints.opened.link.next_id(step)
        if OWN in checkpoint:
            checkpoint[OWN] |= {"job": self.identity.marks, "files": self._files}
        state = lightning_items.split(checkpoint, self._trainer.lightning_module)
        if news := set(lightning_items.left_out(state)) - self._left_out:
            log.warning("ckptd: these hyperparameters are not plain data, and are not saved: %s", some(sorted(news)))
            self._left_out |= news
        metrics, self.metrics = self.metrics, {}
        epoch = self._trainer.fit_loop.epoch_progress.current.processed  # type: ignore[attr-defined]
        self._checkpoints.save(Checkpoint(os.fspath(path)), state, step=step, epoch=epoch, metrics=metrics)
        if name.startswith("hpc_ckpt_"):  # Slurm is about to be asked to end the job
            self._checkpoints.wait()

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        path, checkpoints, first = os.fspath(path), self._checkpoints, self._first
        if first and path in first.found:
            return first.found.pop(path)
        together = first and checkpoints
        pointer = together.from_rank_0(lambda: _pointer(path), Pointer | None) if together else _pointer(path)
        if not pointer:
            return super().load_checkpoint(path, *args, **kwargs)
        if first:
            return first.through(path, pointer)
        own = pointer.run == self._callback.run
        if checkpoints and own:
            checkpoints.await_commit(pointer)
        store = self._callback.store if own and self._callback.store else pointer.store
        return _load(path, pointer, store, weights_alone=not checkpoints)

    def remove_checkpoint(self, path: Any) -> None:
        if self._checkpoints and not os.path.basename(path).startswith("."):
            self._files.pop(os.fspath(path), None)
            self._checkpoints.remove(Checkpoint(os.fspath(path)))
        else:
            super().remove_checkpoint(path)

    def teardown(self) -> None:
        checkpoints, error = self._checkpoints, self.error
        self._checkpoints = self._trainer = self._first = self.error = None
        self.position = self.accumulation = self.requeue = None
        self._wraps.close()
        if checkpoints:
            self._lineage = checkpoints.lineage
            checkpoints.close(error)


class CkptdCallback(Callback):
    """Sends the Trainer's checkpoints to ckptd, and adds each rank's RNG streams to them.

    `ModelCheckpoint` still decides when to save and what to keep. The arguments are those of `Client`.
    """

    def __init__(self, run: str, *, store: Location = None, address: str | None = None, timeout: float = 600.0) -> None:
        self.run, self.address, self.timeout = keys.check_run(run), address, timeout
        self.store = None if store is None else store_url(store)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        strategy, kind = trainer.strategy, type(trainer.strategy)
        if (kind.save_checkpoint, kind.load_checkpoint) != (Strategy.save_checkpoint, Strategy.load_checkpoint):
            raise UnsupportedError(
                f"{kind.__name__} writes its own checkpoints and bypasses the CheckpointIO plugin, so ckptd would save "
                "nothing. Use one device or DDP, or call ckptd_client.Client from a loop of your own"
            )
        if type(strategy.checkpoint_io) not in (TorchCheckpointIO, CkptdIO):
            raise UsageError(f"CkptdCallback installs its own plugin; remove {type(strategy.checkpoint_io).__name__}")
        if sum(isinstance(each, CkptdCallback) for each in trainer.callbacks) > 1:  # type: ignore[attr-defined]
            raise UsageError("a Trainer takes one CkptdCallback, which serves all of its ModelCheckpoints")
        if not isinstance(strategy.checkpoint_io, CkptdIO):
            strategy.checkpoint_io = CkptdIO(self)
        _plugin(trainer).identity.note_defaults(trainer)
        if stage == TrainerFn.FITTING:
            _plugin(trainer).open(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _plugin(trainer).resumed()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        plugin = _plugin(trainer)
        if plugin.position and plugin.accumulation:
            plugin.identity.identify_data(trainer)
            plugin.accumulation.start()
            plugin.position.start()

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if accumulation := _plugin(trainer).accumulation:
            accumulation.after_backward()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if accumulation := _plugin(trainer).accumulation:
            accumulation.before_step(optimizer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if requeue := _plugin(trainer).requeue:
            requeue.before_validation()

    def on_validation_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if requeue := _plugin(trainer).requeue:
            requeue.after_validation_batch()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        plugin = trainer.strategy.checkpoint_io
        if not (isinstance(plugin, CkptdIO) and plugin.position and plugin.accumulation):
            checkpoint[OWN] = Position(trainer).state()
            return
        checkpoint[OWN] = plugin.position.state()
        if accumulated := plugin.accumulation.state():
            checkpoint[accumulation.KEY] = accumulated
        plugin.metrics = dict(trainer.callback_metrics)  # here, since reading them may involve all ranks

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        plugin = _plugin(trainer)
        if trainer.state.fn == TrainerFn.FITTING and OWN in checkpoint and plugin.position and plugin.accumulation:
            plugin.position.load(checkpoint[OWN], checkpoint["loops"]["fit_loop"])
            plugin.accumulation.load(checkpoint.get(accumulation.KEY, []))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(plugin := trainer.strategy.checkpoint_io, CkptdIO):
            plugin.error = exception

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.strategy.barrier("ckptd")  # rank 0 has waited for the commits, which any rank may now want to read


def load_from_checkpoint(cls: type[M], path: str | os.PathLike[str], /, *, store: Location = None, **kwargs: Any) -> M:
    """`cls.load_from_checkpoint`, which asks no plugin, for pointers as well as ordinary files.

    `store` is needed only if the store has moved since the pointer was written.
    """
    path = os.fspath(path)
    if not (pointer := _pointer(path)):
        return cls.load_from_checkpoint(path, **kwargs)
    checkpoint = _load(path, pointer, store or pointer.store, weights_alone=True)
    if missing := [name for name in checkpoint.get(lightning_items.LEFT_OUT, ()) if name not in kwargs]:
        raise UsageError(f"{printable(path)} does not hold these hyperparameters, so pass them: {some(missing)}")
    file = io.BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    del checkpoint
    if "weights_only" in inspect.signature(cls.load_from_checkpoint).parameters:
        kwargs["weights_only"] = False  # it has just been pickled here, from plain data
    return cls.load_from_checkpoint(file, **kwargs)


def _pointer(path: str) -> Pointer | None:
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


def _load(path: str, pointer: Pointer, store: Location, *, weights_alone: bool) -> dict[str, Any]:
    snapshot = pointer.snapshot(Repository(open_store(store)), path)
    items = lightning_items.WITHOUT_OPTIMIZERS if weights_alone else None
    return lightning_items.join(load(str(snapshot), store=store, items=items))


def _plugin(trainer: Trainer) -> CkptdIO:
    plugin = trainer.strategy.checkpoint_io
    if not isinstance(plugin, CkptdIO):
        raise UsageError(f"{type(plugin).__name__} has replaced the plugin that CkptdCallback installed")
    return plugin
