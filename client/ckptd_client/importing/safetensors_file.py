"""A safetensors file."""

from pathlib import Path

import safetensors
import torch

from ckptd.errors import DamageError, printable
from ckptd_client.importing.origin import Origin, shown


def looks_like_safetensors(data: memoryview) -> bool:
    return bytes(data[5:9]) == b"\0\0\0{"


def read_safetensors(origin: Origin, path: Path) -> dict[str, torch.Tensor]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
            metadata = file.metadata() or {}
    except (safetensors.SafetensorError, RuntimeError, ValueError) as error:
        raise DamageError(f"{shown(path)} is cut short or damaged: {printable(str(error)):.200}") from error
    # Tied weights are stored once, and each other name is a metadata key whose value is the stored name.
    aliases = {name: tensors[kept] for name, kept in sorted(metadata.items()) if kept in tensors and name != "format"}
    return {name: tensor for name, tensor in (tensors | aliases | tensors).items() if not origin.excludes(name)}
