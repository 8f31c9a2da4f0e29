"""The dense tensors that a walk gathers, each once and under a name of its own."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import msgspec
import torch
from torch import nn

from ckptd.errors import UnsupportedError, printable
from ckptd.format import limits
from ckptd.format.layout import extent
from ckptd.format.values import Encoder, is_text
from ckptd_client.runtime import _torch
from ckptd_client.runtime.fsdp1 import is_flat
from ckptd_client.runtime.tensors import DTYPE_NAMES, LOW_ADDRESS, PLAIN, Ties
from ckptd_client.state.attributes import attributes_of
from ckptd_client.state.placement import Placement, Placements, flat_parameters

FROZEN, TRAINABLE, BUFFER, VALUE, GRADIENT, OPTIMIZER = range(6)
"""What a tensor is for. Arrays are laid out in this order."""

T = TypeVar("T")

_FACTS = operator.attrgetter("__class__", "dtype", "shape", "requires_grad")


class Leaf(msgspec.Struct, gc=False):
    """All that the layout of a part depends on, for one tensor."""

    name: str
    dtype: torch.dtype
    shape: torch.Size
    purpose: int
    device: torch.device
    placement: Placement | None
    strides: tuple[int, ...] = ()
    """Empty if it is contiguous."""
    base: tuple[str, int] = ("", 0)
    """The leaf that it is a view of, and its offset there."""
    drifts: bool = False
    """Whether each rank writes to its own copy outside an optimizer step."""
    master: str = ""
    """The leaf that it is the rounded copy of."""


class Section(NamedTuple):
    """What encoding a run of dense tensors gave. It refers to none of them, which would keep them from the gate."""

    signature: tuple[object, ...]
    leaves: list[Leaf]
    names: set[str]
    has_views: bool
    result: Any


class Gatherer(Encoder):
    def __init__(self, placements: Placements, *, solo: bool, sections: dict[str, Section] | None) -> None:
        super().__init__()
        self.leaves: list[Leaf] = []
        self.tensors: list[torch.Tensor] = []
        """This rank's elements of each leaf."""
        self._placements, self._solo = placements, solo
        self._sections = {} if sections is None else sections
        self._names: set[str] = set()
        self._ties = Ties[int]()
        self._has_views = False

    def add(self, tensor: torch.Tensor, path: str, purpose: int, placement: Placement | None) -> int:
        """The index of a dense tensor's leaf. A tensor that is tied to an earlier one has that one's."""
        local = tensor
        if type(tensor) not in PLAIN or tensor.is_nested:
            local, placement = self._unwrap(tensor, path, placement)
        if local.layout is not torch.strided or local.dtype not in DTYPE_NAMES:
            self.refuse(tensor, path, f"its layout is {local.layout} and its dtype {local.dtype}; convert it first")
        return self._add(tensor, local, path, purpose, placement)

    def _add(
        self, tensor: torch.Tensor, local: torch.Tensor, path: str, purpose: int, placement: Placement | None
    ) -> int:
        index, address, shape = len(self.leaves), local.data_ptr(), tensor.shape
        if address < LOW_ADDRESS:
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
        strides = () if local.is_contiguous() or (placement and placement.boxes) else local.stride()
        if placement and placement.mesh.interleave:
            local = placement.packed(local)
        placement = None if self._solo else placement
        if not (placement and placement.boxes) and local.storage_offset():
            self._has_views = True
        self.leaves.append(Leaf(path, local.dtype, shape, purpose, local.device, placement, strides))
        self.tensors.append(local)
        return index

    def place(self, tensor: torch.Tensor, path: str) -> Placement:
        placement = self._placements.of(tensor, path)
        if self._solo and placement.is_sharded:
            self.refuse(tensor, path, "it is sharded, and with solo=True only rank 0 saves; save on every rank")
        return placement

    def can_place(self, tensor: Any) -> bool:
        try:
            return not _torch.is_dtensor(tensor) or bool(self._placements.of(tensor, ""))
        except UnsupportedError:
            return False

    def link_views(self, first: int) -> None:
        """Note which of the leaves from `first` on lie inside another of them, as the views of a flat buffer do."""
        if not (self._has_views or self._ties.overlap):
            return
        self._has_views = self._ties.overlap = False
        sharing: defaultdict[object, list[int]] = defaultdict(list)
        for index, tensor in enumerate(self.tensors[first:], first):
            placement = self.leaves[index].placement
            if not (placement and placement.boxes) and tensor.numel() and not (tensor.is_conj() or tensor.is_neg()):
                sharing[_torch.storage_identity(tensor), tensor.dtype].append(index)
        for indices in sharing.values():
            largest = max(indices, key=lambda index: (not self.leaves[index].strides, self.tensors[index].numel()))
            base, size = self.leaves[largest], self.tensors[largest].numel()
            for index in indices if not base.strides else ():
                leaf, offset = self.leaves[index], self.tensors[index].storage_offset()
                offset -= self.tensors[largest].storage_offset()
                if index != largest and 0 <= offset <= size - extent(leaf.shape, leaf.strides):
                    self.leaves[index] = msgspec.structs.replace(leaf, base=(base.name, offset))

    def section(self, name: str, structure: object, values: list[Any], encode: Callable[[], T], *, bare: bool) -> T:
        """The result of `encode`, which adds `values` in order and depends on nothing else but `structure`.
        With `bare`, it takes no notice of the attributes of plain tensors.

        If they are the same plain tensors as in the last save, or spread ones that are laid out the same, it is not
        called, and its leaves are added again.
        """
        first, distinct = len(self.leaves), dict(zip(map(id, values), values, strict=True))
        tensors, earlier = list(distinct.values()), self._sections.pop(name, None)
        all_plain = set(map(type, tensors)).issubset(PLAIN)
        own = tensors if all_plain else list(map(_torch.local_tensor, tensors))
        try:
            if not (all_plain or set(map(type, own)).issubset(PLAIN)):
                raise TypeError
            addresses = list(map(torch.Tensor.data_ptr, own))
            if (all_plain and not all(addresses)) or not self._ties.are_new(tensors, addresses):
                raise TypeError
            plain = tensors if all_plain else [each for each in tensors if type(each) in PLAIN]
            if not bare and any(map(attributes_of, filter(vars, plain))):
                raise TypeError
            if all_plain:
                which: object = list(map(id, values)), addresses
            else:  # an engine's stand-ins are new at each save
                places = dict(zip(distinct, itertools.count()))
                which = list(map(places.get, map(id, values))), list(map(self._layout, tensors, own, addresses))
            strides = all(map(torch.Tensor.is_contiguous, own)) or list(map(torch.Tensor.stride, own))
            signature = structure, first, which, list(map(_FACTS, tensors)), strides
        except (TypeError, RuntimeError, UnsupportedError):  # other values, ties, or sparse or nested tensors
            signature = None
        if signature is None:
            return encode()
        if earlier and earlier.signature == signature:
            self.leaves += earlier.leaves
            self.tensors += own
            self._names |= earlier.names
            self._has_views |= earlier.has_views
            self._ties.add_new(tensors, addresses, range(first, len(self.leaves)))
        else:
            result, leaves = encode(), self.leaves[first:]
            if len(leaves) != len(tensors):  # quantized ones, which have components
                return result
            earlier = Section(signature, leaves, {leaf.name for leaf in leaves}, self._has_views, result)
        self._sections[name] = earlier
        return earlier.result  # type: ignore[no-any-return]

    def _layout(self, tensor: torch.Tensor, local: torch.Tensor, address: int) -> object:
        """What a leaf and its node depend on, beside `_FACTS` and the strides."""
        if address < LOW_ADDRESS:
            self._check_has_data(local, "")
        placement = None if local is tensor else self._placements.of(tensor, "")
        if placement and placement.mesh.interleave:  # its leaf may be a copy
            raise TypeError
        is_parameter = isinstance(tensor, nn.Parameter)
        return placement, is_parameter, tensor.is_leaf, local.dtype, local.device, local.storage_offset()

    def _unwrap(
        self, tensor: torch.Tensor, path: str, placement: Placement | None
    ) -> tuple[torch.Tensor, Placement | None]:
        if nn.parameter.is_lazy(tensor):
            self.refuse(tensor, path, "it has no values yet; run a forward pass first")
        if is_flat(tensor):
            raise flat_parameters(path)
        if _torch.is_spread(tensor):
            placement = self.place(tensor, path)
            local = _torch.local_tensor(tensor)
        else:
            local = _torch.unmarked(tensor)
        if type(local) not in PLAIN or local.is_nested:
            self.refuse(
                local, path, "it has __torch_dispatch__ but no __tensor_flatten__; add that, or save its plain tensors"
            )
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
