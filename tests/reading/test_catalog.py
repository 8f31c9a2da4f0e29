"""Finding a tensor's bytes."""

import contextlib

import torch
from torch.distributed.tensor import Shard, distribute_tensor

from ckptd.format.boxes import Box
from ckptd.format.pretrained import Pretrained
from ckptd.reading.catalog import Catalog
from ckptd_client import Replicated
from support.described import describing
from support.jobs import run_ranks
from support.layouts import mesh


def _save(rank, runs):
    def filled(index):
        return torch.full((1 << 15,), float(index))

    for run, context in ("plain", contextlib.nullcontext()), ("described", describing(Pretrained(""))):
        with context:
            runs.save({"model": Replicated({str(index): filled(index) for index in range(8)})}, run)
    runs.save({name: distribute_tensor(torch.ones(3, 2), mesh(), [Shard(0)]) for name in "ab"}, "sharded")


def test_whole_pieces_are_found_quickly_even_where_rank_0_also_has_a_model_to_publish(runs):
    def pieces(run, rank):
        (catalog := Catalog.open(run, runs.store, rank)).parts.load(range(2))
        return [catalog.whole_piece(catalog.source_in(f"model/{index}", rank)) for index in range(8)]

    run_ranks(_save, 2, runs)
    expected = [(index // 4, index % 4 << 15) for index in range(8)]
    assert [pieces(run, rank) for run in ("plain", "described") for rank in range(2)] == [expected] * 4

    catalog = Catalog.open("sharded", runs.store, 1)
    boxes = Box((2, 0), (1, 2)), Box((1, 0), (1, 2)), Box((2, 0), (1, 1)), Box.whole((3, 2))
    assert [catalog.whole_piece(catalog.source_in("b", 1), box) for box in boxes] == [(1, 2), None, None, None]
