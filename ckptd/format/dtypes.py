"""The element types that can be stored, under torch's names for them."""

from typing import NamedTuple


class Dtype(NamedTuple):
    size: int
    zarr: str
    """The type of the Zarr array: an unsigned integer where zarr-python lacks the real one."""
    largest: int | None = None
    """For narrow floats, the highest bit pattern that is not a NaN, less the sign."""


_NATIVE = {"bool": 1, "float32": 4, "float64": 8, "complex64": 8, "complex128": 16}
_NATIVE |= {f"{kind}{bits}": bits // 8 for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
_OPAQUE_BYTES = ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e5m3fnu", "float8_e8m0fnu", "float4_e2m1fn_x2"]
_OPAQUE_BYTES += ["bits8", "bits1x8", "bits2x4", "bits4x2"]
_OPAQUE_BYTES += [f"{kind}{bits}" for kind in ("int", "uint") for bits in range(1, 8)]

DTYPES = {
    **{name: Dtype(size, name) for name, size in _NATIVE.items()},
    **{name: Dtype(1, "uint8") for name in _OPAQUE_BYTES},
    "float16": Dtype(2, "float16", 0x7C00),
    "bfloat16": Dtype(2, "uint16", 0x7F80),
    "float8_e4m3fn": Dtype(1, "uint8", 0x7E),
    "float8_e5m2": Dtype(1, "uint8", 0x7C),
    "complex32": Dtype(4, "uint32"),
    "bcomplex32": Dtype(4, "uint32"),
    "bits16": Dtype(2, "uint16"),
}


def has_nan(data: memoryview, dtype: str) -> bool:
    """Whether any element of `data`, which is not empty, is a NaN."""
    import numpy as np  # only here, since listing snapshots needs none, and it is slow to import

    size, _, largest = DTYPES[dtype]
    if dtype in ("complex32", "bcomplex32"):
        return has_nan(data, "float16" if dtype == "complex32" else "bfloat16")
    if largest is not None:
        sign = 1 << (8 * size - 1)
        positive, negative = np.frombuffer(data, f"i{size}").max(), np.frombuffer(data, f"u{size}").max()
        return bool(int(positive) > largest or int(negative) > sign | largest)
    if dtype in ("float32", "float64", "complex64", "complex128"):
        return bool(np.isnan(np.frombuffer(data, np.finfo(dtype).dtype).max()))
    return False
