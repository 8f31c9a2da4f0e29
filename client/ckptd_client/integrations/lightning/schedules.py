"""Lightning's own callbacks that change a fit when an epoch starts, and do not change it again on a resume."""

from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BaseFinetuning, GradientAccumulationScheduler

from ckptd_client.state.gradients import named_parameters


def enter_epoch(trainer: Trainer) -> None:
    """For a resume in mid-epoch, where Lightning calls no `on_train_epoch_start`."""
    for callback in _callbacks(trainer, GradientAccumulationScheduler):
        callback.on_train_epoch_start(trainer)


def learning(trainer: Trainer) -> list[str]:
    """What a finetuning callback has not frozen, or no longer."""
    return [name for name, owner, switch in _switches(trainer) if getattr(owner, switch)]


def unfreeze(trainer: Trainer, names: list[str]) -> None:
    """Such a callback freezes all again at each start, and then waits for epochs that are past."""
    wanted = set(names)
    for name, owner, switch in _switches(trainer):
        if name in wanted:
            setattr(owner, switch, True)


def _switches(trainer: Trainer) -> Iterator[tuple[str, object, str]]:
    if _callbacks(trainer, BaseFinetuning):
        module, switch = trainer.lightning_module, "track_running_stats"
        yield from ((name, each, "requires_grad") for name, each in named_parameters(module).items())
        yield from ((name, each, switch) for name, each in module.named_modules() if hasattr(each, switch))


def _callbacks(trainer: Any, kind: type) -> list[Any]:
    return [each for each in trainer.callbacks if isinstance(each, kind)]
