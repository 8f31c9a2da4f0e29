"""Finding the ranks on different nodes that need the same chunks, without any rank seeing another's list of them.

Replicas never need quite the same, since each has its own RNG streams at least. So each shows a small sample of its
need, drawn by a rule that picks the same chunks wherever they are needed.
"""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_SAMPLE, _ALIKE = 12, 3
"""Ranks go together if their samples begin with the same three chunks, not counting those that one node alone needs."""
_NODES = 32
"""The most in a ring, which runs at the pace of its slowest link and fails as a whole."""


class Need(NamedTuple):
    node: int
    chunks: int
    sample: Sequence[int]

    @classmethod
    def of(cls, node: int, sizes: Mapping[int, int]) -> "Need":
        """`sizes` has each chunk's bytes, by a hash of where it is stored. The larger are more likely to be drawn."""
        drawn = heapq.nsmallest(_SAMPLE, sizes, key=lambda chunk: chunk / sizes[chunk])
        return cls(node, len(sizes), [chunk & 0xFFFFFFFF for chunk in drawn])


def ring_of(rank: int, needs: Mapping[int, Need]) -> list[int]:
    """The ring that a rank is in, or none. A node's ranks are neighbours, so a chunk enters and leaves it only once."""
    first_node: dict[int, int] = {}
    shared = {c for node, _, sample in needs.values() for c in sample if first_node.setdefault(c, node) != node}

    def likeness(need: Need) -> list[int]:
        return [chunk for chunk in need.sample if chunk in shared][:_ALIKE]

    if rank not in needs or len(mine := likeness(needs[rank])) < _ALIKE:
        return []
    by_node = defaultdict[int, list[int]](list)
    for other, need in needs.items():
        if likeness(need) == mine:
            by_node[need.node].append(other)
    nodes = list(by_node)
    rings = -(-len(nodes) // _NODES)
    number = nodes.index(needs[rank].node) * rings // len(nodes)
    chosen = [node for index, node in enumerate(nodes) if index * rings // len(nodes) == number]
    return [member for node in chosen for member in by_node[node]] if chosen[1:] else []
