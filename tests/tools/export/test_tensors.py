"""Which tensors an export holds, and as what type."""

import pytest
import safetensors
import safetensors.torch
import torch
from torch.optim.swa_utils import AveragedModel

from ckptd import NotFoundError, UsageError
from ckptd.export import export
from support.exports import save
from support.states import assert_same, make_model, trained


def test_casts_round_as_torch_does_and_spare_optimizers(store, tmp_path):
    state = trained()
    weights = {"w": torch.randn(999), "b": torch.randn(9).bfloat16(), "d": torch.randn(()).double()}
    weights["mask"] = torch.tensor([torch.finfo(torch.float32).min, -torch.inf, 0])
    kept = {"count": torch.tensor(70000), "code": torch.ones(2).to(torch.float8_e4m3fn)}
    save(store, state | {"extra": weights | kept, "large": {"w": torch.tensor([1e6])}})
    for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
        export("run", tmp_path / "cast.safetensors", store=store, items="extra", dtype=str(dtype), force=True)
        expected = {name: tensor.to(dtype) for name, tensor in weights.items()} | kept
        assert_same(safetensors.torch.load_file(tmp_path / "cast.safetensors"), expected)
    notes = export("run", tmp_path / "cast.pt", store=store, dtype="bf16").notes
    assert "optimizer state is never cast: optimizer" in notes
    assert_same(torch.load(tmp_path / "cast.pt")["optimizer"], state["optimizer"].state_dict())
    for name in ("large.pt", "large.safetensors", "large.zarr"):
        with pytest.raises(UsageError, match=r"large/w holds 1e\+06, which is infinite as float16"):
            export("run", tmp_path / name, store=store, items="large", dtype="float16")
        assert not (tmp_path / name).exists()


def test_choosing_items_and_listing_the_rest(store, tmp_path):
    def exported(*items, run="run"):
        result = export(run, tmp_path / "out.safetensors", store=store, items=items, force=True)
        return safetensors.torch.load_file(result.paths[0]), [line.split(" (")[0] for line in result.left_out]

    model, average = make_model(0), AveragedModel(make_model(1))
    odd = {"w": torch.ones(1), "decay": 0.9, "graph": torch.eye(2).to_sparse(), "z": torch.ones(1).cdouble()}
    save(store, {"ema": average, "model": model, "odd": odd, "notes": "text"})
    weights, left_out = exported()
    assert_same(weights, dict(model.state_dict()))
    assert left_out == ["ema", "odd", "notes", "the RNG streams"]
    assert "--item ema/module drops" in export("run", tmp_path / "ema.safetensors", store=store, items="ema").notes[0]
    weights, left_out = exported("ema/module")
    assert_same(weights, dict(average.module.state_dict()))
    assert "the rest of ema" in left_out
    export("run", tmp_path / "ema.pt", store=store, items="ema/module")
    assert_same(torch.load(tmp_path / "ema.pt"), average.module.state_dict())
    weights, left_out = exported("odd", "model")
    assert set(weights) == {"odd.w", *(f"model.{name}" for name in model.state_dict())}
    assert left_out[:3] == ["odd/decay", "odd/graph", "odd/z"]

    with pytest.raises(NotFoundError, match="no item modle; it has ema, model"):
        exported("modle")
    for name in ("x.pt", "x.zarr"):
        with pytest.raises(NotFoundError, match="no ema/mod; that item has ema/n_averaged"):
            export("run", tmp_path / name, store=store, items="ema/mod")
    with pytest.raises(UsageError, match="no tensor to export in notes"):
        exported("notes")
    save(store, {"generator": model, "critic": average}, "gan")
    with pytest.raises(UsageError, match=r"several models.*--item: generator, critic"):
        exported(run="gan")
