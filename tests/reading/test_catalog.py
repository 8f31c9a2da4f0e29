"""Finding a tensor's bytes."""

import contextlib

import torch

from ckptd.format.pretrained import Pretrained
from ckptd.reading.catalog import Catalog
from ckptd_client import Replicated
from support.described import describing
from support.jobs import run_ranks


def _save(rank, runs):
    def filled(index):
        return torch.full((1 << 15,), float(index))

    for run, context in ("plain", contextlib.nullcontext()), ("described", describing(Pretrained(""))):
        with context:
            runs.save({"model": Replicated({str(index): filled(index) for index in range(8)})}, run)


def test_a_replica_finds_whole_tensors_as_quickly_where_rank_0_also_has_a_model_to_publish(runs):
    def pieces(run, rank):
        (catalog := Catalog.open(run, runs.store, rank)).parts.load(range(2))
        return [catalog.whole_piece(catalog.source_in(f"model/{index}", rank)) for index in range(8)]

    run_ranks(_save, 2, runs)
    expected = [(index // 4, index % 4 << 15) for index in range(8)]
    assert [pieces(run, rank) for run in ("plain", "described") for rank in range(2)] == [expected] * 4
