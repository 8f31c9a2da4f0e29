"""The load with which a Lightning fit begins: which snapshot it gets, and the pointers that come back with it."""

import contextlib
import functools
import inspect
import logging
import os
import shlex
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from ckptd.errors import DamageError, UnsupportedError, some
from ckptd.format import keys
from ckptd.reading.catalog import Catalog
from ckptd.repository.snapshot import Snapshot
from ckptd_client.convert import lightning_items
from ckptd_client.integrations.common.checkpoints import Checkpoints
from ckptd_client.integrations.common.hooks import wrapped
from ckptd_client.integrations.common.pointers import Checkpoint, Pointer
from ckptd_client.integrations.common.resuming import Chosen, resume
from ckptd_client.integrations.lightning import loading, strategies
from ckptd_client.integrations.lightning.accumulation import Accumulation
from ckptd_client.integrations.lightning.dump import OPTIMIZERS, WEIGHTS, Shown
from ckptd_client.integrations.lightning.identity import Identity

log = logging.getLogger("ckptd")

RELIED_ON = ("_checkpoint_connector._restore_modules_and_callbacks",)
"""Of a Trainer."""
SHARDED = "sharded"
"""In ckptd's entry of a checkpoint: whether a sharded strategy saved it."""


class FirstLoad:
    """All ranks make this load, so it is collective. `files` is filled with the id that each pointer names."""

    def __init__(
        self,
        trainer: Trainer,
        checkpoints: Checkpoints,
        identity: Identity,
        accumulation: Accumulation,
        files: dict[str, str],
        wraps: contextlib.ExitStack,
    ) -> None:
        self._trainer, self._checkpoints, self._identity, self._files = trainer, checkpoints, identity, files
        self._accumulation = accumulation
        self._from_shards: tuple[Chosen, Shown] | None = None
        """What a sharded strategy saved and another has read, with its weights and optimizers before the hooks."""
        self.under_way = self.with_holds = False
        self.found: dict[str, dict[str, Any]] = {}
        """A checkpoint that has no file, by the path that Lightning is about to ask for."""
        wraps.enter_context(wrapped(trainer._checkpoint_connector, "_restore_modules_and_callbacks", self._restore))
        wraps.enter_context(wrapped(trainer.strategy, "load_optimizer_state_dict", self._load_optimizers))

    def _restore(self, restore: Callable[..., None], path: Any = None, *args: Any, **kwargs: Any) -> None:
        self._identity.identify(self._trainer)
        if self.with_holds:
            self._checkpoints.job = self._identity.job(self._trainer)
        path = self._find_last(path) if _wants_last(self._trainer) else path
        self.under_way = True
        restore(path, *args, **kwargs)
        self.under_way = False
        self._warn_if_fresh()

    def _load_optimizers(self, by_position: Callable[[Any], None], checkpoint: dict[str, Any]) -> None:
        """An engine has its own order of parameters, and its master weights, so those are restored by name."""
        (read, self._from_shards) = self._from_shards, None
        if read and self._trainer.strategy.reduce_boolean_decision(read[1].is_still(_tensors_of(checkpoint))):
            self._fill(read[0])
        else:
            by_position(checkpoint)

    def through(self, path: str, pointer: Pointer) -> dict[str, Any]:
        """A last.ckpt may be stale: the job may have gone on at another node, and have come back to this one."""
        checkpoint = resume(
            self._checkpoints, path, pointer, self._take, named=not _is_newest(path), wanted=self._is_own
        )
        assert checkpoint
        return checkpoint

    def or_newer_hold(self, path: str, ordinary: dict[str, Any]) -> dict[str, Any]:
        """No file shows the holds that were made since a checkpoint of Lightning's own."""

        def take(hold: Chosen) -> dict[str, Any] | None:
            return self._take(hold) if hold.snapshot.step > ordinary.get("global_step", 0) else None

        if not (self.with_holds and _is_newest(path)):
            return ordinary
        return resume(self._checkpoints, path, None, take, named=False, wanted=lambda _: False) or ordinary

    def _take(self, chosen: Chosen) -> dict[str, Any]:
        checkpoint = self._read(chosen)
        if chosen.is_own:
            self._adopt(chosen.snapshot, checkpoint)
        return checkpoint

    def _is_own(self, snapshot: Snapshot) -> bool:
        repository = self._checkpoints.repository
        by_a_job = keys.launch_of(snapshot.id) in self._job_launches
        read = functools.cache(functools.partial(loading.entry, Catalog(repository, snapshot)))
        return self._identity.has_saved(self._trainer, read, by_a_job=by_a_job)

    @functools.cached_property
    def _job_launches(self) -> set[str]:
        return set(self._checkpoints.repository.job_launches(self._checkpoints.run))

    def _warn_if_fresh(self) -> None:
        repository, run, differences = self._checkpoints.repository, self._checkpoints.run, self._identity.differences
        if self._checkpoints.rank or self._trainer.ckpt_path or self._trainer.global_step:
            return
        if latest := next((id for id in reversed(repository.ids(run)) if repository.is_committed(run, id)), None):
            log.warning(
                "ckptd: this fit starts from scratch, although run %r has snapshots%s. To resume from the latest, "
                "pass as ckpt_path the file from: %s",
                run,
                f", since they differ from it in {some(differences)}" if differences else "",
                shlex.join(["ckptd", "export", f"{run}@{latest}", "resume.ckpt", "--store", repository.store.url]),
            )

    def _find_last(self, found: str | None) -> str | None:
        """Without a file the store decides: the pointers may have gone with their node, or be in another version's."""
        trainer, checkpoints = self._trainer, self._checkpoints
        if theirs := checkpoints.from_rank_0(lambda: found, str | None):
            return found or theirs
        if trainer.global_step:  # another call of `fit` carries on from memory
            return None

        def read(chosen: Chosen) -> str:
            snapshot = chosen.snapshot
            if checkpoints.rank == 0:
                log.warning('ckptd: Lightning found no file for ckpt_path="last", so %s takes its place', snapshot)
            self.found[str(snapshot)] = checkpoint = self._read(chosen)
            self._identity.move_in(checkpoint)
            self._adopt(snapshot, checkpoint)
            return str(snapshot)

        if checkpoints.from_rank_0(lambda: bool(checkpoints.repository.ids(checkpoints.run)), bool):
            self._identity.identify_data(trainer)
        return resume(checkpoints, "", None, read, named=False, wanted=self._is_own)

    def _read(self, chosen: Chosen) -> dict[str, Any]:
        if strategies.is_sharded(self._trainer):
            return self._fill(chosen)
        # There are no optimizers yet, and the hooks may change what is loaded.
        chosen.restore(state := dict.fromkeys(chosen.items), rng=False)
        checkpoint = lightning_items.join(state)
        if checkpoint.get(lightning_items.OWN, {}).get(SHARDED):
            self._from_shards = chosen, Shown(_tensors_of(checkpoint))
        return checkpoint

    def _fill(self, chosen: Chosen) -> dict[str, Any]:
        """Returns the rest of the checkpoint."""
        state = loading.to_fill(self._trainer, chosen.items)
        chosen.restore(state, rng=False, strict=self._trainer.lightning_module.strict_loading)
        self._accumulation.keep_restored()
        return loading.rest_of(state)

    def _adopt(self, resumed: Snapshot, checkpoint: dict[str, Any]) -> None:
        """Make the pointers that have been lost again, so that the best can be loaded and the others deleted."""
        checkpoints, callbacks = self._checkpoints, self._trainer.checkpoint_callbacks
        folders = tuple(os.path.join(folder, "") for each in callbacks if (folder := getattr(each, "dirpath", None)))
        files = checkpoint.get(lightning_items.OWN, {}).get("files", {})

        def adopt() -> None:
            self._files |= {path: id for path, id in files.items() if path.startswith(folders)}
            for path, id in self._files.items():
                # A last.ckpt that is older than this snapshot would set the next resume back.
                if Checkpoint(path).exists() or (_is_newest(path) and id != resumed.id):
                    continue
                with contextlib.suppress(DamageError):
                    if snapshot := checkpoints.repository.snapshot(resumed.run, id):
                        checkpoints.adopt(Checkpoint(path), snapshot)

        checkpoints.from_rank_0(adopt, None)


def _tensors_of(checkpoint: dict[str, Any]) -> list[Any]:
    return [checkpoint.get(WEIGHTS), checkpoint.get(OPTIMIZERS)]


def _is_newest(path: str) -> bool:
    return os.path.basename(path).startswith((ModelCheckpoint.CHECKPOINT_NAME_LAST, "hpc_ckpt_"))


def _wants_last(trainer: Trainer) -> bool:
    """Lightning turns `ckpt_path="last"` into a path, or into None if it finds no file, before it calls any hook. No
    hook can tell that None from a wish to start afresh, so this reads the call of `fit` that it is made within."""
    frame = inspect.currentframe()
    fit = inspect.unwrap(Trainer.fit).__code__
    while frame := frame and frame.f_back:
        if frame.f_code is fit and frame.f_locals["self"] is trainer:
            return bool(frame.f_locals["ckpt_path"] == "last")
        if frame.f_code.co_name == "_wrapping_function":  # a spawned rank, whose launcher passes the arguments on
            given = frame.f_locals
            arguments = inspect.signature(given["function"]).bind(*given["args"], **given["kwargs"]).arguments
            return bool(arguments.get("ckpt_path") == "last")
    raise UnsupportedError(
        f"ckptd cannot see the ckpt_path of a fit that {type(trainer.strategy.launcher).__name__} has started, "
        "and so whether to resume; start the ranks with torchrun or one of Lightning's own strategies"
    )
