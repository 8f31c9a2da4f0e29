"""The parts of an export that need torch: casts, and a file that `torch.load` opens with its default settings."""

import dataclasses
import enum
import os
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import nn

from ckptd.errors import DisagreementError, UsageError, printable, some
from ckptd.format import configs, derived
from ckptd.format.dtypes import DTYPES
from ckptd.format.values import NAMESPACES
from ckptd.reading.catalog import Source
from ckptd.reading.reader import check_matches
from ckptd.reading.targets import Elements
from ckptd.tools.export.request import Request, item_of, within
from ckptd_client.convert import lightning_items
from ckptd_client.restore.filler import Filler
from ckptd_client.restore.match.values import plain_value
from ckptd_client.restore.restoration import blaming_malformed
from ckptd_client.runtime import _torch
from ckptd_client.runtime.gc_pause import collection_paused
from ckptd_client.runtime.subclasses import is_flattened
from ckptd_client.runtime.tensors import DTYPE_NAMES, PLAIN, TORCH_DTYPES
from ckptd_client.state.attributes import attributes_of
from ckptd_client.state.composites import STORAGES

_AS_THEY_ARE: tuple[type, ...] = (
    type(None),
    bool,
    float,
    complex,
    str,
    bytearray,
    torch.Size,
    torch.dtype,
    torch.device,
)
_AS_THEY_ARE += (torch.layout, torch.qscheme, *STORAGES)
_LONGEST_INT = 2000
"""Bits. The default loader lacks pickle's instruction for longer ones."""
_WRITTEN_BEHIND = 16 << 20


def cast_elements(elements: Elements, stored: str, dtype: str, path: str) -> Elements:
    """Both arrays are typed as `Dtype.zarr`."""
    cast = _cast(torch.from_numpy(elements).view(TORCH_DTYPES[stored]), dtype, path)
    return (cast.view(torch.uint16) if dtype == "bfloat16" else cast).numpy()


def _cast(tensor: torch.Tensor, dtype: str, path: str) -> torch.Tensor:
    cast = tensor.detach().to(TORCH_DTYPES[dtype])
    narrower = torch.finfo(cast.dtype).max < torch.finfo(tensor.dtype).max and cast.layout is torch.strided
    if narrower and cast.numel() and not all(bound.isfinite() for bound in torch.aminmax(cast)):
        # A mask of the lowest finite value means the same as one of minus infinity.
        lost = cast.isinf() & tensor.isfinite() & (tensor != torch.finfo(tensor.dtype).min)
        if lost.any():
            raise UsageError(
                f"{printable(path)} holds {tensor[lost][0].item():.6g}, which is infinite as {dtype}; "
                "choose a --dtype with a wider range"
            )
    return cast


def save_pt(request: Request, file: BinaryIO) -> None:
    """One chosen item is saved bare. Otherwise the file is a dict of items, with `step` and `epoch`."""
    snapshot, values, plain = request.catalog.snapshot, _read(request), _Plain(request)
    saved = {name: plain.of(_part(request, values, name), name) for name in request.wanted or values}
    if not request.wanted and _is_lightning(saved):
        saved = lightning_items.join(saved)
        request.notes.append("the file is laid out as a Lightning checkpoint")
    elif len(request.wanted) != 1:
        counts = {"step": snapshot.step, "epoch": snapshot.epoch}
        saved |= {name: count for name, count in counts.items() if count is not None and name not in saved}
    if snapshot.metrics:
        request.left_out.append(f"the metrics {some(snapshot.metrics)} (ckptd show has them)")
    for change, paths in plain.changes.items():
        request.notes.append(f"{change}, since torch.load refuses it by default: {some(paths, 3)}")
    writer = _Writer(file, request)
    try:
        torch.save(saved[request.wanted[0]] if len(request.wanted) == 1 else saved, writer)  # type: ignore[arg-type]
    except RuntimeError as error:
        raise writer.error or error from None


def _is_lightning(items: dict[str, Any]) -> bool:
    rest = items.get("lightning")
    if not (isinstance(rest, dict) and "pytorch-lightning_version" in rest):
        return False
    return items.keys() == {"model", "lightning", *rest.get("optimizer_states", ())}


class _Filler(Filler):
    def __init__(self, request: Request) -> None:
        super().__init__(request.catalog, cpu_only=True)
        self._request = request

    def as_value(self, source: Source, live: Any) -> torch.Tensor:
        return super().as_value(self._request.best_of(source.name, source), live)


def _read(request: Request) -> dict[str, Any]:
    catalog, filler = request.catalog, _Filler(request)
    with blaming_malformed(catalog), collection_paused():
        items = [item for item in (request.items if request.wanted else catalog.outer_items) if _is_one(request, item)]
        values = {item: plain_value(filler, item) for item in items}
    request.notes += filler.notes
    request.begin(2 * sum(span.nbytes for span, _ in filler.reading.spans()))
    filler.read(request.advance)
    return values


def _is_one(request: Request, item: str) -> bool:
    """Whether the ranks agree on an item, by a trial that allocates its tensors but touches none."""
    catalog = request.catalog
    try:
        if len(catalog.parts) > 1:
            plain_value(Filler(catalog, cpu_only=True), item)
            check_matches(catalog)
    except DisagreementError:
        catalog.must_match.clear()
        request.conflict(item)
        return False
    return True


def _part(request: Request, values: dict[str, Any], wanted: str) -> Any:
    value, path = values[item_of(wanted)], item_of(wanted)
    while path != wanted:
        members = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        paths = {f"{path}/{key}": member for key, member in members}
        inner = next((each for each in paths if f"{wanted}/".startswith(f"{each}/")), None)
        if inner is None:
            below = OrderedDict((name, member) for each, member in paths.items() if (name := within(wanted, each)))
            if not below:
                raise request.not_found(wanted, paths)
            return below
        value, path = paths[inner], inner
    return value


class _Writer:
    """Counts the bytes, and keeps the cause of a failed write, which torch replaces with an error of its own."""

    def __init__(self, file: BinaryIO, request: Request) -> None:
        self._file, self._request = file, request
        self.flush = file.flush
        self.error: BaseException | None = None
        self._waiting = 0

    def write(self, data: bytes) -> None:
        try:
            for start in range(0, len(data), _WRITTEN_BEHIND):
                self._waiting += (count := self._file.write(memoryview(data)[start : start + _WRITTEN_BEHIND]))
                self._request.advance(count)
                if self._waiting >= _WRITTEN_BEHIND and sys.platform == "linux":
                    # The disk then begins now and not at the sync, and the page cache keeps no second copy.
                    os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                    self._waiting = 0
        except BaseException as error:
            self.error = self.error or error
            raise


class _Plain:
    """Turns values into the few types that `torch.load` takes with `weights_only`."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._cast: dict[int, torch.Tensor] = {}
        self.changes: defaultdict[str, list[str]] = defaultdict(list)

    def of(self, value: Any, path: str, *, key: bool = False) -> Any:
        kind = type(value)
        if kind in _AS_THEY_ARE or (kind is bytes and value) or (kind is int and value.bit_length() <= _LONGEST_INT):
            return value
        if isinstance(value, torch.Tensor) and not value.is_nested:
            return self._tensor(value, path)
        if kind in (list, tuple, set):
            return kind(self.of(each, f"{path}/{index}", key=key or kind is set) for index, each in enumerate(value))
        if kind in (dict, OrderedDict, Counter):
            mapping = kind(
                {self.of(name, path, key=True): self.of(each, f"{path}/{name}") for name, each in value.items()}
            )
            if len(mapping) < len(value):
                raise UsageError(f"two keys of {printable(path)} are the same in the types that a .pt can hold")
            if kind is OrderedDict:
                vars(mapping).update(self.of(vars(value), path))
            return mapping
        simpler = _simpler(value)
        if key and isinstance(simpler, set | dict | bytearray):
            simpler = tuple(simpler.values() if isinstance(simpler, dict) else simpler)
        self.changes[f"{kind.__name__} became {type(simpler).__name__}"].append(path)
        return simpler if isinstance(simpler, torch.Tensor) else self.of(simpler, path, key=key)

    def _tensor(self, tensor: torch.Tensor, path: str) -> torch.Tensor:
        if tensor.is_quantized or is_flattened(tensor):
            return tensor
        stored, attributes = DTYPE_NAMES[tensor.dtype], attributes_of(tensor)
        dtype = self._request.dtype_for(path, stored)
        if dtype == stored and type(tensor) in PLAIN and not attributes:
            return tensor
        if id(tensor) not in self._cast:  # ties stay ties
            plain = _torch.unmarked(tensor).detach()
            cast = (plain if dtype == stored else _cast(plain, dtype, path)).requires_grad_(tensor.requires_grad)
            cast = nn.Parameter(cast, cast.requires_grad) if isinstance(tensor, nn.Parameter) else cast
            if type(tensor) not in PLAIN:
                self.changes[f"{type(tensor).__name__} became {type(cast).__name__}"].append(path)
            self._cast[id(tensor)] = cast
            vars(cast).update(self.of(attributes, f"{path}/attributes"))
        return self._cast[id(tensor)]


def _simpler(value: Any) -> Any:
    """For a generator, its state as its own setter takes it."""
    match value:
        case torch.Tensor():  # a nested one
            return [each.clone() for each in value.unbind()]
        case enum.Enum():
            return value.value
        case np.ndarray() if (name := value.dtype.name) in DTYPES:
            return torch.from_numpy(value.astype(name, order="C", copy=False))
        case np.ndarray() | np.generic():
            return str(value) if isinstance(plain := value.tolist(), np.generic) else plain
        case dict() | list():
            return dict(dict.items(value)) if isinstance(value, dict) else derived.contents(value)
        case tuple():
            return tuple(value)
        case deque():
            return list(value)
        case frozenset():
            return set(value)
        case bytes():
            return bytearray()
        case int():
            return hex(value)
        case range() | slice():
            return value.start, value.stop, value.step
        case random.Random():
            return value.getstate()
        case np.random.RandomState():
            return value.get_state(legacy=False)
        case np.random.Generator():
            return value.bit_generator.state
        case torch.Generator():
            return value.get_state()
    if configs.is_config(value):
        return configs.Parts(value).data
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return dict(vars(value)) if type(value) in NAMESPACES.values() else str(value)
