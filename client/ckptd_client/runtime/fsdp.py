"""What FSDP2 keeps in private: the gradients that it has yet to reduce."""

import sys
from typing import Any, NamedTuple

import torch

from ckptd_client.runtime._torch import loaded


class Sharded(NamedTuple):
    """FSDP2's record of a parameter, with its group."""

    record: Any
    group: Any

    def unreduced_gradient(self) -> torch.Tensor | None:
        """What a rank has accumulated while `set_requires_gradient_sync` was off."""
        unsharded, waiting = getattr(self.record, "_unsharded_param", None), vars(self.record).get("_ckptd_gradient")
        places = self.record.unsharded_accumulated_grad, waiting if unsharded is None else unsharded.grad
        return next((each for each in places if each is not None), None)

    def is_half_reduced(self) -> bool:
        """Whether a rank has accumulated gradients while `set_requires_all_reduce` was off."""
        return self.group._partial_reduce_output is not None

    def set_unreduced_gradient(self, gradient: torch.Tensor | None) -> None:
        """The newest torch keeps it only on the unsharded parameter, which the first forward pass makes."""
        record, group = self
        group._partial_reduce_output = None
        if "unsharded_accumulated_grad" in vars(record):
            record.unsharded_accumulated_grad, gradient = gradient, None

        def make_unsharded() -> None:
            del record.init_unsharded_param
            record.init_unsharded_param()
            record._unsharded_param.grad = vars(record).pop("_ckptd_gradient")

        if hasattr(record, "_unsharded_param"):
            record._unsharded_param.grad = gradient
        elif gradient is not None or "_ckptd_gradient" in vars(record):
            record._ckptd_gradient, record.init_unsharded_param = gradient, make_unsharded


def sharded_parameters() -> dict[int, Sharded] | None:
    """All of FSDP2's, by `id`. None if they cannot be found."""
    found: dict[int, Sharded] = {}
    if not (kinds := loaded("torch.distributed.fsdp", "FSDPModule")):
        return found
    try:
        for module in list(sys.modules["torch.distributed._composable_state"]._module_state_mapping):
            state = module._get_fsdp_state() if isinstance(module, kinds) else None  # type: ignore[attr-defined]
            groups = state and getattr(state, "_fsdp_param_groups", None)
            for group in filter(None, [state and state._fsdp_param_group] if groups is None else groups):
                for each in group.fsdp_params:
                    _ = each.unsharded_accumulated_grad, each.init_unsharded_param, group._partial_reduce_output
                    found[id(each.sharded_param)] = Sharded(each, group)
    except (AttributeError, KeyError):
        return None
    return found
