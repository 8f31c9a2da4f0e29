"""Which tensors make a snapshot unhealthy by holding a NaN: weights, however they arrive, and optimizer state.

Any other may hold one for good reasons, as a loss or a padded table does, and a false alarm would cost the snapshot.
"""

import re
from collections.abc import Collection, Sequence

import torch

from ckptd.format.metadata import Health
from ckptd_client.runtime import _torch
from ckptd_client.save.walk.leaves import FROZEN, OPTIMIZER, TRAINABLE, VALUE, Leaf
from ckptd_client.state import gradients
from ckptd_client.state.optimizers import parameters_of

_LEARNED = re.compile(r"[/.](weight|bias)$|/(base_optimizer_state|state)/[0-9]+/[^/]+$")
_STATISTIC = re.compile(r"[/.](running_mean|running_var|_extra_state)$")
_WEIGHTS = re.compile(r"(^|[/_])(ema|model|params|parameters|state_dict|weights)$")


def health_of(leaves: Sequence[Leaf], tensors: Sequence[torch.Tensor], state_dicts: Collection[str]) -> list[Health]:
    """`state_dicts` are the paths of the values that a module's `state_dict` has made."""
    found: list[Health] = [
        "vital" if leaf.purpose in (TRAINABLE, OPTIMIZER) else "watched" if leaf.purpose == FROZEN else None
        for leaf in leaves
    ]
    values = [i for i, leaf in enumerate(leaves) if leaf.purpose == VALUE and _can_be_nan(leaf.dtype)]
    if not values:
        return found
    optimizers = gradients.known_optimizers()
    stepped = {_torch.local_tensor(each).data_ptr() for one in optimizers for each in _dense(parameters_of(one))} - {0}
    for index in values:
        if _LEARNED.search(leaves[index].name) or tensors[index].data_ptr() in stepped:
            found[index] = "vital"
    # Nothing tells the other entries of a ready-made state_dict from its buffers, unless its weights are marked.
    holders = {_parent(leaves[index]) for index in values if found[index]}.union(state_dicts)
    marked = {_parent(leaf) for leaf in leaves if leaf.purpose == TRAINABLE}
    for index in values:
        leaf, parent = leaves[index], _parent(leaves[index])
        is_weights = parent not in marked and (parent in holders or _WEIGHTS.search(parent or leaf.name))
        if is_weights and leaf.shape and not (found[index] or _STATISTIC.search(leaf.name)):
            found[index] = "watched"
    return found


def _can_be_nan(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _dense(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    return [each for each in parameters if each.layout is torch.strided and not torch.nn.parameter.is_lazy(each)]


def _parent(leaf: Leaf) -> str:
    return leaf.name.rpartition("/")[0]
