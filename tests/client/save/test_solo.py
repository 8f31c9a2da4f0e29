"""With solo=True, rank 0 saves alone."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ckptd.errors import UnsupportedError
from support.jobs import run_ranks
from support.states import assert_same, frozen_copy, make_model, normalised, seed_all, train


def solo(rank, runs):
    def build(seed):
        model = DistributedDataParallel(normalised(seed))
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    seed_all(rank)
    train(*(saved := build(0)).values())
    with runs.client("solo", solo=True) as client:
        if rank == 0:
            client.save(saved, step=1)
        expected = torch.rand(1)
        notes = client.restore(live := build(1)).notes
    assert "the resume is not exact" in notes[0]
    drawn = torch.rand(1)
    return frozen_copy(saved), frozen_copy(live), expected.item(), drawn.item()


def test_rank_zero_saves_alone(runs):
    (saved, first, expected, drawn), (_, second, _, other) = run_ranks(solo, 2, runs)
    assert_same([first, second], [saved, saved])
    assert expected == drawn != other


def solo_stages(rank, runs):
    state = {"model": nn.ModuleDict({f"stage{rank}": make_model()})}
    refusal = r"rank 1 holds what rank 0 does not.*model/stage1\.0\.bias"
    with runs.client("solo-stages", solo=True) as client:
        with pytest.raises(UnsupportedError, match=refusal):
            client.restore(state)
        assert client.restore({"model": make_model()} | ({} if rank else {"only_here": 1})) is None
    client = runs.client("solo-stages", solo=True)
    if rank:
        client.save(state, step=1)
    torch.distributed.barrier()
    for call in () if rank else (lambda: client.save(state, step=1),) * 3 + (client.wait, client.close):
        with pytest.raises(UnsupportedError, match=refusal):
            call()
    client.close()


def test_solo_is_refused_where_other_ranks_hold_other_stages(runs):
    run_ranks(solo_stages, 2, runs)
