"""A chunk's bytes reach exactly the places that want them, from a buffer or a cache, and new memory stays bounded."""

import os
import random
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from ckptd.format.shard import CHUNK, digest
from ckptd.reading.targets import ChunkTargets
from ckptd.stores import open_store
from ckptd.system import pages
from ckptd.system.memory import HUGE_PAGE, MADV_COLLAPSE, MADV_HUGEPAGE
from ckptd_client import Client, load_into
from support.states import assert_same, frozen_copy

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


def test_huge_pages_are_asked_for_only_where_new_tensors_fill_them(monkeypatch):
    advice, fresh, half = [], pages.FreshMemory(), HUGE_PAGE // 2
    monkeypatch.setattr(pages, "advise", lambda at, n, what: advice.append((at // HUGE_PAGE, n // HUGE_PAGE, what)))
    # Neighbours from the middle of page 10 to that of page 14, and a stray one in page 20.
    allocations = [(21 * half + 64, 2 * half - 64), (23 * half + 64, 6 * half - 64), (40 * half, half)]
    for allocation in allocations:
        fresh.add(*allocation)
    fresh.advise()
    for allocation in allocations * 2:
        fresh.prepare(*allocation)
    assert advice == [(11, 3, MADV_HUGEPAGE), (11, 1, MADV_COLLAPSE)]


def test_new_optimizer_state_of_all_sizes_comes_back_from_memory_and_from_the_store(store, monkeypatch):
    def state():
        sizes = random.Random(0).choices([1, 100, 8191, 8192, 150_001, 600_000, 2_500_003], k=40)
        model = torch.nn.ParameterList(torch.randn(size) for size in sizes)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    saved, advice = state(), set()
    monkeypatch.setattr(pages, "advise", lambda *call, real=pages.advise: advice.add(call[2]) or real(*call))
    sum(parameter.square().sum() for parameter in saved["model"]).backward()
    saved["optimizer"].step()
    with Client("run", store=store) as client:
        for step in range(3):
            client.save(saved, step=step).wait()
        load_into(cold := state(), "run", store=store)
        for shard in Path(store).rglob("c.*"):
            shard.unlink()
        client.restore(warm := state())
    assert advice == {MADV_HUGEPAGE, MADV_COLLAPSE}
    for restored in (warm, cold):
        assert_same(frozen_copy(restored), frozen_copy(saved))


def test_a_chunk_of_many_short_places_and_gaps_comes_back_from_memory(store):
    saved = {"data": [torch.rand(size) for size in (1024, 1) * 2000]}
    with Client("run", store=store) as client:
        client.save(saved, step=1).wait()
        for shard in Path(store).rglob("c.*"):
            shard.unlink()
        client.restore(back := {"data": None})
    assert_same(back, saved)


def test_a_batch_of_reads_keeps_one_file_open_and_then_none(tmp_path):
    store, buffer, process = open_store(tmp_path), memoryview(bytearray(4)), psutil.Process()
    for name in "abc":
        store.write(f"run/{name}", name.encode() * 6)
    before = process.num_fds()
    with store.batch() as batch:
        for name in "aabcb":
            assert batch.read_into(f"run/{name}", 3, buffer) == 3 and buffer[:3] == name.encode() * 3
            assert process.num_fds() == before + 1
        assert batch.read_into("run/absent", 0, buffer) == 0
        assert batch.read_into("run/a", 0, buffer) == 4
        os.unlink(tmp_path / "run/a")
        assert store.read_into("run/a", 0, buffer) == 0
    assert process.num_fds() == before
