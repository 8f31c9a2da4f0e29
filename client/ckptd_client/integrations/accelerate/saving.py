"""`use_ckptd`, and the accelerator's `save_state`, which it replaces on one object."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import accelerate
import msgspec
from accelerate import Accelerator

from ckptd.errors import UnsupportedError, UsageError, printable
from ckptd.repository.retention import Policy
from ckptd.stores import Location
from ckptd_client.integrations.accelerate.folders import Folder, numbered_in
from ckptd_client.integrations.accelerate.items import (
    OWN,
    Counts,
    has_engine,
    keep_position_true,
    loaders_of,
    named,
    order_of,
    prepared,
)
from ckptd_client.integrations.accelerate.loading import load_state
from ckptd_client.integrations.common.checkpoints import Checkpoints
from ckptd_client.integrations.common.folders import POINTER
from ckptd_client.integrations.common.hooks import require, wrapped
from ckptd_client.state.gradients import watch_steps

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


class Saving:
    """What `use_ckptd` returns. A script that makes no holds can ignore it."""

    def __init__(self, accelerator: Any, checkpoints: Checkpoints, solo: bool) -> None:
        self._accelerator, self._checkpoints, self._solo = accelerator, checkpoints, solo
        checkpoints.job = _JOB
        self._project = accelerator.project_configuration
        self._undo = contextlib.ExitStack()
        load = functools.partial(load_state, accelerator, checkpoints)
        for name, ours in ("save_state", self._save), ("load_state", load), ("end_training", self._end):
            self._undo.enter_context(wrapped(accelerator, name, ours))
        for loader in accelerator._dataloaders:
            keep_position_true(loader)
        self._undo.enter_context(wrapped(accelerator, "prepare_data_loader", _prepare_loader))

    def hold(self, *, step: int, epoch: int | None = None) -> None:
        """Like `save_state`, but make a hold, which `load_state()` resumes from. It has no folder."""
        if self._accelerator._save_model_state_pre_hook:
            raise UnsupportedError(
                "a hold has no folder for a save_state hook to write to, so a resume would lack what the hook saves. "
                "Use register_for_checkpointing in place of the hook, or save_state in place of the hold"
            )
        state = prepared(self._accelerator) | self._own(None)
        self._checkpoints.hold(state, step=step, epoch=epoch, gradients=True)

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
        checkpoints, project, numbered = self._checkpoints, self._project, numbered_in(self._project)
        if numbered:
            checkpoint = numbered.of(project.iteration)
        elif output_dir is None:
            raise UsageError("save_state needs a folder, or ProjectConfiguration(automatic_checkpoint_naming=True)")
        else:
            checkpoint = Folder(os.path.abspath(output_dir), POINTER)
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
        written = Folder(checkpoint.path, POINTER)  # which spares what the hooks have put there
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
        iteration = self._project.iteration if numbered_in(self._project) else None
        counts = Counts(self._accelerator.step, iteration, folder, orders)
        return {} if self._checkpoints.rank else {OWN: msgspec.json.encode(counts).decode()}

    def _agreed(self, work: Callable[[], Any], kind: Any) -> Any:
        """Rank 0's answer, in a save. With `solo` the other ranks need not be in it, and what they think is unused."""
        if not self._solo:
            return self._checkpoints.from_rank_0(work, kind)
        return kind() if self._checkpoints.rank else work()


def _prepare_loader(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return keep_position_true(stock(*args, **kwargs))
