"""Huge pages for new tensors. A fault for each 4 KiB would cost several times what filling them does."""

from collections import Counter

from ckptd.system.memory import HUGE_PAGE, MADV_COLLAPSE, MADV_HUGEPAGE, advise

SMALLEST = 32 << 10
"""The allocator has already touched most of the pages among smaller allocations."""


class FreshMemory:
    """Allocations that are about to be filled. Only huge pages that they nearly fill are asked for."""

    def __init__(self) -> None:
        self._whole: list[range] = []
        """Huge pages, by number, that lie within one allocation."""
        self._parts = Counter[int]()
        """The others, each with how many of its bytes are fresh."""
        self._seams: dict[int, int] = {}

    def add(self, address: int, nbytes: int) -> None:
        (first, before), (last, within) = divmod(address, HUGE_PAGE), divmod(address + nbytes, HUGE_PAGE)
        self._whole.append(range(first + 1, last))
        self._parts[first] += min(HUGE_PAGE - before, nbytes)
        self._parts[last] += within if last > first else 0

    def advise(self) -> None:
        """Call once all have been added."""
        self._seams = {page: page * HUGE_PAGE for page, fresh in self._parts.items() if fresh > HUGE_PAGE * 3 // 4}
        pages = set(self._seams).union(*self._whole)
        starts, ends = (sorted(page for page in pages if page + side not in pages) for side in (-1, 1))
        for start, end in zip(starts, ends, strict=True):
            advise(start * HUGE_PAGE, (end + 1 - start) * HUGE_PAGE, MADV_HUGEPAGE)

    def prepare(self, address: int, nbytes: int) -> None:
        """Call just before filling a range, so that the pages which this clears are still in the CPU's cache.

        The allocator's header before each allocation has put a small page where a fault would have put a huge one.
        """
        for page in (address // HUGE_PAGE, (address + nbytes - 1) // HUGE_PAGE) if self._seams else ():
            if start := self._seams.pop(page, 0):
                advise(start, HUGE_PAGE, MADV_COLLAPSE)
