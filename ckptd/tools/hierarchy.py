"""How tensors are named and cut up as plain Zarr arrays, in `open_zarr` and in an export."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar
from urllib.parse import quote

from ckptd.format import keys
from ckptd.format.boxes import Box, Shape
from ckptd.format.dtypes import DTYPES
from ckptd.format.metadata import Tensor
from ckptd.format.shard import CHUNK, PLAIN, array_document, digest
from ckptd.reading.trees import unused
from ckptd.repository.snapshot import Snapshot

T = TypeVar("T")

_RESERVED = ("", ".", "..", keys.ZARR_JSON, ".zgroup", ".zarray", ".zattrs", ".zmetadata")
_LONGEST_NAME = 200
"""Bytes. A file's name has 255."""


@dataclass
class Group(Generic[T]):
    members: dict[str, "Group[T] | T"] = field(default_factory=dict)


def arrange(arrays: Iterable[tuple[str, T]]) -> Group[T]:
    """Put each array at its path, in which '/' parts the groups. A name that is taken gets a '~'."""
    root = Group[T]()
    for path, array in arrays:
        *folders, name = map(zarr_name, path.split("/"))
        group = root
        for folder in folders:
            while not isinstance(member := group.members.setdefault(folder, Group()), Group):
                folder += "~"
            group = member
        group.members[unused(name, group.members)] = array
    return root


def zarr_name(name: str) -> str:
    """A name that Zarr and a file system take as it is. What they would refuse, change or hide is percent-encoded."""
    if name in _RESERVED:
        return name.replace(".", "%2E") or "%"
    name = re.sub(r"[\\\x00-\x1f\x7f]", lambda match: quote(match[0]), name)
    if len(data := name.encode()) > _LONGEST_NAME:
        return f"{data[: _LONGEST_NAME - 17].decode(errors='ignore')}~{digest(data)[:16]}"
    return name


def chunk_shape(tensor: Tensor) -> Shape:
    """Whole rows where they fit, so that a chunk is one run of stored bytes."""
    room, shape = CHUNK // DTYPES[tensor.dtype].size, []
    for length in reversed(tensor.shape):
        shape.append(max(min(length, room), 1))
        room //= max(length, 1)
    return tuple(reversed(shape))


def chunk_names(tensor: Tensor) -> Iterator[str]:
    grid = (range(-(-length // step)) for length, step in zip(tensor.shape, chunk_shape(tensor), strict=True))
    return (".".join(["c", *map(str, index)]) for index in itertools.product(*grid))


def chunk_box(tensor: Tensor, name: str) -> Box | None:
    """The elements in the chunk of that name, if there is one."""
    shape = chunk_shape(tensor)
    if not re.fullmatch(r"c" + r"\.[0-9]{1,18}" * len(shape), name):
        return None
    start = tuple(int(index) * step for index, step in zip(name.split(".")[1:], shape, strict=True))
    return Box(start, shape).meet(Box.whole(tensor.shape))


def about(snapshot: Snapshot) -> dict[str, object]:
    """The attributes of the root."""
    return {"snapshot": str(snapshot), "step": snapshot.step, "epoch": snapshot.epoch}


def group_metadata(attributes: dict[str, object]) -> dict[str, object]:
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes}


def array_metadata(tensor: Tensor, data_type: str) -> dict[str, object]:
    document = array_document(tensor.shape, data_type, chunk_shape(tensor), PLAIN)
    return document | {"attributes": {"dtype": tensor.dtype}}
