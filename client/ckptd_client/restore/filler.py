"""Turning saved trees into live values. Tensors are placed and their reads listed first, and filled later."""

import functools
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import msgspec
import torch
from torch import nn

from ckptd.errors import DamageError, MismatchError, UnsupportedError, printable
from ckptd.format import limits
from ckptd.format.boxes import Box
from ckptd.format.decoder import Decoder, blaming
from ckptd.format.derived import set_attributes
from ckptd.format.values import COMPOSITE_TAGS, SUBCLASS_TAGS, Node, attributes_in, tag_of
from ckptd.reading.catalog import NOBODY, Catalog, Held, Source
from ckptd.reading.reader import Reading
from ckptd.system.pages import SMALLEST
from ckptd_client.restore.shards import Shards
from ckptd_client.restore.subclasses import is_held, named_in_context, subclass
from ckptd_client.restore.uploads import Uploads
from ckptd_client.runtime import _torch
from ckptd_client.runtime.subclasses import is_flattened, plain_pattern
from ckptd_client.runtime.tensors import PLAIN, TORCH_DTYPES, Ties, strided_empty
from ckptd_client.state import rng
from ckptd_client.state.adapters import fsdp1
from ckptd_client.state.attributes import attributes_of, is_object
from ckptd_client.state.composites import put_together
from ckptd_client.state.placement import Placement, Placements

Place = Callable[[Source, Any], torch.Tensor]
"""Gives the tensor that a stored one goes into, given the live value in its position."""
ON_META = "is on the meta device: call to_empty(device=...) before restoring"


class Filler(Decoder):
    def __init__(self, catalog: Catalog, *, cpu_only: bool = False) -> None:
        super().__init__()
        self.catalog, self.reading, self.cpu_only = catalog, Reading(catalog), cpu_only
        self.shards = Shards(catalog)
        self.named: dict[str, Any] = {}
        """The classes and functions in the context of the live subclass whose saved context is being built."""
        self.uploads = Uploads()
        self.problems: list[str] = []
        """Mismatches, gathered so that one error can list them all."""
        self.targets: list[torch.Tensor] = []
        """The live tensors that are filled in place."""
        self.masters: Mapping[int, torch.Tensor] = {}
        """By a live parameter's `id`, the weights from which its engine overwrites it. They are filled with it."""
        self.devices: set[torch.device] = set()
        self._placements = Placements()
        self._filled = Ties[Source]()
        self._new: dict[Hashable, torch.Tensor] = {}
        self._reused: dict[str, torch.Tensor] = {}
        self.parameters: dict[str, torch.Tensor] = {}
        """By stored name, the live parameters that a saved reference to one stands for."""
        self._path, self._holders, self._sharers, self._beside = "", NOBODY, NOBODY, None
        self._place: Place | None = None

    def build(
        self,
        held: Held,
        live: Any = None,
        place: Place | None = None,
        sharers: frozenset[int] = NOBODY,
        beside: Any = None,
    ) -> Any:
        """A saved value. Its tensors hold their elements only once `reading` has run, and `updates` after that.

        Tensor subclasses in it are laid out like the parameter `beside`.
        """
        outer = self._path, self._holders, self._place, self._sharers, self._beside
        node, self._holders = self.catalog.pick(held)
        self._path, self._place, self._sharers, self._beside = held.path, place, sharers, beside
        try:
            return self.decode(node, live)
        finally:  # a cycle would leave every tensor's records to the collector
            self._path, self._holders, self._place, self._sharers, self._beside = outer

    def read(self, progress: Callable[[int], object] = lambda _: None) -> None:
        """Complete the values that have been built, for a reader that is no part of a restore."""
        self.uploads.run(self.reading, lambda lender: self.reading.run(None, progress, lender))
        with blaming("a tensor subclass would not take what was saved", MismatchError, AssertionError):
            for update in self.updates:
                update()

    def fill_attributes(self, held: Held, tensor: torch.Tensor, shown: Collection[int] = ()) -> None:
        """Give a live tensor its saved attributes. Those at the addresses `shown` are in their module's state_dict."""
        node, self._holders = self.catalog.pick(held)
        kept = [name for name, old in attributes_of(tensor).items() if _address(old) in shown]
        # A module may move such a tensor elsewhere and leave None, as an 8-bit layer does at its first use.
        tree = {name: child for name, child in attributes_in(node).items() if child is not None or name not in kept}
        self._sharers = NOBODY
        self._attributes(tree, tensor, tensor, 0)

    def layer_versions(self, held: Held) -> dict[str, Any]:
        """The `_metadata` of a saved state_dict, merged over the ranks."""
        attributes = [self.decode(node[2]) or {} for node, _ in held.versions if tag_of(node) == "OrderedDict"]
        return {key: value for each in attributes for key, value in (each.get("_metadata") or {}).items()}

    def source(self, name: str, holders: frozenset[int], live: Any, sharers: frozenset[int] = NOBODY) -> Source:
        return self.catalog.source(name, holders, (live is not None and self.sharers_of(live, name)) or sharers)

    def sharers_of(self, live: Any, path: str) -> frozenset[int]:
        """The ranks that hold a live, spread tensor together."""
        return self._placements.of(live, path).group if _torch.is_spread(live) else NOBODY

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
        if address < 1 << 32 and local.numel() and not local.untyped_storage().nbytes():
            raise UnsupportedError(f"cannot restore into {printable(path)}: its storage has been freed")
        earlier = self._filled.first(target, address, source)
        if earlier is source:
            for box, part in placement.parts(local) if placement else [(None, local)]:
                self._read(self.reading, source, box, part)
            if id(target) in self.masters:
                self.fill(self.catalog.master(source), self.masters[id(target)], path)
            self.targets.append(target)
            self.devices.add(local.device)
        elif (earlier.name, earlier.rank) != (source.name, source.rank):
            names = f"{printable(earlier.name)} and {printable(source.name)}"
            complaint = f"{names} are one tied tensor here, but were saved with different values; untie or exclude one"
            self.catalog.must_match.append((complaint, [earlier, source]))
        return True

    def fill_box(self, source: Source, box: Box, target: torch.Tensor) -> None:
        self._read(self.reading, source, box, target)
        self.devices.add(target.device)

    def new(
        self, source: Source, device: torch.device, like: Any = None, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """A tensor for a stored one, laid out as that was, or `like` another. Ties and views come back as such."""
        dtype = dtype or TORCH_DTYPES[source.tensor.dtype]
        layout = (like.device_mesh, like.placements) if _torch.is_dtensor(like) else None
        key = source.name, source.rank, device, dtype, layout
        if (tensor := self._new.get(key)) is not None:
            return tensor
        stored = source.tensor
        if like is None and not self.catalog.whole_piece(source):  # or metadata could ask for more than is stored
            self.catalog.locate(source, Box.whole(stored.shape))
        if like is not None:
            tensor = torch.empty_like(plain_pattern(like) if is_flattened(like) else like, dtype=dtype, device=device)
        elif stored.base and (tensor := self._view(source, device, dtype)) is not None:
            return self._new.setdefault(key, tensor)
        elif stored.strides:
            tensor = strided_empty(stored.shape, stored.strides, dtype, device)
        else:
            tensor = torch.empty(size=stored.shape, dtype=dtype, device=device)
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
                self._filled.are_new([at := local.data_ptr()])
                or self._filled.first(live, at, source)[::2] == source[::2]
            )
            and self.fill(source, live, source.name)
        )
        if fits:
            self._reused[source.name] = live
        return fits

    def as_value(self, source: Source, live: Any) -> torch.Tensor:
        """Plain data is replaced, but a parameter is filled in place, since an optimizer may hold it."""
        if (sliced := fsdp1.as_slice(live, source.name)) is not live:
            self.fill(source, sliced, source.name)
            return live  # type: ignore[no-any-return]
        if is_held(live):
            self.fill(source, live, source.name)
            return live  # type: ignore[no-any-return]
        if _torch.is_dtensor(live) and live.shape == source.tensor.shape:
            return self.new(source, live.device, live)
        return self.new(source, self.device_for(source.tensor.device, live))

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
            return self._tensor(node, live, depth)
        if tag == "ndarray":
            return self.reading.add_array(self.source(node[1], self._holders, None))
        if tag in COMPOSITE_TAGS:
            return self._composite(node, live)
        if tag in SUBCLASS_TAGS:
            like = live if self._beside is None else self._beside
            return subclass(
                self, Held(self._path, [(node, self._holders)]), live, like, self._sharers, bool(self._place)
            )
        if tag in ("global", "instance"):
            return named_in_context(self, node[-1], self.value(node[1], None, depth) if tag == "instance" else None)
        if tag == "object":
            return dict.copy(self.value(node[1], None, depth))
        if tag in ("torch.layout", "torch.qscheme"):
            constant = vars(torch)[node[1]]
            if f"torch.{type(constant).__name__}" != tag:
                raise ValueError(f"not a {tag}")
            return constant
        if tag == "torch.Size":
            return torch.Size(self.value(node[1], None, depth))
        if tag == "torch.device":
            return torch.device(str(node[1]))
        if tag == "torch.dtype":
            return TORCH_DTYPES[str(node[1])]
        if tag == "torch.Generator":
            return self._torch_generator(*self.value(node[1], None, depth), live=live)
        return super().tagged(node, live, depth)

    def _tensor(self, node: Node, live: Any, depth: int) -> torch.Tensor:
        tag, name, learns, *more = node
        if tag == "parameter" and name in self.parameters:
            return self.parameters[name]
        tensor = (self._place or self.as_value)(self.source(name, self._holders, live, self._sharers), live)
        if tensor is not live:
            # One object for each, so that a parameter stays tied to itself, and its `detach()` stays detached.
            key = id(tensor), tag, learns, msgspec.json.encode(more)
            if key in self._new:
                return self._new[key]
            tensor = self._new[key] = self._dressed(tensor, node, live)
        if more:
            self._attributes(more[0], tensor, live, depth)
        return tensor

    def _dressed(self, tensor: torch.Tensor, node: Node, live: Any) -> torch.Tensor:
        """As the class that was saved, if that is loaded. None of its code is run."""
        plain = nn.Parameter(tensor, node[2]) if node[0] == "parameter" else tensor.detach().requires_grad_(node[2])
        if len(node) < 5:
            return plain
        kind = self.known_class(node[4], live)
        if not (kind and issubclass(kind, torch.Tensor)) or _torch.dispatches(kind) or type(tensor) not in PLAIN:
            self.note_stand_in(node[4], type(plain))
            return plain
        return tensor.detach().as_subclass(kind).requires_grad_() if node[2] else tensor.detach().as_subclass(kind)

    def _attributes(self, tree: dict[str, Node], owner: Any, live: Any, depth: int) -> None:
        """An object among them is never made. The live one in its place is filled."""
        held = attributes_of(live) if live is not None and not _torch.is_dtensor(live) else {}
        found, place, self._place = {}, self._place, self.as_object_state if owner is live else None
        for name, child in tree.items():
            if _torch.is_mark(name) or depth > 3 * limits.NESTING:
                raise DamageError(f"a stored tensor has an impossible attribute {name!r:.40}")
            old = held.get(name)
            if tag_of(child) != "object":
                found[name] = self.value(child, old, depth + 1)
            elif is_object(old) and type(old).__qualname__ == child[2].partition(":")[2]:
                self._attributes(child[1], old, old, depth + 1)
                found[name] = old
            elif owner is live:
                self.problems.append(
                    f"a {type(live).__name__} was saved with a {printable(child[2])} as its {printable(name)}, and has "
                    f"a {type(old).__name__} here; set it up as it was, such as by quantizing it, before the restore"
                )
            else:
                found[name] = self.value(child, None, depth + 1)
                if type(owner) not in PLAIN:
                    self.note_stand_in(child[2], dict)
        self._place = place
        if owner is live:
            self.updates.append(functools.partial(set_attributes, owner, found))
        else:
            set_attributes(owner, found)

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

    def device_for(self, saved: str, live: Any) -> torch.device:
        if isinstance(live, torch.Tensor) and not live.is_meta:
            return live.device
        if saved == "cuda" and not self.cpu_only and torch.cuda.is_available():
            # A trainer that never chose a current GPU must get no memory on the first.
            current = torch.device("cuda", torch.cuda.current_device())
            used = [device for device in self.devices if device.type == "cuda"]
            return current if current in used else min(used, key=str, default=current)
        return torch.device("cpu")

    def _local(self, target: torch.Tensor, path: str) -> tuple[torch.Tensor, Placement | None]:
        """This rank's elements of a tensor, and their placement unless they are all of it."""
        if type(target) in PLAIN:
            return target, None
        placement = self._placements.of(target, path) if _torch.is_spread(target) else None
        return _torch.unmarked(_torch.local_tensor(target)), placement

    def _read(self, reading: Reading, source: Source, box: Box | None, local: torch.Tensor) -> None:
        reading.add(source, box, *self.uploads.destination(local, TORCH_DTYPES[source.tensor.dtype]))

    def _composite(self, node: Node, live: Any) -> Any:
        """Read at once, since torch must see the components to check them."""
        tag, (_, *components), *details = node
        reading, parts = Reading(self.catalog), list[Any]()
        sources = [self.source(name, self._holders, None) for _, name in components]
        for source in sources:
            if 0 not in source.tensor.shape:
                self.catalog.locate(source, Box.whole(source.tensor.shape))
            parts.append(torch.empty(source.tensor.shape, dtype=TORCH_DTYPES[source.tensor.dtype], device="cpu"))
            self._read(reading, source, None, parts[-1])
        reading.run()
        return put_together(tag, parts, details, self.device_for(sources[0].tensor.device if sources else "cpu", live))

    def _torch_generator(self, kind: str, state: bytes, *, live: Any) -> Any:
        device = live.device if type(live) is torch.Generator else self.device_for(kind, None)
        generator = torch.Generator(device)
        if device.type == kind:
            rng.set_state_bytes(generator, state)
        else:
            self.notes.append(
                f"a generator was saved on {printable(kind)} and is now on {device.type}: it has a new stream"
            )
            generator.manual_seed(rng.derive_seed(state, 0, 0))
        return self.in_place(generator, live, lambda: live.set_state(generator.get_state()))


def _has_strides(tensor: torch.Tensor, strides: tuple[int, ...] | None) -> bool:
    """Empty stands for contiguous, and None for any. An expanded tensor has no room for its elements."""
    if strides == ():
        return tensor.is_contiguous()
    return 0 not in tensor.stride() and strides in (None, tensor.stride())


def _address(value: Any) -> int | None:
    return value.data_ptr() if type(value) in PLAIN and value.layout is torch.strided else None
