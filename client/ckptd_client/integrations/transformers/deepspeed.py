"""On a resume the Trainer has a DeepSpeed engine load the checkpoint's folder, in code that cannot be overridden."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from transformers import Trainer

from ckptd_client.integrations.common.hooks import wrapped


@contextlib.contextmanager
def left_unloaded(trainer: Trainer, folder: str) -> Iterator[None]:
    """Within the block, the engine that the Trainer makes loads nothing from this folder."""

    def load(load_checkpoint: Callable[..., Any], path: str, *args: Any, **kwargs: Any) -> Any:
        return (path, {}) if path == folder else load_checkpoint(path, *args, **kwargs)

    def prepare(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        prepared = stock(*args, **kwargs)
        if isinstance(prepared, tuple) and hasattr(prepared[0], "load_checkpoint"):
            stack.enter_context(wrapped(prepared[0], "load_checkpoint", load))
        return prepared

    with contextlib.ExitStack() as stack:
        if trainer.is_deepspeed_enabled:
            os.mkdir(os.path.join(folder, "global_step0"))  # without one, the Trainer raises before it asks the engine
            stack.enter_context(wrapped(trainer.accelerator, "prepare", prepare))
        yield
