"""Sparse, quantized and nested tensors, and storages."""

import pytest
import torch
from torch import nn

from support.jobs import run_ranks
from support.states import assert_same


@pytest.mark.filterwarnings("ignore")
def test_quantized_and_nested_tensors_and_storages(runs):
    dense, scales = torch.randn(2, 6), torch.tensor([0.1, 0.3])
    kinds = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2)
    quantized = [torch.quantize_per_tensor(dense, 0.1, 3, kind) for kind in kinds]
    quantized += [torch.quantize_per_channel(dense.T, scales, torch.tensor([1, 2]), 1, torch.qint8)]
    quantized += [torch.quantize_per_channel(dense, scales, scales, 0, torch.quint8)]
    nested = [torch.nested.nested_tensor([dense, dense[:1]], layout=each) for each in (torch.strided, torch.jagged)]
    storages = [dense.untyped_storage(), dense.storage()]
    loaded = runs.load(runs.save({"quantized": quantized, "nested": nested, "storages": storages}))
    for actual, expected in zip(loaded["quantized"], quantized, strict=True):
        assert_same(*([t.dtype, t.qscheme(), t.int_repr(), t.dequantize()] for t in (actual, expected)))
    assert_same(*([(each.layout, each.unbind()) for each in both] for both in (loaded["nested"], nested)))
    assert [(type(each), each.tolist()) for each in loaded["storages"]] == [(type(s), s.tolist()) for s in storages]


def quantized_model(seed):
    torch.manual_seed(seed)
    layers = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
    return torch.ao.quantization.quantize_dynamic(
        layers, {nn.Linear: torch.ao.quantization.per_channel_dynamic_qconfig}
    )


def quantized_under_ddp(rank, runs):
    saved, live = (nn.parallel.DistributedDataParallel(quantized_model(seed)) for seed in (0, 1))
    runs.restore({"model": live}, runs.save({"model": saved}, "quantized"))
    assert_same(live(torch.eye(8)), saved(torch.eye(8)))


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_module_under_ddp_and_on_another_world_size(runs):
    run_ranks(quantized_under_ddp, 2, runs)
    runs.restore({"model": (live := quantized_model(1))}, "quantized")
    assert_same(live(torch.eye(8)), quantized_model(0)(torch.eye(8)))


def test_sparse_tensors_stay_sparse(runs):
    dense = torch.tensor([[0.0, 1, 0, 0], [2, 0, 0, 3]])
    repeated = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (10**12,), check_invariants=True)
    layouts = [dense.to_sparse(), dense.to_sparse(1), dense.to_sparse_csr(), dense.to_sparse_csc()]
    layouts += [dense.to_sparse_bsr((1, 2)), dense.to_sparse_bsc((1, 2)), torch.zeros(3).to_sparse()]
    layouts += [nn.Parameter(dense.to_sparse())]
    loaded = runs.load(runs.save({"layouts": layouts, "repeated": repeated}))
    assert_same(loaded["layouts"], layouts)
    assert [each.requires_grad for each in loaded["layouts"]] == [each.requires_grad for each in layouts]
    assert (loaded["repeated"]._values().tolist(), loaded["repeated"].is_coalesced()) == ([1, 2], False)
