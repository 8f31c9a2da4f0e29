"""Tensors keep their bits, strides, ties and views."""

import torch
from torch import nn

from support.states import assert_same, bits


def test_every_dtype_of_torch_keeps_its_bits_at_any_strides(runs):
    dtypes = {dtype for dtype in vars(torch).values() if type(dtype) is torch.dtype and ".q" not in str(dtype)}
    state = {}
    for dtype in dtypes:
        raw = torch.randint(2 if dtype == torch.bool else 256, (4, 6 * dtype.itemsize), dtype=torch.uint8)
        state[str(dtype)] = [(whole := raw.view(dtype)), whole.T, whole[1:, ::2], whole[2, 3], whole[:0]]
    live = nn.Module()
    for name, tensors in state.items():
        blank = torch.zeros(4, 6 * tensors[0].itemsize, dtype=torch.uint8).view(tensors[0].dtype)
        live.register_buffer(name[6:] + "_", blank.T)
    run = runs.save(state | {"module": {name[6:] + "_": tensors[1] for name, tensors in state.items()}})
    loaded = runs.load(run)
    runs.restore({"module": live}, run)
    assert len(dtypes) > 35
    for name, tensors in state.items():
        pairs = [*zip(loaded[name], tensors, strict=True), (getattr(live, name[6:] + "_"), tensors[1])]
        for actual, expected in pairs:
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            if actual.itemsize == 2:  # torch cannot copy some of these as they are
                actual, expected = actual.view(torch.int16), expected.view(torch.int16)
            assert torch.equal(bits(actual), bits(expected)), name


def test_views_come_back_by_value_and_ties_as_ties(runs):
    base, number = torch.randn(2, 3, 4, 5), torch.randn(3, dtype=torch.complex64)
    parameter, leaf = nn.Parameter(torch.ones(2)), torch.ones(2, requires_grad=True)
    views = [base.to(memory_format=torch.channels_last), base[0, 0, :1].expand(7, 5), base.flatten().unfold(0, 4, 2)]
    views += [number, number.conj(), number.conj().imag, base, base.view(-1), base.view(torch.int32), base[0]]
    state = {"views": views, "ties": [base, base, parameter, parameter, leaf, leaf.detach()]}
    loaded = runs.load(runs.save(state))
    assert_same(loaded, state)
    ties = loaded["ties"]
    assert (ties[0] is ties[1], ties[2] is ties[3], ties[4].data_ptr() == ties[5].data_ptr()) == (True, True, True)
    assert [each.requires_grad for each in ties] == [False, False, True, True, True, False]


def test_strides_are_kept_unless_they_overlap_or_waste_memory(runs):
    kept = [torch.randn(3, 4).T, torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last), torch.randn(6, 6).T[:2]]
    closed = [torch.randn(2, 1000).T[:3], torch.randn(3).expand(2, 3)]
    with runs.client() as client:
        client.save({"kept": kept, "closed": closed}, step=1)
    loaded = runs.load(client.run)
    assert_same(loaded, {"kept": kept, "closed": closed})
    assert [each.stride() for each in loaded["kept"]] == [each.stride() for each in kept]
    assert [each.stride() for each in loaded["closed"]] == [(1, 3), (3, 1)]
    assert loaded["kept"][2].as_strided((4,), (1,), 2).tolist() == [0] * 4


def test_views_of_a_saved_tensor_are_its_views_again(runs):
    flat = torch.arange(12.0)
    for state in ([flat[:4], flat], [flat[4:].view(2, 4).T, flat[3], flat[:1].expand(2), flat]):
        loaded = runs.load(runs.save({"item": state}))["item"]
        loaded[-1].neg_()
        assert_same(loaded, [-each for each in state])
