"""A safetensors file."""

import math
from pathlib import Path

import safetensors
import torch

from ckptd.errors import DamageError, UnsupportedError, printable
from ckptd.export.safetensors_files import TYPES
from ckptd_client.importing.arrays import as_bytes, elements_of
from ckptd_client.importing.origin import Origin, shown
from ckptd_client.tensors import TORCH_DTYPES

_DTYPES = {kind: TORCH_DTYPES[name] for name, kind in TYPES.items()}


def looks_like_safetensors(data: memoryview) -> bool:
    return bytes(data[5:9]) == b"\0\0\0{"


def read_safetensors(origin: Origin, path: Path, data: memoryview) -> dict[str, torch.Tensor]:
    """The library checks the header. Its own tensors would need a writable mapping, which must fit in memory."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            kinds = {name: (each.get_dtype(), each.get_shape()) for name, each in slices.items()}
            metadata = file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise DamageError(f"{shown(path)} is cut short or damaged: {printable(str(error)):.200}") from error
    tensors, rest = {}, data[8 + int.from_bytes(data[:8], "little") :]
    for name, (kind, shape) in kinds.items():  # they lie end to end
        if kind not in _DTYPES:
            raise UnsupportedError(f"{printable(name):.200} in {shown(path)} is {kind}, which is not imported")
        size = math.prod(shape) * _DTYPES[kind].itemsize
        tensors[name], rest = elements_of(as_bytes(rest[:size]), _DTYPES[kind]).view(shape), rest[size:]
    # Tied weights are stored once, and each other name is a metadata key whose value is the stored name.
    aliases = {name: tensors[kept] for name, kept in sorted(metadata.items()) if kept in tensors and name != "format"}
    return {name: tensor for name, tensor in (tensors | aliases | tensors).items() if not origin.excludes(name)}
