"""An optimizer that steps flat buffers, shown as one that steps the parameters which lie in them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import msgspec
import torch
from torch.optim import Optimizer

from ckptd.format.boxes import Box
from ckptd.format.shard import digest
from ckptd_client.runtime import _torch
from ckptd_client.runtime.slices import Slice
from ckptd_client.state.placement import Placement

NUMBERS = ("step", "mu_product", "eta", "mu")
"""State that is one number even for a parameter of one element."""
_BY_BLOCKS = ("bitsandbytes.", "torchao.")
"""Their state has a form that depends on the size of a rank's buffer, so a look at it could mislead some ranks."""


class Member(NamedTuple):
    """A parameter, and where this rank's elements of it lie in a flat buffer."""

    parameter: torch.Tensor
    placement: Placement
    start: int
    stop: int

    def within(self, buffer: torch.Tensor) -> Slice:
        shape = self.parameter.shape
        if buffer.numel() != self.stop - self.start or buffer.shape != shape:
            buffer = (buffer if buffer.ndim == 1 else buffer.view(-1))[self.start : self.stop]
        return Slice(buffer, shape, self.placement)

    def share(self) -> Slice:
        """The same elements of the parameter itself, where that is whole."""
        whole, count = self.parameter.detach(), self.stop - self.start
        begin = self.placement.boxes[0].span(Box.whole(tuple(whole.shape)))[0] if count else 0
        return Slice(whole.view(-1)[begin : begin + count], whole.shape, self.placement, self.parameter.requires_grad)


class Buffer(NamedTuple):
    stepped: torch.Tensor
    """What the real optimizer has in its group."""
    elements: torch.Tensor
    """This rank's elements of that, as a plain tensor."""
    members: list[Member]


class Progress(Protocol):
    """What an engine keeps beside its optimizer."""

    def counters(self) -> dict[str, Any]: ...

    def restore(self, counters: dict[str, Any], step: int) -> None:
        """`counters` are empty for a snapshot of another engine."""

    def is_accumulating(self) -> bool: ...


class FlatOptimizer(Optimizer):
    """It has groups and no state, and takes no step. Parameters that are in no buffer stand for themselves.

    State that cannot be divided among the members, such as blocks of 8 bits, stays as it is: then each buffer is a
    nameless parameter of its rank's own.
    """

    def __init__(
        self,
        inner: Optimizer,
        stepped: Sequence[Sequence[torch.Tensor]],
        buffers: dict[int, Buffer],
        progress: Progress | None = None,
        wrappers: Sequence[object] = (),
    ) -> None:
        """`stepped` has the parameters of each of the groups, and `buffers` go by the `id` of those."""
        self.inner, self.defaults, self.progress, self._stepped = inner, inner.defaults, progress, stepped
        self.stands_for = [inner, *wrappers]
        self.masters: dict[int, torch.Tensor] = {}
        """By a parameter's `id`, for an imported optimizer, which has no engine to show them."""
        self.buffers = {id(each): buffers[id(each)] for group in stepped for each in group if id(each) in buffers}
        self.show(divided=not self.buffers or self._divides())

    def show(self, *, divided: bool) -> None:
        self.divided = divided
        self.whole: dict[int, torch.Tensor] = {}
        """By the `id` of a parameter that is shown with all the state of one of the real optimizer's: that one."""
        self.param_groups = [
            group | {"params": [shown for each in stepped for shown in self._shown(each)]}
            for group, stepped in zip(self.inner.param_groups, self._stepped, strict=True)
        ]

    @property
    def is_sharded(self) -> bool:
        return any(member.placement.is_sharded for each in self.buffers.values() for member in each.members)

    @property
    def layout(self) -> str:
        """A digest of where the parameters lie in the buffers. It is the same on all ranks."""
        buffers = (each.members for each in self.buffers.values())
        places = [[(tuple(each.parameter.shape), each.placement.flat) for each in members] for members in buffers]
        return digest(msgspec.json.encode(places))

    def divided_buffers(self) -> Iterator[tuple[Buffer, dict[str, Any]]]:
        """Each with its group."""
        for group, stepped in zip(self.param_groups, self._stepped, strict=True) if self.divided else ():
            yield from ((self.buffers[id(each)], group) for each in stepped if id(each) in self.buffers)

    def by_parameter(self, owned: dict[int, Any]) -> dict[int, Any]:
        """The real optimizer's state, by the `id` of the parameters that are shown."""
        found = {shown: owned[id(real)] for shown, real in self.whole.items() if id(real) in owned}
        for buffer, _ in self.divided_buffers():
            state = owned.get(id(buffer.stepped)) or {}
            entries = [(name, value, _has_elements(buffer, name, value)) for name, value in state.items()]
            for member in buffer.members if state else ():
                # A number is copied, or the parameters would come back with one counter between them.
                found[id(member.parameter)] = {
                    name: member.within(value) if divides else own_copy(value) for name, value, divides in entries
                }
        return found

    def _shown(self, stepped: torch.Tensor) -> list[torch.Tensor]:
        buffer = self.buffers.get(id(stepped))
        if buffer and self.divided:
            return [member.parameter for member in buffer.members]
        shown = torch.nn.Parameter(buffer.elements, stepped.requires_grad) if buffer else stepped
        self.whole[id(shown)] = stepped
        return [shown]

    def _divides(self) -> bool:
        if not _torch.saves_plainly(self.inner) or type(self.inner).__module__.startswith(_BY_BLOCKS):
            return False
        return all(
            _has_elements(buffer, name, value) or _is_number(value)
            for buffer in self.buffers.values()
            for name, value in self.inner.state.get(buffer.stepped, {}).items()
        )


def own_copy(number: Any) -> Any:
    return number.clone() if isinstance(number, torch.Tensor) else number


def _has_elements(buffer: Buffer, name: str, value: Any) -> bool:
    return type(value) is torch.Tensor and value.shape == buffer.elements.shape and name not in NUMBERS


def _is_number(value: Any) -> bool:
    return value.ndim == 0 if isinstance(value, torch.Tensor) else isinstance(value, int | float | str | None)
