"""Lightning's checkpoints as snapshots: `Trainer(callbacks=[CkptdCallback("run"), ModelCheckpoint(...)])`."""

import contextlib
import functools
import io
import logging
import os
import shlex
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import CombinedLoader

from ckptd.errors import NotFoundError, UnsupportedError, UsageError, printable, some
from ckptd.format import keys
from ckptd.format.decoder import Decoder
from ckptd.format.metadata import parse
from ckptd.format.values import Encoder
from ckptd.repository import Repository
from ckptd.snapshot import Snapshot
from ckptd.stores import Location, open_store, store_url
from ckptd_client import rng
from ckptd_client.integrations import lightning_items
from ckptd_client.integrations.keeper import Keeper
from ckptd_client.integrations.lightning_last import FindsLast
from ckptd_client.integrations.pointers import Checkpoint, Pointer
from ckptd_client.loader import Loader
from ckptd_client.loading import load

__all__ = ["CkptdCallback", "CkptdIO", "load_from_checkpoint"]

M = TypeVar("M", bound=LightningModule)

log = logging.getLogger("ckptd")

_KEY = "ckptd"


class CkptdIO(TorchCheckpointIO, FindsLast):
    """The plugin that `CkptdCallback` installs. During `fit` a checkpoint is a snapshot, and its file a pointer.

    At other times it writes ordinary files, and it reads both kinds.
    """

    def __init__(self, callback: "CkptdCallback") -> None:
        if not isinstance(callback, CkptdCallback):
            raise UsageError("add CkptdCallback(run, store=...) to the Trainer's callbacks; it installs this plugin")
        super().__init__()
        self._callback = callback
        self._keeper: Keeper | None = None
        self._resuming = False
        self._found: dict[str, dict[str, Any]] = {}
        """A checkpoint that has no file, by the path that Lightning is about to ask for."""
        self._lineage = ""
        self._trainer: Trainer | None = None
        self._left_out: set[str] = set()
        self.metrics: Mapping[str, Any] = {}
        self.error: BaseException | None = None

    def open(self, trainer: Trainer) -> None:
        options = self._callback
        self._keeper = Keeper(options.run, options.store, options.address, options.timeout, solo=True)
        if trainer.global_step and self._lineage:  # another call of `fit` carries on where the last one stopped
            self._keeper.continue_lineage(self._lineage)
        self._trainer, self._resuming, self.error = trainer, True, None

    def find_last(self, found: str | None) -> str | None:
        """Without a file the store decides: the pointers may have gone with their node."""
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

    def load_checkpoint(self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None) -> dict[str, Any]:
        path, keeper = os.fspath(path), self._keeper
        if path in self._found:
            return self._found.pop(path)
        together = keeper if self._resuming else None
        pointer = together.from_rank_0(lambda: _pointer(path), Pointer | None) if together else _pointer(path)
        if not pointer:
            return super().load_checkpoint(path, map_location, weights_only)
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
        self._keeper = self._trainer = self.error = None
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
        self._loaders: list[dict[str, int]] | None = None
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
        self._loaders = None
        if stage == TrainerFn.FITTING:
            _plugin(trainer).open(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _plugin(trainer).resumed()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        saved, self._loaders = self._loaders, None
        if saved is None:
            return
        # Lightning restores loaders only in mid-epoch, and not before this would a Loader have been read.
        for loader, state in zip(_loaders(trainer), saved, strict=False):
            loader.load_state_dict(state)
        # After a checkpoint on an epoch's last batch, Lightning moves on to the next epoch but takes it for begun. It
        # would skip on_train_epoch_start, and miscount so that a second resume loses all but one batch of an epoch.
        progress = trainer.fit_loop.epoch_progress.current
        if trainer.fit_loop.restarted_mid_epoch and progress.ready == progress.completed:
            trainer.fit_loop.reset_restart_stage()
        # Or they would save this step again, after a part of the next one's batches if gradients are accumulated.
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint):
                callback._last_global_step_saved = trainer.global_step

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # As text, which an ordinary checkpoint file can hold too.
        streams = [msgspec.json.encode(Encoder().encode(rng.get_streams(_gpus(trainer)), "RNG")).decode()]
        if trainer.world_size > 1 and dist.is_initialized():
            mine, streams = streams[0], streams * trainer.world_size
            dist.all_gather_object(streams, mine)
        checkpoint[_KEY] = {"rng": streams, "loaders": [_next_position(loader) for loader in _loaders(trainer)]}
        if isinstance(plugin := trainer.strategy.checkpoint_io, CkptdIO):
            plugin.metrics = dict(trainer.callback_metrics)  # here, since reading them may involve all ranks
        if trainer.accumulate_grad_batches > 1 and trainer.fit_loop._should_accumulate() and not self._warned:
            self._warned = True
            log.warning(
                "ckptd: a checkpoint of step %d falls between accumulated batches, and gradients are not saved. "
                "Save every_n_train_steps, and make val_check_interval a multiple of accumulate_grad_batches",
                trainer.global_step,
            )

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """No later hook will do: the first iterator over the data draws from the streams before training starts."""
        if trainer.state.fn != TrainerFn.FITTING or _KEY not in checkpoint:
            return
        saved, self._loaders = checkpoint[_KEY]["rng"], checkpoint[_KEY]["loaders"]
        if len(saved) == trainer.world_size:
            streams = Decoder().decode(parse(saved[trainer.global_rank].encode(), object, "the RNG state"))
            rng.check_streams(streams)
            rng.set_streams(streams, _gpus(trainer))
            return
        rng.seed_streams(rng.derive_seed(saved[0].encode(), trainer.global_rank, trainer.world_size))
        if trainer.is_global_zero:
            log.warning(
                "ckptd: the resume is not exact: the world size was %d and is %d, so the RNG streams are new",
                len(saved),
                trainer.world_size,
            )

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


def _gpus(trainer: Trainer) -> list[int]:
    return rng.rank_gpus([trainer.strategy.root_device], alone=False)


def _loaders(trainer: Trainer) -> list[Loader]:
    if trainer.train_dataloader is None:
        return []
    return [each for each in CombinedLoader(trainer.train_dataloader).flattened if isinstance(each, Loader)]


def _next_position(loader: Loader) -> dict[str, int]:
    """Lightning counts batches and never goes back into a finished epoch, so that one must count as complete."""
    finished = not loader._plan.step_size(loader.position)
    return loader.state_dict() | ({"epoch": loader.epoch + 1, "position": 0} if finished else {})
