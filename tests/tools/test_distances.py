"""The quick arithmetic gives what float64 does, at any scale."""

import numpy as np
import pytest

from ckptd.tools import distances


@pytest.mark.parametrize("scale", [1e-40, 1e-22, 1e-16, 1, 1e18, 5e37])
def test_float32_of_any_scale(monkeypatch, scale):
    monkeypatch.setattr(distances, "_BLOCK", 2500)
    old, new = (np.random.default_rng(0).normal(size=(2, 9000)) * scale).astype("f4")
    old[:2500], new[2500:5000] = 0, old[2500:5000]
    found, delta = distances.Ruler().distance(old, "float32", new, "float32"), new.astype("f8") - old
    assert (found.differing, found.largest) == (np.count_nonzero(delta), np.abs(delta).max())
    assert found.relative == pytest.approx(np.linalg.norm(delta) / np.linalg.norm(old.astype("f8")), rel=1e-6)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "int64"])
def test_integers_neither_wrap_nor_round(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    old, new = np.array([[high, high, 5], [high - 1, low, 5]], dtype)
    found = distances.Ruler().distance(old, dtype, new, dtype)
    assert (found.differing, found.largest) == (2, float(high - low))
