"""Tensors that are written in another form than they are stored in: cut, joined, transposed or interpolated."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ckptd.errors import DamageError, some
from ckptd.format import pretrained
from ckptd.format.boxes import Box
from ckptd.format.pretrained import Join, Take, Zeros
from ckptd.reading.catalog import Source
from ckptd.reading.reader import Reading
from ckptd.reading.targets import Elements
from ckptd.tools.export.request import Request

_BORROWED_BYTES = 32 << 20
"""Of other memory than the target's, at each step."""


class Between(NamedTuple):
    """`start + weight * (end - start)`."""

    start: Source
    end: Source
    weight: float


class Made(NamedTuple):
    """Elements in row-major order, of which `parts` are those that `step` works on."""

    size: int
    step: Source | Between | Take | Join | Zeros
    parts: tuple["Made", ...] = ()

    @classmethod
    def of(cls, source: Source | Between) -> "Made":
        return cls(math.prod((source.start if isinstance(source, Between) else source).tensor.shape), source)

    @classmethod
    def checked(cls, step: pretrained.Elements, stored: Mapping[str, "Made"], name: str, depth: int = 0) -> "Made":
        """`name` is the weight that the step leads to."""
        if isinstance(step, str):
            return stored[step]
        if isinstance(step, Zeros):
            return cls(step.count, step)
        if depth < pretrained.DEPTH:
            inner = [step.of] if isinstance(step, Take) else step.parts
            parts = tuple(cls.checked(each, stored, name, depth + 1) for each in inner)
            if isinstance(step, Join) and all(part.size and part.size % step.rows == 0 for part in parts):
                return cls(sum(part.size for part in parts), step, parts)
            if isinstance(step, Take) and len(step.shape) == len(step.strides):
                size = math.prod(step.shape)
                if not size or max(size, step.offset + _extent(step.shape, step.strides)) <= parts[0].size:
                    return cls(size, step, parts)
        raise DamageError(f"the snapshot describes an impossible weight {some([name])}")


class Gathering:
    """Reads elements into arrays. What has to pass through other memory is done as that fills up."""

    def __init__(self, request: Request) -> None:
        self._request, self._reading = request, Reading(request.catalog)
        self._afterwards: list[Callable[[], object]] = []
        self._borrowed = 0

    def add(self, made: Made, begin: int, target: Elements, dtype: str) -> None:
        """`target` is flat and contiguous, and is filled with the elements from `begin` on by the end of `run`."""
        step, end = made.step, begin + target.size
        if isinstance(step, Zeros):
            target[:] = 0
            return
        if isinstance(step, Between):
            for at in range(0, target.size, length := _BORROWED_BYTES // 16):
                self._interpolate(step, begin + at, target[at : at + length], dtype)
            return
        shape = (
            step.shape
            if isinstance(step, Take)
            else (step.rows, made.size // step.rows)
            if isinstance(step, Join)
            else step.tensor.shape
        )
        for box in Box.whole(shape).cut(begin, end):
            place, target = target[: box.size].reshape(box.shape), target[box.size :]
            if isinstance(step, Take):
                first = step.offset + sum(at * stride for at, stride in zip(box.start, step.strides, strict=True))
                self._take(made.parts[0], first, step.strides, place, dtype)
            elif isinstance(step, Join):
                self._join(made.parts, step.rows, box, place, dtype)
            else:
                self._read(step, box, place, dtype)

    def run(self) -> None:
        self._reading.run()
        for work in self._afterwards:
            work()
        self._reading, self._afterwards, self._borrowed = Reading(self._request.catalog), [], 0

    def _read(self, source: Source, box: Box, target: Elements, dtype: str) -> None:
        def convert(index: tuple[slice, ...], elements: Elements) -> None:
            target[index] = self._request.convert(elements, source.tensor.dtype, dtype, source.name)

        if dtype == source.tensor.dtype:
            self._reading.add(source, box, target.__setitem__, target.ctypes.data)
        else:
            self._reading.add(source, box, convert)

    def _take(self, made: Made, first: int, strides: tuple[int, ...], target: Elements, dtype: str) -> None:
        extent, steps = _extent(target.shape, strides), tuple(stride * target.itemsize for stride in strides)
        alike = all(a == b or n == 1 for a, b, n in zip(steps, target.strides, target.shape, strict=True))
        if alike and target.flags.c_contiguous:
            self.add(made, first, target.reshape(-1), dtype)
        elif extent > 1 and extent * target.itemsize > _BORROWED_BYTES:
            axis = max(range(target.ndim), key=lambda each: (target.shape[each] - 1) * strides[each])
            low, high = np.split(target, [half := target.shape[axis] // 2], axis)
            self._take(made, first, strides, low, dtype)
            self._take(made, first + half * strides[axis], strides, high, dtype)
        else:
            self.add(made, first, around := np.empty(extent, target.dtype), dtype)
            view = np.ndarray(target.shape, target.dtype, around, strides=steps)
            self._then(lambda: np.copyto(target, view), around.nbytes)

    def _join(self, parts: tuple[Made, ...], rows: int, box: Box, target: Elements, dtype: str) -> None:
        left = 0
        for part in parts:
            width = part.size // rows
            if met := box.meet(Box((0, left), (rows, width))):
                self._take(part, met.start[0] * width + met.start[1] - left, (width, 1), target[met.slices(box)], dtype)
            left += width

    def _interpolate(self, step: Between, begin: int, target: Elements, dtype: str) -> None:
        wide = "float64" if step.start.tensor.dtype == "float64" else "float32"
        start, end = np.empty((2, target.size), wide)
        self.add(Made.of(step.start), begin, start, wide)
        self.add(Made.of(step.end), begin, end, wide)

        def work() -> None:
            target[:] = self._request.convert(start + step.weight * (end - start), wide, dtype, step.start.name)

        self._then(work, 2 * start.nbytes)

    def _then(self, work: Callable[[], object], nbytes: int) -> None:
        self._afterwards.append(work)
        self._borrowed += nbytes
        if self._borrowed >= _BORROWED_BYTES:
            self.run()


def _extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
