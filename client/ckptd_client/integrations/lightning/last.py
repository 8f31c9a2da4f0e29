"""Whether a fit was given `ckpt_path="last"`. Lightning turns that into a path, or into None if it finds no file,
before it calls any hook, and no hook can tell that None from a wish to start afresh."""

import inspect

from lightning.pytorch import Trainer

from ckptd.errors import UnsupportedError


def wants_last(trainer: Trainer) -> bool:
    """Read from the call of `fit` that this is made within, so that nothing has to be patched beforehand."""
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
