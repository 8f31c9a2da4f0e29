"""A chunk's bytes reach exactly the places that want them, from a buffer or a cache."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch

from ckptd.format.shard import CHUNK, digest
from ckptd.reading.targets import ChunkTargets
from ckptd_client import Client
from support.states import assert_same

SIZES = [1, 4, 4095, 4096, 32 << 10, 300_000, 1 << 20, (1 << 20) + 1, CHUNK]


def random_targets(rng, chunk):
    """With the memory that it fills, and what that has to hold afterwards."""
    targets, offset, position = ChunkTargets(), 0, 1
    memory, expected = np.zeros((2, 3 * CHUNK), np.uint8)
    overlaps = rng.random() < 0.3
    while (offset := offset + rng.choice([0, 0, 0, 7, 1 << 20])) < len(chunk) and position < 2 * CHUNK:
        nbytes = min(rng.choice(SIZES), len(chunk) - offset)
        targets.moves.append((offset, nbytes, memory.ctypes.data + position))
        expected[position : position + nbytes] = chunk[offset : offset + nbytes]
        offset, position = offset + nbytes - overlaps * rng.randrange(nbytes), position + nbytes + 1
    rng.shuffle(targets.moves)
    return targets, memory, expected


def reader_of(cached):
    def read(start, buffers):
        for buffer in buffers:
            buffer[:] = cached[start : (start := start + len(buffer))].data
        return True

    return read


@pytest.mark.parametrize("seed", range(4))
def test_every_byte_goes_to_its_place_and_a_wrong_one_in_the_cache_is_a_miss(seed):
    rng, data = random.Random(seed), np.random.default_rng(seed).integers(1, 255, CHUNK, np.uint8)
    for _ in range(12):
        chunk = data[: rng.choice([4096, 1 << 20, CHUNK - 4096, CHUNK])]
        targets, memory, expected = random_targets(rng, chunk)
        buffer = memoryview(bytearray(len(chunk)))
        assert targets.from_cache(reader_of(chunk), digest(chunk.data), buffer)
        assert np.array_equal(memory, expected)

        flipped = chunk.copy()
        flipped[rng.choice([0, -1, rng.randrange(len(chunk))])] ^= 1
        assert not targets.from_cache(reader_of(flipped), digest(chunk.data), buffer)
        assert not targets.from_cache(lambda *_: False, digest(chunk.data), buffer)
        targets.from_buffer(chunk.data)
        assert np.array_equal(memory, expected)


def test_a_chunk_of_many_short_places_and_gaps_comes_back_from_memory(store):
    saved = {"data": [torch.rand(size) for size in (1024, 1) * 2000]}
    with Client("run", store=store) as client:
        client.save(saved, step=1).wait()
        for shard in Path(store).rglob("c.*"):
            shard.unlink()
        client.restore(back := {"data": None})
    assert_same(back, saved)
