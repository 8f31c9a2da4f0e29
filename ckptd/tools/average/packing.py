"""An average as the one part of a snapshot, whose bytes are made when they are asked for."""

import bisect
import math
from collections import defaultdict
from collections.abc import Callable

import msgspec

from ckptd.errors import UsageError, some
from ckptd.format.dtypes import DTYPES
from ckptd.format.metadata import Item, Piece, Table, Tensor
from ckptd.format.values import Encoder
from ckptd.reading.catalog import Catalog
from ckptd.repository import Repository
from ckptd.repository.snapshot import Snapshot
from ckptd.tools.average.matching import Output, match, weight_items
from ckptd.tools.average.means import Means

SOURCES = "averaged_from"
"""The item that lists each input's ref, step and weight."""


class Average:
    """Its items, and its tensors end to end in an array for each dtype. Several threads may call `fill`."""

    def __init__(
        self,
        repository: Repository,
        inputs: list[tuple[Snapshot, float]],
        names: list[str],
        progress: Callable[[int], object],
    ) -> None:
        """`inputs` have their weights, and the newest is last. With no `names`, its items of weights are taken."""
        self.catalogs = catalogs = [Catalog(repository, snapshot) for snapshot, _ in inputs]
        for catalog in catalogs:  # or memory would grow with the number of inputs
            catalog.buffers = catalogs[0].buffers
        newest = catalogs[-1]
        names = names or weight_items(newest)
        if not names or SOURCES in names:
            raise UsageError(f"choose the weights of {newest.snapshot} with --item, among {some(newest.items)}")
        self.items, outputs = match(catalogs, [weight for _, weight in inputs], names)
        self.items[SOURCES] = _sources(inputs)
        self.table, self.nbytes = Table({}), defaultdict[str, int](int)
        self._starts = defaultdict[str, list[tuple[int, int, Output]]](list)
        self._means, self._progress = Means(), progress
        for output in outputs:
            old, size = output.tensor, DTYPES[output.tensor.dtype].size
            start, count = self.nbytes[old.dtype] // size, math.prod(old.shape)
            self.table.tensors[output.name] = Tensor(
                old.dtype,
                old.shape,
                (Piece(start),) if count else (),
                role=old.role,
                device=old.device,
                strides=old.strides,
                health=old.health,
            )
            self._starts[old.dtype].append((start, start + count, output))
            self.nbytes[old.dtype] += count * size

    def fill(self, dtype: str, offset: int, buffer: memoryview) -> None:
        low, high = (edge // DTYPES[dtype].size for edge in (offset, offset + len(buffer)))
        placed = self._starts[dtype]
        first = bisect.bisect_right(placed, low, key=lambda each: each[1])
        within = placed[first : bisect.bisect_left(placed, high, key=lambda each: each[0])]
        stretches = [(each.terms, max(low - start, 0), min(high, stop) - start) for start, stop, each in within]
        self._means.fill(dtype, stretches, buffer)
        self._progress(len(buffer))


def _sources(inputs: list[tuple[Snapshot, float]]) -> Item:
    total = sum(weight for _, weight in inputs)
    listed = [{"ref": str(snapshot), "step": snapshot.step, "weight": weight / total} for snapshot, weight in inputs]
    return Item("value", msgspec.Raw(msgspec.json.encode(Encoder().encode(listed, SOURCES))), "builtins.list")
