"""Lightning turns `ckpt_path="last"` into a path, or into None if it finds no file, before it calls any hook.

No hook can tell that None from a wish to start afresh, so two private methods are wrapped. They change nothing for a
Trainer that has no `CkptdCallback`.
"""

import functools
from abc import ABC, abstractmethod
from typing import Any

from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

_WANTS_LAST = "_ckptd_wants_last"


class FindsLast(ABC):
    """A `CheckpointIO` plugin that has the last word on what "last" means."""

    @abstractmethod
    def find_last(self, found: str | None) -> str | None:
        """What to load, given the file that Lightning has found on this rank. Every rank calls it."""


_select, _start = _CheckpointConnector._select_ckpt_path, _CheckpointConnector.resume_start


@functools.wraps(_select)
def _select_ckpt_path(connector: _CheckpointConnector, state_fn: Any, ckpt_path: Any, *args: Any, **kwargs: Any) -> Any:
    vars(connector)[_WANTS_LAST] = ckpt_path == "last"
    return _select(connector, state_fn, ckpt_path, *args, **kwargs)


@functools.wraps(_start)
def _resume_start(connector: _CheckpointConnector, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
    if vars(connector).pop(_WANTS_LAST, False):
        plugin = connector.trainer.strategy._checkpoint_io
        checkpoint_path = plugin.find_last(checkpoint_path) if isinstance(plugin, FindsLast) else checkpoint_path
    _start(connector, checkpoint_path, *args, **kwargs)


_CheckpointConnector._select_ckpt_path = _select_ckpt_path  # type: ignore[method-assign, assignment]
_CheckpointConnector.resume_start = _resume_start  # type: ignore[method-assign, assignment]
