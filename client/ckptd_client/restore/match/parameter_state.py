"""Where each tensor of a parameter's saved state goes: its device, its dtype and its layout."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ckptd.errors import printable
from ckptd.reading.catalog import NOBODY, Source
from ckptd_client.restore.match.findings import Match
from ckptd_client.restore.match.saved_optimizer import SavedOptimizer
from ckptd_client.restore.match.state_devices import counts_on_device, stays_on_host
from ckptd_client.runtime import _torch
from ckptd_client.runtime.subclasses import is_flattened

_CPU = torch.device("cpu")


class GroupState:
    """Builds the state of one group's parameters, in turn. What holds for them all is found once."""

    def __init__(self, match: Match, saved: SavedOptimizer, holder: Optimizer, group: dict[str, Any]) -> None:
        self._match, self._filler, self._saved, self._holder, self._group = match, match.filler, saved, holder, group
        self._stock = _torch.is_stock(holder)
        self._foreign = self._stock and saved.type and not saved.type.startswith("torch.optim.")
        # Fused steps count only in float32.
        self._counts_in = torch.float32 if group.get("fused") else None

    def of(self, key: str, parameter: torch.Tensor, live: Any) -> Any:
        match, filler, saved, held = self._match, self._filler, self._saved, self._saved.state[key]
        sharers = filler.sharers_of(parameter, key) or match.sharers.get(id(parameter), NOBODY)
        node, _ = filler.catalog.pick(held)
        step = node.get("step") if type(node) is dict else None
        self._counter = step[1] if type(step) is list and len(step) > 1 else None
        self._key, self._parameter, self._device, self._sharers = key, parameter, parameter.device, sharers
        is_unknown = nn.parameter.is_lazy(parameter) or id(parameter) in match.resized
        self._shape = None if is_unknown else tuple(parameter.shape)
        self._cast_from = match.cast_from.get(id(parameter)) if self._stock else None
        # A custom optimizer may keep plain tensors for its own shard, as 8-bit ones do.
        self._same_shard = not self._stock and filler.has_same_shard(key, parameter)
        apart = saved.apart and held.has(filler.catalog.rank) and not _torch.is_dtensor(parameter)
        state = filler.build(held, live, self._place, NOBODY if self._same_shard or apart else sharers, parameter)
        foreign = self._foreign and not is_flattened(parameter)
        if foreign and type(state) is dict and any(map(is_flattened, state.values())):
            match.problem(
                f"{printable(held.path)} was quantized by {printable(saved.type)}, "
                f"so {type(self._holder).__name__} cannot step it"
            )
        return state

    def _place(self, source: Source, old: Any) -> torch.Tensor:
        tensor, parameter, device, shape = source.tensor, self._parameter, self._device, self._shape
        stored, like = tensor.shape, None
        dtype = parameter.dtype if tensor.dtype == self._cast_from and (stored or not shape) else None
        if not stored and source.name == self._counter:
            device = device if counts_on_device(self._holder, self._group, tensor.device, old) else _CPU
            dtype = self._counts_in
        elif not stored and tensor.device == "cpu" and stays_on_host(self._holder, self._group, source.name):
            device, dtype = _CPU, None
        elif self._same_shard and len(self._filler.catalog.group(source)) < len(self._sharers):
            dtype = None
        elif stored == shape:
            # A stock step needs its state laid out as the parameter is now. A custom one may have its own ideas.
            if self._stock or _torch.is_dtensor(parameter) or self._was_like_parameter(source):
                like = parameter
        else:
            self._check_broadcasts(source)
            if stored and _torch.is_dtensor(parameter):
                old, like = old if _torch.is_dtensor(old) else None, _torch.replicated_beside(parameter, stored)
        if old is not None and isinstance(old, torch.Tensor) and old.device == device and dtype in (None, old.dtype):
            strides = None if like is None else () if like.is_contiguous() else like.stride()
            if self._filler.reuse(source, old, strides):
                return old
        return self._filler.new(source, device, like, dtype)

    def _check_broadcasts(self, source: Source) -> None:
        """The state of a stock optimizer goes with its parameter's elements, but for that of LBFGS."""
        stored, shape = source.tensor.shape, self._shape
        if shape is None or not stored or not self._stock or isinstance(self._holder, torch.optim.LBFGS):
            return
        if len(stored) != len(shape) or not all(a in (b, 1) for a, b in zip(stored, shape, strict=True)):
            self._match.problem(
                f"{printable(source.name)} was saved with shape {stored}, but its parameter has {shape}"
            )

    def _was_like_parameter(self, source: Source) -> bool:
        parameter = self._filler.catalog.layout(source.rank).tensors.get(self._key)
        return not source.tensor.base and source.tensor.strides == (parameter.strides if parameter else ())
