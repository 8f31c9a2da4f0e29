"""Matching an engine's optimizer: each parameter's saved state goes straight to its place in a flat buffer."""

from typing import Any

import torch
from torch.optim import Optimizer

from ckptd.errors import printable, some
from ckptd.format.values import tag_of
from ckptd.reading.catalog import Held
from ckptd.system.pages import SMALLEST
from ckptd_client.restore.match.findings import Match
from ckptd_client.restore.match.saved_optimizer import SavedOptimizer
from ckptd_client.restore.match.state_devices import counts_on_device
from ckptd_client.runtime import _torch
from ckptd_client.runtime.slices import Slice
from ckptd_client.runtime.tensors import TORCH_DTYPES
from ckptd_client.state import gradients
from ckptd_client.state.flat import NUMBERS, Buffer, FlatOptimizer, Member
from ckptd_client.state.items import LiveItem
from ckptd_client.state.optimizers import parameters_of


def follow_saved_form(match: Match, restored: list[LiveItem]) -> None:
    """Buffers that were saved as they were come back so. They are then the master weights too."""
    catalog, masters = match.filler.catalog, dict(match.shown.masters)
    for item in restored:
        flat = item.value
        if isinstance(flat, FlatOptimizer) and flat.buffers and item.name in catalog.items:
            fits = catalog.rank is not None or not flat.is_sharded
            if (saved := SavedOptimizer(catalog, item.name)).undivided:
                flat.show(divided=False)
                parameters = [member.parameter for buffer in flat.buffers.values() for member in buffer.members]
                for parameter in parameters:
                    masters.pop(id(parameter), None)
                # Engines order the same number of elements differently. Earlier releases took only ZeRO-1 and 2.
                fits &= saved.layout == flat.layout if saved.layout else Slice not in map(type, parameters)
            if not (flat.divided or fits):
                match.problem(
                    f"the state of {item.name}, a {type(flat.inner).__name__}, cannot be divided among the parameters "
                    "in the engine's flat buffers, so it resumes only on the layout that saved it; exclude it"
                )
    match.filler.masters = masters


def match_engine(match: Match, item: LiveItem, saved: SavedOptimizer) -> None:
    flat, step = item.value, match.filler.catalog.snapshot.step
    counters = match.filler.build(saved.counters._replace(replicated=True)) if saved.counters else {}
    if saved.gradients or saved.unreduced:
        match.note(
            f"the resume is not exact: {item.name} was saved between the micro-batches of a step, with gradients that "
            "an engine's flat buffers do not take, so the next step lacks those micro-batches"
        )
    if flat.progress and flat.progress.is_accumulating():
        match.note(f"the engine of {item.name} is between the micro-batches of a step, and keeps their gradients")

    def install() -> None:
        if flat.progress:
            flat.progress.restore(counters, step)
        elif gradients.unused(parameters_of(flat.inner)):
            flat.inner.zero_grad()
        gradients.note_restored(flat.inner)

    match.changes.append((item.name, install))


class BufferState:
    """The state of one buffer, which its members' states make up."""

    def __init__(
        self,
        match: Match,
        saved: SavedOptimizer,
        keys: dict[int, str],
        optimizer: Optimizer,
        buffer: Buffer,
        group: dict[str, Any],
    ) -> None:
        self._match, self._optimizer, self._buffer, self._group = match, optimizer, buffer, group
        self._live = optimizer.state.get(buffer.stepped, {})
        kind = type(optimizer)
        self._keeps_dtypes = saved.type == f"{kind.__module__}.{kind.__name__}" and not _torch.is_stock(optimizer)
        self._matched = {keys[id(each.parameter)]: each for each in buffer.members if id(each.parameter) in keys}
        self._elements: dict[str, tuple[torch.Tensor, list[Member]]] = {}
        """Each with the members that fill it."""
        self._numbers: dict[str, dict[str, Any]] = {}
        """By the members' keys."""
        for key, member in self._matched.items():
            for name, held in saved.state[key].entries().items() if key in saved.state else ():
                self._add(key, member, name, held)

    def finish(self, state: dict[Any, Any]) -> None:
        """Put it in the optimizer's new state, once the reads are done."""
        if not self._matched:
            return
        matched = set(map(id, self._matched.values()))
        unmatched = [each for each in self._buffer.members if id(each) not in matched]
        made = dict(self._live) if unmatched else {}
        for name, (tensor, filled) in self._elements.items():
            _clear_around(tensor, filled + unmatched if tensor is self._live.get(name) else filled)
            made[name] = tensor
        made |= {name: self._number(name, values) for name, values in self._numbers.items()}
        # FSDP1 gives no gradient, and so no state, to a parameter of which this rank has nothing.
        if made and self._buffer.elements.numel():
            state[self._buffer.stepped] = made
        else:
            state.pop(self._buffer.stepped, None)

    def _add(self, key: str, member: Member, name: str, held: Held) -> None:
        filler, shape = self._match.filler, tuple(member.parameter.shape)
        node, holders = filler.catalog.pick(held)
        source = filler.catalog.source(node[1], holders, member.placement.group) if tag_of(node) == "tensor" else None
        if source and source.tensor.shape == shape and name not in NUMBERS:
            if name not in self._elements:
                self._elements[name] = self._room(name, TORCH_DTYPES[source.tensor.dtype]), []
            filler.fill(source, member.within(self._elements[name][0]), held.path)
            self._elements[name][1].append(member)
        elif source and not source.tensor.shape:
            self._numbers.setdefault(name, {})[key] = filler.new(source, torch.device("cpu"))
        elif isinstance(node, int | float | str | None):
            self._numbers.setdefault(name, {})[key] = node
        else:
            self._match.problem(
                f"{printable(held.path)} is neither one number nor a tensor of its parameter's shape {shape}, so it "
                "has no place in the engine's flat buffers"
            )

    def _room(self, name: str, saved: torch.dtype) -> torch.Tensor:
        elements, old = self._buffer.elements, self._live.get(name)
        dtype = saved if self._keeps_dtypes or not saved.is_floating_point else elements.dtype
        if type(old) is torch.Tensor and (old.shape, old.dtype) == (elements.shape, dtype):
            return old
        new = torch.empty_like(elements, dtype=dtype)
        if new.nbytes >= SMALLEST and new.is_cpu:
            self._match.filler.reading.fresh.add(new.data_ptr(), new.nbytes)
        return new

    def _number(self, name: str, values: dict[str, Any]) -> Any:
        plain = {key: each.item() if isinstance(each, torch.Tensor) else each for key, each in values.items()}
        chosen = max(plain, key=plain.__getitem__) if name == "step" else next(iter(plain))
        if behind := [key for key in self._matched if plain.get(key) != plain[chosen]]:
            self._match.note(
                f"the resume is not exact: {some(behind, 3)} had another {printable(name)} than {printable(chosen)}, "
                "and the engine keeps one for them all"
            )
        value, device = values[chosen], self._buffer.elements.device
        if name == "step" and _torch.is_stock(self._optimizer) and not isinstance(value, torch.Tensor):
            value = torch.tensor(float(value), device="cpu")
        if isinstance(value, torch.Tensor):
            value = value.clone()
            on_device = counts_on_device(self._optimizer, self._group, "cpu", self._live.get(name))
            return value.to(device) if on_device else value
        return value


def _clear_around(tensor: torch.Tensor, members: list[Member]) -> None:
    """Padding, and the members that had no state, begin at zero."""
    done = 0
    for start, stop in [*sorted((each.start, each.stop) for each in members), (tensor.numel(), 0)]:
        if start > done:
            (tensor.view(-1)[done:start] if start - done < tensor.numel() else tensor).zero_()
        done = max(done, stop)
