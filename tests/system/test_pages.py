"""Huge pages for new tensors."""

import random
from pathlib import Path

import torch

from ckptd.system import pages
from ckptd.system.memory import HUGE_PAGE, MADV_COLLAPSE, MADV_HUGEPAGE
from ckptd_client import Client, load_into
from support.states import assert_same, frozen_copy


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
