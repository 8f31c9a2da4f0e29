"""Which of an optimizer's tensors may be copied after `save` has returned, and what keeps the others in the call.

Reference counts must show that one Python object is the only way to a tensor's memory. If `optimizer.state` is the only
way to that object, a gate guards it. Otherwise it is borrowed, by `runtime/loans.py`.
"""

import enum
import gc
import logging
import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
import torch
from torch.optim import Optimizer

from ckptd.errors import printable
from ckptd.system.units import format_size
from ckptd_client.runtime import _torch, loans, owners
from ckptd_client.runtime.subclasses import inner_names
from ckptd_client.runtime.trials import sample_tensor
from ckptd_client.save.gate import is_in_full_graph, pass_gates
from ckptd_client.state.optimizers import groups_of, is_replayable

log = logging.getLogger("ckptd")

SMALLEST = 64 << 10
"""Bytes below which copying a tensor costs less than checking it."""
_NOTEWORTHY = 64 << 20
_WARMING_SAVES = 2
"""These may lack room only because their slots are still being allocated."""
_DEEPEST = 8


class Way(enum.Enum):
    GATE = enum.auto()
    LOAN = enum.auto()


class Obstacle(enum.Enum):
    """Each with its cause and its remedy."""

    ALIASED = (
        "its memory can be reached in another way, such as a view, a detach(), a NumPy array, a compiled graph or "
        "another process. Drop those before saving, or clone() the tensors"
    )
    SHARED = "something else refers to its tensors, such as a state_dict() that has been kept. Drop that before saving"
    COPIED = (
        "it is not among the tensors of `optimizer.state[parameter]`. "
        "Keep it there, in dicts or lists, and have state_dict() return no copies"
    )
    READY_MADE = "it is a ready-made state_dict. Put the optimizer itself in the state"
    WRAPPER = "it is a wrapper that has no `state` or step hooks of its own. Save the optimizer inside it"
    REPLAYABLE = (
        "a CUDA graph may replay its step, which cannot be made to wait. "
        "If none does, use one of torch's optimizers with capturable=False"
    )
    FULL_GRAPH = "it is used by code that is compiled with fullgraph=True, which cannot wait. Compile it without that"
    DIFFERENTIABLE = "its step is differentiable, so autograd holds its state. Turn that off if you can"
    UNCOUNTED = "this build of torch cannot count a tensor's owners. Use torch 2.8 or later"
    NO_ROOM = "the daemon's memory had no room for it yet. Raise CKPTD_BUDGET, or save less often"


Verdicts = dict[int, Way | Obstacle]
"""By the `id` of a plain tensor."""


class Span(NamedTuple):
    """The leaves of an optimizer's state."""

    item: str
    optimizer: Optimizer
    leaves: range
    verdicts: Verdicts | Obstacle | None
    """Taken before the walk, if the leaves are views that it has made."""


class Deferrable(msgspec.Struct):
    leaves: set[int] = set()
    """Those that no use of the state can change once `gated` have their gates, and `borrowed` are on loan."""
    borrowed: set[int] = set()
    gated: list[Optimizer] = []
    kept: Counter[tuple[str, Obstacle]] = msgspec.field(default_factory=Counter)
    """The bytes of the large ones that cannot be deferred, by item and obstacle."""

    def add(self, span: Span, tensors: list[torch.Tensor]) -> None:
        """After the walk, since any `state_dict` may have kept references. Only `tensors` may be left of its own."""
        verdicts = _survey_without_garbage(span, tensors) if span.verdicts is None else span.verdicts
        if not verdicts and _torch.saves_plainly(span.optimizer):  # they are all small
            return
        before, own = len(self.leaves), tensors[span.leaves.start : span.leaves.stop]
        known, otherwise = (Verdicts(), verdicts) if isinstance(verdicts, Obstacle) else (verdicts, Obstacle.COPIED)
        wholes = own if span.verdicts is None else map(_torch.viewed, own)
        for index, verdict in zip(span.leaves, map(known.get, map(id, wholes)), strict=True):
            if type(verdict) is Way:
                self.leaves.add(index)
                if verdict is Way.LOAN:
                    self.borrowed.add(index)
            elif (nbytes := tensors[index].nbytes) >= SMALLEST:
                self.kept[span.item, verdict if isinstance(verdict, Obstacle) else otherwise] += nbytes
        self.gated += [span.optimizer] * (len(self.leaves) > before)


def cannot_wait(optimizer: Optimizer) -> Obstacle | None:
    if is_in_full_graph(optimizer):
        return Obstacle.FULL_GRAPH
    return Obstacle.REPLAYABLE if is_replayable(optimizer) else None


def survey(optimizer: Optimizer, ours: int) -> Verdicts | Obstacle:
    """For its large state tensors, to each of which the caller holds `ours` references."""
    if not (_torch.runs_hooks(optimizer) and "state" in vars(optimizer)) or hasattr(type(optimizer), "state"):
        return Obstacle.WRAPPER
    pass_gates(optimizer)
    if not isinstance(optimizer.state, dict):
        return Obstacle.WRAPPER
    if any(group.get("differentiable") for group in groups_of(optimizer)):
        return Obstacle.DIFFERENTIABLE
    if obstacle := cannot_wait(optimizer):
        return obstacle
    private, state, verdicts = owners.is_unshared(vars(optimizer), "state"), optimizer.state, Verdicts()
    for parameter in state:
        # Its state may have twice its precision.
        if isinstance(parameter, torch.Tensor) and 2 * parameter.numel() * parameter.element_size() >= SMALLEST:
            _visit(state, parameter, private, ours, verdicts)
    return verdicts


_collected_in_vain = weakref.WeakSet[Optimizer]()


def _survey_without_garbage(span: Span, tensors: list[torch.Tensor]) -> Verdicts | Obstacle:
    """Compiling a step leaves cycles that refer to its storages, and Python may take hours to collect those."""
    verdicts = survey(span.optimizer, ours=1)
    if isinstance(verdicts, Obstacle) or Obstacle.ALIASED not in verdicts.values():
        return verdicts
    if span.optimizer in _collected_in_vain or sum(tensors[index].nbytes for index in span.leaves) < _NOTEWORTHY:
        return verdicts
    gc.collect()
    if (again := survey(span.optimizer, ours=1)) == verdicts:
        _collected_in_vain.add(span.optimizer)
    return again


def _visit(container: Any, key: Any, private: bool, ours: int, verdicts: Verdicts, depth: int = 0) -> None:
    """`private`: whether the gate is the only way to `container`. No variable may hold what is being counted."""
    if type(container[key]) is torch.Tensor:
        if container[key].numel() * container[key].element_size() >= SMALLEST:
            private = private and owners.is_unshared(container, key, ours)
            verdicts[id(container[key])] = _judge(container[key], private)
        return
    private, value = private and owners.is_unshared(container, key), container[key]
    if type(value) is dict:
        keys: Iterable[Any] = value
    elif type(value) in (list, tuple):
        keys = range(len(value))
    elif keys := inner_names(value):
        private, value = private and owners.is_alone(value), owners.Attributes(value)
    for inner in keys if depth < _DEEPEST else ():
        _visit(value, inner, private, ours, verdicts, depth + 1)


def _judge(tensor: torch.Tensor, private: bool) -> Way | Obstacle:
    if not owners.is_alone(tensor):
        return Obstacle.ALIASED
    return Way.GATE if private else Way.LOAN if loans.can_lend(tensor) else Obstacle.SHARED


class Notes:
    """Says once what has kept much of a state in the call."""

    def __init__(self) -> None:
        self._said: set[Obstacle] = set()
        self._short_of_room = 0

    def tell(self, kept: Counter[tuple[str, Obstacle]], without_room: int) -> None:
        """After each save. `kept` has the bytes, by item and obstacle."""
        self._short_of_room = self._short_of_room + 1 if without_room else 0
        if self._short_of_room > _WARMING_SAVES:
            kept = kept + Counter({("the state", Obstacle.NO_ROOM): without_room})
        for (item, obstacle), nbytes in kept.items():
            if nbytes >= _NOTEWORTHY and obstacle not in self._said:
                self._said.add(obstacle)
                uncounted = obstacle is Obstacle.ALIASED and not owners.is_alone(sample_tensor())
                log.warning(
                    "ckptd: training waited while %s of %s was copied, which a save can leave to the background. "
                    "This one could not, since %s",
                    format_size(nbytes),
                    printable(item),
                    (Obstacle.UNCOUNTED if uncounted else obstacle).value,
                )
