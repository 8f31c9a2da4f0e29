"""Writing a snapshot in a form that other tools read without ckptd.

This is a way in, like the CLI. It alone gives the writers what needs torch, and loads that only when they ask.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ckptd.errors import UsageError, printable
from ckptd.reading.catalog import Catalog
from ckptd.reading.targets import Elements
from ckptd.repository.leasing import Holder
from ckptd.stores import Location, store_url
from ckptd.stores.urls import looks_like_url
from ckptd.tools.export.folders import LocalFolder, RemoteFolder
from ckptd.tools.export.hugging_face import write_pretrained
from ckptd.tools.export.output import Output
from ckptd.tools.export.request import Request
from ckptd.tools.export.safetensors_files import write_safetensors
from ckptd.tools.export.zarr_group import write_zarr

__all__ = ["SHARD_BYTES", "Exported", "export"]

SHARD_BYTES = 5_000_000_000

_FORMATS = {".pt": "pt", ".pth": "pt", ".bin": "pt", ".ckpt": "pt", ".safetensors": "safetensors", ".zarr": "zarr"}
_DTYPES = {
    alias: names[0]
    for names in map(
        str.split, ["bfloat16 bf16", "float16 fp16 f16 half", "float32 fp32 f32", "float64 fp64 f64 double"]
    )
    for alias in names
}


@dataclass(frozen=True)
class Exported:
    paths: Sequence[Path | str]
    """A URL is a string."""
    bytes: int
    left_out: list[str]
    """What the snapshot holds and the export does not, each with the reason."""
    notes: list[str]
    """Whatever was renamed or converted."""


def export(
    ref: str,
    target: str | os.PathLike[str],
    *,
    store: Location = None,
    format: str | None = None,
    items: str | Iterable[str] = (),
    dtype: str | None = None,
    rank: int | None = None,
    max_shard_bytes: int | None = None,
    force: bool = False,
    progress: Callable[[int, int], object] | None = None,
) -> Exported:
    """Write a snapshot to `target`, which appears only once it is whole and durable.

    Args:
        target: A local path, or for `"hf"` any URL of fsspec's. Otherwise a folder stands for its `model.safetensors`.
        format: `"pt"`, `"safetensors"`, `"zarr"`, or `"hf"` for a folder that `from_pretrained` loads. By default the
            target's suffix says which.
        items: Items, or parts of them like `"ema/module"`. By default all, or for safetensors and hf the model.
        dtype: Cast the floating-point tensors to this, except an optimizer's.
        rank: Whose to take, where the ranks saved different values.
        max_shard_bytes: More safetensors than this are split over several files, with an index. By default 5 GB.
        force: Replace an existing file, or a folder that holds just an earlier export.
        progress: Told of the bytes done so far, and of their total.
    """
    target, is_folder = os.fspath(target), str(format).lower() == "hf"
    path, format = (Path(), "hf") if is_folder else _destination(target, format)
    cast = None if dtype is None else _DTYPES.get(str(dtype).lower().removeprefix("torch."))
    if dtype is not None and cast is None:
        raise UsageError(f"cannot cast to {dtype!r:.40}; choose bfloat16, float16, float32 or float64")
    if max_shard_bytes is not None and format not in ("safetensors", "hf"):
        raise UsageError(f"only safetensors can be split into shards, and {path.name!r:.200} would be {format}")
    if max_shard_bytes is not None and (type(max_shard_bytes) is not int or max_shard_bytes < 1):
        raise UsageError(f"the size of a shard must be a number of bytes above 0, not {max_shard_bytes!r}")
    wanted = [items] if isinstance(items, str) else items
    catalog = Catalog.open(ref, store, rank)
    request = Request(catalog, wanted, cast, _cast_elements, progress)
    output: Output | RemoteFolder
    if is_folder:
        # A run is published while it trains, and its best may be outdone and pruned meanwhile.
        with Holder(catalog.repository.store, catalog.snapshot.run) as holder, (output := _folder(target, force)):
            holder.cover("at", [catalog.snapshot.id])
            write_pretrained(request, output, max_shard_bytes or SHARD_BYTES)
    else:
        with Output(path, force=force) as output:
            if format == "safetensors":
                write_safetensors(request, output, max_shard_bytes or SHARD_BYTES)
            else:
                (_write_pt if format == "pt" else write_zarr)(request, output)
    request.finish()
    return Exported(
        output.paths, output.bytes, *(list(map(printable, each)) for each in (request.left_out, request.notes))
    )


def _write_pt(request: Request, output: Output) -> None:
    output.claim_files([output.target.name])
    from ckptd_client.convert.to_torch import save_pt

    with open(output.draft / output.target.name, "xb") as file:
        save_pt(request, file)
    output.publish_files([output.target.name])


def _cast_elements(elements: Elements, stored: str, dtype: str, path: str) -> Elements:
    from ckptd_client.convert.to_torch import cast_elements

    return cast_elements(elements, stored, dtype, path)


def _folder(target: str, force: bool) -> LocalFolder | RemoteFolder:
    if target.lower().startswith("file:"):
        target = store_url(target)
    elif looks_like_url(target):
        return RemoteFolder(target, force=force)
    path = Path(os.path.expanduser(target))
    if target == "-" or "\0" in target or path.name in ("", ".."):
        raise UsageError(f"{target!r:.200} cannot be replaced by the model's folder; name a new one")
    return LocalFolder(path, force=force)


def _destination(target: str, format: str | None) -> tuple[Path, str]:
    if not target or target == "-" or looks_like_url(target) or "\0" in target:
        shown = "a URL" if looks_like_url(target) else f"{target!r:.200}"  # which may hold a secret
        raise UsageError(
            f"{shown} is not a local path, which all formats but hf need; to copy a snapshot, use: ckptd cp"
        )
    path = Path(os.path.expanduser(target))
    by_suffix, folder = _FORMATS.get(path.suffix.lower()), target.endswith(("/", os.sep)) or os.path.isdir(path)
    chosen = (format or by_suffix or "safetensors" * folder).lower()
    if chosen not in _FORMATS.values():
        raise UsageError(
            (f"{format!r:.40} is not a format" if format else f"{target!r:.200} does not show its format")
            + "; end the name in .pt, .safetensors or .zarr, or pass --format pt, safetensors, zarr or hf"
        )
    if chosen == "safetensors" and (folder or not path.suffix):
        return path / "model.safetensors", chosen
    if (chosen == "pt" and folder) or path.name in ("", ".."):
        raise UsageError(
            f"{target!r:.200} is a folder; name the {'file' if chosen == 'pt' else 'group'} to write in it"
        )
    return path, chosen
