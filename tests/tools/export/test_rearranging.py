"""Whatever a trace has followed is written as torch would have made it, in little memory."""

import random
import tracemalloc

import pytest
import torch
from safetensors.torch import load_file

from ckptd.errors import UnsupportedError
from ckptd.export import export
from ckptd.format.pretrained import Pretrained
from ckptd.reading import batches
from ckptd.tools.export import rearranging
from ckptd_client.runtime.tracing import Trace
from support.described import save_described


def rearranged(tensor, seed):
    choose = random.Random(seed)
    for _ in range(3):
        a, b = (choose.randrange(tensor.ndim) for _ in range(2))
        mask = [at % 3 != 1 for at in range(tensor.shape[a])]
        tensor = [
            tensor.transpose(a, b),
            tensor.transpose(a, b).reshape(tensor.shape),
            tensor.chunk(2, a)[-1].contiguous(),
            tensor.unsqueeze(0).flatten(0, 1).transpose(a, b).clone(),
            torch.cat([tensor, tensor.new_zeros(tensor.shape), tensor.narrow(a, 0, 1)], dim=a),
            torch.stack(tensor.unbind(a), b),
            tensor[(*[slice(None)] * a, mask)],
            tensor[(*[slice(None)] * a, [-1, 0])],
        ][choose.randrange(8)]
    return tensor


def described(tensor, changes):
    stand_in = (trace := Trace()).stand_in("w", tensor.shape, tensor.dtype)
    with trace:
        made = {name: change(stand_in) for name, change in changes.items()}
    return Pretrained(
        "", weights={"model.safetensors": {name: trace.weight(name, each) for name, each in made.items()}}
    )


@pytest.mark.parametrize(("dtype", "borrowed"), [(None, 64 << 20), ("bfloat16", 128)])
def test_random_views_copies_and_joins(store, tmp_path, monkeypatch, dtype, borrowed):
    monkeypatch.setattr(rearranging, "_BORROWED_BYTES", borrowed)
    monkeypatch.setattr(batches, "BYTES", 4096)
    tensor = torch.randn(3, 4, 5, generator=torch.Generator().manual_seed(0))
    changes = {str(seed): lambda each, seed=seed: rearranged(each, seed) for seed in range(25)}
    tensors = {"w": tensor, "rest": torch.zeros(600)}
    document = described(tensor, changes)
    document.unused = ["rest"]
    save_described(store, tensors, document)
    export("run", tmp_path / "out", store=store, format="hf", dtype=dtype)
    expected = {name: change(tensor.bfloat16() if dtype else tensor) for name, change in changes.items()}
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), expected, rtol=0, atol=0)


@pytest.mark.parametrize("change", [lambda each: each * 2, lambda each: each.clone().mul_(2), torch.Tensor.half])
def test_arithmetic_is_never_taken_for_a_copy(change):
    with pytest.raises(UnsupportedError, match="computes w"):
        described(torch.ones(2), {"w": change})


def test_a_transposed_tensor_is_never_whole_in_memory(store, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "BYTES", 2 << 20)
    monkeypatch.setattr(rearranging, "_BORROWED_BYTES", 1 << 20)
    tensor = torch.arange(8 << 20, dtype=torch.float32).reshape(16, 512, 1024)
    save_described(store, {"w": tensor}, described(tensor, {"w": lambda each: each.transpose(1, 2)}))
    tracemalloc.start()
    try:
        export("run", tmp_path / "out", store=store, format="hf")
        assert tracemalloc.get_traced_memory()[1] < tensor.nbytes / 2
    finally:
        tracemalloc.stop()
    assert torch.equal(load_file(tmp_path / "out/model.safetensors")["w"], tensor.transpose(1, 2))
