"""Giving each stored tensor its memory, live or new, and listing the reads that will fill it."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch

from ckptd.errors import UnsupportedError, printable
from ckptd.format.boxes import Box
from ckptd.reading.catalog import NOBODY, Catalog, Source
from ckptd.reading.reader import Reading
from ckptd.reading.targets import Send
from ckptd.system.pages import SMALLEST
from ckptd_client.restore.uploads import Uploads
from ckptd_client.runtime import _torch
from ckptd_client.runtime.subclasses import empty_like, is_flattened
from ckptd_client.runtime.tensors import LOW_ADDRESS, PLAIN, TORCH_DTYPES, Ties, flat_address, strided_empty
from ckptd_client.state.placement import Placement, Placements

ON_META = "is on the meta device: call to_empty(device=...) before restoring"


class Placer:
    def __init__(self, catalog: Catalog, *, cpu_only: bool) -> None:
        self.catalog, self.reading, self.cpu_only = catalog, Reading(catalog), cpu_only
        self.uploads = Uploads()
        self.problems: list[str] = []
        """Mismatches, gathered so that one error can list them all."""
        self.targets: list[torch.Tensor] = []
        """The live tensors that are filled in place."""
        self.masters: Mapping[int, torch.Tensor] = {}
        """By a live parameter's `id`, the weights from which its engine overwrites it. They are filled with it."""
        self.devices: set[torch.device] = set()
        self._sends: dict[torch.device, Send | None] = {}
        """The devices whose addresses can be read into, each with how bytes get there."""
        self._placements = Placements()
        self._filled = Ties[Source]()
        self._new: dict[Hashable, torch.Tensor] = {}
        self._reused: dict[str, torch.Tensor] = {}

    def source(self, name: str, holders: frozenset[int], live: Any, sharers: frozenset[int] = NOBODY) -> Source:
        return self.catalog.source(name, holders, (live is not None and self.sharers_of(live, name)) or sharers)

    def sharers_of(self, live: Any, path: str) -> frozenset[int]:
        """The ranks that hold a live, spread tensor together."""
        return self._placements.of(live, path).group if type(live) not in PLAIN and _torch.is_spread(live) else NOBODY

    def placement_of(self, live: Any, path: str) -> Placement:
        return self._placements.of(live, path)

    def has_same_shard(self, name: str, live: Any) -> bool:
        """Whether this rank saved a tensor as a DTensor over the same ranks, and from within its box of `live`."""
        rank = self.catalog.rank
        if rank is None or not _torch.is_dtensor(live) or name not in self.catalog.layout(rank).tensors:
            return False
        layout, placement = self.catalog.layout(rank), self._placements.of(live, name)
        if (layout.group(name), layout.tensors[name].shape) != (placement.group, live.shape):
            return False
        return all(any(box.meet(piece) == piece for box in placement.boxes) for _, piece in layout.pieces(name))

    def fill(self, source: Source, target: torch.Tensor, path: str) -> bool:
        """Have a stored tensor read into a live one, which keeps its dtype and device."""
        if source.tensor.master and target.dtype != TORCH_DTYPES[source.tensor.dtype]:
            source = self.catalog.master(source)
        stored = source.tensor
        if target.shape != stored.shape:
            self.problems.append(
                f"{printable(path)} has shape {tuple(target.shape)}, but was saved with {stored.shape}"
            )
            return False
        local, placement = self._local(target, path)
        if local.is_meta:
            self.problems.append(f"{printable(path)} {ON_META}")
            return False
        if type(local) not in PLAIN and is_flattened(local):
            self.problems.append(
                f"{printable(path)} is a {type(local).__name__} here, but was saved as a plain tensor; "
                "restore before you quantize or convert it"
            )
            return False
        if type(local) not in PLAIN or local.layout is not torch.strided or local.is_quantized:
            raise UnsupportedError(f"cannot restore into {printable(path)}: it is not a plain, dense tensor")
        address = local.data_ptr()
        if address < LOW_ADDRESS and local.numel() and not local.untyped_storage().nbytes():
            raise UnsupportedError(f"cannot restore into {printable(path)}: its storage has been freed")
        earlier, device = self._filled.first(target, address, source), local.device
        if earlier is source:
            for box, part in placement.parts(local) if placement else [(None, local)]:
                self._read(source, box, part, device)
            if id(target) in self.masters:
                self.fill(self.catalog.master(source), self.masters[id(target)], path)
            self.targets.append(target)
            self.devices.add(device)
        elif not _is_same(earlier, source):
            names = f"{printable(earlier.name)} and {printable(source.name)}"
            complaint = f"{names} are one tied tensor here, but were saved with different values; untie or exclude one"
            self.catalog.must_match.append((complaint, [earlier, source]))
        return True

    def fill_box(self, source: Source, box: Box, target: torch.Tensor) -> None:
        self._read(source, box, target, target.device)

    def new(
        self, source: Source, device: torch.device, like: Any = None, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """A tensor for a stored one, laid out as that was, or `like` another. Ties and views come back as such."""
        stored, is_plain = source.tensor, like is None or type(like) in PLAIN
        dtype = dtype or TORCH_DTYPES[stored.dtype]
        layout = (like.device_mesh, like.placements) if not is_plain and _torch.is_dtensor(like) else None
        key = source.name, source.rank, device, dtype, layout
        if (tensor := self._new.get(key)) is not None:
            return tensor
        if like is None and stored.shape and not self.catalog.whole_piece(source):
            self.catalog.locate(source, Box.whole(stored.shape))  # or metadata could ask for more than is stored
        if like is not None:
            tensor = (torch.empty_like if is_plain else empty_like)(like, dtype=dtype, device=device)
        elif stored.base and (tensor := self._view(source, device, dtype)) is not None:
            return self._new.setdefault(key, tensor)
        elif stored.strides:
            tensor = strided_empty(stored.shape, stored.strides, dtype, device)
        else:
            tensor = torch.empty(size=stored.shape, dtype=dtype, device=device)
        self._new[key] = tensor
        if type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_meta:
            local = tensor
            self._read(source, None, tensor, device)
        else:
            local = _torch.local_tensor(tensor)
            self.fill(source, tensor, source.name)
        if stored.shape and (nbytes := local.nbytes) >= SMALLEST and local.is_cpu:
            self.reading.fresh.add(local.data_ptr(), nbytes)
        return tensor

    def reuse(self, source: Source, live: Any, strides: tuple[int, ...] | None = None) -> bool:
        """Fill a live tensor if it can take a stored one exactly, which saves the memory of a second copy.

        A plain one must have the saved strides, or those given.
        """
        strides = source.tensor.strides if strides is None else strides
        fits = (
            ((plain := type(live) in PLAIN) or (_torch.is_dtensor(live) and not is_flattened(live)))
            and (live.shape, live.dtype) == (source.tensor.shape, TORCH_DTYPES[source.tensor.dtype])
            and live.layout is torch.strided
            and not live.is_meta
            and _has_strides(local := live if plain else _torch.local_tensor(live), strides if plain else None)
            and (
                self._filled.are_new([live], [at := local.data_ptr()])
                or _is_same(self._filled.first(live, at, source), source)
            )
            and self.fill(source, live, source.name)
        )
        if fits:
            self._reused[source.name] = live
        return fits

    def device_for(self, saved: str, live: Any) -> torch.device:
        if isinstance(live, torch.Tensor) and not live.is_meta:
            return live.device
        if saved == "cuda" and not self.cpu_only and torch.cuda.is_available():
            # A trainer that never chose a current GPU must get no memory on the first.
            current = torch.device("cuda", torch.cuda.current_device())
            used = [device for device in self.devices if device.type == "cuda"]
            return current if current in used else min(used, key=str, default=current)
        return torch.device("cpu")

    def _view(self, source: Source, device: torch.device, dtype: torch.dtype) -> torch.Tensor | None:
        stored, base = source.tensor, self._reused.get(source.tensor.base)
        if base is None:
            base = self.new(self.catalog.source_in(stored.base, source.rank), device, dtype=dtype)
        if type(base) not in PLAIN or (base.device, base.dtype) != (device, dtype) or not base.is_contiguous():
            return None
        flat = base.detach().view(-1)[stored.base_offset :]
        if stored.strides:
            return flat.as_strided(stored.shape, stored.strides)
        return flat[: torch.Size(stored.shape).numel()].view(stored.shape)

    def _local(self, target: torch.Tensor, path: str) -> tuple[torch.Tensor, Placement | None]:
        """This rank's elements of a tensor, and their placement unless they are all of it."""
        if type(target) in PLAIN:
            return target, None
        placement = self._placements.of(target, path) if _torch.is_spread(target) else None
        return _torch.unmarked(_torch.local_tensor(target)), placement

    def _read(self, source: Source, box: Box | None, local: torch.Tensor, device: torch.device) -> None:
        dtype = TORCH_DTYPES[source.tensor.dtype]
        address = flat_address(local) if device in self._sends and dtype is local.dtype else 0
        if address and self.reading.add_piece(source, box, local, address, self._sends[device]):
            return
        put, address, send = self.uploads.destination(local, dtype)
        self.reading.add(source, box, put, address, send)
        self.devices.add(device)
        if address:
            self._sends[device] = send


def _is_same(one: Source, other: Source) -> bool:
    return (one.name, one.rank) == (other.name, other.rank)


def _has_strides(tensor: torch.Tensor, strides: tuple[int, ...] | None) -> bool:
    """Empty stands for contiguous, and None for any. An expanded tensor has no room for its elements."""
    if strides == ():
        return tensor.is_contiguous()
    return 0 not in tensor.stride() and strides in (None, tensor.stride())
