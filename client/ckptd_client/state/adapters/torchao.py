"""How torchao's tensors lie in their inner ones. It goes by the names of classes, so it works without torchao."""

import math
from typing import Any

from ckptd.format.boxes import Shape
from ckptd.format.values import Node

_FLAT = {
    "OptimState8bit": ("scale",),
    "OptimState4bit": ("scale", "codes"),
    "OptimStateFp8": ("scale",),
    "NF4Tensor": ("quantized_data", "quantized_scalers", "quantization_factor"),
}
_TILED = ("Int8Tensor", "Float8Tensor", "IntxUnpackedToInt8Tensor")


def quantizes_state(optimizer: Any) -> bool:
    """Such a one decides for each shard whether to quantize its state, so no rank knows what the others hold."""
    ours = any(each.__module__.startswith("torchao.optim.") for each in type(optimizer).__mro__)
    return ours and getattr(optimizer, "block_size", math.inf) != math.inf


def is_flat(kind: str, inner: str) -> bool:
    """Whether each element of an inner tensor stands for a run of the outer one's row-major elements."""
    return inner in _FLAT.get(_own(kind), ())


def is_table(kind: str, inner: str) -> bool:
    """Whether every shard has all of an inner tensor."""
    return _own(kind) in _FLAT and inner in ("qmap", "nf4")


def is_tiled(kind: str) -> bool:
    """Whether each element of its inner tensors stands for a box of the outer one."""
    return _own(kind) in _TILED


def is_known(kind: str) -> bool:
    """Whether `context_for` knows all that its context says of a shard."""
    return _own(kind) in (*_FLAT, *_TILED)


def context_for(kind: str, context: Node, shape: Shape, inner: dict[str, Shape]) -> Node:
    """The tree of a shard's context, for another shard of this shape and with inner tensors of these."""
    size = ["torch.Size", ["list", *shape]]
    if _own(kind) == "OptimState4bit":
        return [*context[:2], size, *context[3:]]
    if _own(kind) == "NF4Tensor":  # whose count of blocks is that of the whole, also in a shard
        tag, fields, name = context["tensor_meta"]
        return context | {"tensor_meta": [tag, fields | {"original_shape": size}, name]}
    if is_tiled(kind) and len(inner["scale"]) == len(shape):
        blocks = (length // count for length, count in zip(shape, inner["scale"], strict=True))
        return context | {"block_size": [context["block_size"][0], *blocks]}
    return context


def _own(kind: str) -> str:
    module, _, name = kind.partition(":")
    return name if module.partition(".")[0] == "torchao" else ""
