"""The folder that `save_pretrained` would have written, from what the snapshot says of it."""

import json
import math
import posixpath
import re
from collections.abc import Iterable
from typing import Any

from ckptd.errors import DamageError, UsageError, printable, some
from ckptd.format import pretrained
from ckptd.format.decoder import blaming
from ckptd.format.meshes import lowest, rank_set
from ckptd.format.metadata import parse
from ckptd.format.pretrained import Pretrained, Weight
from ckptd.reading.catalog import Catalog, Source
from ckptd.reading.reader import read_arrays
from ckptd.tools.export import safetensors_files
from ckptd.tools.export.folders import Folder
from ckptd.tools.export.rearranging import Between, Made
from ckptd.tools.export.request import CASTABLE, Request
from ckptd.tools.export.schedule_free import evaluation_weights
from ckptd.tools.export.tensors import Chosen, choose_tensors

_MODEL = "model.safetensors"
_WEIGHTS = re.compile(r"(.+/)?(adapter_)?model(-[0-9]{5,}-of-[0-9]{5,})?\.safetensors(\.index\.json)?")
_CONFIGS = ("config.json", "adapter_config.json")
"""What loaders open first."""
_GROWTH = 16
"""How many times the model's elements its files may hold. A tie may be written under each of its names."""


def write_pretrained(request: Request, folder: Folder, shard_bytes: int) -> None:
    item, model, common = _choose(request)
    files, weights = _files(request, [*model, *common]), _weights(request, item, model)
    shards: dict[str, dict[str, Chosen]] = {}
    for name, tensors in weights.items():
        # PEFT loads no shards.
        split = safetensors_files.split(name, tensors, shard_bytes) if name == _MODEL else {name: tensors}
        if len(split) > 1:
            files[f"{name}.index.json"] = safetensors_files.index_of(split)
        shards |= split
    names = [*shards, *sorted(files, key=lambda name: (posixpath.basename(name) in _CONFIGS, name in _CONFIGS))]
    if _clash(names):
        raise DamageError(f"{request.catalog.snapshot} gives two files of its model the same place")
    folder.claim(lambda name: name in files or bool(_WEIGHTS.fullmatch(name)), lambda name: name in _CONFIGS)
    request.begin(sum(tensor.nbytes for each in shards.values() for tensor in each.values()))
    for name in names:
        with folder.writing(name) as path:
            if name in shards:
                safetensors_files.write_files(request, {path: shards[name]}, {})
            else:
                path.write_bytes(files[name])
    folder.publish()


def _choose(request: Request) -> tuple[str, list[Pretrained], list[Pretrained]]:
    """The item, the documents of the model in it, and those that go with any model."""
    catalog, items = request.catalog, request.catalog.parts.index.items
    if request.wanted[1:]:
        raise UsageError(f"a folder holds one model; choose one of {some(request.wanted)}")
    holders = [name for name in request.items if items[name].item.pretrained]
    if not holders:
        raise UsageError(
            f"{catalog.snapshot} has no configuration for {some(request.wanted) or 'a model'}. That comes with a "
            "transformers or PEFT model in the state, not with its state_dict. For weights alone, export safetensors"
        )
    if len(holders := [name for name in holders if name == "model"] or holders) > 1:
        raise UsageError(f"{catalog.snapshot} has several models; choose one with --item: {some(holders)}")
    documents = documents_of(catalog, item := holders[0])
    paths = {f"{item}/{each.model}"[:-1]: each.model for each in documents if each.model is not None}
    wanted = request.wanted[0] if request.wanted else item
    if len(chosen := [path for path in paths if wanted in (path, item)]) != 1:
        raise UsageError(f"choose a model of {catalog.snapshot} with --item: {some(paths)}")
    request.wanted = chosen
    model, common = ([each for each in documents if each.model == key] for key in (paths[chosen[0]], None))
    if reasons := [each.refusal for each in (*model, *common) if each.refusal]:
        raise UsageError(
            f"{some(chosen)} cannot be published from the store alone: {printable(reasons[0]):.1000}. "
            "Fill the model with load_into, and call its save_pretrained"
        )
    return item, model, common


def documents_of(catalog: Catalog, item: str) -> list[Pretrained]:
    holders = catalog.parts.index.items[item]
    sources = [catalog.source_in(name, lowest(rank_set(holders.ranks))) for name in holders.item.pretrained]
    where = f"the description of {printable(item)} in {catalog.snapshot}"
    sizes = [math.prod(source.tensor.shape) for source in sources]
    if any(source.tensor.dtype != "uint8" for source in sources) or sum(sizes) > 2 * pretrained.DOCUMENT_BYTES:
        raise DamageError(f"{where} is impossibly large, or is not made of bytes")
    arrays = read_arrays(catalog, ((source, None) for source in sources))
    return [parse(array.reshape(-1).data, Pretrained, where) for array in arrays]


def _files(request: Request, documents: list[Pretrained]) -> dict[str, bytes]:
    snapshot, files = request.catalog.snapshot, dict[str, bytes]()
    for name, data in (file for each in documents for file in each.files.items()):
        if not pretrained.is_path(name) or pretrained.is_weights(name):
            raise DamageError(f"{snapshot} has a file named {name!r:.200}, which a model's folder may not have")
        if files.setdefault(name, data) != data:
            raise UsageError(f"{snapshot} has two different {name}; keep only one tokenizer or processor in the state")
    if "config.json" in files:
        with blaming(f"the config.json of {snapshot} is malformed"):
            config = json.loads(files["config.json"])
            # That would name other weights than these.
            if config.pop("transformers_weights", None) or request.dtype:
                files["config.json"] = (json.dumps(_with_dtype(config, request.dtype), indent=2) + "\n").encode()
    if code := [name for name in files if name.endswith(".py")]:
        request.notes.append(f"the folder has code from the snapshot, which trust_remote_code=True runs: {some(code)}")
    if all(each.model is not None for each in documents):
        request.notes.append("the folder has no tokenizer, since none was in the state")
    return files


def _with_dtype(config: dict[str, Any], dtype: str | None) -> dict[str, Any]:
    """`from_pretrained` casts the weights to what the configuration says, and that of each part of the model."""
    changed = {name: dtype for name in ("dtype", "torch_dtype") if dtype and config.get(name) in CASTABLE}
    parts = {name: _with_dtype(each, dtype) for name, each in config.items() if isinstance(each, dict)}
    return config | changed | parts


def _weights(request: Request, item: str, documents: list[Pretrained]) -> dict[str, dict[str, Chosen]]:
    """By file, and by the name there."""
    snapshot, tensors = request.catalog.snapshot, choose_tensors(request, safetensors_files.written_as)
    stored = {each.path.removeprefix(f"{item}/"): each for each in tensors}
    files = {file: weights for each in documents for file, weights in each.weights.items()}
    if not files or not all(pretrained.is_path(file) and file.endswith(_MODEL) for file in files):
        raise DamageError(f"{snapshot} puts the weights of {some(request.wanted)} in {some(files) or 'no file'}")
    with blaming(f"the description of {some(request.wanted)} in {snapshot} is malformed"):
        used = {name for each in files.values() for w in each.values() for name in pretrained.names_used(w.elements)}
    _check_names(request, stored, used, {name for each in documents for name in each.unused})
    values = _values(request, stored, {name for each in documents for name in each.optimizers})

    def chosen(name: str, weight: Weight) -> Chosen:
        made = Made.checked(weight.elements, values, name)
        parts = [stored[each] for each in pretrained.names_used(weight.elements)]
        dtypes = {each.source.tensor.dtype for each in parts}
        mixed = len(dtypes) > 1 and not dtypes <= {*CASTABLE}
        if name == "__metadata__" or not parts or mixed or made.size != math.prod(weight.shape):
            raise DamageError(f"{snapshot} describes an impossible weight {some([name])}")
        first = parts[0]
        dtype = first.source.tensor.dtype if weight.precise and first.width < 4 else first.dtype
        return first._replace(dtype=dtype, made=(weight.shape, made))

    found = {file: {name: chosen(name, weight) for name, weight in each.items()} for file, each in files.items()}
    written = sum(tensor.size for each in found.values() for tensor in each.values())
    if written > _GROWTH * sum(tensor.size for tensor in tensors):
        raise DamageError(f"{snapshot} describes far more weights than it holds")
    return found


def _check_names(request: Request, stored: dict[str, Chosen], used: set[str], unused: set[str]) -> None:
    unknown = {name for name in stored.keys() - used - unused if name.partition("/")[0] not in unused}
    if odd := sorted(unknown | (used - stored.keys())):
        raise UsageError(
            f"rank 0 and the others held different tensors of {some(request.wanted)}, as pipeline stages do, so the "
            f"names to publish them under are not known: {some(odd, 3)}. Export safetensors"
        )
    kept = {stored[name].source.name for name in used}
    trained = (each for each in stored.values() if each.source.tensor.role == "trainable")
    if lost := [each.path for each in trained if each.source.name not in kept]:
        request.left_out.append(f"{some(lost, 3)} (trainable, but save_pretrained drops it)")


def _values(request: Request, stored: dict[str, Chosen], optimizers: set[str]) -> dict[str, Made]:
    """What to publish for each name. `optimizers` are the schedule-free ones that were in training mode."""
    sources = {each.source.name: each.values for each in stored.values()}
    values: dict[str, Source | Between] = dict(sources)
    for optimizer in optimizers:
        values |= evaluation_weights(request.catalog, optimizer, sources)
        request.notes.append(f"{optimizer} is schedule-free, so these are the weights that its eval() would give")
    return {name: Made.of(values[each.source.name]) for name, each in stored.items()}


def _clash(names: Iterable[str]) -> bool:
    """Whether one is another, or another's folder, on a file system that ignores case."""
    folded = [name.casefold() for name in names]
    folders = {name.rsplit("/", depth)[0] for name in folded if "/" in name for depth in (1, 2)}
    return len(set(folded)) < len(folded) or not folders.isdisjoint(folded)
