"""Lightning's checkpoints as snapshots: `Trainer(callbacks=[CkptdCallback("run"), ModelCheckpoint(...)])`."""

import contextlib
import functools
import inspect
import io
import logging
import os
import shlex
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import lightning
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.trainer.states import TrainerFn

from ckptd.errors import NotFoundError, UnsupportedError, UsageError, printable, some
from ckptd.format import keys
from ckptd.repository import Repository
from ckptd.snapshot import Snapshot
from ckptd.stores import Location, open_store, store_url
from ckptd_client.integrations import lightning_items, lightning_progress
from ckptd_client.integrations.hooks import require, wrapped
from ckptd_client.integrations.keeper import Keeper
from ckptd_client.integrations.lightning_last import wants_last
from ckptd_client.integrations.lightning_progress import Progress
from ckptd_client.integrations.pointers import Checkpoint, Pointer
from ckptd_client.loading import load

__all__ = ["CkptdCallback", "CkptdIO", "load_from_checkpoint"]

M = TypeVar("M", bound=LightningModule)

log = logging.getLogger("ckptd")

_KEY = "ckptd"
_RELIED_ON = ("_checkpoint_connector.resume_start", *lightning_progress.RELIED_ON)


class CkptdIO(TorchCheckpointIO):
    """The plugin that `CkptdCallback` installs. During `fit` a checkpoint is a snapshot, and its file a pointer.

    At other times it writes ordinary files, and it reads both kinds.
    """

    def __init__(self, callback: "CkptdCallback") -> None:
        if not isinstance(callback, CkptdCallback):
            raise UsageError("add CkptdCallback(run, store=...) to the Trainer's callbacks; it installs this plugin")
        super().__init__()
        self._callback = callback
        self._keeper: Keeper | None = None
        self._resuming = self._asked = False
        self._found: dict[str, dict[str, Any]] = {}
        """A checkpoint that has no file, by the path that Lightning is about to ask for."""
        self._lineage = ""
        self._trainer: Trainer | None = None
        self._left_out: set[str] = set()
        self._wraps = contextlib.ExitStack()
        self.progress: Progress | None = None
        self.metrics: Mapping[str, Any] = {}
        self.error: BaseException | None = None

    def open(self, trainer: Trainer) -> None:
        options = self._callback
        require(trainer, _RELIED_ON, "Trainer", f"Lightning {lightning.__version__}")
        self._keeper = Keeper(options.run, options.store, options.address, options.timeout, solo=True)
        if trainer.global_step and self._lineage:  # another call of `fit` carries on where the last one stopped
            self._keeper.continue_lineage(self._lineage)
        self._trainer, self._resuming, self._asked, self.error = trainer, True, False, None
        self.progress = Progress(trainer)
        self._wraps.enter_context(self.progress.following())
        if wants_last(trainer):
            self._wraps.enter_context(wrapped(trainer._checkpoint_connector, "resume_start", self._resume_last))

    def _resume_last(self, resume_start: Callable[..., None], path: str | None = None, *args: Any, **kw: Any) -> None:
        asked, self._asked = self._asked, True  # the Tuner loads files of its own afterwards
        resume_start(path if asked else self._find_last(path), *args, **kw)

    def _find_last(self, found: str | None) -> str | None:
        """Without a file the store decides: the pointers may have gone with their node. Collective."""
        keeper, trainer = self._keeper, self._trainer
        if not keeper or not trainer:
            return found
        if theirs := keeper.from_rank_0(lambda: found, str | None):
            return found or theirs
        if not trainer.global_step:  # or another call of `fit` carries on from memory
            folders = {getattr(each, "dirpath", None) for each in trainer.checkpoint_callbacks} - {None}
            wanted = functools.partial(_was_saved_in, folders, keeper.repository.store.url)
            read = functools.partial(_read_whole, keeper)
            self._found = keeper.resume("", None, read, named=False, wanted=wanted) or {}
        return next(iter(self._found), None)

    def resumed(self) -> None:
        """Only the load with which `fit` begins is sure to be made by all ranks."""
        self._resuming, keeper, trainer = False, self._keeper, self._trainer
        if keeper and trainer and not (keeper.rank or trainer.ckpt_path or trainer.global_step):
            _warn_of_fresh_start(keeper.repository, self._callback.run)

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        name = os.path.basename(path)
        # Lightning hides the files that it only keeps for a moment, such as the Tuner's.
        if not self._keeper or not self._trainer or name.startswith("."):
            return super().save_checkpoint(checkpoint, path, storage_options)
        if storage_options is not None:
            raise UsageError("ckptd takes no storage_options; give CkptdCallback a store")
        state = lightning_items.split(checkpoint, self._trainer.lightning_module)
        if news := set(lightning_items.left_out(state)) - self._left_out:
            log.warning("ckptd: these hyperparameters are not plain data, and are not saved: %s", some(sorted(news)))
            self._left_out |= news
        metrics, self.metrics = self.metrics, {}
        epoch = self._trainer.fit_loop.epoch_progress.current.processed  # type: ignore[attr-defined]
        step = self._trainer.global_step
        self._keeper.save(Checkpoint(os.fspath(path)), state, step=step, epoch=epoch, metrics=metrics)
        if name.startswith("hpc_ckpt_"):  # Slurm is about to be asked to end the job
            self._keeper.wait()

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        path, keeper = os.fspath(path), self._keeper
        if path in self._found:
            return self._found.pop(path)
        together = keeper if self._resuming else None
        pointer = together.from_rank_0(lambda: _pointer(path), Pointer | None) if together else _pointer(path)
        if not pointer:
            return super().load_checkpoint(path, *args, **kwargs)
        if together:
            return _resume(together, path, pointer)
        own = pointer.run == self._callback.run
        if keeper and own:
            keeper.await_commit(pointer)
        store = self._callback.store if own and self._callback.store else pointer.store
        return _load(path, pointer, store, weights_alone=not keeper)

    def remove_checkpoint(self, path: Any) -> None:
        if self._keeper and not os.path.basename(path).startswith("."):
            self._keeper.remove(Checkpoint(os.fspath(path)))
        else:
            super().remove_checkpoint(path)

    def teardown(self) -> None:
        keeper, error = self._keeper, self.error
        self._keeper = self._trainer = self.progress = self.error = None
        self._wraps.close()
        if keeper:
            self._lineage = keeper.lineage
            keeper.close(error)


class CkptdCallback(Callback):
    """Sends the Trainer's checkpoints to ckptd, and adds each rank's RNG streams to them.

    `ModelCheckpoint` still decides when to save and what to keep. The arguments are those of `Client`.
    """

    def __init__(self, run: str, *, store: Location = None, address: str | None = None, timeout: float = 600.0) -> None:
        self.run, self.address, self.timeout = keys.check_run(run), address, timeout
        self.store = None if store is None else store_url(store)
        self._warned = False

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
        if stage == TrainerFn.FITTING:
            _plugin(trainer).open(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _plugin(trainer).resumed()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if progress := _plugin(trainer).progress:
            progress.start()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        plugin = trainer.strategy.checkpoint_io
        progress = plugin.progress if isinstance(plugin, CkptdIO) else None
        checkpoint[_KEY] = (progress or Progress(trainer)).state()
        if isinstance(plugin, CkptdIO):
            plugin.metrics = dict(trainer.callback_metrics)  # here, since reading them may involve all ranks
        if trainer.accumulate_grad_batches > 1 and trainer.fit_loop._should_accumulate() and not self._warned:
            self._warned = True
            log.warning(
                "ckptd: a checkpoint of step %d falls between accumulated batches, and gradients are not saved. "
                "Save every_n_train_steps, and make val_check_interval a multiple of accumulate_grad_batches",
                trainer.global_step,
            )

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == TrainerFn.FITTING and _KEY in checkpoint and (progress := _plugin(trainer).progress):
            progress.load(checkpoint[_KEY], checkpoint["loops"]["fit_loop"])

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


def _warn_of_fresh_start(repository: Repository, run: str) -> None:
    if latest := next((id for id in reversed(repository.ids(run)) if repository.is_committed(run, id)), None):
        log.warning(
            "ckptd: this fit starts from scratch, although run %r has snapshots. To resume from the latest, "
            "pass as ckpt_path the file from: %s",
            run,
            shlex.join(["ckptd", "export", f"{run}@{latest}", "resume.ckpt", "--store", repository.store.url]),
        )


def _pointer(path: str) -> Pointer | None:
    """Pointers lie on disk or S3. Lightning can read ordinary files from other places too."""
    return Checkpoint(path).read() if "://" not in path or path.startswith(("s3://", "file://")) else None


def _read(keeper: Keeper, snapshot: Snapshot, pointer: Pointer | None, items: list[str]) -> dict[str, Any]:
    state = dict.fromkeys(items)
    keeper.restore(state, snapshot, pointer, rng=False)
    return lightning_items.join(state)


def _was_saved_in(folders: set[Any], store: str, snapshot: Snapshot) -> bool:
    """A fit with another `dirpath`, such as another fold, has lost nothing. Weights alone record no `dirpath`."""
    with contextlib.suppress(NotFoundError):  # it is not Lightning's
        states = load(str(snapshot), store=store, items="lightning")["lightning"].get("callbacks", {})
        return any(isinstance(state, dict) and state.get("dirpath") in list(folders) for state in states.values())
    return False


def _read_whole(keeper: Keeper, snapshot: Snapshot) -> dict[str, dict[str, Any]]:
    """The checkpoint by its ref."""
    if keeper.rank == 0:
        log.warning('ckptd: Lightning found no file for ckpt_path="last", so %s is loaded in its place', snapshot)
    return {str(snapshot): _read(keeper, snapshot, None, keeper.items(snapshot, None))}


def _resume(keeper: Keeper, path: str, pointer: Pointer) -> dict[str, Any]:
    newest = os.path.basename(path).startswith((ModelCheckpoint.CHECKPOINT_NAME_LAST, "hpc_ckpt_"))
    checkpoint = keeper.resume(
        path, pointer, lambda each: _read(keeper, each, pointer, pointer.items), named=not newest
    )
    assert checkpoint
    return checkpoint


def _load(path: str, pointer: Pointer, store: Location, *, weights_alone: bool) -> dict[str, Any]:
    snapshot = pointer.snapshot(Repository(open_store(store)), path)
    items = lightning_items.WITHOUT_OPTIMIZERS if weights_alone else None
    return lightning_items.join(load(str(snapshot), store=store, items=items))


def _plugin(trainer: Trainer) -> CkptdIO:
    plugin = trainer.strategy.checkpoint_io
    if not isinstance(plugin, CkptdIO):
        raise UsageError(f"{type(plugin).__name__} has replaced the plugin that CkptdCallback installed")
    return plugin
