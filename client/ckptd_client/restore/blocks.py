"""Which elements of a subclass's inner tensors stand for a box of it, so that it can be cut and joined as it is."""

import math
from collections.abc import Collection

from ckptd.format.boxes import Box, Shape
from ckptd.format.values import Node, tag_of
from ckptd_client.state.adapters import torchao


class MisfitError(Exception):
    """Why saved shards cannot make the box that is wanted."""


def spanned(inner: Shape, outer: Shape) -> set[int]:
    """The dimensions along which one element of an inner tensor stands for several, and for all that the outer has."""
    dims = range(-min(len(inner), len(outer)), 0)
    return {len(outer) + dim for dim in dims if inner[dim] == 1 < outer[dim]}


def unknown_contexts(node: Node) -> list[Node]:
    """Those of a subclass and of the subclasses in it, of which only their class knows what they say of a shard."""
    if tag_of(node) != "subclass":
        return []
    inner = [context for each in node[1].values() for context in unknown_contexts(each)]
    return inner if torchao.is_known(node[2]) else [node[4], *inner]


def mentions(context: Node, shape: Shape) -> bool:
    if tag_of(context) in ("list", "tuple") and tuple(context[1:]) == shape:
        return True
    children = context.values() if type(context) is dict else context if type(context) is list else ()
    return any(mentions(each, shape) for each in children)


def inner_boxes(
    kind: str, name: str, inner: Shape, saved: Box, wanted: Box, shared: Collection[int]
) -> tuple[Box, Box]:
    """An inner tensor of the shape `inner` belongs to the shard `saved`. This gives its box, and that of the one for
    `wanted`, in the inner tensor that the whole would have. Shards that have the same box of that must agree on it.

    `shared` are the dimensions that it is known to span, which a shard of one row or column would not show.
    """
    if is_flat := torchao.is_flat(kind, name):
        if (saved.start[1:], saved.shape[1:]) != (wanted.start[1:], wanted.shape[1:]):
            raise MisfitError("its blocks run along the rows of each shard, so it can be cut only between rows")
        row = math.prod(saved.shape[1:])
        saved, wanted = (Box((box.start[0] * row,), (box.size,)) for box in (saved, wanted))
    elif torchao.is_table(kind, name) or (math.prod(inner) == 1 and len(inner) != len(saved.shape)):
        return Box.whole(inner), Box.whole(inner)
    elif len(inner) != len(saved.shape) and not (torchao.is_tiled(kind) and len(inner) < len(saved.shape)):
        raise MisfitError(f"only its class knows how its {name} is divided")
    known, found = is_flat or torchao.is_tiled(kind), []
    for dim, count in enumerate(inner, len(saved.shape) - len(inner)):
        spans = [(box.start[dim], box.shape[dim]) for box in (saved, wanted)]
        block, rest = divmod(saved.shape[dim], count) if count else (0, 1)
        if spans[0] == spans[1]:
            found.append([(spans[0][0], count)] * 2)
        elif count == 1 and dim in shared and not is_flat:
            found.append([(0, 1)] * 2)
        elif rest or (block > 1 and not known):
            raise MisfitError(f"only its class knows how its {name} is divided")
        elif any(edge % block for span in spans for edge in span):
            raise MisfitError(f"its blocks of {block} elements do not line up with the shards")
        else:
            found.append([(start // block, length // block) for start, length in spans])
    there, here = (
        Box(tuple(each[side][0] for each in found), tuple(each[side][1] for each in found)) for side in (0, 1)
    )
    return there, here
