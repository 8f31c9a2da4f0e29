"""From the dict that Lightning makes for a checkpoint, and shows to its hooks, back to the live objects.

A save of those is shared among the ranks, gathers nothing, and copies optimizer state in the background.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, Strategy
from torch import nn
from torch.optim import Optimizer

from ckptd.errors import UnsupportedError
from ckptd_client.convert import lightning_items
from ckptd_client.convert.lightning_items import WRAPPED
from ckptd_client.integrations.common.hooks import wrapped
from ckptd_client.integrations.lightning import strategies
from ckptd_client.state.naming import name_module
from ckptd_client.state.optimizers import state_holder

WEIGHTS, OPTIMIZERS = "state_dict", "optimizer_states"


class Shown:
    """A nest of dicts and lists as it was before the hooks got it. It refers to all that is in it."""

    def __init__(self, value: Any) -> None:
        self.leaves = list(_leaves(value))

    def is_still(self, value: Any) -> bool:
        now = list(_leaves(value))
        return len(now) == len(self.leaves) and all(map(operator.is_, now, self.leaves))


class _Verdict(NamedTuple):
    """Rank 0's, since hooks often act on that rank alone."""

    live: bool
    """Whether the live objects can stand for what the hooks have left."""
    dropped: list[str]
    """The weights to leave out."""
    has_optimizers: bool
    same_optimizers: bool


class Dump:
    """One fit's."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._sharded = trainer, strategies.is_sharded(trainer)
        self._weights: dict[str, Any] = {}
        self._optimizers: list[Shown] = []
        self._keys: list[str] = []
        self._wrapped: dict[str, str] = {}

    @contextlib.contextmanager
    def ungathered(self) -> Iterator[None]:
        """For Lightning to make its dict in."""
        strategy = self._trainer.strategy
        try:
            with (
                wrapped(strategy, "lightning_module_state_dict", self._show_weights),
                wrapped(strategy, "optimizer_state", self._show_optimizer),
            ):
                yield
        finally:
            self._weights, self._optimizers = {}, []

    @contextlib.contextmanager
    def as_state(self, checkpoint: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Collective. As in Lightning, all but the weights and the optimizers are rank 0's."""
        trainer, module = self._trainer, self._trainer.lightning_module
        verdict = trainer.strategy.broadcast(self._judge(checkpoint))
        self._weights, self._optimizers = {}, []
        if not verdict.live:
            yield self._ready_made(checkpoint, verdict)
            return
        # State that anything else refers to cannot be copied in the background.
        checkpoint[WEIGHTS] = {}
        if verdict.has_optimizers:
            checkpoint[OPTIMIZERS] = list(trainer.optimizers)
        else:
            checkpoint.pop(OPTIMIZERS, None)
        state = strategies.live_objects(trainer, optimizers=verdict.has_optimizers)
        if trainer.is_global_zero:
            state["lightning"] = lightning_items.split(checkpoint, nn.Module())["lightning"]
            state["lightning"] |= {WRAPPED: self._wrapped} if self._wrapped else {}

        def drop(_: nn.Module, entries: dict[str, Any], *__: Any) -> None:
            for key in verdict.dropped:
                del entries[key]

        with module.register_state_dict_post_hook(drop) if verdict.dropped else contextlib.nullcontext():  # type: ignore[no-untyped-call]
            yield state

    def _show_weights(self, state_dict: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        with strategies.whole_module(self._trainer) as module:
            weights = module.state_dict() if self._sharded else state_dict()
            if list(weights) != self._keys:
                naming, self._keys = name_module(module, "model"), list(weights)
                self._wrapped = {bare: key for key in weights if (bare := naming.bare(key)) != key}
        self._weights = dict(weights)
        return weights

    def _show_optimizer(self, optimizer_state: Callable[[Optimizer], Any], optimizer: Optimizer) -> Any:
        """Of sharded state, this rank's part."""
        if self._sharded or _is_partitioned(optimizer):
            state = state_holder(optimizer, "the optimizer").state_dict()
        else:
            state = optimizer_state(optimizer)
        self._optimizers.append(Shown(state))
        return state

    def _judge(self, checkpoint: dict[str, Any]) -> _Verdict:
        strategy, module = self._trainer.strategy, self._trainer.lightning_module
        if isinstance(strategy, DeepSpeedStrategy):  # which ignores what the hooks do to both
            without = getattr(strategy, "exclude_frozen_parameters", False)  # since Lightning 2.5
            frozen = (name for name, p in module.named_parameters(remove_duplicate=False) if not p.requires_grad)
            dropped = [name for name in frozen if name in self._weights] if without else []
            return _Verdict(True, dropped, bool(self._optimizers), True)
        weights, states = checkpoint.get(WEIGHTS, {}), checkpoint.get(OPTIMIZERS) or []
        same_weights = all(key in self._weights and self._weights[key] is value for key, value in weights.items())
        same_optimizers = len(states) == len(self._optimizers) and all(map(Shown.is_still, self._optimizers, states))
        live = same_weights and (same_optimizers or not states) and not self._has_copies(checkpoint)
        dropped = [key for key in self._weights if key not in weights]
        if not self._sharded:
            # A live optimizer would store the weights that were dropped. DDP calls an override in its own way.
            kind = type(strategy)
            live = (
                live
                and not dropped
                and type(module).state_dict is nn.Module.state_dict
                and kind.lightning_module_state_dict is Strategy.lightning_module_state_dict
                and kind.optimizer_state is Strategy.optimizer_state
            )
        return _Verdict(live, dropped, bool(states), same_optimizers)

    def _has_copies(self, checkpoint: dict[str, Any]) -> bool:
        """Whether optimizer state is under another key too, where it would be rank 0's own and not a share."""
        rest = _leaves([value for key, value in checkpoint.items() if key not in (WEIGHTS, OPTIMIZERS)])
        tensors = {id(each) for each in rest if isinstance(each, torch.Tensor) and each.ndim}
        return any(id(each) in tensors for shown in self._optimizers for each in shown.leaves) if tensors else False

    def _ready_made(self, checkpoint: dict[str, Any], verdict: _Verdict) -> dict[str, Any]:
        trainer = self._trainer
        partitioned = verdict.has_optimizers and any(map(_is_partitioned, trainer.optimizers))
        if self._sharded or (partitioned and not verdict.same_optimizers):
            raise UnsupportedError(
                f"an on_save_checkpoint hook has replaced, added or moved entries of {WEIGHTS!r} or {OPTIMIZERS!r}, "
                "of which each rank holds only a part here. It may delete weights, or all optimizer states, and add "
                "keys of its own. For other changes, edit the file from ckptd export"
            )
        if partitioned:
            checkpoint[OPTIMIZERS] = [Strategy.optimizer_state(trainer.strategy, each) for each in trainer.optimizers]
        return lightning_items.split(checkpoint, trainer.lightning_module) if trainer.is_global_zero else {}


def _is_partitioned(optimizer: Optimizer) -> bool:
    return state_holder(optimizer, "the optimizer") is not optimizer


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    """With the keys."""
    if depth > 8 or not isinstance(value, dict | list):
        yield value
        return
    for each in [*value, *value.values()] if isinstance(value, dict) else value:
        yield from _leaves(each, depth + 1)
