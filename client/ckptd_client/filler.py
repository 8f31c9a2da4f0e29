"""Turning saved trees into live values. Tensors are placed and their reads listed first, and filled later."""

from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch
from torch import nn

from ckptd.catalog import Catalog, Held, Source
from ckptd.errors import UnsupportedError, printable
from ckptd.format.boxes import Box
from ckptd.format.decoder import Decoder
from ckptd.format.values import Node
from ckptd.pages import SMALLEST
from ckptd.reader import Reading
from ckptd_client import _torch, rng
from ckptd_client.placement import Placements
from ckptd_client.tensors import PLAIN, SPARSE_LAYOUTS, TORCH_DTYPES, Ties
from ckptd_client.uploads import Uploads

Place = Callable[[Source, Any], torch.Tensor]
"""Gives the tensor that a stored one goes into, given the live value in its position."""


class Filler(Decoder):
    def __init__(self, catalog: Catalog, *, cpu_only: bool = False) -> None:
        super().__init__()
        self.catalog, self.reading, self._cpu_only = catalog, Reading(catalog), cpu_only
        self.uploads = Uploads()
        self.problems: list[str] = []
        """Mismatches, gathered so that one error can list them all."""
        self.targets: list[torch.Tensor] = []
        """The live tensors that are filled in place."""
        self.devices: set[torch.device] = set()
        self._placements = Placements()
        self._filled = Ties[Source]()
        self._new: dict[Hashable, torch.Tensor] = {}
        self._holders: frozenset[int] = frozenset()
        self._sharers: Collection[int] = ()
        self._place: Place | None = None

    def build(self, held: Held, live: Any = None, place: Place | None = None, sharers: Collection[int] = ()) -> Any:
        """A saved value. Its tensors hold their elements only once `reading` has run."""
        node, self._holders = self.catalog.pick(held)
        self._place, self._sharers = place, sharers
        try:
            return self.decode(node, live)
        finally:
            self._place = None  # a cycle would leave every tensor's records to the collector

    def source(self, name: str, holders: frozenset[int], live: Any, sharers: Collection[int] = ()) -> Source:
        return self.catalog.source(name, holders, (live is not None and self.sharers_of(live, name)) or sharers)

    def sharers_of(self, live: Any, path: str) -> tuple[int, ...]:
        """The ranks that hold a live DTensor together."""
        return self._placements.of(live, path).group if _torch.is_dtensor(live) else ()

    def has_same_shard(self, name: str, live: Any) -> bool:
        """Whether this rank saved a tensor as a DTensor over the same ranks, and from within its box of `live`."""
        rank = self.catalog.rank
        if rank is None or not _torch.is_dtensor(live) or name not in self.catalog.table(rank).tensors:
            return False
        source, (group, _, box) = self.catalog.source_in(name, rank), self._placements.of(live, name)
        if box is None or (self.catalog.group(source), source.tensor.shape) != (group, live.shape):
            return False
        return all(box.meet(piece) == piece for piece in map(source.tensor.box, source.tensor.pieces))

    def fill(self, source: Source, target: torch.Tensor, path: str) -> bool:
        """Have a stored tensor read into a live one, which keeps its dtype and device."""
        stored = source.tensor
        if target.shape != stored.shape:
            self.problems.append(
                f"{printable(path)} has shape {tuple(target.shape)}, but was saved with {stored.shape}"
            )
            return False
        local, box = self._local(target, path)
        if local.is_meta:
            self.problems.append(f"{printable(path)} is on the meta device: call to_empty(device=...) before restoring")
            return False
        if type(local) not in PLAIN or local.layout is not torch.strided or local.is_quantized:
            raise UnsupportedError(f"cannot restore into {printable(path)}: it is not a plain, dense tensor")
        address = local.data_ptr()
        if address < 1 << 32 and local.numel() and not local.untyped_storage().nbytes():
            raise UnsupportedError(f"cannot restore into {printable(path)}: its storage has been freed")
        earlier = self._filled.first(target, address, source)
        if earlier is source:
            self._read(self.reading, source, box, local)
            self.targets.append(target)
            self.devices.add(local.device)
        elif (earlier.name, earlier.rank) != (source.name, source.rank):
            names = f"{printable(earlier.name)} and {printable(source.name)}"
            complaint = f"{names} are one tied tensor here, but were saved with different values; untie or exclude one"
            self.catalog.must_match.append((complaint, [earlier, source]))
        return True

    def new(
        self, source: Source, device: torch.device, like: Any = None, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """A tensor for a stored one, laid out `like` another of its shape. Ties come back as ties."""
        dtype = dtype or TORCH_DTYPES[source.tensor.dtype]
        layout = (like.device_mesh, like.placements) if _torch.is_dtensor(like) else None
        key = source.name, source.rank, device, dtype, layout
        if (tensor := self._new.get(key)) is not None:
            return tensor
        if like is not None:
            tensor = torch.empty_like(like, dtype=dtype, device=device)
        else:
            if not self.catalog.is_one_piece(source):  # or metadata could ask for more memory than there are bytes
                self.catalog.locate(source, Box.whole(source.tensor.shape))
            tensor = torch.empty(size=source.tensor.shape, dtype=dtype, device=device)
        self._new[key] = tensor
        if type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_meta:
            local = tensor
            self._read(self.reading, source, None, tensor)
            self.devices.add(device)
        else:
            local = _torch.local_tensor(tensor)
            self.fill(source, tensor, source.name)
        if local.nbytes >= SMALLEST and local.is_cpu:
            self.reading.fresh.add(local.data_ptr(), local.nbytes)
        return tensor

    def reuse(self, source: Source, live: Any) -> bool:
        """Fill a live tensor if it can take a stored one exactly, which saves the memory of a second copy."""
        return (
            (type(live) in PLAIN or _torch.is_dtensor(live))
            and (live.shape, live.dtype) == (source.tensor.shape, TORCH_DTYPES[source.tensor.dtype])
            and live.layout is torch.strided
            and not live.is_meta
            and 0 not in (local := _torch.local_tensor(live)).stride()
            and self._filled.first(live, local.data_ptr(), source)[::2] == source[::2]
            and self.fill(source, live, source.name)
        )

    def as_value(self, source: Source, live: Any) -> torch.Tensor:
        """Plain data is replaced, but a parameter is filled in place, since an optimizer may hold it."""
        if isinstance(live, nn.Parameter) or (isinstance(live, torch.Tensor) and live.requires_grad and live.is_leaf):
            self.fill(source, live, source.name)
            return live
        if _torch.is_dtensor(live) and live.shape == source.tensor.shape:
            return self.new(source, live.device, live)
        return self.new(source, self._device(source.tensor.device, live))

    def as_object_state(self, source: Source, live: Any) -> torch.Tensor:
        return live if self.reuse(source, live) else self.as_value(source, live)

    def value(self, node: Node, live: Any, depth: int) -> Any:
        # Most of a state's values, by the shortest way.
        if type(node) is list and len(node) == 2 and node[0] == "tensor":
            return (self._place or self.as_value)(self.source(node[1], self._holders, live, self._sharers), live)
        return super().value(node, live, depth)

    def tagged(self, node: Node, live: Any, depth: int) -> Any:
        tag = node[0]
        if tag in ("tensor", "parameter"):
            tensor = (self._place or self.as_value)(self.source(node[1], self._holders, live, self._sharers), live)
            if tensor is live:
                return tensor
            # One object for each, so that a parameter stays tied to itself, and its `detach()` stays detached.
            learner = nn.Parameter(tensor, node[2]) if tag == "parameter" else tensor.detach().requires_grad_(node[2])
            return self._new.setdefault((id(tensor), tag, node[2]), learner)
        if tag == "ndarray":
            return self.reading.add_array(self.source(node[1], self._holders, None))
        if tag == "sparse":
            sparse = self._sparse(node[:5], live)
            return nn.Parameter(sparse, node[5]) if len(node) > 5 else sparse
        if tag == "torch.Size":
            return torch.Size(self.value(node[1], None, depth))
        if tag == "torch.device":
            return torch.device(str(node[1]))
        if tag == "torch.dtype":
            return TORCH_DTYPES[str(node[1])]
        if tag == "torch.Generator":
            return self._torch_generator(*self.value(node[1], None, depth), live=live)
        return super().tagged(node, live, depth)

    def _device(self, saved: str, live: Any) -> torch.device:
        if isinstance(live, torch.Tensor) and not live.is_meta:
            return live.device
        if saved == "cuda" and not self._cpu_only and torch.cuda.is_available():
            # A trainer that never chose a current GPU must get no memory on the first.
            current = torch.device("cuda", torch.cuda.current_device())
            used = [device for device in self.devices if device.type == "cuda"]
            return current if current in used else min(used, key=str, default=current)
        return torch.device("cpu")

    def _local(self, target: torch.Tensor, path: str) -> tuple[torch.Tensor, Box | None]:
        """This rank's elements of a tensor, and their box unless they are all of it."""
        if type(target) in PLAIN:
            return target, None
        box = self._placements.of(target, path).box if _torch.is_dtensor(target) else None
        return _torch.unmarked(_torch.local_tensor(target)), box

    def _read(self, reading: Reading, source: Source, box: Box | None, local: torch.Tensor) -> None:
        reading.add(source, box, *self.uploads.destination(local, TORCH_DTYPES[source.tensor.dtype]))

    def _sparse(self, node: Node, live: Any) -> torch.Tensor:
        """Read at once, since torch must see the indices to check them."""
        _, (_, *components), layout, shape, coalesced = node
        reading, parts = Reading(self.catalog), list[Any]()
        sources = [self.source(name, self._holders, None) for _, name in components]
        for source in sources:
            parts.append(torch.empty(source.tensor.shape, dtype=TORCH_DTYPES[source.tensor.dtype], device="cpu"))
            self._read(reading, source, None, parts[-1])
        reading.run()
        options = {"size": shape, "device": self._device(sources[0].tensor.device, live), "check_invariants": True}
        if layout == "sparse_coo":
            return torch.sparse_coo_tensor(*parts, is_coalesced=coalesced, **options)
        return torch.sparse_compressed_tensor(*parts, layout=SPARSE_LAYOUTS[layout], **options)

    def _torch_generator(self, kind: str, state: bytes, *, live: Any) -> Any:
        device = live.device if type(live) is torch.Generator else self._device(kind, None)
        generator = torch.Generator(device)
        if device.type == kind:
            rng.set_state_bytes(generator, state)
        else:
            self.notes.append(
                f"a generator was saved on {printable(kind)} and is now on {device.type}: it has a new stream"
            )
            generator.manual_seed(rng.derive_seed(state, 0, 0))
        return self.in_place(generator, live, lambda: live.set_state(generator.get_state()))
