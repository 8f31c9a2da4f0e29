"""The fingerprints of replicated tensors."""

import re

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from ckptd_client import Client
from support.gpu import install
from support.jobs import run_ranks
from support.states import make_model, train


def drift(rank, store, on_gpu):
    """Each change is one that a sample, or a plain sum of the bits, would miss."""
    if on_gpu:
        install()
    changes = {
        "none": lambda bits: None,
        "one bit": lambda bits: bits[700, 3].add_(1),
        "up and down in a row": lambda bits: (bits[5, 1].add_(1), bits[5, 2].sub_(1)),
        "swapped": lambda bits: bits[:2].copy_(bits[:2].flip(0)),
        "the last": lambda bits: bits[-1, -1].add_(1),
    }
    for name, change in changes.items():
        model = DistributedDataParallel(make_model(width=1001))
        optimizer = torch.optim.AdamW(model.parameters())
        train(model, optimizer)
        model.module[0].weight.data = model.module[0].weight.data.t().contiguous().t()
        for tensor in (weight := model.module[3].weight, optimizer.state[weight]["exp_avg"]) if rank else ():
            change(tensor.data.view(torch.int32))
        tensor = None
        with Client(re.sub(r"\W", "-", name), store=store) as client:
            drifted = client.save({"model": model, "optimizer": optimizer}, step=1).wait().commit.drifted
        assert drifted == ["model/3.weight", "optimizer/state/model/3.weight/exp_avg"] * (name != "none"), name


@pytest.mark.parametrize("on_gpu", [False, True])
def test_replicas_that_differ_in_any_element_are_found(store, on_gpu):
    run_ranks(drift, 2, store, on_gpu)
