"""Encoding a rank's values, and gathering the tensors in them."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
import torch
from torch import nn

from ckptd.errors import UnsupportedError, printable
from ckptd.format import limits
from ckptd.format.values import Encoder, Node, is_text
from ckptd_client import _torch
from ckptd_client.items import Replicated, is_stateful
from ckptd_client.placement import Placement, Placements, flat_parameters
from ckptd_client.tensors import DTYPE_NAMES, PLAIN, SPARSE_LAYOUTS, Ties

FROZEN, TRAINABLE, BUFFER, VALUE, OPTIMIZER = range(5)
"""What a tensor is for. Arrays are laid out in this order."""

T = TypeVar("T")

_INLINE_BYTES = 4096
_FACTS = operator.attrgetter("__class__", "dtype", "shape", "device", "requires_grad")


class Leaf(msgspec.Struct, gc=False):
    """All that the layout of a part depends on, for one tensor."""

    name: str
    dtype: torch.dtype
    shape: torch.Size
    purpose: int
    device: torch.device
    placement: Placement | None


class Section(NamedTuple):
    """What encoding a run of plain tensors gave. It refers to none of them, which would keep them from the gate."""

    signature: tuple[object, ...]
    leaves: list[Leaf]
    names: set[str]
    result: Any


class Collector(Encoder):
    def __init__(self, placements: Placements, *, solo: bool, sections: dict[str, Section] | None = None) -> None:
        self.leaves: list[Leaf] = []
        self.tensors: list[torch.Tensor] = []
        """This rank's elements of each leaf."""
        self.purpose = VALUE
        self.placement: Placement | None = None
        """These two apply to the plain tensors that are met next."""
        self.parameter_names: dict[int, tuple[str, int]] = {}
        """The first path and the leaf of each module's parameter, by `id`."""
        self._placements, self._solo = placements, solo
        self._sections = {} if sections is None else sections
        self._names: set[str] = set()
        self._ties = Ties[int]()

    def encode(self, value: Any, path: str, depth: int = 0) -> Node:
        # Most of a state's values, by the shortest way.
        if type(value) is torch.Tensor and value.layout is torch.strided and not value.requires_grad:
            return ["tensor", self.leaves[self.add(value, path, self.purpose, self.placement)].name]
        return super().encode(value, path, depth)

    def other(self, value: Any, path: str, depth: int) -> Node:
        kind = type(value)
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if kind is torch.Size:
            return ["torch.Size", ["list", *value]]
        if kind in (torch.dtype, torch.device):
            return [f"torch.{kind.__name__}", str(value).removeprefix("torch.")]
        if kind is torch.Generator:
            return ["torch.Generator", self.encode([value.device.type, value.get_state().numpy().tobytes()], path)]
        if kind is Replicated or is_stateful(value):
            self.refuse(value, path, "give it a name of its own in the state, or have its owner store its state_dict()")
        return super().other(value, path, depth)

    def array(self, value: np.ndarray[Any, Any], path: str) -> Node:
        if value.nbytes <= _INLINE_BYTES:
            return super().array(value, path)
        # By name, since NumPy has two types for some sizes of integer, and torch takes only one.
        elements = np.require(value, requirements=("C", "A", "W")).view(value.dtype.name)
        index = self.add(torch.from_numpy(elements), path, self.purpose, self.placement)
        return ["ndarray", self.leaves[index].name]

    def add(self, tensor: torch.Tensor, path: str, purpose: int, placement: Placement | None) -> int:
        """The index of a dense tensor's leaf. A tensor that is tied to an earlier one has that one's."""
        local = tensor
        if type(tensor) not in PLAIN or tensor.is_nested:
            local, placement = self._unwrap(tensor, path, placement)
        if local.layout is not torch.strided or local.dtype not in DTYPE_NAMES:
            self.refuse(tensor, path, f"its layout is {local.layout} and its dtype {local.dtype}; convert it first")
        index, address, shape = len(self.leaves), local.data_ptr(), tensor.shape
        if address < 1 << 32:
            self._check_has_data(local, path)
        if (tied := self._ties.first(tensor, address, index)) != index:
            return tied
        if path in self._names or not path.isascii() or len(path) > limits.TENSOR_NAME:
            path = self._usable_name(path)
        if index >= limits.TENSORS or len(shape) > limits.DIMENSIONS:
            raise UnsupportedError(
                f"cannot save {printable(path)}: a rank may save {limits.TENSORS:,} tensors of "
                f"{limits.DIMENSIONS} dimensions at most"
            )
        self._names.add(path)
        self.leaves.append(Leaf(path, local.dtype, shape, purpose, local.device, None if self._solo else placement))
        self.tensors.append(local)
        return index

    def section(self, name: str, structure: object, values: list[Any], encode: Callable[[], T]) -> T:
        """The result of `encode`, which adds `values` in order and depends on nothing else but `structure`.

        If they are the same plain tensors as in the last save, it is not called, and its leaves are added again.
        """
        first, distinct = len(self.leaves), dict(zip(map(id, values), values, strict=True))
        tensors, earlier = list(distinct.values()), self._sections.pop(name, None)
        try:
            if not set(map(type, tensors)).issubset(PLAIN):
                raise TypeError
            addresses, facts = list(map(torch.Tensor.data_ptr, tensors)), list(map(_FACTS, tensors))
        except (TypeError, RuntimeError):  # other values, or sparse or nested tensors
            return encode()
        if len(set(addresses) - {0}) < len(tensors) or not self._ties.are_new(addresses):
            return encode()
        signature = structure, first, list(map(id, values)), addresses, facts
        if earlier and earlier.signature == signature:
            self.leaves += earlier.leaves
            self.tensors += tensors
            self._names |= earlier.names
            self._ties.add_new(tensors, addresses, range(first, len(self.leaves)))
        else:
            result, leaves = encode(), self.leaves[first:]
            earlier = Section(signature, leaves, {leaf.name for leaf in leaves}, result)
        self._sections[name] = earlier
        return earlier.result  # type: ignore[no-any-return]

    def _tensor(self, tensor: torch.Tensor, path: str) -> Node:
        if tensor.layout is not torch.strided and tensor.layout in SPARSE_LAYOUTS.values():
            return self._sparse(tensor, path)
        learns = tensor.requires_grad and tensor.is_leaf
        if not learns and not isinstance(tensor, nn.Parameter):
            return ["tensor", self.leaves[self.add(tensor, path, self.purpose, self.placement)].name]
        index = self.add(tensor, path, TRAINABLE if learns else self.purpose, self.placement)
        return ["parameter" if isinstance(tensor, nn.Parameter) else "tensor", self.leaves[index].name, learns]

    def _sparse(self, tensor: torch.Tensor, path: str) -> Node:
        if type(tensor) not in PLAIN:
            self.refuse(tensor, path, "it is a sparse tensor subclass; convert it to a plain sparse tensor")
        # Each rank keeps its own: equal sparse tensors need not have equal components.
        components = _torch.sparse_components(tensor.detach())
        names = [
            self.leaves[self.add(each, f"{path}/{i}", self.purpose, None)].name for i, each in enumerate(components)
        ]
        coalesced = tensor.layout == torch.sparse_coo and tensor.is_coalesced()
        layout = str(tensor.layout).removeprefix("torch.")
        node = ["sparse", ["list", *(["tensor", name] for name in names)], layout, list(tensor.shape), coalesced]
        return [*node, tensor.requires_grad] if isinstance(tensor, nn.Parameter) else node

    def _unwrap(
        self, tensor: torch.Tensor, path: str, placement: Placement | None
    ) -> tuple[torch.Tensor, Placement | None]:
        if nn.parameter.is_lazy(tensor):
            self.refuse(tensor, path, "it has no values yet; run a forward pass first")
        if _torch.is_flat_parameter(tensor):
            raise flat_parameters(path)
        if _torch.is_dtensor(tensor):
            placement = self._placements.of(tensor, path)
            if self._solo and placement.replicas != placement.group:
                self.refuse(tensor, path, "it is sharded, and with solo=True only rank 0 saves; save on every rank")
            local = _torch.local_tensor(tensor)
        else:
            local = _torch.unmarked(tensor)
        if type(local) not in PLAIN or local.is_nested:
            self.refuse(local, path, "tensor subclasses and nested tensors are not stored; save their plain tensors")
        return local, placement

    def _check_has_data(self, tensor: torch.Tensor, path: str) -> None:
        if tensor.is_meta:
            self.refuse(tensor, path, "it is on the meta device and has no values; materialise it first")
        if tensor.numel() and not tensor.untyped_storage().nbytes():
            self.refuse(tensor, path, "its storage has been freed")

    def _usable_name(self, path: str) -> str:
        if len(path) > limits.TENSOR_NAME:
            raise UnsupportedError(f"the path {printable(path):.100}... is over {limits.TENSOR_NAME} characters long")
        path = path if is_text(path) else printable(path)
        return f"{path}~{len(self.leaves)}" if path in self._names else path
