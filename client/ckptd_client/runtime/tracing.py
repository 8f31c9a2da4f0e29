"""Following what a library does to a state_dict before it writes that, on stand-ins that have no values."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard

import torch
from torch.overrides import TorchFunctionMode

from ckptd.errors import UnsupportedError, printable
from ckptd.format.pretrained import Elements, Join, Take, Weight, Zeros
from ckptd_client.runtime import _torch

_COPIES = {"clone", "contiguous", "flatten", "reshape"}
_JOINS = {"cat", "concat", "stack"}
_ZEROS = {"new_zeros", "zeros_like"}
_IN_PLACE = re.compile(r"[a-z].*_|__(setitem|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor|[lr]shift))__")


class Trace(TorchFunctionMode):
    """Inside it, stand-ins may be viewed, copied and joined. What is computed from them in any other way is unknown."""

    def __init__(self) -> None:
        super().__init__()
        self._held: dict[int, tuple[torch.Tensor, Elements | None]] = {}
        """By storage: a tensor that fills it in row-major order, and keeps its identity from being used again."""

    def stand_in(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        self._held[_torch.storage_identity(tensor)] = tensor, name
        return tensor

    def weight(self, name: str, tensor: torch.Tensor) -> Weight:
        if (elements := self._elements(tensor)) is None:
            raise UnsupportedError(f"save_pretrained computes {printable(name)}, which the snapshot does not hold")
        return Weight(tuple(tensor.shape), elements)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name, options = getattr(func, "__name__", ""), kwargs or {}
        if name == "__getitem__" and (kept := _picked(*args)):
            return self.__torch_function__(torch.cat, types, kept)
        result = func(*args, **options)
        changed = args[0] if args and _IN_PLACE.fullmatch(name) else options.get("out")
        if _is_stand_in(changed):
            self._held[_torch.storage_identity(changed)] = changed, None
        elif _is_stand_in(result) and (storage := _torch.storage_identity(result)) not in self._held:
            result = result if result.is_contiguous() else result.contiguous()
            storage = _torch.storage_identity(result)
            self._held[storage] = result, self._made(name, args, options, result)
        return result

    def _made(self, name: str, args: Sequence[Any], options: Mapping[str, Any], made: torch.Tensor) -> Elements | None:
        if name in _COPIES:
            return self._elements(args[0])
        if name in _JOINS and args:
            parts = [self._elements(each) for each in args[0] if each.numel()]
            dim = args[1] if args[1:] else options.get("dim", 0)
            known = [part for part in parts if part is not None]
            return Join(known, math.prod(made.shape[:dim])) if known and known == parts else None
        return Zeros(made.numel()) if name in _ZEROS else None

    def _elements(self, tensor: torch.Tensor) -> Elements | None:
        whole, elements = self._held.get(_torch.storage_identity(tensor), (tensor, None))
        if elements is None or tensor.dtype != whole.dtype:
            return None
        if tensor.is_contiguous() and tensor.numel() == whole.numel():
            return elements
        return Take(elements, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())


def _is_stand_in(value: Any) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.is_meta


def _picked(tensor: torch.Tensor, index: Any) -> tuple[list[torch.Tensor], int] | None:
    """`tensor[picks]` or `tensor[:, picks]`, with a list of positions or a mask, as the arguments of a `cat`."""
    *before, picks = index if isinstance(index, tuple) and index else (index,)
    if not (tensor.is_meta and isinstance(picks, list) and {*map(type, picks)} in ({bool}, {int})):
        return None
    if not all(isinstance(each, slice) and each == slice(None) for each in before):
        return None
    dim, places = len(before), [at for at, kept in enumerate(picks) if kept] if type(picks[0]) is bool else picks
    return [tensor.narrow(dim, at, 1) for at in places] or [tensor.narrow(dim, 0, 0)], dim
