"""The values of the narrow floats that NumPy lacks.

ml_dtypes gives the same values, but widens most float8 types a third as fast. It also has float8_e8m0fnu only from 0.5,
which TensorFlow 2.18 forbids in its environment, and 0.7 needs NumPy 2: too much to ask of users for these few lines.
"""

import functools
from typing import Any

import numpy as np

# Mantissa bits, exponent bias, and the bit patterns that are NaN.
_FLOAT8 = {
    "float8_e4m3fn": (3, 7, [0x7F, 0xFF]),
    "float8_e4m3fnuz": (3, 8, [0x80]),
    "float8_e5m2fnuz": (2, 16, [0x80]),
}

WIDER = dict.fromkeys(["bfloat16", "float8_e5m2", "float8_e8m0fnu", *_FLOAT8], "float32") | {"complex32": "complex64"}
"""For each such type, one of NumPy's that holds all its values exactly."""


def widen(stored: np.ndarray[Any, Any], dtype: str) -> np.ndarray[Any, Any]:
    """The values of elements that were read as `Dtype.zarr`. Any type not in `WIDER` comes back as it is."""
    if dtype not in WIDER:
        return stored
    flat = stored.reshape(-1)
    wide: np.ndarray[Any, Any]
    if dtype == "bfloat16":
        wide = np.left_shift(flat, 16, dtype=np.uint32).view(np.float32)
    elif dtype == "complex32":
        wide = flat.view(np.float16).astype(np.float32).view(np.complex64)
    else:
        wide = _float8_values(dtype)[flat]
    return wide.reshape(stored.shape)


@functools.cache
def _float8_values(dtype: str) -> np.ndarray[Any, Any]:
    bits = np.arange(256)
    if dtype == "float8_e5m2":  # the upper half of a float16
        return (bits << 8).astype(np.uint16).view(np.float16).astype(np.float32)
    if dtype == "float8_e8m0fnu":
        return np.where(bits == 255, np.nan, 2.0 ** (bits - 127)).astype(np.float32)
    mantissa_bits, bias, nans = _FLOAT8[dtype]
    exponent, mantissa = np.divmod(bits & 0x7F, 1 << mantissa_bits)
    values = ((exponent > 0) + mantissa / (1 << mantissa_bits)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    values[128:] *= -1
    values[nans] = np.nan
    return np.asarray(values, np.float32)
