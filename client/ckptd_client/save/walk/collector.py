"""Encoding a rank's values, with torch's types among them."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from ckptd.errors import UnsupportedError
from ckptd.format import limits
from ckptd.format.values import Node
from ckptd_client.runtime import _torch
from ckptd_client.runtime.slices import Slice
from ckptd_client.runtime.subclasses import is_flattened
from ckptd_client.runtime.tensors import DTYPE_NAMES, PLAIN
from ckptd_client.save.walk.leaves import TRAINABLE, VALUE, Gatherer, Section
from ckptd_client.save.walk.subclasses import encode_parts
from ckptd_client.state import rng
from ckptd_client.state.adapters import deepspeed, fsdp1
from ckptd_client.state.attributes import attributes_of, is_object
from ckptd_client.state.composites import STORAGES, constant_node, is_composite, take_apart
from ckptd_client.state.items import PerRank, Reference, Replicated, is_stateful
from ckptd_client.state.placement import Placement, Placements

_INLINE_BYTES = 4096


class Collector(Gatherer):
    def __init__(self, placements: Placements, *, solo: bool, sections: dict[str, Section] | None = None) -> None:
        super().__init__(placements, solo=solo, sections=sections)
        self.purpose = VALUE
        self.placement: Placement | None = None
        """These two apply to the plain tensors that are met next."""
        self.parameter_names: dict[int, tuple[str, int]] = {}
        """The first path and the leaf of each module's parameter, by `id`."""
        self.state_dicts: set[str] = set()
        self.references: Mapping[tuple[str, int], Reference] = {}
        """By path and `id`, what is saved as an item of its own. A restore would find it at no other path."""
        self._open: set[int] = set()
        """The objects whose attributes are being encoded."""

    def encode(self, value: Any, path: str, depth: int = 0) -> Node:
        # Most of a state's values, by the shortest way.
        if (
            type(value) is torch.Tensor
            and value.dtype in DTYPE_NAMES
            and value.layout is torch.strided
            and not (value.requires_grad or value.__dict__ or value.is_nested)
        ):
            return ["tensor", self.leaves[self._add(value, value, path, self.purpose, self.placement)].name]
        if type(value) is Slice and not value.requires_grad:
            return ["tensor", self.leaves[self.add(value, path, self.purpose, None)].name]
        if self.references and (path, id(value)) in self.references:
            return self._reference(value, path, depth)
        if type(value) is OrderedDict and hasattr(value, "_metadata"):
            self.state_dicts.add(path)
        return super().encode(value, path, depth)

    def other(self, value: Any, path: str, depth: int) -> Node:
        kind = type(value)
        if isinstance(value, torch.Tensor):
            return self._tensor(fsdp1.as_slice(value, path), path, depth)
        if kind in STORAGES:
            return self._composite(value, path)
        if node := constant_node(value):
            return node
        if kind is torch.Generator:
            return ["torch.Generator", self.encode([value.device.type, rng.state_bytes(value)], path)]
        if kind is PerRank:
            return self.encode(value.value, path, depth)
        if kind is Replicated or is_stateful(value):
            self.refuse(value, path, "give it a name of its own in the state, or have its owner store its state_dict()")
        return super().other(value, path, depth)

    def array(self, value: np.ndarray[Any, Any], path: str) -> Node:
        if value.nbytes <= _INLINE_BYTES:
            return super().array(value, path)
        # By size, since NumPy has two types for some sizes of integer, and torch takes only one.
        elements = (value if value.flags.carray else np.array(value, order="C")).view(value.dtype.str)
        index = self.add(torch.from_numpy(elements), path, self.purpose, self.placement)
        return ["ndarray", self.leaves[index].name]

    def with_attributes(self, node: Node, tensor: torch.Tensor, path: str, depth: int = 0) -> Node:
        """A tensor's node. A subclass is whole or refused, while a plain tensor keeps what is plain data."""
        if _torch.is_spread(tensor) or id(tensor) in self._open:
            return node
        attributes = self._attributes(tensor, f"{path}/attributes", depth, strict=type(tensor) not in PLAIN)
        return [*node[:2], len(node) > 2 and node[2], attributes] if attributes else node

    def _reference(self, value: Any, path: str, depth: int) -> Node:
        self.needs.add("item")
        name, attribute, own = self.references[path, id(value)]
        if attribute is None:
            return ["item", name]
        added = self.encode({key: each for key, each in value.items() if key not in own}, path, depth)
        return ["state_dict", added, name, ["list", *attribute]]

    def _tensor(self, tensor: torch.Tensor, path: str, depth: int) -> Node:
        if is_flattened(tensor):
            purpose = TRAINABLE if tensor.requires_grad and tensor.is_leaf else self.purpose
            return encode_parts(self, tensor, path, purpose, self.placement, depth)
        if is_composite(tensor):
            return self._composite(tensor, path)
        deepspeed.refuse_partitioned([(path, tensor)])
        learns, parameter = tensor.requires_grad and tensor.is_leaf, isinstance(tensor, nn.Parameter)
        name = self.leaves[self.add(tensor, path, TRAINABLE if learns else self.purpose, self.placement)].name
        node = ["parameter" if parameter else "tensor", name, *[learns] * (learns or parameter)]
        if (kind := type(tensor)) in PLAIN or _torch.is_spread(tensor):
            return self.with_attributes(node, tensor, path, depth) if vars(tensor) else node
        attributes = self.with_attributes(node, tensor, path, depth)[3:] or [{}]
        return [*node[:2], learns, *attributes, f"{kind.__module__}:{kind.__qualname__}"]

    def _attributes(self, owner: object, path: str, depth: int, *, strict: bool) -> dict[str, Node]:
        tree = {}
        self._open.add(id(owner))
        for name, value in attributes_of(owner).items():
            if id(value) in self._open:
                continue
            if strict and is_object(value) and depth < limits.NESTING:
                inner = self._attributes(value, f"{path}/{name}", depth + 1, strict=True)
                tree[name] = ["object", inner, f"{type(value).__module__}:{type(value).__qualname__}"]
                continue
            try:
                tree[name] = self.encode(value, f"{path}/{name}", depth + 1)
            except UnsupportedError:
                if strict:
                    raise
        self._open.remove(id(owner))
        return tree

    def _composite(self, value: Any, path: str) -> Node:
        jagged = getattr(value, "layout", None) is torch.jagged and value.is_contiguous()
        if type(value) not in (*PLAIN, *STORAGES) and not jagged:
            self.refuse(value, path, "it is a sparse, quantized or nested tensor subclass; save its plain tensors")
        # Each rank keeps its own: equal sparse tensors need not have equal components.
        tag, parts, details = take_apart(value)
        names = [self.leaves[self.add(each, f"{path}/{i}", self.purpose, None)].name for i, each in enumerate(parts)]
        node = [tag, ["list", *(["tensor", name] for name in names)], *details]
        return [*node, value.requires_grad] if tag == "sparse" and isinstance(value, nn.Parameter) else node
