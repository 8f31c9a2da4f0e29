"""How far apart the elements of two tensors are."""

import math
from dataclasses import dataclass

import numpy as np

from ckptd.format.floats import WIDER, widen
from ckptd.reading.targets import Elements

_BLOCK = 1 << 18
"""Elements. The arithmetic on so many stays in the CPU's cache."""
_ROW = 1 << 10
"""Squares that are summed in their own type. The sum of so many is good to seven digits in float32."""
_LEAST_SUM = 1e-30
"""Squares that underflow in float32 make no difference to a larger sum."""


@dataclass
class Distance:
    """Of two tensors, or two blocks of them."""

    elements: int
    numeric: bool = True
    differing: int = 0
    largest: float = 0.0
    squares: float = 0.0
    """Of the differences."""
    base_squares: float = 0.0
    """Of the old values."""

    @property
    def relative(self) -> float:
        """The norm of the difference over the norm of the old tensor."""
        return math.sqrt(self.squares / self.base_squares) if self.base_squares else self.squares and math.inf

    def add(self, block: "Distance") -> None:
        self.differing += block.differing
        if block.largest > self.largest or math.isnan(block.largest):
            self.largest = block.largest
        self.squares += block.squares
        self.base_squares += block.base_squares


class Ruler:
    """For one thread. It has memory of its own, since new arrays for each block would cost more than the arithmetic."""

    def __init__(self) -> None:
        self._memory, self._flags = np.empty((3, _BLOCK)), np.empty(_BLOCK, bool)

    def distance(self, old: Elements, old_dtype: str, new: Elements, new_dtype: str) -> Distance:
        """Both are flat, and typed as `Dtype.zarr`."""
        distance = Distance(old.size)
        kinds = {np.dtype(WIDER.get(old_dtype, old.dtype)), np.dtype(WIDER.get(new_dtype, new.dtype))}
        are_floats = all(kind.kind == "f" or kind.itemsize < 8 for kind in kinds)  # or at least fit in one
        wide = np.result_type(np.float32, *kinds)
        with np.errstate(all="ignore"):
            for start in range(0, old.size, _BLOCK):
                blocks = old[start : start + _BLOCK], old_dtype, new[start : start + _BLOCK], new_dtype
                quick = self._of_ordinary(*blocks, wide, distance.largest) if are_floats else None
                distance.add(quick or _of_any(*blocks))
        return distance

    def _of_ordinary(
        self, old: Elements, old_dtype: str, new: Elements, new_dtype: str, wide: np.dtype[np.generic], record: float
    ) -> Distance | None:
        """None if the squares are too large or small for `wide`. `largest` is exact unless it is below `record`."""
        memory, flags = self._memory.view(wide)[:, : old.size], self._flags[: old.size]
        a, b = _values(old, old_dtype, memory[0]), _values(new, new_dtype, memory[1])
        delta = np.abs(np.subtract(b, a, out=memory[2]), out=memory[2])
        squares, base_squares, peak = _squares(delta), _squares(a), delta.max()
        is_lost = (squares < _LEAST_SUM and peak) or (base_squares < _LEAST_SUM and a.any())
        if is_lost or not math.isfinite(squares + base_squares):
            return None
        bits = f"u{old.itemsize}"
        before, after = (old.view(bits), new.view(bits)) if old_dtype == new_dtype else (a, b)
        differing = int(np.count_nonzero(np.not_equal(before, after, out=flags)))
        if peak and peak >= wide.type(record):  # the subtraction may have rounded
            (at,) = np.equal(delta, peak, out=flags).nonzero()
            peak = np.abs(np.subtract(b[at], a[at], dtype=np.float64)).max()
        return Distance(old.size, True, differing, float(peak), squares, base_squares)


def _values(stored: Elements, dtype: str, room: Elements) -> Elements:
    """In the type of `room`, and if need be in its memory."""
    if stored.dtype == room.dtype:
        return stored
    if dtype == "bfloat16" and room.dtype == np.float32:
        np.left_shift(stored, 16, out=room.view(np.uint32), dtype=np.uint32)
    else:
        room[:] = widen(stored, dtype)
    return room


def _of_any(old: Elements, old_dtype: str, new: Elements, new_dtype: str) -> Distance:
    a, b = widen(old, old_dtype), widen(new, new_dtype)
    wide = np.complex128 if "c" in (a.dtype.kind, b.dtype.kind) else np.float64
    base = a.astype(wide)
    if a.dtype == b.dtype and a.dtype.kind in "iu":  # a float64 cannot tell large integers apart
        delta = np.subtract(np.maximum(a, b), np.minimum(a, b), dtype=np.uint64, casting="unsafe").astype(wide)
    else:
        delta = b - base
    if old_dtype == new_dtype:
        bits = f"u{min(old.itemsize, 8)}"
        differs = old.view(bits) != new.view(bits)
        differs = differs if old.itemsize <= 8 else differs.reshape(old.size, -1).any(axis=1)
    else:
        differs = (a != b) & ~(np.isnan(base) & np.isnan(b))
    base_squares = _squares(base.view(np.float64))
    if not math.isfinite(base_squares):  # a mask of infinities that stays as it is makes no difference
        delta[~differs] = 0
        base_squares = _squares(base[np.isfinite(base)].view(np.float64))
    differing, largest = int(np.count_nonzero(differs)), float(np.abs(delta).max())
    return Distance(old.size, True, differing, largest, _squares(delta.view(np.float64)), base_squares)


def _squares(values: Elements) -> float:
    end = values.size - values.size % _ROW
    rows, rest = values[:end].reshape(-1, 1, _ROW), values[end:]
    return float(rest.dot(rest)) + (float((rows @ rows.swapaxes(1, 2)).sum(dtype=np.float64)) if end else 0)
