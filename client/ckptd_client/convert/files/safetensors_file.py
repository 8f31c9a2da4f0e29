"""A safetensors file: the header's length, a JSON header, and the tensors end to end.

The library's tensors need a writable mapping, which must fit in memory. Its header reader does not tell where a tensor
lies, and takes a type that is newer than itself for damage.
"""

import math
from pathlib import Path

import msgspec
import torch

from ckptd.errors import DamageError, UnsupportedError, printable
from ckptd.format.shard import Count
from ckptd.tools.export.safetensors_files import TYPES
from ckptd_client.convert.files.arrays import as_bytes, elements_of
from ckptd_client.convert.files.inputs import Inputs, shown
from ckptd_client.runtime.tensors import TORCH_DTYPES

_DTYPES = {kind: TORCH_DTYPES[name] for name, kind in TYPES.items()}


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: list[Count]
    data_offsets: tuple[Count, Count]


def looks_like_safetensors(data: memoryview) -> bool:
    return bytes(data[5:9]) == b"\0\0\0{"


def read_safetensors(inputs: Inputs, path: Path, data: memoryview) -> dict[str, torch.Tensor]:
    damaged = f"{shown(path)} is cut short or damaged"
    start = 8 + int.from_bytes(data[:8], "little")
    try:
        header = msgspec.json.decode(data[8:start], type=dict[str, msgspec.Raw])
        metadata = msgspec.json.decode(header.pop("__metadata__", b"null"), type=dict[str, str] | None) or {}
        entries = {name: msgspec.json.decode(raw, type=_HeaderEntry) for name, raw in header.items()}
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise DamageError(f"{damaged}: {printable(str(error)):.200}") from error
    tensors, body, end = {}, data[start:], 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if (dtype := _DTYPES.get(entry.dtype)) is None:
            kind = printable(entry.dtype)
            raise UnsupportedError(f"{printable(name):.200} in {shown(path)} is {kind:.20}, which is not imported")
        begin, end = end, end + math.prod(entry.shape) * dtype.itemsize
        if entry.data_offsets != (begin, end) or end > len(body) or math.prod(filter(None, entry.shape)) > 2**53:
            raise DamageError(f"{damaged}: {printable(name):.200} does not fit its place")
        tensors[name] = elements_of(as_bytes(body[begin:end]), dtype).view(entry.shape)
    if start + end != len(data):
        raise DamageError(f"{damaged}: it has {len(data)} bytes, and its header says {start + end}")
    # Tied weights are stored once, and each other name is a metadata key whose value is the stored name.
    aliases = {name: tensors[kept] for name, kept in sorted(metadata.items()) if kept in tensors and name != "format"}
    return {name: tensor for name, tensor in (tensors | aliases | tensors).items() if not inputs.excludes(name)}
