"""The accelerator's `load_state`, replaced on one object."""

import contextlib
import functools
import logging
import os
import re
from collections.abc import Callable
from typing import Any

from ckptd.errors import DamageError, MismatchError, NotFoundError
from ckptd.repository.snapshot import Snapshot
from ckptd_client.integrations.accelerate.folders import Folder, numbered_in
from ckptd_client.integrations.accelerate.items import (
    OWN,
    Counts,
    has_engine,
    loaders_of,
    named,
    parse_counts,
    prepared,
    set_order,
)
from ckptd_client.integrations.common.checkpoints import Checkpoints
from ckptd_client.integrations.common.folders import POINTER
from ckptd_client.integrations.common.pointers import Checkpoint, Pointer
from ckptd_client.integrations.common.resuming import Chosen, resume
from ckptd_client.load import load
from ckptd_client.state.items import PerRank

log = logging.getLogger("ckptd")


def load_state(
    accelerator: Any,
    checkpoints: Checkpoints,
    stock: Callable[..., None],
    input_dir: str | os.PathLike[str] | None = None,
    *args: Any,
    **options: Any,
) -> Snapshot | None:
    """Returns the snapshot, or None after an ordinary checkpoint, or if no folder is named and nothing is saved."""
    strict = bool(options.get("strict", options.get("load_module_strict", True)))  # the second is DeepSpeed's word
    call = _Load(accelerator, checkpoints, lambda folder: stock(folder, *args, **options), strict=strict)
    return call.newest() if input_dir is None else call.of(os.path.abspath(os.path.expanduser(input_dir)))


class _Load:
    """One call. `ordinary` loads a folder that accelerate wrote by itself."""

    def __init__(
        self, accelerator: Any, checkpoints: Checkpoints, ordinary: Callable[[str], None], *, strict: bool
    ) -> None:
        self._accelerator, self._checkpoints, self._ordinary, self._strict = accelerator, checkpoints, ordinary, strict
        self._project = accelerator.project_configuration

    def of(self, folder: str) -> Snapshot | None:
        checkpoints, restore = self._checkpoints, functools.partial(self._restore, folder)
        pointer = checkpoints.from_rank_0(Checkpoint(folder, POINTER).read, Pointer | None)
        # Scripts take their step from the folder's name, so only its own earlier save will do in place of this one.
        if pointer and pointer.replaces and pointer.run == checkpoints.run:
            ids = {pointer.id, *pointer.replaces}
            if own := resume(
                checkpoints, folder, None, restore, named=False, wanted=lambda s: s.id in ids, holds=False
            ):
                return own
        return self._through(folder, pointer, named=True)

    def newest(self) -> Snapshot | None:
        """The store decides: the folders may have gone with their node, or be from before a rollback."""
        checkpoints, numbered = self._checkpoints, numbered_in(self._project)
        if snapshot := resume(checkpoints, "", None, functools.partial(self._restore, None), named=False):
            return snapshot

        def highest() -> tuple[str, Pointer | None] | None:
            for each in map(numbered.of, numbered.numbers()[::-1]) if numbered else ():
                if Folder(each.path, POINTER).exists():
                    return each.path, each.read()
            return None

        if found := checkpoints.from_rank_0(highest, tuple[str, Pointer | None] | None):
            return self._through(*found, named=False)
        self._number_on(0)
        return None

    def _through(self, folder: str, pointer: Pointer | None, *, named: bool) -> Snapshot | None:
        if pointer:
            return resume(self._checkpoints, folder, pointer, functools.partial(self._restore, folder), named=named)
        self._ordinary(folder)
        self._number_on(0)
        return None

    def _restore(self, folder: str | None, chosen: Chosen) -> Snapshot:
        accelerator, checkpoints, state = self._accelerator, self._checkpoints, prepared(self._accelerator)
        snapshot, items = chosen.snapshot, chosen.items
        resized = snapshot.world_size != accelerator.num_processes
        saved = sum(bool(re.fullmatch(r"custom(_\d+)?", name)) for name in items)
        if saved != (registered := len(accelerator._custom_objects)):
            raise MismatchError(f"{snapshot} has {saved} registered objects, and the accelerator {registered}")
        counts = parse_counts(chosen.text(OWN)) if OWN in items else Counts()
        for name in self._run_load_hooks(folder) if (folder := folder or counts.folder) else ():
            if name not in items:
                del state[name]
        for name in loaders_of(accelerator).keys() & state.keys():
            if resized and name in items and checkpoints.rank == 0:
                log.warning("ckptd: the resume is not exact: on other ranks, %s begins its epoch again", name)
            if resized or name not in items:
                del state[name]
        self._fill(state, chosen, resized=resized)
        accelerator.step = counts.step
        for name, loader in loaders_of(accelerator).items():
            if order := counts.orders.get(name):
                set_order(loader, order)
        if (numbered := numbered_in(self._project)) and self._project.total_limit and chosen.is_own:
            checkpoints.from_rank_0(lambda: numbered.adopt(checkpoints, snapshot, self._number_of), None)
        self._number_on((counts.iteration or 0) + 1)
        return snapshot

    def _fill(self, state: dict[str, Any], chosen: Chosen, *, resized: bool) -> None:
        try:
            chosen.restore(state, rng=True, strict=self._strict)
        except MismatchError:
            if not (resized and (registered := named("custom", self._accelerator._custom_objects))):
                raise
            # Nothing has changed yet. Where the ranks differed, all get rank 0's, as they do from accelerate.
            first = {name: PerRank(each, "first") for name, each in registered.items()}
            chosen.restore(state | first, rng=True, strict=self._strict)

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
        if numbered := numbered_in(self._project):
            highest = self._checkpoints.from_rank_0(lambda: max(numbered.numbers(), default=-1), int)
            self._project.iteration = max(self._project.iteration, least, highest + 1)
