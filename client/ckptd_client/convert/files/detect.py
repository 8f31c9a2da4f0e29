"""Telling what a path holds, by its contents. An index joins several files of weights into one state_dict."""

import json
import re
from pathlib import Path
from typing import Any

import torch

from ckptd.errors import DamageError, UsageError, printable, some
from ckptd_client.convert.files import dcp
from ckptd_client.convert.files.inputs import Inputs, beside, shown
from ckptd_client.convert.files.safetensors_file import looks_like_safetensors, read_safetensors
from ckptd_client.convert.files.torch_file import ZIP, read_torch

DCP_FILES = (dcp.METADATA, ".distcp")
"""Each stands for its folder."""
POINTER = "ckptd.json"
"""What the integrations leave in a framework's folder, in place of the weights."""

_LARGEST_INDEX = 256 << 20
_WEIGHTS = ("model.safetensors", "*.safetensors.index.json", "*.safetensors", "pytorch_model.bin", "*.bin.index.json")
"""What stands for a model's folder, in order of preference. As for transformers, one file goes before an index."""
_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
_OTHER_FORMATS = {
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!": "is compressed; unpack it first",
    rb".{257}ustar": "is a tar archive; unpack it first, or if torch 0.1 wrote it, load it and save it again",
    rb"\s*<(?i:!doctype|html|\?xml|head|error)": "is a web page, as a failed download leaves; fetch it again",
    rb"\x89HDF": "is an HDF5 file",
    rb"GGUF": "is a GGUF file",
    rb"\x93NUMPY": "is a NumPy array",
    rb"\0{64}": "begins with zeros; its save or its download did not finish",
}


def read_checkpoint(inputs: Inputs) -> Any:
    path = inputs.path
    if path.name.endswith(DCP_FILES):
        path = path.parent
    if path.is_dir():
        if dcp.is_dcp(path):
            return dcp.read_dcp(inputs, path)
        path, others = weights_in(path)
        if others:
            inputs.notes.append(f"only {path.name} was imported from the folder, and not {some(others)}")
    elif re.search(r"-[0-9]{5}-of-(?!00001)[0-9]{5}\.", path.name):
        inputs.notes.append(f"{path.name} is one shard of a model; to import them all, give their index or folder")
    return read_file(inputs, path)


def weights_in(folder: Path) -> tuple[Path, list[str]]:
    """With the names of the other checkpoints there."""
    files = sorted(path for path in folder.glob("*") if not path.name.startswith("."))
    found = next(filter(None, ([path for path in files if path.match(pattern)] for pattern in _WEIGHTS)), [])
    others = [path.name for path in files if path.suffix in _CHECKPOINTS and not re.search("-of-[0-9]", path.name)]
    indexes = [path.name for path in files if path.name.endswith(".index.json")]
    if len(found) == 1 and not re.search("-of-(?!00001)[0-9]", found[0].name):
        return found[0], [name for name in others + indexes if name != found[0].name]
    if found and not others and found[0].suffix != ".json":
        raise DamageError(f"{shown(folder)} has shards of a model, but not the index (*.index.json) that lists them")
    if choices := others or [path.name for path in found]:
        raise UsageError(f"{shown(folder)} is a folder of checkpoints; import one at a time: {some(choices, 4)}")
    if saves := sorted(path.name for path in folder.glob("checkpoint-*") if path.is_dir()):
        raise UsageError(f"{shown(folder)} is a folder of checkpoints; import one at a time: {some(saves, 4)}")
    if (folder / POINTER).exists():
        raise only_points(folder)
    raise UsageError(f"{shown(folder)} is a folder with no DCP checkpoint and no safetensors in it")


def only_points(path: Path) -> UsageError:
    return UsageError(f"{shown(path)} only points to a snapshot of ckptd's; copy that with ckptd cp")


def read_file(inputs: Inputs, path: Path, *, index: bool = True, within: str = "") -> Any:
    """`within` is the path of its value in what is imported."""
    data = inputs.map(path)
    head = data[:512].tobytes()
    if looks_like_safetensors(data):
        return read_safetensors(inputs, path, data)
    if re.match(re.escape(ZIP) + rb"|\x80[\x02-\x05]", head):
        return read_torch(inputs, data, shown(path), within)
    for start, verdict in _OTHER_FORMATS.items():
        if re.match(start, head, re.DOTALL):
            raise UsageError(f"{shown(path)} is not a PyTorch checkpoint: it {verdict}")
    if index and len(data) <= _LARGEST_INDEX and (path.suffix.lower() == ".json" or head.lstrip().startswith(b"{")):
        document = json_object(path, data)
        if "ckptd" in document:
            raise only_points(path)
        return _read_sharded(inputs, path, document.get("weight_map"))
    raise UsageError(f"{shown(path)} is not a torch.save or safetensors file; it begins with {head[:16]!r}")


def json_object(path: Path, data: memoryview) -> dict[str, Any]:
    try:
        document = json.loads(data.tobytes())
    except (ValueError, RecursionError) as error:
        raise DamageError(f"{shown(path)} is cut short, or is not valid JSON: {error!s:.200}") from None
    return document if isinstance(document, dict) else {}


def _read_sharded(inputs: Inputs, index: Path, files: Any) -> dict[str, Any]:
    if not (files and isinstance(files, dict) and all(isinstance(name, str) for name in files.values())):
        raise UsageError(f"{shown(index)} is not an index of weights: it has no weight_map from names to files")
    paths = {name: beside(inputs, index, name) for name in dict.fromkeys(files.values())}
    shards = {name: read_file(inputs, path, index=False) for name, path in paths.items()}
    if odd := [name for name, shard in shards.items() if not isinstance(shard, dict)]:
        raise DamageError(f"{shown(index)} names {some(odd)}, which is not a state_dict")
    weights = {}
    for name, file in files.items():
        if not inputs.excludes(name):
            if name not in shards[file]:
                raise DamageError(f"{shown(index)} puts {printable(name):.200} in {printable(file)}, which lacks it")
            weights[name] = shards[file][name]
    holders: dict[str, str] = {}
    for file, shard in shards.items():
        for name, tensor in shard.items():
            first = holders.setdefault(name, file)
            copies = tensor, shards[first][name]
            if first != file and not (all(map(torch.is_tensor, copies)) and torch.equal(*copies)):
                raise DamageError(
                    f"{some([first, file])} both hold {printable(name):.200}, with different values; "
                    f"{shown(index)} may join the files of two models"
                )
    listed = {id(tensor) for tensor in weights.values()}
    unlisted = {name: tensor for shard in shards.values() for name, tensor in shard.items() if name not in weights}
    if strays := [name for name, tensor in unlisted.items() if id(tensor) not in listed]:
        inputs.notes.append(f"imported although the index does not list them: {some(strays)}")
    return weights | unlisted
