"""Accumulated gradients in a Lightning checkpoint.

Under DDP each rank has its own, which go into the checkpoint's dict. Sharded ones are saved with their optimizer.
"""

import logging
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch.optim import Optimizer

from ckptd_client.integrations.lightning.strategies import is_sharded
from ckptd_client.state.gradients import named_parameters, set_gradients, watch_steps
from ckptd_client.state.optimizers import parameters_of

log = logging.getLogger("ckptd")

KEY = "ckptd_gradients"

MOST_BYTES = 2 << 30
"""If the gradients of all ranks take more, their mean is kept. Rank 0 has to hold them, and each rank reads them."""

Gradients = dict[str, torch.Tensor]


class Accumulation:
    """Lightning clears gradients only before the next backward pass, so those that are there may have been used."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._waiting: list[Optimizer] = []
        """The optimizers that have not stepped since the last backward pass."""
        self._saved: list[Gradients] = []
        self._restored: list[tuple[torch.Tensor, torch.Tensor]] = []
        """The parameters that got a gradient with their optimizer's state, each with it."""
        if is_sharded(trainer):
            watch_steps()

    def after_backward(self) -> None:
        self._waiting = list(self._trainer.optimizers)

    def before_step(self, optimizer: Optimizer) -> None:
        self._waiting = [each for each in self._waiting if each is not optimizer]

    def is_for_the_save(self) -> bool:
        """Whether the save itself should look for unused gradients. DeepSpeed is asked to step after every batch."""
        trainer = self._trainer
        return is_sharded(trainer) and (bool(self._waiting) or isinstance(trainer.strategy, DeepSpeedStrategy))

    def state(self) -> list[Gradients]:
        """Collective. On rank 0: each rank's unused gradients, or their mean alone, or nothing if there are none."""
        trainer, module = self._trainer, self._trainer.lightning_module
        if is_sharded(trainer):
            return []
        waiting = {id(each) for optimizer in self._waiting for each in parameters_of(optimizer)}
        parameters = named_parameters(module) if waiting else {}
        mine = {name: p.grad.detach() for name, p in parameters.items() if id(p) in waiting and p.grad is not None}
        if trainer.world_size == 1 or not dist.is_initialized():
            return [mine] if mine else []
        held: list[Any] = [None] * trainer.world_size
        dist.all_gather_object(held, list(mine))
        if not (names := list(dict.fromkeys(name for each in held for name in each))):
            return []
        parameters = named_parameters(module)
        if sum(parameters[name].nbytes for name in names) * trainer.world_size > MOST_BYTES:
            return [{name: self._mean(mine.get(name), parameters[name]) for name in names}]
        ranks: list[Gradients] = [{} for _ in held]
        for name in names:  # one at a time, since NCCL takes them through the GPU
            found: list[Any] = [None] * trainer.world_size
            sent = mine[name].cpu().clone() if name in mine else None
            dist.gather_object(sent, found if trainer.is_global_zero else None)
            for gradients, each in zip(ranks, found, strict=True):
                gradients |= {} if each is None else {name: each}
        return ranks

    def _mean(self, gradient: torch.Tensor | None, parameter: torch.Tensor) -> torch.Tensor:
        size = self._trainer.world_size
        if gradient is None:
            gradient = torch.zeros_like(parameter, requires_grad=False)
        share = (gradient.to_dense() / size).contiguous()
        dist.all_reduce(share)
        return share.cpu() if self._trainer.is_global_zero else torch.empty(0)

    def load(self, ranks: list[Gradients]) -> None:
        """DDP is going to average them, so their mean on every rank makes the same step but for rounding."""
        trainer = self._trainer
        if ranks and is_sharded(trainer):
            if trainer.is_global_zero:
                log.warning("ckptd: the resume is not exact: the next step lacks the batches accumulated before it")
            return
        if len(ranks) in (0, trainer.world_size):
            self._saved = ranks[trainer.global_rank :][:1]
            return
        if trainer.is_global_zero:
            log.warning("ckptd: the resume is not exact: each rank gets the mean of the accumulated gradients")
        mean: Gradients = {}
        for gradients in ranks:
            for name, each in gradients.items():
                mean[name] = mean[name] + each / len(ranks) if name in mean else each / len(ranks)
        self._saved = [mean]

    def keep_restored(self) -> None:
        parameters = (each for optimizer in self._trainer.optimizers for each in parameters_of(optimizer))
        self._restored = [(each, each.grad) for each in parameters if each.grad is not None]

    def start(self) -> None:
        """When training starts. Lightning has cleared the gradients just before."""
        if self._saved:
            set_gradients(self._trainer.lightning_module, self._saved.pop())
            self.after_backward()
        if self._restored:
            for parameter, gradient in self._restored:
                parameter.grad = gradient
            self._restored = []
            self.after_backward()
