"""States at the limits and past them."""

import pytest
import torch

from ckptd import CkptdError, UsageError
from ckptd.format import limits
from ckptd_client import Client, load
from support.steps import debris_in, steps_in


def test_a_state_past_a_limit_is_refused_by_name_and_one_at_the_limit_is_kept(store, monkeypatch):
    def deep(depth):
        return [deep(depth - 1)] if depth else 0

    loop = []
    loop.append(loop)
    monkeypatch.setattr(limits, "TENSORS", 100)
    monkeypatch.setattr(limits, "METADATA_BYTES", 1 << 20)
    refused = {
        "is nested over 64 deep": {"config": deep(limits.NESTING + 1)},
        "contains itself": {"config": loop},
        "may save 100 tensors": {"many": [torch.zeros(1) for _ in range(101)]},
        "32 dimensions at most": {"wide": torch.zeros([1] * 33)},
        "over 1024 characters": {"model": {"k" * 1024: torch.zeros(1)}},
        "is not an item name": {"k" * 129: 0},
        "most of it in text, and the limit is 1": {"text": "x" * (1 << 20)},
    }
    allowed = {"k" * 128: deep(limits.NESTING - 1), "many": [torch.zeros([1] * 32) for _ in range(100)]}
    with Client("run", store=store) as client:
        for message, state in refused.items():
            with pytest.raises(CkptdError, match=message):
                client.save(state, step=1)
        with pytest.raises(UsageError, match="at most 10000 names"):
            client.save({"a": 1}, step=1, metrics=dict.fromkeys(map(str, range(10_001)), 0))
        client.save(allowed, step=2)
    assert (steps_in(store), debris_in(store)) == ([2], [])
    assert load("run", store=store) == allowed
