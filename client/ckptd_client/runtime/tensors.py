"""Small facts about tensors that saving and restoring share."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

import torch

from ckptd.errors import UnsupportedError, printable
from ckptd.format.dtypes import DTYPES
from ckptd.format.layout import extent
from ckptd_client.runtime import _torch
from ckptd_client.runtime.slices import Slice

T = TypeVar("T")


class _Dtypes(dict[str, torch.dtype]):
    def __missing__(self, name: str) -> NoReturn:
        raise UnsupportedError(
            f"the snapshot holds the dtype {printable(name):.100}, which torch {torch.__version__} lacks; "
            "use a newer torch, or leave that item out"
        )


PLAIN = (torch.Tensor, torch.nn.Parameter)
TORCH_DTYPES = _Dtypes({str(d).removeprefix("torch."): d for d in vars(torch).values() if type(d) is torch.dtype})
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items() if name in DTYPES}
SPARSE_LAYOUTS = {f"sparse_{kind}": getattr(torch, f"sparse_{kind}") for kind in ("coo", "csr", "csc", "bsr", "bsc")}
LOW_ADDRESS = 1 << 32
"""One below this may be only an offset, in a storage that has no memory."""

_MOST_SPREAD = 16
"""How many times its own size a new tensor may take, to keep the gaps between its elements."""
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Footprint(NamedTuple):
    """What a save of a rank's state can be expected to need."""

    array_bytes: list[int]
    devices: set[torch.device]


def flat_address(tensor: torch.Tensor) -> int:
    """Where a tensor's elements lie on its device in row-major order, or 0 if they do not."""
    return tensor.data_ptr() if tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg() else 0


def host_address(tensor: torch.Tensor) -> int:
    return flat_address(tensor) if tensor.is_cpu else 0


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same elements in a dtype that every device can copy and gather, and that no copy rounds."""
    tensor = tensor.detach()
    if tensor.is_conj() or tensor.is_neg() or tensor.element_size() not in _INTEGERS:
        return tensor
    return tensor.view(_INTEGERS[tensor.element_size()])


def strided_empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: Any) -> torch.Tensor:
    """A tensor with these strides, since kernels sum in the order of memory. Elements that would overlap are given
    a place each, and gaps are closed if they would waste much."""
    order, reach = sorted(range(len(shape)), key=lambda dim: strides[dim]), 1
    for dim in (dim for dim in order if shape[dim] > 1):
        if strides[dim] < reach:
            return torch.empty(shape, dtype=dtype, device=device)
        reach += (shape[dim] - 1) * strides[dim]
    size, span = torch.Size(shape).numel(), extent(shape, strides)
    if span > _MOST_SPREAD * size:
        dense = torch.empty([shape[dim] for dim in reversed(order)], dtype=dtype, device=device)
        return dense.permute([order[::-1].index(dim) for dim in range(len(shape))]).detach()
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    if span > size:  # torch.save would write out whatever the gaps held
        as_bits(tensor.as_strided((span,), (1,))).zero_()
    return tensor


class Ties(Generic[T]):
    """Remembers a value for each tensor, which the tensors that are tied to it share."""

    def __init__(self) -> None:
        self._by_address: dict[Hashable, tuple[torch.Tensor, T]] = {}
        """By identity, for those that have no elements here."""
        self._by_identity: dict[Hashable, T] = {}
        self.overlap = False
        """Whether two that are not tied have begun at one address."""

    def first(self, tensor: torch.Tensor, address: int, value: T) -> T:
        """The value of the first such tensor. `address` is that of its local elements."""
        # Addresses are enough to tell most tensors apart, and much cheaper.
        if (key := address or _identity(tensor)) not in self._by_address:
            self._by_address[key] = tensor, value
            return value
        earlier, its_value = self._by_address[key]
        self._by_identity.setdefault(_identity(earlier), its_value)
        identity = _identity(tensor)
        self.overlap |= identity not in self._by_identity
        return self._by_identity.setdefault(identity, value)

    def are_new(self, tensors: Sequence[torch.Tensor], addresses: Sequence[int]) -> bool:
        """Whether none can be tied to another of them, or to an earlier one."""
        keys = set(_keys(tensors, addresses))
        return len(keys) == len(tensors) and self._by_address.keys().isdisjoint(keys)

    def add_new(self, tensors: Sequence[torch.Tensor], addresses: Sequence[int], values: Iterable[T]) -> None:
        self._by_address.update(zip(_keys(tensors, addresses), zip(tensors, values, strict=True), strict=True))


def _keys(tensors: Sequence[torch.Tensor], addresses: Sequence[int]) -> Sequence[Hashable]:
    if all(addresses):
        return addresses
    return [address or _identity(tensor) for tensor, address in zip(tensors, addresses, strict=True)]


def _identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are the same elements in memory: tied weights, or a parameter and its `detach()`."""
    if type(tensor) is Slice:
        return tensor.identity
    local = _torch.local_tensor(tensor)
    view = local.storage_offset(), local.stride(), local.is_conj(), local.is_neg()
    return _torch.storage_identity(local), tensor.shape, tensor.dtype, view
