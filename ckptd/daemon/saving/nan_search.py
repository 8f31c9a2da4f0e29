"""Naming the tensors that the NaN in a part belong to."""

import bisect
import functools
from collections import defaultdict

from ckptd.format.dtypes import has_nan
from ckptd.format.layout import Layout, Structure
from ckptd.format.metadata import Part, Table, parse
from ckptd.repository.health import NAMED, TOLERATED


class NanSearch:
    def __init__(self, part: Part) -> None:
        self._part = part
        self.found: dict[str, set[str]] = {"vital": set(), "watched": set()}

    def look(self, dtype: str, offset: int, data: memoryview) -> None:
        """`data` begins `offset` bytes into the part's array."""
        if len(self.found["vital"]) >= NAMED or len(self.found["watched"]) > TOLERATED or not has_nan(data, dtype):
            return
        pieces = self._pieces[dtype]
        first = bisect.bisect_right(pieces, offset, key=lambda piece: piece[1])
        last = bisect.bisect_left(pieces, offset + len(data), key=lambda piece: piece[0])
        for start, stop, name, health in pieces[first:last]:
            if has_nan(data[max(start - offset, 0) : stop - offset], dtype):
                self.found[health].add(name)

    @functools.cached_property
    def _pieces(self) -> defaultdict[str, list[tuple[int, int, str, str]]]:
        """By dtype and in order: where each piece that counts starts and stops, and its tensor's name and health."""
        pieces = defaultdict[str, list[tuple[int, int, str, str]]](list)
        part = self._part
        layout = Layout(Structure(parse(part.table, Table, "the part's table")), part.rank, part.groups)
        for name, tensor in layout.tensors.items():
            if health := tensor.health:
                pieces[tensor.dtype] += [(start, stop, name, health) for start, stop in layout.byte_ranges(name)]
        return defaultdict(list, {dtype: sorted(each) for dtype, each in pieces.items()})
