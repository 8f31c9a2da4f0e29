"""A plain Zarr v3 group, with one uncompressed array for each tensor under the name that `open_zarr` gives it.

Copying that view with zarr takes 3.5 times as long by arrays, and twice as long by keys (200 MB, local disk). The view
also cannot cast, nor leave out what the ranks disagree on, so it would replace little more than `_blocks`.
"""

import contextlib
import functools
import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from ckptd.errors import UsageError, some
from ckptd.format import keys
from ckptd.format.boxes import Box
from ckptd.format.dtypes import DTYPES
from ckptd.format.floats import WIDER
from ckptd.format.metadata import store_metrics
from ckptd.format.shard import whole_pages
from ckptd.reading import batches
from ckptd.tools import hierarchy
from ckptd.tools.export import blocks
from ckptd.tools.export.blocks import Block, Run
from ckptd.tools.export.output import Output
from ckptd.tools.export.request import Request
from ckptd.tools.export.tensors import Chosen, choose_tensors

_MARK = "exported_by"
_OWN_FILE = re.compile(r"zarr\.json|c(\.[0-9]+)*")


class _Chunk(NamedTuple):
    path: Path
    tensor: Chosen
    span: tuple[int, int]
    nbytes: int
    """With the padding that Zarr wants at an array's edge."""


def write_zarr(request: Request, output: Output) -> None:
    if request.dtype in WIDER:
        raise UsageError(f"Zarr has no {request.dtype}; choose another --dtype, or export safetensors")
    output.claim_folder(_is_export)
    chosen = choose_tensors(request, lambda dtype: WIDER.get(dtype, dtype))
    snapshot = request.catalog.snapshot
    attributes = hierarchy.about(snapshot) | {"metrics": store_metrics(snapshot.metrics), _MARK: "ckptd"}
    root = output.draft / output.target.name
    arrays = dict(_create(hierarchy.arrange((tensor.path, tensor) for tensor in chosen), root, attributes))
    request.begin(sum(tensor.nbytes for tensor in chosen))
    blocks.stream_blocks(request, list(_blocks(arrays)))
    _add_notes(request, {folder.relative_to(root).as_posix(): tensor for folder, tensor in arrays.items()})
    output.publish_folder()


def _is_export(folder: Path) -> bool:
    """Whether a folder holds an earlier export and nothing else."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        files = (name for _, _, names in os.walk(folder) for name in names)
        root = folder / keys.ZARR_JSON
        marked = root.is_file() and json.loads(root.read_bytes())["attributes"][_MARK]
        return marked == "ckptd" and all(map(_OWN_FILE.fullmatch, files)) and _holds_only_ours(folder)
    return False


def _holds_only_ours(folder: Path) -> bool:
    """Arrays that were added later are their user's. Each that an export writes has the attribute `dtype`."""
    nodes = (json.loads(path.read_bytes()) for path in folder.rglob(keys.ZARR_JSON))
    return all(node["node_type"] == "group" or "dtype" in node["attributes"] for node in nodes)


def _create(
    node: hierarchy.Group[Chosen] | Chosen, folder: Path, attributes: dict[str, object]
) -> Iterator[tuple[Path, Chosen]]:
    """Make the folders and their metadata, and give each array's."""
    folder.mkdir()  # fails if the file system takes two names for the same
    if isinstance(node, Chosen):
        metadata = hierarchy.array_metadata(node.source.tensor, DTYPES[node.dtype].zarr)
        yield folder, node
    else:
        metadata = hierarchy.group_metadata(attributes)
        for name, member in node.members.items():
            yield from _create(member, folder / name, {})
    # json's own indenting is done in Python, and would take longer than the write.
    (folder / keys.ZARR_JSON).write_bytes(msgspec.json.format(json.dumps(metadata, allow_nan=False).encode()))


def _blocks(arrays: dict[Path, Chosen]) -> Iterator[Block]:
    chunks = (chunk for folder, tensor in arrays.items() for chunk in _chunks(folder, tensor))
    for batch in batches.pack((chunk, 1, whole_pages(chunk.nbytes)) for chunk in chunks):
        placed = [(chunk, Run(chunk.tensor, *chunk.span, offset)) for chunk, _, _, offset in batch]
        yield Block([run for _, run in placed], functools.partial(_write, placed))


def _chunks(folder: Path, tensor: Chosen) -> Iterator[_Chunk]:
    stored = tensor.source.tensor
    nbytes = math.prod(hierarchy.chunk_shape(stored)) * tensor.width
    for name in hierarchy.chunk_names(stored):
        box = hierarchy.chunk_box(stored, name)
        assert box
        yield _Chunk(folder / name, tensor, box.span(Box.whole(stored.shape)), nbytes)


def _write(placed: list[tuple[_Chunk, Run]], buffer: memoryview) -> None:
    for chunk, run in placed:
        chunk.path.touch(exist_ok=False)
        blocks.write_pages(chunk.path, 0, buffer[run.offset :], run.nbytes)
        if run.nbytes < whole_pages(run.nbytes):
            os.truncate(chunk.path, run.nbytes)
        if run.nbytes < chunk.nbytes:
            os.truncate(chunk.path, chunk.nbytes)  # with zeros


def _add_notes(request: Request, arrays: dict[str, Chosen]) -> None:
    if renamed := [f"{tensor.path} -> {name}" for name, tensor in arrays.items() if name != tensor.path]:
        request.notes.append(f"renamed for Zarr: {some(renamed, 3)}")
    dtypes = {request.dtype_for(tensor.path, tensor.source.tensor.dtype) for tensor in arrays.values()}
    for dtype in sorted(dtypes):
        if dtype in WIDER:
            request.notes.append(f"Zarr has no {dtype}, so those arrays are {WIDER[dtype]}, with the same values")
        elif DTYPES[dtype].zarr != dtype:
            request.notes.append(f"Zarr has no {dtype}, so those arrays hold its bits as {DTYPES[dtype].zarr}")
