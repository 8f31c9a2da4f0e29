"""The real bitsandbytes, on the CPU. `make test-engines` installs it."""

import importlib.util

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ckptd.errors import MismatchError
from support.jobs import run_alone, run_ranks
from support.states import assert_same, frozen_copy, make_model, train

pytestmark = [
    pytest.mark.engines,
    pytest.mark.skipif(not importlib.util.find_spec("bitsandbytes"), reason="bitsandbytes is not installed"),
]


def with_bitsandbytes(rank, runs):
    import bitsandbytes as bnb

    def layer(seed, make, used):
        torch.manual_seed(seed)
        model = nn.Sequential(make()).to("cpu")
        if used:
            model(batch)
        return model

    batch = torch.randn(3, 64)
    layers = [
        lambda: bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False),
        lambda: bnb.nn.Linear4bit(64, 64, quant_type="nf4"),
        lambda: bnb.nn.Linear4bit(64, 64, compress_statistics=False),
    ]
    for make in layers:
        for was_used, is_used in ((False, False), (False, True), (True, False), (True, True)):
            if was_used and is_used and make is layers[0]:
                continue  # its own loader refuses that, whatever the checkpoint
            saved, live = layer(0, make, was_used), layer(1, make, is_used)
            assert runs.carry({"model": saved}, {"model": live}) == ""
            assert_same([live.state_dict(), live(batch)], [saved.state_dict(), saved(batch)])
    saved, live = layer(0, layers[2], False), layer(1, layers[2], False)
    runs.carry({"model": saved.state_dict()}, {"model": live})
    assert_same(live(batch), saved(batch))
    with pytest.raises(MismatchError, match="refused by the module's loader"):  # the offset is in no tensor
        runs.carry({"model": layer(0, layers[1], False).state_dict()}, {"model": layer(1, layers[1], False)})

    saved, live = (
        {"model": (m := make_model(s, 128)), "optimizer": bnb.optim.AdamW8bit(m.parameters())} for s in (0, 1)
    )
    train(*saved.values(), 2)
    run = runs.save(saved)
    train(*saved.values(), 2)
    runs.restore(live, run)
    train(*live.values(), 2)
    assert_same(frozen_copy(live), frozen_copy(saved))


def test_bitsandbytes_layers_and_optimizers(runs):
    run_alone(with_bitsandbytes, runs)


def under_ddp(rank, runs, source):
    """A frozen, quantized base with a head that an 8-bit optimizer trains, on the same data on every rank."""
    import bitsandbytes as bnb

    def build(seed, make, kind):
        torch.manual_seed(seed)
        model = nn.Sequential(make().requires_grad_(False), nn.Linear(64, 128)).to("cpu")
        return {"model": DistributedDataParallel(model), "optimizer": kind(model[1].parameters(), lr=0.01)}

    def advance(state, seed):
        batch = torch.randn(3, 64, generator=torch.Generator().manual_seed(seed))
        output = state["model"].module(batch)  # not averaged, which would round otherwise on three ranks
        output.square().mean().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        return [output.detach(), frozen_copy(state)]

    cases = {
        "int8": (lambda: bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False), bnb.optim.AdamW8bit),
        "nf4": (lambda: bnb.nn.Linear4bit(64, 64, quant_type="nf4"), bnb.optim.Lion8bit),
        "fp4": (lambda: bnb.nn.Linear4bit(64, 64, compress_statistics=False), bnb.optim.AdEMAMix8bit),
    }
    for name, case in cases.items():
        saved, live = build(0, *case), build(1, *case)
        advance(saved, 1)
        assert saved["optimizer"].state[saved["model"].module[1].weight]["state1"].dtype == torch.uint8
        runs.save(saved, f"{name}-{torch.distributed.get_world_size()}")
        runs.restore(live, f"{name}-{source}")
        assert_same(advance(live, 2), advance(saved, 2), name)


def test_they_resume_exactly_under_ddp_and_on_another_world_size(runs):
    run_ranks(under_ddp, 2, runs, 2)
    run_ranks(under_ddp, 3, runs, 2)
