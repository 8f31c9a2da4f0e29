"""Dtypes that one release of torch has and another lacks."""

import pytest
import torch

from ckptd import UnsupportedError
from ckptd_client import Client, load
from ckptd_client.runtime import tensors
from support.states import assert_same


def test_a_dtype_that_this_torch_lacks_is_named_and_other_items_still_load(store, monkeypatch):
    with Client("run", store=store) as client:
        client.save({"narrow": torch.ones(3).to(torch.float8_e5m2), "plain": torch.ones(3)}, step=1)
    monkeypatch.delitem(tensors.TORCH_DTYPES, "float8_e5m2")
    with pytest.raises(UnsupportedError, match=r"dtype float8_e5m2, which torch .* lacks"):
        load("run", store=store)
    assert_same(load("run", store=store, items="plain"), {"plain": torch.ones(3)})
