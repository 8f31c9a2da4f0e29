"""The `Accelerator` methods that save and load, replaced on one object."""

import contextlib
import functools
import logging
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import accelerate
import msgspec
from accelerate import Accelerator

from ckptd.errors import DamageError, MismatchError, NotFoundError, UnsupportedError, UsageError, printable
from ckptd.repository.retention import Policy
from ckptd.repository.snapshot import Snapshot
from ckptd.stores import Location
from ckptd_client.integrations.accelerate.items import (
    OWN,
    Counts,
    has_engine,
    keep_position_true,
    loaders_of,
    named,
    order_of,
    parse_counts,
    prepared,
    set_order,
)
from ckptd_client.integrations.common import holding
from ckptd_client.integrations.common.checkpoints import Checkpoints
from ckptd_client.integrations.common.folders import POINTER, Folders
from ckptd_client.integrations.common.hooks import require, wrapped
from ckptd_client.integrations.common.pointers import Checkpoint, Pointer
from ckptd_client.load import load
from ckptd_client.state.gradients import watch_steps
from ckptd_client.state.items import PerRank

log = logging.getLogger("ckptd")

_RELIED_ON = (
    "_custom_objects",
    "_dataloaders",
    "_load_model_state_pre_hook",
    "_models",
    "_optimizers",
    "_save_model_state_pre_hook",
    "_schedulers",
)
_JOB = "Accelerator"
"""A run has only one."""


def use_ckptd(
    accelerator: Accelerator,
    run: str,
    *,
    store: Location = None,
    address: str | None = None,
    keep_last: int | None = None,
    solo: bool = False,
    timeout: float = 600.0,
) -> "Saving":
    """Make this accelerator's `save_state` and `load_state` go through ckptd, until its `end_training`.

    Every rank calls it. The arguments are those of `Client`.
    """
    require(accelerator, _RELIED_ON, "Accelerator", f"accelerate {accelerate.__version__}")
    if (kind := accelerator.distributed_type.value) in ("XLA", "MEGATRON_LM"):
        raise UnsupportedError(f"ckptd cannot save what {kind} holds; use DDP, FSDP or DeepSpeed")
    if "save_state" in vars(accelerator):
        raise UsageError("this accelerator's save_state has been replaced already, as by an earlier use_ckptd")
    watch_steps()
    return Saving(accelerator, Checkpoints(run, store, address, timeout, solo=solo, policy=Policy(keep_last)), solo)


class _Chosen(Checkpoint):
    """A folder that the script named. It may hold anything, so only the pointer in it is ckptd's to delete."""

    def exists(self) -> bool:
        return _is_ordinary(self.path) or os.path.exists(os.path.join(self.path, POINTER))

    def delete(self) -> None:
        Path(self.path, POINTER).unlink(missing_ok=True)


class Saving:
    """What `use_ckptd` returns. A script that makes no holds can ignore it."""

    def __init__(self, accelerator: Any, checkpoints: Checkpoints, solo: bool) -> None:
        self._accelerator, self._checkpoints, self._solo = accelerator, checkpoints, solo
        checkpoints.job = _JOB
        self._project = accelerator.project_configuration
        self._undo = contextlib.ExitStack()
        for name, ours in ("save_state", self._save), ("load_state", self._load), ("end_training", self._end):
            self._undo.enter_context(wrapped(accelerator, name, ours))
        for loader in accelerator._dataloaders:
            keep_position_true(loader)
        self._undo.enter_context(wrapped(accelerator, "prepare_data_loader", _prepare_loader))

    def hold(self, *, step: int, epoch: int | None = None) -> None:
        """Like `save_state`, but make a hold, which `load_state()` resumes from. It has no folder and runs no hooks."""
        state = prepared(self._accelerator) | self._own(None)
        self._checkpoints.hold(state, step=step, epoch=epoch, metrics=holding.metrics_of(_JOB), gradients=True)

    def wait(self) -> None:
        """Wait for every commit and deletion, and raise if a save has failed."""
        self._checkpoints.wait()

    def close(self) -> None:
        """Wait as `wait` does, and give the accelerator its own methods back."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        with self._undo:
            self._checkpoints.close(error)

    def _end(self, end_training: Callable[[], None]) -> None:
        try:
            self.close()
        finally:
            end_training()

    # Saving

    def _save(
        self,
        _: object,
        output_dir: str | os.PathLike[str] | None = None,
        safe_serialization: bool = True,
        *,
        step: int | None = None,
        epoch: int | None = None,
        metrics: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Path:
        """`safe_serialization` and the `options` are about files, of which there are none."""
        if options.get("client_state"):
            raise UnsupportedError("load_state could not hand back client_state; use register_for_checkpointing")
        checkpoints, project, numbered = self._checkpoints, self._project, self._numbered()
        if numbered:
            checkpoint = numbered.of(project.iteration)
        elif output_dir is None:
            raise UsageError("save_state needs a folder, or ProjectConfiguration(automatic_checkpoint_naming=True)")
        else:
            checkpoint = _Chosen(os.path.abspath(output_dir), POINTER)
        if step is None:
            number = re.search(r"([0-9]{1,15})\D*$", os.path.basename(checkpoint.path))
            step = int(number[1]) if number else project.iteration
        if numbered and self._agreed(checkpoint.exists, bool):
            raise UsageError(
                f"{printable(checkpoint.path)} exists already. Resume with load_state(), or choose another project_dir"
            )
        os.makedirs(checkpoint.path, exist_ok=True)
        state, hooks = prepared(self._accelerator), self._accelerator._save_model_state_pre_hook
        for name in self._run_save_hooks(checkpoint.path) if hooks else ():
            del state[name]
        state |= self._own(checkpoint.path)
        project.iteration += 1
        written = _Chosen(checkpoint.path, POINTER)  # which spares what the hooks have put there
        checkpoints.save(written, state, step=step, epoch=epoch, metrics=metrics or {}, gradients=True)
        if numbered and checkpoints.rank == 0:
            numbered.rotate(checkpoints, project.total_limit, [checkpoint.path])
        return Path(checkpoint.path)

    def _run_save_hooks(self, folder: str) -> list[str]:
        """Returns the models whose weights they have taken out of the list, and so have saved themselves."""
        accelerator = self._accelerator
        # accelerate gives its hooks no weights under an engine either, since that would gather them.
        given = {} if has_engine(accelerator) else named("model", (each.state_dict() for each in accelerator._models))
        weights = list(given.values())
        for hook in accelerator._save_model_state_pre_hook.values():
            hook(accelerator._models, weights, folder)
        gone = [name for name, each in given.items() if not any(each is other for other in weights)]
        # Rank 0 decides, since most hooks do nothing on the others.
        taken: list[str] = self._agreed(lambda: gone if len(gone) + len(weights) == len(given) else [], list[str])
        return taken

    def _own(self, folder: str | None) -> dict[str, Any]:
        orders = {name: order_of(each) for name, each in loaders_of(self._accelerator).items()}
        counts = Counts(self._accelerator.step, self._project.iteration if self._numbered() else None, folder, orders)
        return {} if self._checkpoints.rank else {OWN: msgspec.json.encode(counts).decode()}

    # Loading

    def _load(
        self, stock: Callable[..., None], input_dir: str | os.PathLike[str] | None = None, *args: Any, **options: Any
    ) -> Snapshot | None:
        """Returns the snapshot, or None after an ordinary checkpoint, or if no folder is named and nothing is saved."""
        checkpoints, ordinary = self._checkpoints, functools.partial(self._load_ordinary, stock, args, options)
        if input_dir is None:
            return self._load_newest(ordinary)
        folder = os.path.abspath(os.path.expanduser(input_dir))
        if not (pointer := checkpoints.from_rank_0(Checkpoint(folder, POINTER).read, Pointer | None)):
            ordinary(folder)
            return None
        # Scripts take their step from the folder's name, so only its own earlier save will do in place of this one.
        if pointer.replaces and pointer.run == checkpoints.run:
            ids, restore = {pointer.id, *pointer.replaces}, functools.partial(self._restore, None, folder)
            found = checkpoints.resume(folder, None, restore, named=False, wanted=lambda s: s.id in ids, holds=False)
            if found:
                return found
        return checkpoints.resume(folder, pointer, functools.partial(self._restore, pointer, folder), named=True)

    def _load_newest(self, ordinary: Callable[[str], None]) -> Snapshot | None:
        """The store decides: the folders may have gone with their node, or be from before a rollback."""
        checkpoints, numbered = self._checkpoints, self._numbered()
        restore = functools.partial(self._restore, None, None)
        if snapshot := checkpoints.resume("", None, restore, named=False):
            return snapshot

        def newest() -> tuple[str, Pointer | None] | None:
            for each in map(numbered.of, numbered.numbers()[::-1]) if numbered else ():
                if _Chosen(each.path, POINTER).exists():
                    return each.path, each.read()
            return None

        if not (found := checkpoints.from_rank_0(newest, tuple[str, Pointer | None] | None)):
            self._number_on(0)
            return None
        folder, pointer = found
        if pointer:
            return checkpoints.resume(folder, pointer, functools.partial(self._restore, pointer, folder), named=False)
        ordinary(folder)
        return None

    def _load_ordinary(self, stock: Callable[..., None], args: Any, options: Any, folder: str) -> None:
        stock(folder, *args, **options)
        self._number_on(0)

    def _restore(self, pointer: Pointer | None, folder: str | None, snapshot: Snapshot) -> Snapshot:
        accelerator, checkpoints, state = self._accelerator, self._checkpoints, prepared(self._accelerator)
        items, resized = checkpoints.items(snapshot, pointer), snapshot.world_size != accelerator.num_processes
        saved = sum(bool(re.fullmatch(r"custom(_\d+)?", name)) for name in items)
        if saved != (registered := len(accelerator._custom_objects)):
            raise MismatchError(f"{snapshot} has {saved} registered objects, and the accelerator {registered}")
        counts = parse_counts(checkpoints.text(snapshot, pointer, OWN)) if OWN in items else Counts()
        for name in self._run_load_hooks(folder) if (folder := folder or counts.folder) else ():
            if name not in items:
                del state[name]
        for name in loaders_of(self._accelerator).keys() & state.keys():
            if resized and name in items and checkpoints.rank == 0:
                log.warning("ckptd: the resume is not exact: on other ranks, %s begins its epoch again", name)
            if resized or name not in items:
                del state[name]
        self._fill(state, snapshot, pointer, resized=resized)
        accelerator.step = counts.step
        for name, loader in loaders_of(self._accelerator).items():
            if order := counts.orders.get(name):
                set_order(loader, order)
        if (numbered := self._numbered()) and self._project.total_limit and snapshot.run == checkpoints.run:
            checkpoints.from_rank_0(lambda: numbered.adopt(checkpoints, snapshot, self._number_of), None)
        self._number_on((counts.iteration or 0) + 1)
        return snapshot

    def _fill(self, state: dict[str, Any], snapshot: Snapshot, pointer: Pointer | None, *, resized: bool) -> None:
        try:
            self._checkpoints.restore(state, snapshot, pointer, rng=True)
        except MismatchError:
            if not (resized and (registered := named("custom", self._accelerator._custom_objects))):
                raise
            # Nothing has changed yet. Where the ranks differed, all get rank 0's, as they do from accelerate.
            first = {name: PerRank(each, "first") for name, each in registered.items()}
            self._checkpoints.restore(state | first, snapshot, pointer, rng=True)

    def _run_load_hooks(self, folder: str) -> list[str]:
        """Returns the models that they have taken out of the list, and so have loaded themselves."""
        given = {} if has_engine(self._accelerator) else named("model", self._accelerator._models)
        models = list(given.values())
        for hook in self._accelerator._load_model_state_pre_hook.values():
            hook(models, folder)
        return [name for name, each in given.items() if each not in models]

    def _number_of(self, snapshot: Snapshot) -> int | None:
        with contextlib.suppress(DamageError, NotFoundError):
            saved = load(str(snapshot), store=self._checkpoints.repository.store.url, items=OWN)
            return parse_counts(saved[OWN]).iteration
        return None

    def _number_on(self, least: int) -> None:
        """The next automatic name is past every folder, so that none is overwritten."""
        if numbered := self._numbered():
            highest = self._checkpoints.from_rank_0(lambda: max(numbered.numbers(), default=-1), int)
            self._project.iteration = max(self._project.iteration, least, highest + 1)

    def _numbered(self) -> Folders | None:
        if not self._project.automatic_checkpoint_naming:
            return None
        return Folders(os.path.join(self._project.project_dir, "checkpoints"), "checkpoint_")

    def _agreed(self, work: Callable[[], Any], kind: Any) -> Any:
        """Rank 0's answer, in a save. With `solo` the other ranks need not be in it, and what they think is unused."""
        if not self._solo:
            return self._checkpoints.from_rank_0(work, kind)
        return kind() if self._checkpoints.rank else work()


def _prepare_loader(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return keep_position_true(stock(*args, **kwargs))


def _is_ordinary(folder: str) -> bool:
    return os.path.isfile(os.path.join(folder, "random_states_0.pkl"))
