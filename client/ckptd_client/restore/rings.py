"""Finding the ranks on different nodes that need the same chunks, without any rank seeing another's list of them.

Replicas never need quite the same, since each has its own RNG streams at least. So each shows a small sample of its
need, drawn by a rule that picks the same chunks wherever they are needed.
"""

import heapq
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence

_SAMPLE, _ALIKE = 12, 3
"""Ranks go together if their samples begin with the same three chunks, not counting those that one node alone needs."""
_NODES = 32
"""The most in a ring, which runs at the pace of its slowest link and fails as a whole."""


def sample_of(sizes: Mapping[int, int]) -> bytes:
    """`sizes` has each chunk's bytes, by a hash of where it is stored. The larger are more likely to be drawn."""
    drawn = heapq.nsmallest(_SAMPLE, sizes, key=lambda chunk: chunk / sizes[chunk])
    return array("I", [chunk & 0xFFFFFFFF for chunk in drawn]).tobytes()


def ring_of(rank: int, nodes: Sequence[int], samples: Sequence[bytes]) -> list[int]:
    """The ring that a rank is in, or none. A node's ranks are neighbours, so a chunk enters and leaves it only once."""
    mine = set(array("I", samples[rank]))
    # Only the samples that touch this rank's are unpacked for long, or memory would grow with the job.
    near = {sample: chunks for sample in set(samples) if not mine.isdisjoint(chunks := array("I", sample))}
    needers = {chunk: set[int]() for chunks in near.values() for chunk in chunks}
    for node, sample in zip(nodes, samples, strict=True):
        for chunk in needers.keys() & array("I", sample):
            if len(needers[chunk]) < 2:
                needers[chunk].add(node)
    likeness = {sample: [c for c in chunks if len(needers[c]) > 1][:_ALIKE] for sample, chunks in near.items()}
    if len(own := likeness.get(samples[rank], [])) < _ALIKE:
        return []
    by_node = defaultdict[int, list[int]](list)
    for other, sample in enumerate(samples):
        if likeness.get(sample) == own:
            by_node[nodes[other]].append(other)
    rings = -(-len(by_node) // _NODES)
    number = list(by_node).index(nodes[rank]) * rings // len(by_node)
    chosen = [members for index, members in enumerate(by_node.values()) if index * rings // len(by_node) == number]
    return [member for members in chosen for member in members] if chosen[1:] else []
