"""Safetensors, laid out as transformers does it: one file, or shards with an index.

The library's own writer wants every tensor in memory, so the format is written here: the header's length, a JSON
header, and the tensors end to end.
"""

import functools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ckptd.errors import UsageError, some
from ckptd.reading import batches
from ckptd.reading.trees import unused
from ckptd.tools.export import blocks
from ckptd.tools.export.blocks import Block, Run
from ckptd.tools.export.output import Output
from ckptd.tools.export.request import Request, within
from ckptd.tools.export.tensors import Chosen, choose_tensors

TYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
"""The format's name for each dtype that it has."""
_LARGEST_HEADER = 100_000_000
"""What readers accept."""

_Tensors = dict[str, Chosen]


def write_safetensors(request: Request, output: Output, shard_bytes: int) -> None:
    target = output.target
    index = f"{target.name}.index.json"
    # Loaders prefer a single file to an index, so nothing of an earlier export may stay, whichever form it had.
    shard = re.compile(rf"{re.escape(target.stem)}-[0-9]{{5,}}-of-[0-9]{{5,}}{re.escape(target.suffix)}")
    output.claim_files([target.name, index], shard)
    request.wanted = request.wanted or [_the_model(request)]
    tensors, aliases = _named(request, choose_tensors(request, written_as))
    files = split(target.name, tensors, shard_bytes)
    request.begin(sum(tensor.nbytes for tensor in tensors.values()))
    write_files(request, {output.draft / name: each for name, each in files.items()}, aliases)
    if len(files) > 1:
        (output.draft / index).write_bytes(index_of(files))
    output.publish_files([*files, index] if len(files) > 1 else list(files))


def written_as(dtype: str) -> str | None:
    return dtype if dtype in TYPES else None


def split(file: str, tensors: _Tensors, shard_bytes: int) -> dict[str, _Tensors]:
    """The shards by their names. An only one is `file` itself."""
    packed = batches.pack(((name, 1, tensor.nbytes) for name, tensor in tensors.items()), shard_bytes)
    shards, (stem, suffix) = [{name: tensors[name] for name, *_ in each} for each in packed], os.path.splitext(file)
    if len(shards) < 2:
        return {file: tensors}
    return {f"{stem}-{number:05d}-of-{len(shards):05d}{suffix}": each for number, each in enumerate(shards, 1)}


def index_of(files: dict[str, _Tensors]) -> bytes:
    listing = {
        "metadata": {"total_size": sum(tensor.nbytes for each in files.values() for tensor in each.values())},
        "weight_map": {name: file for file, each in files.items() for name in each},
    }
    return (json.dumps(listing, indent=2) + "\n").encode()


def write_files(request: Request, files: dict[Path, _Tensors], aliases: dict[str, str]) -> None:
    plans = {path: _lay_out(each, aliases) for path, each in files.items()}
    for path in plans:
        path.touch(exist_ok=False)
    blocks.stream_blocks(request, [block for path, plan in plans.items() for block in _blocks(path, *plan)])
    for path, (header, tensors) in plans.items():
        os.truncate(path, len(header) + sum(tensor.nbytes for tensor in tensors))


def _the_model(request: Request) -> str:
    items = request.catalog.items
    models = [item for item in items if request.is_model(item)]
    models = [item for item in models if item == "model"] or [m for m in models if items[m].kind == "module"] or models
    if len(models) != 1:
        raise UsageError(
            f"{request.catalog.snapshot} has {'several models' if models else 'no model'}; "
            f"choose what to export with --item: {some(models or items)}"
        )
    return models[0]


def _named(request: Request, chosen: list[Chosen]) -> tuple[_Tensors, dict[str, str]]:
    """The tensors by name, and for each further name of a tied one the name that it is stored under."""
    tensors: _Tensors = {}
    aliases: dict[str, str] = {}
    first: dict[tuple[str, int, str], str] = {}
    taken = {"__metadata__"}
    for tensor in chosen:
        if request.wanted[1:] or tensor.path == request.wanted[0]:
            wish = tensor.path.replace("/", ".", 1)
        else:
            wish = within(request.wanted[0], tensor.path) or ""
        taken.add(name := unused(wish, taken))
        if name != wish:
            request.notes.append(f"{tensor.path} is named {name}, since {wish} is taken")
        kept = first.setdefault((tensor.source.name, tensor.source.rank, tensor.dtype), name)
        if kept == name or name == "format":
            tensors[name] = tensor
        else:
            aliases[name] = kept
    if len(first_parts := {name.partition(".")[0] for name in tensors} - {"n_averaged"}) == 1:
        for wrapper in first_parts & {"module", "_orig_mod"}:
            inner = request.wanted[0] + ("." if "/" in request.wanted[0] else "/") + wrapper
            request.notes.append(f"the names begin with '{wrapper}.'; --item {inner} drops that")
    if aliases:
        ties = (f"{name} is {kept}" for name, kept in aliases.items())
        request.notes.append(f"tied weights are stored once, with their other names in the metadata: {some(ties, 3)}")
    return tensors, aliases


def _lay_out(tensors: _Tensors, aliases: dict[str, str]) -> tuple[bytes, list[Chosen]]:
    """A file's header, and the tensors in their order. The widest types come first, to stay aligned."""
    header: dict[str, object] = {
        "__metadata__": {"format": "pt"} | {name: kept for name, kept in aliases.items() if kept in tensors}
    }
    ordered, offset = sorted(tensors, key=lambda name: -tensors[name].width), 0
    for name in ordered:
        tensor = tensors[name]
        span = [offset, offset := offset + tensor.nbytes]
        header[name] = {"dtype": TYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    if len(text) > _LARGEST_HEADER:
        raise UsageError(f"{len(tensors):,} tensors are too many for one safetensors file; ask for smaller shards")
    return len(text).to_bytes(8, "little") + text, [tensors[name] for name in ordered]


def _blocks(path: Path, header: bytes, tensors: list[Chosen]) -> Iterator[Block]:
    """The elements are aligned, so every block but the last is full."""
    size, step = len(header) + sum(tensor.nbytes for tensor in tensors), batches.BYTES

    def write(start: int, buffer: memoryview) -> None:
        head, length = header[start : start + step], min(step, size - start)
        buffer[: len(head)] = head
        blocks.write_pages(path, start, buffer, length)

    for number, batch in enumerate(batches.pack([(None, len(header), 1), *((t, t.size, t.width) for t in tensors)])):
        runs = [Run(tensor, begin, end, offset) for tensor, begin, end, offset in batch if tensor]
        yield Block(runs, functools.partial(write, number * step))
