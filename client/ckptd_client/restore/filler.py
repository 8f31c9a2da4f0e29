"""Turning saved trees into live values. Tensors are placed and their reads listed first, and filled later."""

import functools
from collections.abc import Callable, Collection, Hashable
from typing import Any

import msgspec
import torch
from torch import nn

from ckptd.errors import DamageError, MismatchError, printable
from ckptd.format import limits
from ckptd.format.boxes import Box
from ckptd.format.decoder import Decoder, blaming
from ckptd.format.derived import set_attributes
from ckptd.format.values import COMPOSITE_TAGS, SUBCLASS_TAGS, Node, attributes_in, tag_of
from ckptd.reading.catalog import NOBODY, Catalog, Held, Source
from ckptd.reading.reader import Reading
from ckptd_client.restore.placer import Placer
from ckptd_client.restore.shards import Shards
from ckptd_client.restore.subclasses import is_held, named_in_context, subclass
from ckptd_client.runtime import _torch
from ckptd_client.runtime.subclasses import trusted
from ckptd_client.runtime.tensors import PLAIN, TORCH_DTYPES
from ckptd_client.state import rng
from ckptd_client.state.adapters import fsdp1
from ckptd_client.state.attributes import attributes_of, is_object
from ckptd_client.state.composites import put_together

Place = Callable[[Source, Any], torch.Tensor]
"""Gives the tensor that a stored one goes into, given the live value in its position."""


class Filler(Placer, Decoder):
    def __init__(self, catalog: Catalog, *, cpu_only: bool = False) -> None:
        Placer.__init__(self, catalog, cpu_only=cpu_only)
        Decoder.__init__(self, trusted)
        self.shards = Shards(catalog)
        self.named: dict[str, Any] = {}
        """The classes and functions in the context of the live subclass whose saved context is being built."""
        self._objects: dict[Hashable, torch.Tensor] = {}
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
        self.raise_problems("cannot be read as a whole", "Choose other items, or one rank's own values")
        self.uploads.run(self.reading, lambda lender: self.reading.run(None, progress, lender))
        with blaming("a tensor subclass would not take what was saved", MismatchError, AssertionError):
            for update in self.updates:
                update()

    def raise_problems(self, complaint: str, remedy: str) -> None:
        if problems := self.problems:
            listed = "".join(f"\n  {problem}" for problem in problems[:20])
            more = f"\n  and {len(problems) - 20} more" if len(problems) > 20 else ""
            raise MismatchError(f"{self.catalog.snapshot} {complaint}:{listed}{more}\n{remedy}")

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

    def as_value(self, source: Source, live: Any) -> torch.Tensor:
        """Plain data is replaced, but a parameter is filled in place, since an optimizer may hold it."""
        if live is None or (type(live) is torch.Tensor and not live.requires_grad):  # most, by the shortest way
            return self.new(source, self.device_for(source.tensor.device, live))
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
            return torch.Size(self.plain(node[1], depth))
        if tag == "torch.device":
            return torch.device(str(node[1]))
        if tag == "torch.dtype":
            return TORCH_DTYPES[str(node[1])]
        if tag == "torch.Generator":
            return self._torch_generator(*self.plain(node[1], depth), live=live)
        return super().tagged(node, live, depth)

    def _tensor(self, node: Node, live: Any, depth: int) -> torch.Tensor:
        tag, name, learns, *more = node
        if tag == "parameter" and name in self.parameters:
            return self.parameters[name]
        tensor = (self._place or self.as_value)(self.source(name, self._holders, live, self._sharers), live)
        if tensor is not live:
            # One object for each, so that a parameter stays tied to itself, and its `detach()` stays detached.
            key = id(tensor), tag, learns, msgspec.json.encode(more)
            if key in self._objects:
                return self._objects[key]
            tensor = self._objects[key] = self._dressed(tensor, node, live)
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

    def _composite(self, node: Node, live: Any) -> Any:
        """Read at once, since torch must see the components to check them."""
        tag, (_, *components), *details = node
        reading, parts = Reading(self.catalog), list[Any]()
        sources = [self.source(name, self._holders, None) for _, name in components]
        for source in sources:
            if 0 not in source.tensor.shape:
                self.catalog.locate(source, Box.whole(source.tensor.shape))
            parts.append(torch.empty(source.tensor.shape, dtype=TORCH_DTYPES[source.tensor.dtype], device="cpu"))
            reading.add(source, None, self.uploads.destination(parts[-1], parts[-1].dtype)[0], parts[-1].data_ptr())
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


def _address(value: Any) -> int | None:
    return value.data_ptr() if type(value) in PLAIN and value.layout is torch.strided else None
