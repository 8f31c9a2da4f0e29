"""A stand-in for a tensor of which this rank holds some elements, in memory that belongs to an engine."""

from typing import TYPE_CHECKING, Any, Self

import torch

from ckptd.errors import UnsupportedError
from ckptd.format.boxes import Box

if TYPE_CHECKING:
    from ckptd_client.state.placement import Placement


class Slice(torch.Tensor):
    """It has the whole tensor's shape, as a DTensor does. A module's hooks can detach it and copy into it."""

    local: torch.Tensor
    """Its boxes, end to end."""
    placement: "Placement"
    identity: object

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, local: torch.Tensor, shape: tuple[int, ...], placement: "Placement", learns: bool = False) -> Self:
        self = torch.Tensor._make_wrapper_subclass(
            cls, shape, dtype=local.dtype, device=local.device, requires_grad=learns
        )
        self.local, self.placement, self.identity = local, placement, object()
        return self

    def as_parameter(self) -> Self:
        self._is_param = True  # what `isinstance` looks for
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Slice({tuple(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        self = args[0]
        if function is torch.ops.aten.detach.default:
            alias = cls(self.local, self.shape, self.placement)
            alias.identity = self.identity
            return alias
        if function is torch.ops.aten.copy_.default and type(self) is cls:
            if type(source := args[1]) is not cls:
                whole = Box.whole(tuple(self.shape))
                for box, part in self.placement.parts(self.local):
                    part.copy_(source.expand(self.shape)[box.slices(whole)])
                return self
            if source.placement.boxes == self.placement.boxes:
                self.local.copy_(source.local)
                return self
        raise UnsupportedError(
            f"a state_dict hook or a loader of the model computes {function} with a weight, of which each rank holds "
            "only a slice under FSDP1 and ZeRO-3"
        )
