"""The callback that follows a fit, and the plugin through which its checkpoints are written and read."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import lightning
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.trainer.states import TrainerFn
from torch.optim import Optimizer

from ckptd.errors import UsageError, printable, some
from ckptd.format import keys
from ckptd.stores import Location, store_url
from ckptd_client.convert import lightning_items
from ckptd_client.convert.lightning_items import OWN
from ckptd_client.integrations.common.checkpoints import Checkpoints
from ckptd_client.integrations.common.holding import Cadence, check_hold_every
from ckptd_client.integrations.common.hooks import require, wrapped
from ckptd_client.integrations.common.pointers import Checkpoint, Pointer
from ckptd_client.integrations.lightning import (
    accumulation,
    first_load,
    identity,
    loading,
    position,
    requeue,
    strategies,
)
from ckptd_client.integrations.lightning.accumulation import Accumulation
from ckptd_client.integrations.lightning.dump import WEIGHTS, Dump
from ckptd_client.integrations.lightning.first_load import FirstLoad
from ckptd_client.integrations.lightning.identity import Identity
from ckptd_client.integrations.lightning.position import Position
from ckptd_client.integrations.lightning.requeue import Requeue

log = logging.getLogger("ckptd")

_RELIED_ON: tuple[str, ...] = ("_checkpoint_connector.dump_checkpoint", *first_load.RELIED_ON)
_RELIED_ON += (*position.RELIED_ON, *identity.RELIED_ON, *requeue.RELIED_ON)
_IN_FOLDERS = ("meta.pt", "zero_to_fp32.py", "latest")
"""What the folder of a sharded strategy's own checkpoint is known by."""


class CkptdIO(TorchCheckpointIO):
    """The plugin that `CkptdCallback` installs. During `fit` a checkpoint is a snapshot, and its file a pointer.

    At other times the strategy writes its ordinary files. Both kinds are read.
    """

    def __init__(self, callback: "CkptdCallback") -> None:
        if not isinstance(callback, CkptdCallback):
            raise UsageError("add CkptdCallback(run, store=...) to the Trainer's callbacks; it installs this plugin")
        super().__init__()
        self._callback = callback
        self._checkpoints: Checkpoints | None = None
        self._first: FirstLoad | None = None
        self._dump: Dump | None = None
        self._cadence: Cadence | None = None
        self._lineage = ""
        self._trainer: Trainer | None = None
        self._left_out: set[str] = set()
        self._wraps = contextlib.ExitStack()
        self._files: dict[str, str] = {}
        """On rank 0, the snapshot's id for each of the fit's pointers."""
        self.identity = Identity()
        self.position: Position | None = None
        self.accumulation: Accumulation | None = None
        self.requeue: Requeue | None = None
        self.metrics: Mapping[str, Any] = {}
        self.error: BaseException | None = None

    def follow(self, trainer: Trainer, *, fitting: bool) -> None:
        """Until the strategy's teardown. Those that shard ask no plugin, and the others ask only on rank 0."""
        strategy, wrap = trainer.strategy, self._wraps.enter_context
        wrap(wrapped(strategy, "teardown", self._after_teardown))
        if strategies.is_sharded(trainer):
            wrap(wrapped(strategy, "load_checkpoint", functools.partial(self._load, trainer)))
            wrap(wrapped(strategy, "load_model_state_dict", _unless_loaded))
        if not fitting:
            return
        options = self._callback
        require(trainer, _RELIED_ON, "Trainer", f"Lightning {lightning.__version__}")
        self._checkpoints = Checkpoints(options.run, options.store, options.address, options.timeout, solo=False)
        if trainer.global_step and self._lineage:  # another call of `fit` carries on where the last one stopped
            self._checkpoints.opened.header.lineage = self._lineage
        self._trainer, self._dump, self.error = trainer, Dump(trainer), None
        self.position, self.accumulation = Position(trainer), Accumulation(trainer)
        self._first = FirstLoad(trainer, self._checkpoints, self.identity, self.accumulation, self._files, self._wraps)
        self._first.with_holds = bool(options.hold_every)
        self.position.follow(self._wraps)
        self.requeue = Requeue(trainer, self.position, self._wraps)
        wrap(wrapped(trainer, "save_checkpoint", functools.partial(self._save, trainer)))
        wrap(wrapped(trainer.fit_loop.epoch_loop, "on_advance_end", functools.partial(self._hold, trainer)))

    def begin_training(self, trainer: Trainer) -> None:
        if self._callback.hold_every:
            self._cadence = Cadence(self._callback.hold_every, trainer.global_step)

    def _save(self, trainer: Trainer, save: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
        # Lightning hides the files that it only keeps for a moment, such as the Tuner's.
        if not self._dump or os.path.basename(filepath).startswith("."):
            return save(filepath, *args, **kwargs)
        with self._dump.ungathered(), wrapped(trainer.strategy, "save_checkpoint", self._write):
            save(filepath, *args, **kwargs)

    def _write(self, _: object, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        checkpoints, trainer, file = self._checkpoints, self._trainer, Checkpoint(os.fspath(path))
        assert checkpoints and trainer and self.accumulation
        if storage_options is not None:
            raise UsageError("ckptd takes no storage_options; give CkptdCallback a store")
        if file.is_folder() and not any(os.path.exists(os.path.join(path, each)) for each in _IN_FOLDERS):
            raise UsageError(f"{printable(file.path)} is a folder, and no checkpoint that could be replaced")
        step, gradients = trainer.global_step, self.accumulation.is_for_the_save()
        if trainer.is_global_zero:  # the others never hear of a removal
            self._files[file.path] = checkpoints.opened.link.next_id(step)
        if self._cadence:
            self._cadence.committed(step, resumable=OWN in checkpoint)
        metrics, self.metrics = self.metrics, {}
        with self._as_state(trainer, checkpoint) as state:
            checkpoints.save(file, state, step=step, epoch=_epoch(trainer), metrics=metrics, gradients=gradients)
        if os.path.basename(path).startswith("hpc_ckpt_"):  # Slurm is about to be asked to end the job
            checkpoints.wait()

    def _hold(self, trainer: Trainer, on_advance_end: Callable[..., None], *args: Any) -> None:
        """After all of a batch's hooks, and so after `ModelCheckpoint` has had its turn."""
        if self._cadence and self._cadence.is_due(step := trainer.global_step):
            checkpoints = self._checkpoints
            assert checkpoints and self._dump and self.position
            with self.position.after_batch(), self._dump.ungathered():
                checkpoint, self.metrics = trainer._checkpoint_connector.dump_checkpoint(False), {}
                with self._as_state(trainer, checkpoint) as state:
                    checkpoints.hold(state, step=step, epoch=_epoch(trainer))
        on_advance_end(*args)

    @contextlib.contextmanager
    def _as_state(self, trainer: Trainer, checkpoint: dict[str, Any]) -> Iterator[dict[str, Any]]:
        assert self._dump
        if OWN in checkpoint:
            checkpoint[OWN] |= {"job": self.identity.marks, "files": self._files}
            checkpoint[OWN][first_load.SHARDED] = strategies.is_sharded(trainer)
        with self._dump.as_state(checkpoint) as state:
            if trainer.is_global_zero and (news := sorted(set(lightning_items.left_out(state)) - self._left_out)):
                log.warning("ckptd: these hyperparameters are not plain data, and are not saved: %s", some(news))
                self._left_out.update(news)
            yield state

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self._load(None, super().load_checkpoint, path, *args, **kwargs)

    def _load(
        self, into: Trainer | None, ordinary: Callable[..., dict[str, Any]], path: Any, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        """A sharded strategy loads `into` the Trainer's own model and optimizers."""
        path, checkpoints = os.fspath(path), self._checkpoints
        first = self._first if self._first and self._first.under_way else None
        if first and path in first.found:
            return first.found.pop(path)
        look = functools.partial(loading.pointer_at, path)
        if first and checkpoints:
            pointer = checkpoints.from_rank_0(look, Pointer | None)
        else:
            pointer = into.strategy.broadcast(look() if into.is_global_zero else None) if into else look()
        if not pointer:
            checkpoint = ordinary(path, *args, **kwargs)
            return first.or_newer_hold(path, checkpoint) if first else checkpoint
        if first:
            return first.through(path, pointer)
        own = pointer.run == self._callback.run
        if checkpoints and own:
            checkpoints.await_commit(pointer)
        store = self._callback.store if own and self._callback.store else pointer.store
        if into:
            return loading.read_in_place(into, path, pointer, store)
        return loading.read(path, pointer, store, weights_alone=not checkpoints)

    def remove_checkpoint(self, path: Any) -> None:
        if self._checkpoints and not os.path.basename(path).startswith("."):
            self._files.pop(os.fspath(path), None)
            self._checkpoints.remove(Checkpoint(os.fspath(path)))
        else:
            super().remove_checkpoint(path)

    def _after_teardown(self, teardown: Callable[[], None]) -> None:
        try:
            teardown()
        finally:
            self.teardown()

    def teardown(self) -> None:
        checkpoints, error = self._checkpoints, self.error
        self._checkpoints = self._trainer = self._first = self._dump = self._cadence = self.error = None
        self.position = self.accumulation = self.requeue = None
        self._wraps.close()
        if checkpoints:
            self._lineage = checkpoints.lineage
            checkpoints.close(error)


class CkptdCallback(Callback):
    """Sends the Trainer's checkpoints to ckptd, and adds each rank's RNG streams to them.

    `ModelCheckpoint` still decides when to save and what to keep. Between its commits, `hold_every` makes a hold
    every so many steps. The other arguments are those of `Client`.
    """

    def __init__(
        self,
        run: str,
        *,
        store: Location = None,
        address: str | None = None,
        timeout: float = 600.0,
        hold_every: int | None = None,
    ) -> None:
        self.hold_every = check_hold_every(hold_every)
        self.run, self.address, self.timeout = keys.check_run(run), address, timeout
        self.store = None if store is None else store_url(store)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        strategies.check(strategy := trainer.strategy)
        if type(strategy.checkpoint_io) not in (TorchCheckpointIO, CkptdIO):
            raise UsageError(f"CkptdCallback installs its own plugin; remove {type(strategy.checkpoint_io).__name__}")
        if sum(isinstance(each, CkptdCallback) for each in trainer.callbacks) > 1:  # type: ignore[attr-defined]
            raise UsageError("a Trainer takes one CkptdCallback, which serves all of its ModelCheckpoints")
        if not isinstance(strategy.checkpoint_io, CkptdIO):
            strategy.checkpoint_io = CkptdIO(self)
        _plugin(trainer).identity.note_defaults(trainer)
        _plugin(trainer).follow(trainer, fitting=stage == TrainerFn.FITTING)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        plugin = _plugin(trainer)
        if plugin.position and plugin.accumulation:
            plugin.identity.identify_data(trainer)
            plugin.accumulation.start()
            plugin.position.start()
            plugin.begin_training(trainer)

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
        trainer.strategy.barrier("ckptd")  # rank 0 has deleted what was due, and any rank may now look


def _epoch(trainer: Trainer) -> int:
    return int(trainer.fit_loop.epoch_progress.current.processed)  # type: ignore[attr-defined]


def _unless_loaded(load_model_state_dict: Callable[..., None], checkpoint: Mapping[str, Any], **kwargs: Any) -> None:
    """DeepSpeed with `load_full_weights` would look for weights that are in the model already."""
    if WEIGHTS in checkpoint:
        load_model_state_dict(checkpoint, **kwargs)


def _plugin(trainer: Trainer) -> CkptdIO:
    plugin = trainer.strategy.checkpoint_io
    if not isinstance(plugin, CkptdIO):
        raise UsageError(f"{type(plugin).__name__} has replaced the plugin that CkptdCallback installed")
    return plugin
